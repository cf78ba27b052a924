"""What the benchmarks share: running a job, and data to run it on."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from hvdtrain.runtime.ranks import spawn
from hvdtrain.runtime.ranks.launcher import open_mpi_version

PROJECT = Path(__file__).resolve().parent.parent
TRAIN = [sys.executable, PROJECT / "train.py"]
CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Finished:
    output: str
    seconds: float
    peak_mib: float  # of the largest process


def launcher(ranks: int) -> list[str]:
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", str(ranks)]
    return mpirun if open_mpi_version() else spawn.command(ranks)


def describe_machine() -> str:
    gpu = f"{torch.cuda.get_device_name()} and " if torch.cuda.is_available() else ""
    return f"{gpu}{CORES} CPU cores, torch {torch.__version__}"


def environment(**variables: str) -> dict[str, str]:
    loopback = {"OMPI_MCA_btl_tcp_if_include": "lo", "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    chosen = os.environ | {"HVDTRAIN_OFFLINE": "1"} | loopback | variables
    chosen["PYTHONPATH"] = str(PROJECT)
    chosen["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{chosen['PATH']}"
    return chosen


def execute(command: Sequence[object], **variables: str) -> Finished:
    with tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), env=environment(**variables), stdout=log, stderr=subprocess.STDOUT
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        seconds = time.perf_counter() - began
        log.seek(0)
        output = log.read()
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{output}")
    return Finished(output, seconds, usage.ru_maxrss / 1024)


def linked_copies(source: Path, target: Path, copies: int) -> Path:
    """Class folders in which each image stands `copies` times, so that an epoch is long enough to time."""
    for image in source.absolute().glob("*/*"):
        (target / image.parent.name).mkdir(parents=True, exist_ok=True)
        for copy in range(copies):
            (target / image.parent.name / f"{copy}-{image.name}").symlink_to(image)
    return target
