"""The cheap checks, which run at every start and in the doctor."""

import os
import resource
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace

from hvdtrain.cluster.launcher import Launch
from hvdtrain.cluster.layout import Layout
from hvdtrain.cluster.network import Choice
from hvdtrain.cluster.world import World
from hvdtrain.config import Config
from hvdtrain.config.values import format_bytes


@dataclass(frozen=True)
class Finding:
    level: str  # ok, warning or error
    topic: str
    message: str  # a problem's includes its fix
    hosts: tuple[str, ...] = ()  # empty where it holds for all

    def __str__(self) -> str:
        more = f" and {len(self.hosts) - 4} more" if len(self.hosts) > 4 else ""
        return f"on {', '.join(self.hosts[:4])}{more}: {self.message}" if self.hosts else self.message


def merge(world: World, layout: Layout, own: list[Finding], name: str) -> list[Finding]:
    """All ranks' findings, each once."""
    hosts: dict[Finding, dict[str, None]] = {}
    for member, findings in zip(layout.members, world.gather(own, name), strict=True):
        for finding in findings:
            hosts.setdefault(finding, {})[member.host] = None
    everywhere = len({member.host for member in layout.members})
    return [replace(each, hosts=tuple(where)) if len(where) < everywhere else each for each, where in hosts.items()]


def problems(config: Config, launch: Launch, layout: Layout, choice: Choice) -> Iterator[Finding]:
    on_gpu, several = layout.device.type == "cuda", len(layout.members) > 1
    for warning in choice.warnings if several else []:
        yield Finding("warning", "network", warning)
    if choice.transport == "TCP" and (config.require_infiniband or (choice.why_tcp and layout.spans_nodes and on_gpu)):
        why = choice.why_tcp or "this node has no InfiniBand or RoCE adapter. Ask for nodes that do"
        level = "error" if config.require_infiniband else "warning"
        yield Finding(level, "infiniband", f"NCCL would fall back to TCP between nodes: {why}.")
    tasks = os.environ.get("SLURM_NTASKS", "1")
    if launch.name == "python" and tasks != "1":
        yield Finding(
            "warning", "launcher", f"Slurm allocated {tasks} tasks, but this is one process. Start it with srun."
        )
    if on_gpu and layout.ranks_on_my_gpu > 1:
        fix = "Start one rank for each GPU, and ask Slurm for --gpus-per-node"
        yield Finding("warning", "gpu", f"Ranks share a GPU, so gradients go through host memory, not NCCL. {fix}.")
    elif (
        on_gpu and several and layout.wire.type == "cpu" and len({m.gpu for m in layout.members}) == len(layout.members)
    ):
        fix = "Load a CUDA toolkit, and run: hvdtrain install-horovod --nccl"
        yield Finding("warning", "gpu", f"Horovod was built without NCCL, so gradients go through host memory. {fix}")
    if not on_gpu and config.device == "auto" and os.path.exists("/dev/nvidiactl"):
        fix = "Check that the driver is new enough for torch's CUDA, and CUDA_VISIBLE_DEVICES; or pass --device cpu"
        yield Finding("warning", "gpu", f"This node has an NVIDIA driver, but torch sees no GPU. {fix}.")
    used = {core for rank in layout.neighbours for core in layout.members[rank].cores}
    if len(layout.me.cores) == 1 and len(used) < (os.cpu_count() or 1):
        fix = "Pass --bind-to none to mpirun, or --cpus-per-task to srun"
        yield Finding("warning", "cores", f"A rank is bound to one core, which its loader must share. {fix}.")
    yield from limits(on_gpu and several, choice.transport != "TCP" and layout.spans_nodes, len(layout.members))


def limits(uses_nccl: bool, uses_rdma: bool, ranks: int) -> Iterator[Finding]:
    memlock = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if uses_rdma and memlock != resource.RLIM_INFINITY:
        fix = "Run `ulimit -l unlimited` before sbatch, or give Docker --ulimit memlock=-1"
        yield Finding(
            "warning", "memlock", f"Locked memory is limited to {memlock // 1024} KiB; RDMA needs more. {fix}."
        )
    files, needed = resource.getrlimit(resource.RLIMIT_NOFILE)[0], 512 + 3 * ranks
    if files < needed:
        yield Finding("warning", "open files", f"Only {files} files may be open. Run `ulimit -n {needed * 2}` first.")
    shm = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    if uses_nccl and shm < 2**30:
        fix = "Give Docker --shm-size=1g or --ipc=host"
        yield Finding("warning", "/dev/shm", f"/dev/shm has {format_bytes(shm)} free, which NCCL may outgrow. {fix}.")
