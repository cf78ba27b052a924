"""Test hosts: network namespaces that reach each other and nothing else."""

import os
import shutil
import signal
import subprocess
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.jobs import until

START_SCRIPT = """
import argparse, os, sys
from hvdtrain.commands.launch_lines import command_of
from hvdtrain.config import Config
launcher, hosts, script = sys.argv[1:]
line, _ = command_of(launcher, argparse.Namespace(hosts=hosts, ranks=None, dry_run=False), Config())
os.execvp(line[0], [*line, "sh", "-c", script])
"""


def can_make_hosts():
    return os.geteuid() == 0 and shutil.which("ip") and subprocess.run(["unshare", "-n", "true"]).returncode == 0


def ip(*words):
    subprocess.run(["ip", *words], check=True)


def kill_all_in(namespace):
    """It is the test's alone, so whatever runs in it was started from there."""
    for pid in subprocess.check_output(["ip", "netns", "pids", namespace]).split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


class Hosts:
    """host1, host2... Each calls its link to the others by another name, and has a docker0 with the same address."""

    def __init__(self, prefix, count, same_names=False):
        self._same_names = same_names
        self.prefix, self.names = prefix, [f"host{number}" for number in range(1, count + 1)]

    def on(self, name):
        """The start of a command that runs there."""
        enter = 'hostname "$0" && exec "$@"'
        return ["ip", "netns", "exec", self.prefix + name, "unshare", "--uts", "sh", "-c", enter, name]

    def address(self, name):
        return f"10.77.0.{name.removeprefix('host')}"

    def link(self, name):
        return "eth0" if self._same_names else f"eth{name.removeprefix('host')}"

    def power_off(self, name):
        """Its link goes first, so that no connection is closed."""
        ip("-n", self.prefix + "switch", "link", "set", name, "down")
        kill_all_in(self.prefix + name)

    def bytes_sent(self):
        files = [f"/sys/class/net/{self.link(name)}/statistics/tx_bytes" for name in self.names]
        return sum(
            int(subprocess.check_output([*self.on(n), "cat", f])) for n, f in zip(self.names, files, strict=True)
        )

    def launch(self, python, login_path="$PATH"):
        """`hvdtrain launch` with one rank on each host."""
        return [*self._with_ssh(login_path), python, "-m", "hvdtrain", "launch", "--hosts", self._slots()]

    def launch_script(self, python, launcher, script):
        """Starts a shell script on each host, as `hvdtrain launch` would start the ranks."""
        return [*self._with_ssh("$PATH"), python, "-c", START_SCRIPT, launcher, self._slots(), script]

    def _slots(self):
        return ",".join(f"{self.address(name)}:1" for name in self.names)

    def _with_ssh(self, login_path):
        """On host1, with a stand-in for ssh that enters a namespace.

        As ssh would, that hands on none of the variables for the ranks.
        """
        agent = Path("agent/ssh").absolute()
        agent.parent.mkdir(exist_ok=True)
        agent.write_text(
            "#!/bin/sh\n"
            'skip_options=\'while [ "$1" != "${1#-}" ]; do [ "$1" = -o ] && shift; shift; done\'\n'
            'eval "$skip_options"; host=host${1##*.}; shift; eval "$skip_options"\n'
            "unset $(env | grep -oE '^(NCCL|HVDTRAIN|HOROVOD|HF)_\\w+')\n"
            f'exec ip netns exec {self.prefix}$host unshare --uts sh -c "hostname $host; PATH={login_path}; $*"\n'
        )
        agent.chmod(0o755)
        variables = [f"OMPI_MCA_plm_rsh_agent={agent}", f"PRTE_MCA_plm_ssh_agent={agent}"]
        return [*self.on("host1"), "env", *variables, f"PATH={agent.parent}:{os.environ['PATH']}"]


@contextmanager
def make_hosts(count, same_names=False):
    """horovodrun needs the links to have the same name."""
    hosts = Hosts(f"hvd-{uuid.uuid4().hex[:6]}-", count, same_names)
    switch = hosts.prefix + "switch"
    try:
        ip("netns", "add", switch)
        ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        for name in hosts.names:
            space, link = hosts.prefix + name, hosts.link(name)
            ip("netns", "add", space)
            ip("-n", space, "link", "add", "docker0", "type", "veth", "peer", "veth0")
            ip("-n", space, "link", "add", link, "type", "veth", "peer", name, "netns", switch)
            ip("-n", switch, "link", "set", name, "master", "bridge0", "up")
            ip("-n", space, "address", "add", "172.17.0.1/16", "dev", "docker0")
            ip("-n", space, "address", "add", f"{hosts.address(name)}/24", "dev", link)
            for device in ("lo", "docker0", "veth0", link):
                ip("-n", space, "link", "set", device, "up")
        for name in hosts.names:  # the kernel takes up to a second to report a link as up
            state = [*hosts.on(name), "cat", f"/sys/class/net/{hosts.link(name)}/operstate"]
            until(lambda state=state: subprocess.check_output(state) == b"up\n")
        yield hosts
    finally:
        for name in ("switch", *hosts.names):
            subprocess.run(["ip", "netns", "delete", hosts.prefix + name])
