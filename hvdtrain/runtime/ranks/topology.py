"""Where each rank runs, and the fraction of its node that follows from that."""

import os
import socket
from collections import Counter
from dataclasses import dataclass
from enum import StrEnum

import torch

from hvdtrain.runtime.network.choice import Choice
from hvdtrain.runtime.ranks import gpu_faults, resources
from hvdtrain.runtime.ranks.world import World
from hvdtrain.runtime.text import keep_lines


class Backend(StrEnum):
    NONE = "none"
    NCCL = "NCCL"
    MPI = "MPI"
    GLOO = "Gloo"


@dataclass(frozen=True)
class Member:
    host: str
    pid: int
    pid_namespace: str
    cores: tuple[int, ...]
    device: str
    gpu: str  # its UUID, or empty
    interface: str
    transport: str


@dataclass(frozen=True)
class Topology:
    members: list[Member]
    rank: int
    backend: Backend

    @property
    def me(self) -> Member:
        return self.members[self.rank]

    @property
    def device(self) -> torch.device:
        return torch.device(self.me.device)

    @property
    def hosts(self) -> list[str]:
        return [member.host for member in self.members]

    @property
    def neighbours(self) -> list[int]:
        """The ranks of this node, this one included."""
        return [rank for rank, member in enumerate(self.members) if member.host == self.me.host]

    @property
    def spans_nodes(self) -> bool:
        return len(self.neighbours) < len(self.members)

    @property
    def ranks_on_my_gpu(self) -> int:
        return sum(member.gpu == self.me.gpu for member in self.members)

    @property
    def uses_nccl(self) -> bool:
        return self.backend == Backend.NCCL

    @property
    def wire(self) -> torch.device:
        """Where a tensor must be for the ranks to exchange it."""
        return self.device if self.uses_nccl else torch.device("cpu")

    @property
    def cores(self) -> int:
        """How many cores this rank has, where a core that several ranks may run on is divided among them."""
        users = Counter(core for rank in self.neighbours for core in self.members[rank].cores)
        by_affinity = sum(1 / users[core] for core in self.me.cores)
        by_quota = resources.cpu_quota() / len(self.neighbours)
        return max(1, int(min(by_affinity, by_quota) + 1e-6))

    @property
    def is_crowded(self) -> bool:
        return len(self.neighbours) > len({core for rank in self.neighbours for core in self.members[rank].cores})

    def table(self) -> str:
        from tabulate import tabulate

        rows = [("rank", "host", "pid", "device", "cores", "interface", "backend")]
        for rank, member in enumerate(self.members):
            cores = _spans(member.cores)
            rows.append((str(rank), member.host, str(member.pid), member.device, cores, member.interface, self.backend))
        return keep_lines(tabulate(rows, tablefmt="plain", disable_numparse=True))


def pick_device(wanted: str, local_rank: int, visible_gpus: int) -> torch.device:
    """With one GPU bound to each task, or more ranks than GPUs, the index wraps round."""
    if wanted == "cpu" or not visible_gpus:
        return torch.device("cpu")
    return torch.device("cuda", local_rank % visible_gpus)


def why_no_gpu() -> str:
    """In torch's words, which it keeps back until it is made to start CUDA, and with the fix."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built for CPUs only. Install one built for CUDA"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        words = " ".join(str(error).split()).partition(" Please ")[0].rstrip(".")
    else:
        words = "no device is visible"
    checks = "Check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows that version of CUDA or a later one"
    return f'torch {torch.__version__}, built for CUDA {torch.version.cuda}, says "{words}". {checks}'


def describe_backend(members: list[Member], host_library: Backend, has_nccl: bool) -> Backend:
    gpus = [member.gpu for member in members if member.gpu]
    if len(members) == 1:
        return Backend.NONE
    # NCCL refuses two ranks on one GPU, so then gradients go through host memory.
    if has_nccl and len(set(gpus)) == len(members):
        return Backend.NCCL
    return host_library


def survey(world: World, wanted_device: str, choice: Choice) -> Topology:
    # Horovod's own local rank is 0 everywhere when each rank has a container to itself.
    host = socket.gethostname()
    hosts = world.gather(host, "hosts")
    local_rank = hosts[: world.rank].count(host)
    visible = torch.cuda.device_count() if wanted_device != "cpu" and torch.cuda.is_available() else 0
    device = pick_device(wanted_device, local_rank, visible)
    gpu, problem = _open_gpu(device) if device.type == "cuda" else ("", "")
    me = Member(
        host=host,
        pid=os.getpid(),
        pid_namespace=os.readlink("/proc/self/ns/pid"),
        cores=tuple(sorted(os.sched_getaffinity(0))),
        device=str(device),
        gpu=gpu,
        interface=str(choice.interface),
        transport=choice.transport,
    )
    members = world.gather(me, "members")
    if wanted_device == "cuda" or any(member.device != "cpu" for member in members):
        if device.type == "cpu":
            problem = f"torch sees no GPU: {why_no_gpu()}. Under Slurm, ask for --gpus-per-node."
        gpu_faults.raise_for(world.gather(problem, "gpu.problems"), hosts)
    library = Backend.MPI if world.uses_mpi else Backend.GLOO
    return Topology(members, world.rank, describe_backend(members, library, world.has_nccl))


def _open_gpu(device: torch.device) -> tuple[str, str]:
    """Its UUID, or else what is wrong with it."""
    try:
        torch.cuda.set_device(device)
        return str(torch.cuda.get_device_properties(device).uuid), ""
    except RuntimeError as error:
        return "", f"{device} cannot be used: {str(error).splitlines()[0].rstrip('.')}."


def _spans(numbers: tuple[int, ...]) -> str:
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return ",".join(f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends, strict=True))
