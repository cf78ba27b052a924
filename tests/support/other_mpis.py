"""Open MPI 5 and MPICH, which `./run test` installs beside the system's Open MPI."""

import os
import sys
from pathlib import Path

import pytest


def path_with(name):
    """A PATH on which that MPI comes before the system's, as after `module load`. Skips the test without it."""
    programs = Path(sys.prefix, "mpi", name, "bin")
    if not (programs / "mpiexec").exists():
        pytest.skip(f"needs {name}, which ./run test installs with micromamba")
    return os.pathsep.join([str(Path(sys.executable).parent), str(programs), os.environ["PATH"]])
