"""Measures the network for the doctor."""

import statistics
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hvdtrain.runtime.ranks.topology import Topology
from hvdtrain.runtime.ranks.world import World

HOST_BYTES = 2**24
NCCL_BYTES = 2**28  # eight InfiniBand rails carry less in the time that Horovod takes to start a sum
PAIR_BYTES = 2**22
MAX_ROUNDS = 32


def measure_allreduce(world: World, topology: Topology) -> dict[str, float]:
    def seconds(count: int, repeats: int) -> float:
        tensor = torch.ones(count, device=topology.wire)
        return _median_seconds(lambda: world.sum(tensor, f"measure.{count}"), repeats)

    size = NCCL_BYTES if topology.uses_nccl else HOST_BYTES
    latency = seconds(1, repeats=30)
    whole = seconds(size // 4, repeats=5)
    transfer = max(whole - latency, whole / 2)  # a noisy latency must not eat the whole time
    return {"latency_ms": latency * 1e3, "gigabytes_per_second": size / transfer / 1e9}


def measure_pairs(world: World, topology: Topology, communicator: Any) -> list[dict[str, Any]]:
    """Host to host, slowest first. In round r each host sends to the r-th after it, so links are timed at once."""
    hosts = topology.hosts
    leaders = [hosts.index(host) for host in dict.fromkeys(hosts)]
    received = []
    for shift in range(1, min(len(leaders), MAX_ROUNDS + 1)):
        leads = world.rank in leaders
        position = leaders.index(world.rank) if leads else 0
        target = leaders[(position + shift) % len(leaders)]
        source = leaders[(position - shift) % len(leaders)]
        world.barrier("pairs")
        seconds = _time_transfer(world, communicator, leads, target, source)
        if leads:
            throughput = PAIR_BYTES / seconds / 1e9
            received.append({"from": hosts[source], "to": topology.me.host, "gigabytes_per_second": throughput})
    pairs = [pair for found in world.gather(received, "pairs.results") for pair in found]
    return sorted(pairs, key=lambda pair: pair["gigabytes_per_second"])


def _time_transfer(world: World, communicator: Any, leads: bool, target: int, source: int) -> float:
    outgoing = np.zeros(PAIR_BYTES, np.uint8)
    incoming = np.zeros(PAIR_BYTES, np.uint8)

    def by_horovod() -> None:
        world.exchange(torch.from_numpy(outgoing), [target] if leads else [], "pairs.exchange")

    def by_mpi() -> None:
        if leads:
            with world.heartbeat.collective():
                communicator.Sendrecv(outgoing, target, recvbuf=incoming, source=source)

    return _median_seconds(by_horovod if communicator is None else by_mpi, repeats=3)


def _median_seconds(work: Callable[[], object], repeats: int) -> float:
    times = timeit.repeat(work, number=1, repeat=repeats + 1)
    return statistics.median(times[1:])  # the first also connects
