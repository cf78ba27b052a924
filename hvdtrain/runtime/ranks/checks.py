"""The cheap checks, which run at every attempt and in the doctor."""

import os
import resource
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch

from hvdtrain.errors import HostFault, JobError
from hvdtrain.runtime.console import format_bytes
from hvdtrain.runtime.network import nccl_log
from hvdtrain.runtime.network.choice import Choice
from hvdtrain.runtime.network.nccl_log import Transport
from hvdtrain.runtime.options import RuntimeOptions
from hvdtrain.runtime.ranks import gpu_faults, resources
from hvdtrain.runtime.ranks.grants import granted_gpus
from hvdtrain.runtime.ranks.horovod_build import INSTALL, outdated_patches
from hvdtrain.runtime.ranks.launcher import Launch
from hvdtrain.runtime.ranks.topology import Topology, why_no_gpu
from hvdtrain.runtime.ranks.world import World

CORES_TO_FEED_A_GPU = 14  # as in the Slurm templates


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "error"]
    topic: str  # a heading, and nothing more
    message: str  # a problem's includes its fix
    hosts: tuple[str, ...] = ()  # empty where it holds for all

    def __str__(self) -> str:
        if not self.hosts:
            return self.message
        more = f" and {len(self.hosts) - 4} more" if len(self.hosts) > 4 else ""
        return f"on {', '.join(self.hosts[:4])}{more}: {self.message}"


class LowLimit(Finding):
    """A system limit that is too low, such as that on open files."""


class GpuTrouble(Finding):
    """An error that names hosts is their fault, and one that names none is the set-up's."""


def merge(world: World, topology: Topology, local: list[Finding], name: str) -> list[Finding]:
    """All ranks' findings, each once."""
    ranks: defaultdict[Finding, dict[int, None]] = defaultdict(dict)
    for rank, findings in enumerate(world.gather(local, name)):
        for finding in findings:
            ranks[finding][rank] = None
    return [replace(finding, hosts=_where(finding, list(ranks[finding]), topology.hosts)) for finding in ranks]


def _where(finding: Finding, ranks: list[int], hosts: list[str]) -> tuple[str, ...]:
    if isinstance(finding, GpuTrouble):
        return gpu_faults.hosts_at_fault(ranks, hosts)
    named = tuple(dict.fromkeys(hosts[rank] for rank in ranks))
    return named if len(named) < len(set(hosts)) else ()


def announce(findings: list[Finding], say: Callable[[str], None]) -> None:
    """Every rank must bring the same findings, since an error ends the job."""
    for finding in findings:  # a host's fault comes first, since it may be the cause of the other errors
        if isinstance(finding, GpuTrouble) and finding.hosts:
            raise HostFault(finding.message, finding.hosts)
    for finding in sorted(findings, key=lambda finding: finding.level == "error"):
        if finding.level == "error":
            raise JobError(str(finding))
        say(f"WARNING: {finding}" if finding.level == "warning" else str(finding))


def problems(options: RuntimeOptions, launch: Launch, topology: Topology, choice: Choice) -> Iterator[Finding]:
    on_gpu = topology.device.type == "cuda"
    several = len(topology.members) > 1
    if several:
        for warning in choice.warnings:
            yield Finding("warning", "network", warning)
        yield from outdated_horovod(topology.uses_nccl)
    # Where NCCL runs, it is asked instead: see `fabric`.
    if options.require_infiniband and not choice.uses_rdma and not topology.uses_nccl:
        yield Finding("error", "infiniband", f"NCCL would fall back to TCP between nodes: {_why_tcp(choice)}.")
    tasks = os.environ.get("SLURM_NTASKS", "1")
    if not launch.meeting and tasks != "1":
        message = f"Slurm allocated {tasks} tasks, but this is one process. Start it with srun."
        yield Finding("warning", "launcher", message)
    if on_gpu:
        yield from host_memory(options, topology)
    else:
        yield from idle_gpus(options)
    yield from binding(topology)
    yield from limits(on_gpu and several, choice.uses_rdma and topology.spans_nodes, len(topology.members))


def outdated_horovod(uses_nccl: bool) -> Iterator[Finding]:
    """Under NCCL the patches decide whether a survivor can save. Those for security are checked on connecting."""
    if outdated := outdated_patches():
        message = f"Horovod was built without this release's patches ({', '.join(outdated)}). {INSTALL}"
        yield Finding("error" if uses_nccl else "warning", "horovod", message)


def idle_gpus(options: RuntimeOptions) -> Iterator[Finding]:
    """For a rank that is about to work on CPUs."""
    if options.device == "cpu":
        return
    if grant := granted_gpus():
        message = f"This job was granted GPUs ({grant}), but cannot use them: {why_no_gpu()}."
        yield GpuTrouble("error", "gpu", f"{message} To run on CPUs, pass --device cpu.")
    elif os.path.exists("/dev/nvidiactl"):
        message = f"This node has an NVIDIA driver, but the job will run on CPUs: {why_no_gpu()}."
        yield Finding("warning", "gpu", f"{message} Or pass --device cpu.")


def host_memory(options: RuntimeOptions, topology: Topology) -> Iterator[Finding]:
    """For ranks on GPUs. Outside Slurm, more ranks than GPUs is what the user typed."""
    if topology.uses_nccl or len(topology.members) == 1:
        return
    if len({member.gpu for member in topology.members}) < len(topology.members):
        cause = "Ranks share a GPU"
        fix = "Start one rank for each GPU, and ask Slurm for --gpus-per-node"
        allowed = options.host_allreduce or "SLURM_JOB_ID" not in os.environ
    else:
        cause = "Horovod was built without NCCL"
        fix = "Load a CUDA toolkit, and run `hvdtrain install-horovod --nccl`"
        allowed = options.host_allreduce
    message = f"{cause}, so gradients go through host memory, not NCCL. {fix}."
    if options.require_infiniband and topology.spans_nodes:
        yield Finding("error", "gpu", f"{message} That means TCP between nodes, which --require-infiniband forbids.")
    elif allowed:
        yield Finding("warning", "gpu", message)
    else:
        kind = GpuTrouble if _has_lost_gpus(topology) else Finding
        yield kind("error", "gpu", f"{message} To accept the slower sums, pass --host-allreduce.")


