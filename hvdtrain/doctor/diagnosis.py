"""The doctor's examination: software, differences between nodes, the job's files, and the network's speed."""

import importlib.metadata
import os
import platform
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from hvdtrain.config import Config
from hvdtrain.data import datasets, shared_index
from hvdtrain.data.index import Index
from hvdtrain.data.loading.decoding import JPEG_DECODER, Picture, UnreadableImage
from hvdtrain.data.tools import report
from hvdtrain.doctor import links
from hvdtrain.errors import JobError, UserError, unwritable_run_dir
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.network.choice import choose
from hvdtrain.runtime.network.node import read_node
from hvdtrain.runtime.options import runs_folder
from hvdtrain.runtime.ranks import checks
from hvdtrain.runtime.ranks.checks import Finding
from hvdtrain.runtime.ranks.connect import has_verbs
from hvdtrain.runtime.ranks.horovod_build import horovod_libraries
from hvdtrain.runtime.ranks.mpi import mpi_communicator

RESNET50_GRADIENT_BYTES = 102e6
SAMPLED_IMAGES = 8
SLOW_PAIR_FACTOR = 2


def diagnose(job: Job, config: Config, whole_data: bool) -> tuple[list[Finding], dict[str, Any]]:
    world = job.world
    topology = job.topology
    communicator, mpi = mpi_communicator(world)
    local = [*_software(topology.uses_nccl), mpi, *_network(job, config)]
    local += checks.problems(job.options, job.launch, topology, job.network)
    local += [_run_folder(config.run_dir or runs_folder()), *_data(job, config, whole_data)]
    findings = checks.merge(world, topology, local, "findings") + list(_differences(job))
    if not any(isinstance(finding, checks.LowLimit) for finding in findings):
        findings.append(Finding("ok", "limits", "Locked memory, open files and /dev/shm suffice."))
    if world.size == 1:
        return [*findings, Finding("ok", "speed", "To measure the network, run: hvdtrain launch doctor")], {}
    usable = all(world.gather(communicator is not None, "mpi4py"))
    allreduce = links.measure_allreduce(world, topology)
    pairs = links.measure_pairs(world, topology, communicator if usable else None)
    findings += checks.fabric(job.options, world, topology, job.network)
    measured = {"allreduce": allreduce | {"backend": topology.backend}, "pairs": pairs}
    return findings + list(_speed(topology.backend, allreduce, pairs)), measured


def _software(uses_nccl: bool) -> Iterator[Finding]:
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    yield Finding("ok", "versions", f"{versions}, torchvision {importlib.metadata.version('torchvision')}.")
    if JPEG_DECODER == "Pillow":
        yield Finding("warning", "jpeg", "Pillow decodes JPEGs, which takes more cores. Run: pip install simplejpeg")
    else:
        yield Finding("ok", "jpeg", f"{JPEG_DECODER} decodes JPEGs.")
    try:
        libraries = horovod_libraries()
    except UserError as error:
        yield Finding("error", "horovod", str(error))
        return
    message = f"Horovod {importlib.metadata.version('horovod')}, built with {', '.join(libraries)}."
    if torch.cuda.is_available() and "NCCL" not in libraries:
        yield Finding("warning", "horovod", f"{message} Load a CUDA toolkit, and run: hvdtrain install-horovod --nccl")
    else:
        yield Finding("ok", "horovod", message)
    yield from checks.outdated_horovod(uses_nccl)


def _network(job: Job, config: Config) -> Iterator[Finding]:
    """What a job across nodes would use, even if this one has a single node."""
    choice = job.network
    if job.launch.on_one_node:
        choice = choose(read_node(), choice.site, config.interface, False, has_verbs())
        for warning in choice.warnings:
            yield Finding("warning", "network", warning)
        if choice.why_tcp:
            yield Finding("warning", "network", f"NCCL would fall back to TCP: {choice.why_tcp}.")
        yield from checks.limits(job.topology.device.type == "cuda", choice.uses_rdma, job.world.size)
    elif choice.why_tcp:
        yield Finding("warning", "infiniband", f"NCCL would fall back to TCP between nodes: {choice.why_tcp}.")
    ports = os.environ.get("NCCL_IB_HCA")
    verbs = f"libibverbs {'loads' if has_verbs() else 'is absent'}"
    transport = choice.transport
    if ports and choice.uses_rdma:
        transport += f" ({ports})"
    paths = f"{choice.interface.name} for MPI and Gloo, {transport} for NCCL"
    yield Finding("ok", "network", f"Between nodes: {paths}; {verbs}.")


