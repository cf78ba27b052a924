"""A real Slurm, in network namespaces that reach nothing else."""

import os
import re
import shutil
import socket
import stat
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.hosts import can_make_hosts, ip, kill_all_in
from tests.support.jobs import until

CONFIG = """\
ClusterName=test
SlurmctldHost={host}({address})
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
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
ReturnToService=2
MailProg=/bin/true
GresTypes=gpu
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""
NODE = "NodeName={} NodeHostname={} NodeAddr={} Port={} CPUs=32 RealMemory=16000 Gres=gpu:4\n"
# Slurm notices a dead node in half a minute, and a job in `urgent` preempts one in `spare`.
FAULTS = """\
SlurmdTimeout=30
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=spare Nodes=ALL GraceTime=600
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
HOST = socket.gethostname().split(".")[0]


def can_start_slurm():
    return can_make_hosts() and shutil.which("slurmctld") and shutil.which("munged")


class Slurm:
    def __init__(self, home, namespace):
        self.prefix = ["nsenter", f"--net=/run/netns/{namespace}", "env", f"SLURM_CONF={home}/slurm.conf"]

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
        until(lambda: text in self.output(job) or self.ended(job) or time.sleep(0.2), 240)
        assert text in self.output(job), self.output(job)

    def ended(self, job):
        return self.facts(job)["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

    def finish(self, job, state="COMPLETED"):
        until(lambda: self.ended(job) or time.sleep(0.5), 400)
        assert self.facts(job)["JobState"] == state, self.output(job)
        return self.output(job)


@contextmanager
def start_slurm(threads_a_core=1):
    """Two nodes on one host, which has only loopback."""
    namespace = f"hvd-slurm-{uuid.uuid4().hex[:6]}"
    ip("netns", "add", namespace)
    try:
        ip("-n", namespace, "link", "set", "lo", "up")
        nodes = NODE.format("node1", HOST, "127.0.0.1", 17001) + NODE.format("node2", HOST, "127.0.0.1", 17002)
        if threads_a_core > 1:
            cores = f"Sockets=1 CoresPerSocket=64 ThreadsPerCore={threads_a_core}"
            nodes = nodes.replace("CPUs=32", cores) + "SelectTypeParameters=CR_Core\n"
        # Without an address other than 127.0.0.1, glibc's resolver refuses to look even that one up.
        ip("-n", namespace, "address", "add", "127.0.0.2/8", "dev", "lo")
        nodes += "CommunicationParameters=NoInAddrAny"
        with _daemons([namespace], "127.0.0.1", nodes, {"node1": [], "node2": []}) as slurm:
            yield slurm
    finally:
        ip("netns", "delete", namespace)


@contextmanager
def start_slurm_on(hosts):
    """A node on each of these hosts, and the controller on their switch."""
    switch, address = hosts.prefix + "switch", "10.77.0.254"
    ip("-n", switch, "link", "set", "lo", "up")
    ip("-n", switch, "address", "add", f"{address}/24", "dev", "bridge0")
    nodes = "".join(NODE.format(name, name, hosts.address(name), 17001) for name in hosts.names)
    namespaces = [switch, *(hosts.prefix + name for name in hosts.names)]
    with _daemons(namespaces, address, nodes + FAULTS, {name: hosts.on(name) for name in hosts.names}) as slurm:
        yield slurm


@contextmanager
def _daemons(namespaces, address, nodes, entering):
    home = Path(tempfile.mkdtemp(prefix="hvd-slurm-"))  # short, for the sockets' paths
    home.chmod(0o755)
    for name in ("state", *(f"{kind}-{node}" for kind in ("spool", "tmp") for node in entering)):
        (home / name).mkdir()
    for gpu in range(4):
        os.mknod(home / f"gpu{gpu}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused, but version 2 would want systemd
    (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-3]\n")
    (home / "slurm.conf").write_text(CONFIG.format(home=home, host=HOST, address=address, nodes=nodes))
    (home / "munge.key").write_bytes(os.urandom(128))
    (home / "munge.key").chmod(0o600)
    slurm, daemons = Slurm(home, namespaces[0]), []
    munge = [f"--{part}-file={home}/munge.{part}" for part in ("key", "pid", "log", "seed")]
    try:
        for command in (
            ["munged", "--foreground", "--force", f"--socket={home}/munge.socket", *munge],
            ["slurmctld", "-D"],
            *([*enter, "slurmd", "-D", "-N", node] for node, enter in entering.items()),
        ):
            daemons.append(
                psutil.Popen([*slurm.prefix, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            )
            until((home / "munge.socket").exists)
        idle = f"{len(entering)} idle"
        until(lambda: slurm("sinfo", "--noheader", "--partition=all", "--format=%D %t").strip() == idle)
        yield slurm
    finally:
        for namespace in namespaces:
            kill_all_in(namespace)
        psutil.wait_procs(daemons, timeout=10)
        shutil.rmtree(home, ignore_errors=True)
