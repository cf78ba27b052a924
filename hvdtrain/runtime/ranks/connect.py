"""From a launched process to a connected world: environment, Horovod, and the check that all ranks came."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hvdtrain.errors import UserError
from hvdtrain.runtime.network.choice import Choice, choose
from hvdtrain.runtime.network.node import read_node
from hvdtrain.runtime.network.site import read_site
from hvdtrain.runtime.options import RuntimeOptions
from hvdtrain.runtime.ranks import script_variables
from hvdtrain.runtime.ranks.horovod_build import import_horovod, require_security_patches
from hvdtrain.runtime.ranks.launcher import Launch
from hvdtrain.runtime.ranks.rendezvous import meeting
from hvdtrain.runtime.ranks.resources import raise_soft_limits
from hvdtrain.runtime.ranks.secret import SHARING_ADVICE, Secret, SecretFile
from hvdtrain.runtime.supervision.heartbeat import Heartbeat, Phase

if TYPE_CHECKING:
    from hvdtrain.runtime.ranks.world import World

SHUTDOWN_SECONDS = 10


def has_verbs() -> bool:
    try:
        ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return False
    return True


def choose_network(options: RuntimeOptions, launch: Launch) -> Choice:
    """With the variables that MPI and NCCL need for it, wherever nobody else has set them."""
    node = read_node()
    choice = choose(node, read_site(), options.interface, launch.on_one_node, bool(node.ports) and has_verbs())
    of_node = _shared_memory_of_slurm_node() if launch.uses_mpi else {}
    unset = {name: value for name, value in of_node.items() if name not in os.environ}
    return replace(choice, variables=choice.variables | unset)


def prepare_environment(options: RuntimeOptions, launch: Launch) -> Choice:
    """Sets what MPI, NCCL, Horovod and torch read when they start, wherever nobody else has."""
    raise_soft_limits()
    script_variables.take_back()
    choice = choose_network(options, launch)
    os.environ.update(choice.variables)
    defaults = {
        "HOROVOD_FUSION_THRESHOLD": 0,  # the buckets are fused already, and in a fixed order
        "HOROVOD_IDLE_MS": 100,  # its thread sleeps until it has work; see horovod_patches/
        "HOROVOD_CYCLE_TIME": 0.05,  # in ms: with work pending, it goes straight back to wait for the other ranks
        # The watchdog knows more than these timers, so it must be the first to run out.
        "HOROVOD_STALL_CHECK_DISABLE": 1,
        "HOROVOD_GLOO_TIMEOUT_SECONDS": int(max(options.stall_timeout, options.start_timeout)) + 60,
        # A failed peer makes every rank log an error; the one that matters is reported by the watchdog.
        "HOROVOD_LOG_LEVEL": "fatal",
        "THP_MEM_ALLOC_ENABLE": 1,  # huge pages for large CPU tensors
    }
    if options.profile:
        defaults["HOROVOD_TIMELINE"] = "DYNAMIC"
    if options.deterministic:
        os.environ["HOROVOD_FUSION_THRESHOLD"] = "0"  # which tensors fuse depends on timing, and reorders the sums
        defaults |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NCCL_ALGO": "Ring", "NCCL_PROTO": "Simple"}
    for name, value in defaults.items():
        os.environ.setdefault(name, str(value))
    return choice


def _shared_memory_of_slurm_node() -> dict[str, str]:
    """Open MPI names its segments after the host, so two Slurm nodes on one host would overwrite each other's."""
    node = os.environ.get("SLURMD_NODENAME", "")
    if node.partition(".")[0] in ("", os.uname().nodename.partition(".")[0]):
        return {}
    folder = Path("/dev/shm", f"hvdtrain-{os.getuid()}-{node}")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError:
        return {}
    return {f"OMPI_MCA_btl_{name}_backing_directory": str(folder) for name in ("vader", "sm")}


def horovod_is_running() -> bool:
    hvd = sys.modules.get("horovod.torch")
    return bool(hvd and hasattr(hvd, "is_initialized") and hvd.is_initialized())


def is_horovod_error(error: BaseException) -> bool:
    """Whether a collective failed. It imports nothing, since a lone process may have no Horovod."""
    exceptions = sys.modules.get("horovod.common.exceptions")
    return exceptions is not None and isinstance(error, exceptions.HorovodInternalError)


def disconnect(on_delay: Callable[[], object]) -> None:
    """For a process that is about to end. Horovod waits for all other ranks, which may never come."""
    if horovod_is_running():
        threading.Timer(SHUTDOWN_SECONDS, on_delay).start()
        sys.modules["horovod.torch"].shutdown()


def connect(launch: Launch, choice: Choice, heartbeat: Heartbeat, shared_folder: Path) -> "World":
    """After this, the process must not fork."""
    from hvdtrain.runtime.ranks.world import World

    if launch.size == 1:
        return World(heartbeat)
    hvd = import_horovod()
    if not (launch.uses_mpi and hvd.mpi_built()):
        require_security_patches()
    assert choice.interface.address is not None
    heartbeat.beat()
    with heartbeat.doing(Phase.CONNECTING), ExitStack() as cleanup:
        secret_file = cleanup.enter_context(closing(SecretFile(shared_folder)))
        secret = None
        if launch.needs_rendezvous(hvd.mpi_built()) and not hvd.is_initialized():
            met = cleanup.enter_context(meeting(launch, str(choice.interface.address.ip), secret_file))
            os.environ.update(met.horovod_variables())
            secret = met.store.secret
        with heartbeat.collective():
            hvd.init()
        if hvd.size() != launch.size:
            raise UserError(
                f"{launch.name} started {launch.size} ranks, but MPI joined {hvd.size()}, so each would train alone. "
                "Use the mpirun of the Open MPI that Horovod was built with, or `srun --mpi=none`, which needs no MPI."
            )
        world = World(heartbeat, hvd, secret or _share_secret(World(heartbeat, hvd), secret_file))
        world.barrier("connected")
    if world.is_root:
        with suppress(OSError):
            shared_folder.rmdir()
    return world


def _share_secret(world: "World", secret_file: SecretFile) -> Secret:
    """For ranks that have met without our rendezvous. Their connections are not authenticated, so none carries it."""
    if world.is_root:
        secret_file.write(Secret())
    world.barrier("secret.written")
    found = secret_file.read()
    any_lacks_it, rank = world.largest(found is None, "secret.read")
    if any_lacks_it or found is None:
        raise UserError(f"Rank {rank} cannot read {secret_file.path}, the secret of this launch. {SHARING_ADVICE}")
    return found[0]
