"""Measures the network for the doctor, and checks that mpi4py and Horovod share one MPI."""

import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hvdtrain.cluster.checks import Finding
from hvdtrain.cluster.topology import Topology
from hvdtrain.cluster.world import World

LARGE_BYTES = 2**24
PAIR_BYTES = 2**22
MAX_ROUNDS = 32
_WITHOUT_MPI = (
    "MPI is not in use: the ranks meet by Gloo. NCCL is as fast either way, "
    "but CPU ranks of one node sum by TCP, where MPI would use shared memory."
)


def mpi_communicator(world: World) -> tuple[Any, Finding]:
    """mpi4py's view of the job. Under Gloo it would start an MPI of its own, so it is left alone."""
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


def measure_allreduce(world: World, topology: Topology) -> dict[str, float]:
    def seconds(count: int, repeats: int) -> float:
        tensor = torch.ones(count, device=topology.wire)
        return _median_seconds(lambda: world.sum(tensor, f"measure.{count}"), repeats)

    return {
        "latency_ms": seconds(1, repeats=30) * 1e3,
        "gigabytes_per_second": LARGE_BYTES / seconds(LARGE_BYTES // 4, repeats=5) / 1e9,
    }


def measure_pairs(world: World, topology: Topology, communicator: Any) -> list[dict[str, Any]]:
    """Host to host, slowest first. In round r each host sends to the r-th after it, so links are timed at once."""
    hosts = topology.hosts
    leaders = [hosts.index(host) for host in dict.fromkeys(hosts)]
    own = []
    for shift in range(1, min(len(leaders), MAX_ROUNDS + 1)):
        leads = world.rank in leaders
        place = leaders.index(world.rank) if leads else 0
        target, source = leaders[(place + shift) % len(leaders)], leaders[(place - shift) % len(leaders)]
        world.barrier("pairs")
        seconds = _time_transfer(world, communicator, leads, target, source)
        if leads:
            rate = PAIR_BYTES / seconds / 1e9
            own.append({"from": hosts[source], "to": topology.me.host, "gigabytes_per_second": rate})
    pairs = [pair for found in world.gather(own, "pairs.results") for pair in found]
    return sorted(pairs, key=lambda pair: pair["gigabytes_per_second"])


def _time_transfer(world: World, communicator: Any, leads: bool, target: int, source: int) -> float:
    outgoing, incoming = np.zeros(PAIR_BYTES, np.uint8), np.zeros(PAIR_BYTES, np.uint8)

    def by_horovod() -> None:
        world.exchange(torch.from_numpy(outgoing), [target] if leads else [], "pairs.exchange")

    def by_mpi() -> None:
        if leads:
            with world.pulse.collective():
                communicator.Sendrecv(outgoing, target, recvbuf=incoming, source=source)

    return _median_seconds(by_horovod if communicator is None else by_mpi, repeats=3)


def _median_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])  # the first also connects
