"""A job answers only its own ranks, and shows no token to the other users of its nodes."""

import os
import re
import shutil
import socket
from pathlib import Path

import pytest

from hvdtrain.runtime.ranks.secret import Secret, SecretFile
from hvdtrain.runtime.supervision.ring import Ring
from tests.support import other_mpis
from tests.support.hosts import can_make_hosts, make_hosts
from tests.support.jobs import PYTHON, TRAIN, gloo, mpirun, run

TOKEN = "hf_made up; it's $NOT\nreal"
CONNECTED = """
import os, pathlib, psutil, pytest
from hvdtrain.runtime.ranks import connect
from hvdtrain.runtime.ranks import launcher
from hvdtrain.runtime.ranks import secret
from hvdtrain.runtime.ranks import world
from hvdtrain.runtime.supervision.heartbeat import Heartbeat
from hvdtrain.runtime.options import RuntimeOptions
launch = launcher.detect()
network = connect.prepare_environment(RuntimeOptions(), launch)
ours = connect.connect(launch, network, Heartbeat(), pathlib.Path("meeting"))
assert ours.gather(ours.rank, "ranks") == [0, 1]
assert all(each.laddr.ip == "127.0.0.1" for each in psutil.Process().net_connections() if each.status == "LISTEN")

class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)

stranger = world.World(ours.heartbeat, ours.hvd, secret.Secret())
if ours.is_root:
    stranger.broadcast(MakesAFolder(), "forged")
    with pytest.raises(RuntimeError):
        stranger.gather(None, "mixed")
else:
    with pytest.raises(RuntimeError, match="'forged' from rank 0 is not signed"):
        ours.broadcast(None, "forged")
    with pytest.raises(RuntimeError, match="'mixed' from rank 0 is not signed"):
        ours.gather(None, "mixed")
"""
ASKS_HOROVODRUN = """
import http.client, os, psutil
port = int(os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"])
horovodrun = next(parent for parent in psutil.Process().parents() if parent.name() == "horovodrun")
listeners = [each.laddr for each in horovodrun.net_connections() if each.status == "LISTEN"]
assert listeners == [("127.0.0.1", port)], listeners
own = os.environ["HOROVOD_RENDEZVOUS_TOKEN"]
for method, token, status in (("PUT", "", 403), ("HEAD", "", 403), ("GET", own, 404)):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(method, "/global/0", headers={"Authorization": f"Bearer {token}"})
    assert connection.getresponse().status == status
"""


@pytest.mark.ci
def test_ranks_under_mpirun_open_no_port_and_unpickle_only_what_is_signed():
    run(*mpirun(2), "--mca", "btl", "^openib", PYTHON, "-c", CONNECTED)  # horovodrun's list, which replaces the site's
    assert not Path("unpickled").exists() and not Path("meeting").exists()


@pytest.mark.ci
def test_the_rendezvous_of_horovodrun_listens_on_loopback_and_needs_its_token():
    run(*gloo(1), PYTHON, "-c", ASKS_HOROVODRUN)


def test_a_secret_that_another_user_could_know_is_ignored():
    secret = Secret()
    SecretFile(Path("meeting")).write(secret)
    reader = SecretFile(Path("meeting"))
    assert reader.read()[0] == secret
    reader.path.chmod(0o640)
    assert reader.read() is None
    if os.geteuid() == 0:
        reader.path.chmod(0o600)
        os.chown(reader.path, 12345, -1)
        assert reader.read() is None


def test_the_secret_goes_to_the_cache_where_the_run_folder_cannot_be_written():
    Path("file").touch()
    secret = Secret()
    writer = SecretFile(Path("file/meeting"))
    writer.write(secret)
    assert SecretFile(Path("file/meeting")).read()[0] == secret
    writer.close()
    assert os.listdir(os.environ["HVDTRAIN_CACHE"]) == []


def test_a_stranger_cannot_take_the_neighbour_s_place_in_the_ring():
    strangers = []

    def gather(own, _name):
        if not strangers:
            strangers.append(socket.create_connection(own[0]))
            strangers[0].sendall(bytes(len(own[1])))
        return [own]

    ring = Ring()
    ring.join("127.0.0.1", 0, gather)
    with strangers[0] as stranger:
        assert ring.wait_for_disconnection(0.1) is None
        assert stranger.recv(1) == b""
    ring.close()


@pytest.mark.slow
@pytest.mark.skipif(not can_make_hosts(), reason="needs root and iproute2")
def test_a_rank_that_does_not_share_the_run_folder_is_named(mnist_flags):
    Path("run").mkdir()
    train = [*TRAIN, *mnist_flags]
    hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none run && exec "$@"', "sh"]
    job = run(*mpirun(1), *train, ":", "-np", 1, *hidden, *train, code=2)
    assert "Rank 1 cannot read" in job.errors[0] and "--run-dir" in job.errors[0]


@pytest.mark.parametrize("launcher", ["horovodrun", "mpirun", "openmpi5"])
@pytest.mark.skipif(not (can_make_hosts() and shutil.which("strace")), reason="needs root, iproute2 and strace")
@pytest.mark.ci
def test_a_token_reaches_another_host_and_stands_on_no_command_line(launcher):
    if launcher == "openmpi5":
        os.environ["PATH"] = other_mpis.path_with(launcher)
    variables = {"HF_TOKEN": TOKEN, "OMPI_MCA_mca_base_env_list": "OF_SITE=hf_made_by_the_site"}
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-s", 100_000, "-e", "trace=execve", "-o", "commands"]
    with make_hosts(2, same_names=True) as hosts:
        name = launcher.replace("openmpi5", "mpirun")
        job = run(*strace, *hosts.launch_script(PYTHON, name, 'printf %s "$HF_TOKEN" > $(hostname)'), env=variables)
    assert Path("host1").read_text() == Path("host2").read_text() == TOKEN
    commands = Path("commands").read_text()
    assert "hf_made" not in commands + job.output
    # horovodrun's key is among its pickled settings, which are far longer than its other arguments.
    assert not re.search(r"task_fn.*[\w+/]{400}", commands)
