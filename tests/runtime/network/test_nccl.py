"""What NCCL's log tells the user. Without a GPU, the lines are written here, in the formats of NCCL 2.28 to 2.30."""

import os
import socket
from pathlib import Path

import pytest
import torch

from hvdtrain import UserError
from hvdtrain.runtime.network import nccl_log
from hvdtrain.runtime.network.choice import Choice
from hvdtrain.runtime.network.nccl_log import KEPT_BYTES, NcclLog
from hvdtrain.runtime.options import RuntimeOptions
from hvdtrain.runtime.ranks import checks
from hvdtrain.runtime.ranks.checks import describe_paths, judge_transport
from hvdtrain.runtime.ranks.topology import Member, Topology
from hvdtrain.runtime.ranks.world import World
from hvdtrain.runtime.supervision import blame
from hvdtrain.runtime.supervision.heartbeat import Heartbeat
from tests.support.gpus import WITH_OWN_GPU
from tests.support.jobs import PYTHON, TRAIN, ranks, run

RETRIES = "NET/IB: Got completion from peer 10.2.0.6<40211> with status=IBV_WC_RETRY_EXC_ERR(12) vendor_err=129"
INFINIBAND = [
    "NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/IB [RO]; OOB ib0:10.2.0.5<0>",
    "Using network IB",
    "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read",
    "Channel 00/0 : 15[7] -> 0[0] [receive] via NET/IB/0/GDRDMA",
    "Channel 01/0 : 0[0] -> 8[0] [send] via NET/IB/1(2)/GDRDMA",
]
SOCKETS = [
    "NET/IB : No device found.",
    "NET/IB : Using [RO]; OOB eth0:10.1.0.5<0>",
    "NET/Socket : Using [0]eth0:10.1.0.5<0>",
    "Using network Socket",
    "Channel 00 : 0[0] -> 1[1] via SHM/direct/direct",
    "Channel 00/0 : 3[1] -> 0[0] [receive] via NET/Socket/0",
]


def libfabric(provider):
    link = "Channel 00/0 : 0[0] -> 8[0] [send] via NET/AWS Libfabric/3"
    return [f"NET/OFI Selected Provider is {provider} (found 4 nics)", "Using network AWS Libfabric", link]


def info(*lines):
    return "".join(f"gpu01:412:498 [0] NCCL INFO {line}\n" for line in lines)


def warn(line):
    return f"\n[2026-03-02 11:04:59] gpu01:412:503 [0] transport/net_ib.cc:2543 NCCL WARN {line}\n"


def logged(text, **settings):
    log = NcclLog()
    with log.capturing(settings), open(os.environ["NCCL_DEBUG_FILE"], "w") as file:
        assert os.environ.get("NCCL_DEBUG", settings.get("NCCL_DEBUG")) == "INFO"
        file.write(text)
    return log


def ranks_that_warn(warning, count=2):
    """Ranks whose Python has rank 1 write to NCCL's log, as NCCL would, and then wait for ever in a step.

    Rank 2, if there is one, freezes at the same point.
    """
    script = f"""
import os, runpy, signal, sys, time
from hvdtrain.runtime.ranks import launcher
from hvdtrain.runtime.supervision import watchdog
from tests.support import models

def hang(*_):
    with open(os.environ["NCCL_DEBUG_FILE"], "w") as file:
        file.write({warn(warning)!r})
    time.sleep(600)

def model(num_classes, make=models.convolutional):
    made = make(num_classes)
    if launcher.detect().rank == 1:
        made.register_forward_hook(hang)
    if launcher.detect().rank == 2:
        made.register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGSTOP))
    return made

watchdog.LINK_SECONDS = 2
models.convolutional = lambda num_classes: model(num_classes)
runpy.run_path({str(TRAIN[1])!r}, run_name="__main__")
"""
    Path("warns.py").write_text(script)
    return [*ranks(count), PYTHON, "warns.py"]


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (INFINIBAND, "by P2P within a node, and by InfiniBand between nodes (adapters per node: 2, with GPUDirect"),
        ([INFINIBAND[0].replace(":1/IB", ":1:0/RoCE"), *INFINIBAND[1:]], "by RoCE between nodes"),
        ([INFINIBAND[0].replace("[RO]", "[2]mlx5_8:1/RoCE"), *INFINIBAND[1:]], "by InfiniBand between nodes"),
        (INFINIBAND[:3], "NCCL connected by P2P within a node."),
        (SOCKETS, "by shared memory within a node, and by TCP between nodes (adapters per node: 1, without GPUDirect"),
        (libfabric("efa"), "NCCL connected by EFA between nodes"),
        (libfabric("cxi"), "NCCL connected by Slingshot between nodes"),
        (libfabric("tcp"), "NCCL connected by TCP between nodes"),
    ],
)
def test_the_transport_is_read_from_the_log(lines, words):
    assert words in describe_paths([logged(info(*lines)).transport] * 2, ["a", "b"])


@pytest.mark.parametrize(
    ("lines", "expected", "required", "verdict"),
    [
        (INFINIBAND, "TCP", True, []),
        (SOCKETS, "InfiniBand", True, ["error"]),
        (SOCKETS, "InfiniBand", False, ["warning"]),
        (SOCKETS, "TCP", False, []),
        (libfabric("tcp"), "EFA", True, ["error"]),
        ([], "InfiniBand", True, ["error"]),
    ],
)
def test_what_nccl_did_is_judged_and_not_what_was_expected(lines, expected, required, verdict):
    choice = Choice(None, {}, expected, "", [], None)
    findings = judge_transport(logged(info(*lines)).transport, choice, required, True)
    assert [finding.level for finding in findings] == verdict


