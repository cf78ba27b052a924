"""The job as mpi4py sees it, for the doctor. Training does not need it."""

import re
from pathlib import Path
from typing import Any

from hvdtrain.runtime.ranks.checks import Finding
from hvdtrain.runtime.ranks.world import World

_WITHOUT_MPI = (
    "MPI is not in use: the ranks meet by Gloo. NCCL is as fast either way, "
    "but CPU ranks of one node sum by TCP, where MPI would use shared memory."
)


def mpi_communicator(world: World) -> tuple[Any, Finding]:
    """None unless it shares Horovod's MPI. Under Gloo, mpi4py would start an MPI of its own, so it is left alone."""
    if not world.uses_mpi:
        return None, Finding("ok", "mpi", _WITHOUT_MPI if world.size > 1 else "MPI is not in use.")
    fix = "Run: pip install --force-reinstall --no-binary mpi4py mpi4py"
    try:
        import mpi4py

        mpi4py.rc.initialize = mpi4py.rc.finalize = False
        from mpi4py import MPI
    except ModuleNotFoundError:
        return None, Finding("ok", "mpi", "MPI is in use. To check it more closely, run: pip install mpi4py")
    except (ImportError, RuntimeError) as error:
        return None, Finding("warning", "mpi", f"mpi4py does not load: {error}. {fix}")
    loaded = sorted(set(re.findall(r"/\S*/libmpi(?:ch)?\.so\S*", Path("/proc/self/maps").read_text())))
    if len(loaded) > 1 or not MPI.Is_initialized() or MPI.COMM_WORLD.size != world.size:
        return None, Finding("error", "mpi", f"mpi4py and Horovod load different MPIs: {', '.join(loaded)}. {fix}")
    version = MPI.Get_library_version().split(",")[0].strip()
    return MPI.COMM_WORLD, Finding("ok", "mpi", f"mpi4py and Horovod both use {version} ({', '.join(loaded)}).")
