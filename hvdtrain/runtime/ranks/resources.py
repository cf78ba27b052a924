"""The cores and the memory that this process may really use."""

import os
import re
import resource
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from hvdtrain.files import read_kernel_file

GPU_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")


def has_gpu_driver() -> bool:
    return any(map(os.path.exists, GPU_DRIVER_FILES))


def cpu_quota(root: Path = Path("/")) -> float:
    """Cores' worth of time that the cgroup allows, as `docker --cpus` sets it."""
    quotas = [float("inf")]
    for folder in _cgroups("cpu", root):
        words = read_kernel_file(folder / "cpu.max").split()
        words = words or [read_kernel_file(folder / f"cpu.cfs_{part}_us") for part in ("quota", "period")]
        if words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas)


def count_physical_cores(cpus: Iterable[int], root: Path = Path("/")) -> int:
    folder = root / "sys/devices/system/cpu"
    return len({read_kernel_file(folder / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})


def node_memory(ranks: int, root: Path = Path("/")) -> list[tuple[str, int, int]]:
    """Each limit that the node's ranks share: its name, its size, and how much of it is unused."""
    system = psutil.virtual_memory()
    limits = [("free memory", system.total, system.available)]
    for folder in _cgroups("memory", root):
        for limit, usage in (("max", "current"), ("high", "current"), ("limit_in_bytes", "usage_in_bytes")):
            size = read_kernel_file(folder / f"memory.{limit}")
            if size.isdigit() and int(size) < system.total:
                stat = dict(line.split() for line in read_kernel_file(folder / "memory.stat").splitlines())
                cache = int(stat.get("total_inactive_file", stat.get("inactive_file", 0)))
                cache += int(stat.get("total_active_file", stat.get("active_file", 0)))
                # Libraries are file pages too, but a process cannot run without them.
                cache = max(0, cache - process_memory("RssFile"))
                # Cached names and inodes go back too. Version 1 counts them only with the rest of the kernel's memory.
                kernel = read_kernel_file(folder / "memory.kmem.usage_in_bytes")
                cache += int(stat.get("slab_reclaimable", kernel or 0))
                used = int(read_kernel_file(folder / f"memory.{usage}") or 0) - cache
                limits.append(("the cgroup", int(size), int(size) - used))
    if megabytes := _slurm_megabytes():
        limits.append(("Slurm's allocation", megabytes * 2**20, megabytes * 2**20 - ranks * process_memory("VmRSS")))
    return limits


def rlimit_room() -> int | None:
    """Address space left under `ulimit -d` and `ulimit -v`."""
    limits = {
        "VmData": resource.getrlimit(resource.RLIMIT_DATA)[0],
        "VmSize": resource.getrlimit(resource.RLIMIT_AS)[0],
    }
    rooms = [limit - process_memory(field) for field, limit in limits.items() if limit != resource.RLIM_INFINITY]
    return min(rooms, default=None)


def process_memory(field: str) -> int:
    """A line of /proc/self/status, such as VmRSS or VmHWM, in bytes."""
    match = re.search(rf"{field}:\s*(\d+)", read_kernel_file(Path("/proc/self/status")))
    return int(match[1]) * 1024 if match else 0


def forget_peak_memory() -> None:
    """VmHWM starts again from the present size."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def children_memory() -> int:
    """The bytes that all child processes use, with shared pages counted once."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):  # one may be ending
            total += child.memory_full_info().pss
    return total


def _slurm_megabytes() -> int:
    def number(name: str) -> int:
        return int(value) if (value := os.environ.get(name, "")).isdigit() else 0

    return number("SLURM_MEM_PER_NODE") or number("SLURM_MEM_PER_CPU") * number("SLURM_CPUS_ON_NODE")


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in either version; a limit may be on any of them."""
    for line in read_kernel_file(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (own, *own.parents))


def raise_soft_limits() -> None:
    """Slurm copies the login shell's soft limits into the job, and the hard ones are usually generous."""
    for kind, enough in ((resource.RLIMIT_MEMLOCK, resource.RLIM_INFINITY), (resource.RLIMIT_NOFILE, 65536)):
        soft, hard = resource.getrlimit(kind)
        ceiling = min({hard, enough} - {resource.RLIM_INFINITY}, default=resource.RLIM_INFINITY)
        if soft != resource.RLIM_INFINITY and (ceiling == resource.RLIM_INFINITY or ceiling > soft):
            resource.setrlimit(kind, (ceiling, hard))