@pytest.mark.parametrize(("level", "lines"), [("", 0), ("VERSION", 1), ("warn", 2), ("INFO", 8)])
def test_the_user_still_gets_the_log_that_they_asked_for(level, lines, capsys):
    text = info("NCCL version 2.28.9+cuda12.9", *INFINIBAND) + warn(RETRIES)
    log = logged(text, NCCL_DEBUG=level)
    shown = capsys.readouterr().out
    assert (len(shown.splitlines()), log.transport.fabric, log.warnings()) == (lines, "InfiniBand", [RETRIES])
    logged(text, NCCL_DEBUG=level, NCCL_DEBUG_FILE="nccl.%h.%p")
    files = {path.name: path.read_text() for path in Path().iterdir()}
    assert files == ({f"nccl.{socket.gethostname().partition('.')[0]}.{os.getpid()}": shown} if lines else {})
    assert not capsys.readouterr().out and not [name for name in os.environ if name.startswith("NCCL_")]


@pytest.mark.skipif(not torch.distributed.is_nccl_available(), reason="this torch has no NCCL")
def test_the_real_library_writes_where_we_read():
    """Making an id needs no GPU, and fails for want of an interface."""
    script = """
import contextlib, torch.cuda.nccl
from hvdtrain.runtime.network.nccl_log import NcclLog
log = NcclLog()
with log.capturing({}), contextlib.suppress(RuntimeError):
    torch.cuda.nccl.unique_id()
print(log.warnings())
"""
    output = run(PYTHON, "-c", script, env={"NCCL_SOCKET_IFNAME": "=absent"}).output
    assert "no socket interface found" in output and "NCCL INFO" not in output


def test_the_check_after_the_first_sum_reports_and_refuses(monkeypatch):
    log = logged(info(*SOCKETS) + warn("NET/IB : Unable to open device mlx5_0"))
    monkeypatch.setattr(nccl_log, "of_this_process", lambda: log)
    topology, said = Topology([Member("a", 1, "", (0,), "cpu", "", "ib0", "InfiniBand")], 0, "NCCL"), []
    choice = Choice(None, {}, "InfiniBand", "", [], None)
    findings = checks.fabric(RuntimeOptions(require_infiniband=True), World(Heartbeat()), topology, choice)
    with pytest.raises(UserError, match="fell back to TCP between nodes: it could not use InfiniBand"):
        checks.announce(findings, said.append)
    assert "by TCP between" in said[0] and said[1] == "WARNING: NCCL said: NET/IB : Unable to open device mlx5_0"


def test_a_log_without_end_takes_bounded_memory():
    log = NcclLog()
    with log.capturing({}), open(os.environ["NCCL_DEBUG_FILE"], "w") as file:
        for number in range(40):
            print(warn(f"{number} {'x' * 900}") * 200, file=file, flush=True)
            assert log.warnings() == [f"{number} {'x' * 900}"]
        assert os.fstat(file.fileno()).st_blocks * 512 < 4 * KEPT_BYTES < file.tell()


def test_a_stall_quotes_the_rank_on_which_nccl_warned():
    reports = {0: {"host": "a", "nccl": []}, 1: {"host": "b", "nccl": ["Cuda failure 2 'out of memory'"]}}
    message = blame.with_nccl_warnings(blame.Failure("No progress."), reports).message
    assert message == "No progress. On rank 1 on b, NCCL said \"Cuda failure 2 'out of memory'\"."


@pytest.mark.ci
def test_a_broken_link_ends_the_job_long_before_the_stall_timeout(photo_flags):
    job = run(*ranks_that_warn(RETRIES), *photo_flags, "--batch-size", 6, "--stall-timeout", 600, code=1)
    assert len(job.errors) == 1 and "On rank 1 on" in job.errors[0] and RETRIES in job.errors[0]


@pytest.mark.ci
def test_a_broken_link_is_blamed_on_the_rank_that_has_gone_silent_and_not_on_its_witness(photo_flags):
    """A frozen rank closes no connection, just as a node that has lost power. Rank 0 notices nothing by itself."""
    flags = [*photo_flags, "--batch-size", 4, "--stall-timeout", 600]
    job = run(*ranks_that_warn(RETRIES, count=3), *flags, code=1)
    (error,) = job.errors
    assert error.startswith("rank 2 on") and "Also missing" not in error and RETRIES in error


@pytest.mark.gpu
@pytest.mark.hardware
def test_real_nccl_says_what_it_chose(photo_flags):
    flags, sockets = [*photo_flags, "--batch-size", 6, "--max-steps", 1], {"NCCL_NET": "Socket"}
    job = run(*ranks(2), *WITH_OWN_GPU, TRAIN[1], *flags, "--require-infiniband", env=sockets, code=2)
    assert job.output.count("NCCL connected by") == 1 and "NCCL INFO" not in job.output
    assert len(job.errors) == 1 and "NCCL fell back to TCP" in job.errors[0]
    job = run(
        *ranks(2),
        *WITH_OWN_GPU,
        TRAIN[1],
        *flags,
        "--sync",
        "gossip",
        "--run-dir",
        "gossip",
        env=sockets | {"NCCL_DEBUG": "INFO"},
    )
    assert "NCCL connected by" in job.output and job.output.count("NCCL INFO Using network Socket") == 2


@pytest.mark.gpu
@pytest.mark.hardware
def test_real_nccl_s_error_is_quoted(photo_flags):
    job = run(*ranks(2), *WITH_OWN_GPU, TRAIN[1], *photo_flags, "--batch-size", 6, env={"NCCL_NET": "Absent"}, code=1)
    assert len(job.errors) == 1 and "NCCL failed" in job.errors[0] and "NET plugin" in job.errors[0]
