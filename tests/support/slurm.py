"""A real Slurm of two nodes, in a network namespace that has only loopback."""

import os
import re
import shutil
import socket
import stat
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.hosts import can_make_hosts, ip
from tests.support.jobs import until

CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
TmpFS={home}/tmp-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
ReturnToService=2
MailProg=/bin/true
GresTypes=gpu
NodeName=node1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=32 RealMemory=16000 Gres=gpu:4
NodeName=node2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=32 RealMemory=16000 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def can_start_slurm():
    return can_make_hosts() and shutil.which("slurmctld") and shutil.which("munged")


class Slurm:
    def __init__(self, home):
        self.prefix = ["nsenter", f"--net=/run/netns/{home.name}", "env", f"SLURM_CONF={home}/slurm.conf"]

    def __call__(self, *command, **variables):
        line = [*self.prefix, *(f"{name}={value}" for name, value in variables.items()), *map(str, command)]
        return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout

    def submit(self, *arguments, **variables):
        return self("sbatch", "--parsable", *arguments, **variables).strip()

    def facts(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self("scontrol", "show", "job", job)))

    def output(self, job):
        path = Path(f"slurm-{job}.out")
        return path.read_text() if path.exists() else ""

    def wait_for(self, job, text):
        until(lambda: text in self.output(job) or self.ended(job), 120)
        assert text in self.output(job), self.output(job)

    def ended(self, job):
        return self.facts(job)["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

    def finish(self, job, state="COMPLETED"):
        until(lambda: self.ended(job), 240)
        assert self.facts(job)["JobState"] == state, self.output(job)
        return self.output(job)


@contextmanager
def start_slurm():
    home = Path(tempfile.mkdtemp(prefix="hvd-slurm-"))  # short, for the sockets' paths
    home.chmod(0o755)
    for name in ("state", "spool-node1", "spool-node2", "tmp-node1", "tmp-node2"):
        (home / name).mkdir()
    for gpu in range(4):
        os.mknod(home / f"gpu{gpu}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused, but version 2 would want systemd
    (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-3]\n")
    (home / "slurm.conf").write_text(CONFIG.format(home=home, host=socket.gethostname().split(".")[0]))
    (home / "munge.key").write_bytes(os.urandom(128))
    (home / "munge.key").chmod(0o600)
    ip("netns", "add", home.name)
    ip("-n", home.name, "link", "set", "lo", "up")
    # Without an address other than 127.0.0.1, glibc's resolver refuses to look even that one up.
    ip("-n", home.name, "address", "add", "127.0.0.2/8", "dev", "lo")
    slurm, daemons = Slurm(home), []
    munge = [f"--{part}-file={home}/munge.{part}" for part in ("key", "pid", "log", "seed")]
    try:
        for command in (
            ["munged", "--foreground", "--force", f"--socket={home}/munge.socket", *munge],
            ["slurmctld", "-D"],
            ["slurmd", "-D", "-N", "node1"],
            ["slurmd", "-D", "-N", "node2"],
        ):
            daemons.append(
                psutil.Popen([*slurm.prefix, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            )
            until((home / "munge.socket").exists)
        until(lambda: slurm("sinfo", "--noheader", "--format=%D %t").strip() == "2 idle")
        yield slurm
    finally:
        # The namespace is ours alone, so whatever still runs in it was started from here.
        for pid in subprocess.check_output(["ip", "netns", "pids", home.name]).split():
            with suppress(psutil.Error):
                psutil.Process(int(pid)).kill()
        psutil.wait_procs(daemons, timeout=10)
        ip("netns", "delete", home.name)
        shutil.rmtree(home, ignore_errors=True)
