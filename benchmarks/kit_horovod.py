"""Builds Horovod for a GPU host that is elsewhere, in an environment that has that host's Python and torch."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import PROJECT
from hvdtrain.errors import UserError
from hvdtrain.files import cache_dir

BUILD_NEEDS = "cffi cloudpickle numpy packaging patch-ng platformdirs psutil pyyaml setuptools>=69 wheel"
# Without MPI, the wheel needs no library beyond those that torch loads.
BUILD = """
import pathlib, sys
from hvdtrain import UserError
from hvdtrain.install import build, toolchain
try:
    pathlib.Path(sys.argv[1]).write_text(str(build.wheel_for(toolchain.inspect(nccl=True, mpi=False))))
except UserError as error:
    sys.exit(str(error))
"""


@dataclass(frozen=True)
class Host:
    python: str
    machine: str
    torch: str
    gpu: str  # its compute capability, such as 90


def build_for(host: Host) -> Path:
    """The environment and the wheel are both cached."""
    if host.machine != os.uname().machine:
        raise UserError(f"this machine cannot compile for {host.machine}")
    environment = cache_dir() / "kit" / f"python{host.python}-torch{host.torch}"
    python = environment / "bin/python"
    answer = environment / "wheel-path"
    if not python.exists():
        # pyenv's python3.12 runs only where that version is chosen.
        _run(f"python{host.python}", "-m", "venv", environment, PYENV_VERSION=host.python)
    print(f"Building Horovod for Python {host.python} and torch {host.torch}, which is several GB the first time.")
    _run(python, "-m", "pip", "install", "--quiet", f"torch=={host.torch}", *BUILD_NEEDS.split())
    _run(python, "-c", BUILD, answer, PYTHONPATH=str(PROJECT), HOROVOD_BUILD_CUDA_CC_LIST=host.gpu)
    return Path(answer.read_text())


def _run(*command: str | Path, **variables: str) -> None:
    try:
        subprocess.run(command, env=os.environ | variables, check=True)
    except FileNotFoundError:
        raise UserError(f"{command[0]} is not on PATH") from None
    except subprocess.CalledProcessError:
        raise UserError(f"{command[0]} failed, for the reason above") from None