def _has_lost_gpus(topology: Topology) -> bool:
    """Whether this host has fewer GPUs than ranks, although Slurm granted it enough."""
    ranks = len(topology.neighbours)
    gpus = len({topology.members[rank].gpu for rank in topology.neighbours})
    granted = os.environ.get("SLURM_GPUS_ON_NODE", "")
    return gpus < ranks and not (granted.isdecimal() and int(granted) < ranks)


def binding(topology: Topology, root: Path = Path("/")) -> Iterator[Finding]:
    """A core with all its hardware threads is still one core."""
    cpus = topology.me.cores
    cores = resources.count_physical_cores(cpus, root)
    used = {cpu for rank in topology.neighbours for cpu in topology.members[rank].cores}
    if cores == 1 and len(used) < (os.cpu_count() or 1):
        fix = "Pass --bind-to none to mpirun, or --cpus-per-task to srun"
        yield Finding("warning", "cores", f"A rank is bound to one core, which its loader must share. {fix}.")
    elif topology.device.type == "cuda" and "SLURM_JOB_ID" in os.environ:
        physical_cores = topology.cores * cores // len(cpus)
        if physical_cores < min(topology.cores, CORES_TO_FEED_A_GPU):
            message = f"A rank's {topology.cores} CPUs are the hardware threads of only {physical_cores} cores"
            fix = "Give sbatch --hint=nomultithread, or twice the --cpus-per-task"
            yield Finding("warning", "cores", f"{message}, which may not keep its GPU fed. {fix}.")


def fabric(options: RuntimeOptions, world: World, topology: Topology, choice: Choice) -> list[Finding]:
    """What NCCL really chose, the same on every rank. It connects at its first sum."""
    if not topology.uses_nccl:
        return []
    log = nccl_log.of_this_process()
    with world.heartbeat.collective():
        world.sum(torch.ones(1, device=topology.wire), "fabric").item()
    local = [Finding("warning", "nccl", f"NCCL said: {warning}") for warning in log.warnings()[:3]]
    transports = world.gather(log.transport, "transports")
    between_nodes = any(each.adapters for each in transports)
    local += judge_transport(log.transport, choice, options.require_infiniband, between_nodes)
    findings = []
    if paths := describe_paths(transports, topology.hosts):
        findings.append(Finding("ok", "nccl", paths))
    return findings + merge(world, topology, local, "fabric.findings")


def judge_transport(transport: Transport, choice: Choice, required: bool, between_nodes: bool) -> Iterator[Finding]:
    if required and not transport.network:
        fix = "Unset NCCL_DEBUG=TRACE, or add INIT to NCCL_DEBUG_SUBSYS"
        yield Finding("error", "infiniband", f"NCCL's log names no network, so TCP cannot be ruled out. {fix}.")
    has_fabric = choice.uses_rdma or choice.why_tcp
    if transport.fabric == nccl_log.TCP and (required or (between_nodes and has_fabric)):
        message = f"NCCL fell back to TCP between nodes: {_why_tcp(choice)}."
        yield Finding("error" if required else "warning", "infiniband", message)


def describe_paths(transports: list[Transport], hosts: list[str]) -> str:
    paths = []
    local = sorted({path for each in transports for path in each.local_paths})
    if local:
        paths.append(f"by {' and '.join(local).replace('SHM', 'shared memory')} within a node")
    linked = [each for each in transports if each.adapters]
    if linked:
        adapters: defaultdict[str, set[int]] = defaultdict(set)
        for host, transport in zip(hosts, transports, strict=True):
            adapters[host] |= transport.adapters
        fabrics = " and ".join(sorted({each.fabric for each in linked}))
        direct = "with" if all(each.gpu_direct for each in linked) else "without"
        fewest = min(map(len, adapters.values()))
        paths.append(f"by {fabrics} between nodes (adapters per node: {fewest}, {direct} GPUDirect RDMA)")
    return f"NCCL connected {', and '.join(paths)}." if paths else ""


def _why_tcp(choice: Choice) -> str:
    if choice.uses_rdma:
        return f"it could not use {choice.transport}. Run again with NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,NET"
    return choice.why_tcp or "this node has no InfiniBand or RoCE adapter. Ask for nodes that do"


def limits(uses_nccl: bool, uses_rdma: bool, ranks: int) -> Iterator[Finding]:
    memlock = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if uses_rdma and memlock != resource.RLIM_INFINITY:
        fix = "Run `ulimit -l unlimited` before sbatch, or give Docker --ulimit memlock=-1"
        kib = memlock // 1024
        yield LowLimit("warning", "memlock", f"Locked memory is limited to {kib} KiB; RDMA needs more. {fix}.")
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    needed = 512 + 3 * ranks
    if files < needed:
        yield LowLimit("warning", "open files", f"Only {files} files may be open. Run `ulimit -n {needed * 2}` first.")
    shm = shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else 0
    if uses_nccl and shm < 2**30:
        fix = "Give Docker --shm-size=1g or --ipc=host"
        yield LowLimit("warning", "/dev/shm", f"/dev/shm holds {format_bytes(shm)}, which NCCL may outgrow. {fix}.")