def _run_folder(folder: Path) -> Finding:
    existing = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        return Finding("error", "run folder", str(unwritable_run_dir(existing, error)))
    return Finding("ok", "run folder", f"{folder} is writable.")


def _data(job: Job, config: Config, whole: bool) -> list[Finding]:
    if not (config.data_dir or config.train_dir or config.val_dir):
        return [Finding("error" if whole else "ok", "data", "No data was named. Pass --data-dir to check it.")]
    world = job.world
    try:
        world.on_root(lambda: datasets.check_paths(config, may_lack_training=True), "paths")
        index = shared_index.open_index(job, config)
    except JobError as error:
        return [Finding("error", "data", str(error))]
    count = len(index.labels)
    if whole:
        rows = range(world.rank, count, world.size)
        checked = count
        allowed = config.max_skipped_share * checked
    else:
        rows = range(0, count, max(1, count // SAMPLED_IMAGES))
        checked = len(rows)
        allowed = max(config.max_skipped_share, 0.5) * checked
    unreadable: list[str] = []
    with ThreadPoolExecutor(job.topology.cores) as pool:
        for first in range(0, len(rows), 256):
            unreadable += filter(None, pool.map(lambda row: _problem(index, row), rows[first : first + 256]))
            job.heartbeat.beat()
            job.console.busy(f"Checking the data: {first / len(rows):.0%}")
    of_each_rank = world.gather(unreadable, "unreadable")
    unreadable = list(dict.fromkeys(each for found in of_each_rank for each in found))
    counts = f"{len(index.train_rows):,} + {len(index.val_rows):,} images in {len(index.classes)} classes"
    fix = " Fix or remove them." if unreadable else ""
    verdict = f"Of {checked:,} checked, {len(unreadable)} are unreadable.{fix}"
    overall = Finding("error" if len(unreadable) > allowed else "ok", "data", f"{counts}. {verdict}")
    warnings = [line.removeprefix("WARNING: ") for line in report.short_form(index) if line.startswith("WARNING: ")]
    findings = [overall]
    findings += [Finding("warning", "data", warning) for warning in warnings]
    findings += [Finding("warning", "image", problem) for problem in unreadable]
    return findings


def _problem(index: Index, row: int) -> str | None:
    try:
        Picture(index.load(row)[0]).exact()
    except (UnreadableImage, OSError) as error:
        return f"{index.name(row)}: {error}"
    return None


def _differences(job: Job) -> Iterator[Finding]:
    topology = job.topology
    facts = {
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "the processor": torch.backends.cpu.get_cpu_capability(),
        "the GPU": torch.cuda.get_device_name(topology.device) if topology.device.type == "cuda" else "none",
        "the number of ranks": len(topology.neighbours),
        "the cores of a rank": topology.cores,
        "NCCL's transport": job.network.transport,
    }
    everyone = job.world.gather(facts, "facts")
    for name in facts:
        examples = {each[name]: member.host for each, member in zip(everyone, topology.members, strict=True)}
        if len(examples) > 1:
            listing = ", ".join(f"{value} on {host}" for value, host in examples.items())
            fix = "Ask for nodes of one kind, with sbatch --constraint."
            yield Finding("warning", "nodes", f"Nodes differ in {name}: {listing}. {fix}")


def _speed(backend: str, allreduce: dict[str, float], pairs: list[dict[str, Any]]) -> Iterator[Finding]:
    throughput = allreduce["gigabytes_per_second"]
    speed = f"Allreduce by {backend}: {allreduce['latency_ms']:.2f} ms at least, and {throughput:.2f} GB/s"
    milliseconds = RESNET50_GRADIENT_BYTES / throughput / 1e6
    yield Finding("ok", "speed", f"{speed}; ResNet-50's gradients take {milliseconds:.0f} ms a step.")
    if pairs:
        slowest = pairs[0]
        median = pairs[len(pairs) // 2]["gigabytes_per_second"]
        lags = slowest["gigabytes_per_second"] * SLOW_PAIR_FACTOR < median
        message = "The slowest pair of hosts is {from} to {to}: {gigabytes_per_second:.2f} GB/s".format(**slowest)
        fix = " Try sbatch --exclude." if lags else ""
        yield Finding("warning" if lags else "ok", "links", f"{message} (median {median:.2f}).{fix}")
