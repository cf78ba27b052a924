"""Finds the largest pass that fits, by running whole steps on a throwaway model."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import psutil
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from hvdtrain.data.loading.loader import Batch, Loader
from hvdtrain.errors import UserError
from hvdtrain.models.card import Card
from hvdtrain.optim.optimizers import ScheduledOptimizer
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.devices import surviving_out_of_memory
from hvdtrain.runtime.gradients.buckets import BUCKET_BYTES
from hvdtrain.runtime.gradients.sync import Sync
from hvdtrain.runtime.ranks import resources
from hvdtrain.runtime.ranks.resources import format_bytes
from hvdtrain.runtime.ranks.topology import Topology
from hvdtrain.runtime.ranks.world import World
from hvdtrain.runtime.supervision.heartbeat import Heartbeat
from hvdtrain.training.learner import Ingredients, Learner, Outcome

HEADROOM = 0.1
CPU_SECONDS = 2
OWN_OPTIMIZER_STEPS = 6
GOSSIP_COPIES = 8  # its own, and one sent to and one received from each of a few peers
WORKER_BYTES = 2**26
UNSEEN_BYTES = 2**25  # logs, buffers of MPI, and the allocator's own waste


@dataclass(frozen=True)
class Fit:
    batch_size: int
    why: str
    has_spare_memory: bool  # enough to spare for keeping freed memory, and for saving from a snapshot


class CpuMemory:
    """Resident memory. The kernel kills without warning, so a trial stops itself before it gets to the limit."""

    def __init__(self, limit: int | None, topology: Topology, loader: Loader) -> None:
        ranks = len(topology.neighbours)
        self._start = resources.process_memory("VmRSS")
        self.used = self._start + resources.children_memory()
        limits = resources.node_memory(ranks)
        shared = "" if ranks == 1 else f", shared by {ranks} ranks"
        rooms = [(unused // ranks, name + shared) for name, _, unused in limits]
        if limit:
            rooms.append((limit - self.used, "--memory-limit"))
        if (room := resources.rlimit_room()) is not None:
            rooms.append((room, "ulimit"))
        self.room, self.source = min(rooms)
        self.room -= loader.processes * WORKER_BYTES
        self._peak = self._start
        resources.keep_freed_memory(False)

    def measure(self, work: Callable[[], object]) -> int:
        def watch(tensor: torch.Tensor) -> torch.Tensor:
            self._peak = max(self._peak, psutil.Process().memory_info().rss)
            if self._peak - self._start > self.room * (1 - HEADROOM):
                raise MemoryError
            return tensor.detach()

        high_water = resources.process_memory("VmHWM")
        with torch.autograd.graph.saved_tensors_hooks(watch, lambda tensor: tensor):
            work()
        # The kernel's mark also sees backward, but tells only of a new record.
        record = resources.process_memory("VmHWM")
        self._peak = max(self._peak, record if record > high_water else 0, resources.process_memory("VmRSS"))
        return self._peak - self._start


class GpuMemory:
    def __init__(self, limit: int | None, topology: Topology) -> None:
        self._device = topology.device
        self.used = torch.cuda.memory_reserved(topology.device)
        rooms = [(torch.cuda.mem_get_info(topology.device)[0] // topology.ranks_on_my_gpu, "the GPU's free memory")]
        self.room, self.source = min(rooms + ([(limit - self.used, "--memory-limit")] if limit else []))
        self.room -= 2**29 if topology.wire.type == "cuda" else 0  # NCCL's buffers, which come at its first use

    def measure(self, work: Callable[[], object]) -> int:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._device)
        # cuDNN's search for the fastest plan takes all the workspace there is, which says nothing of the need.
        # `deterministic` keeps the untuned plans out of training's part of torch's plan cache.
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True):
            work()
        return torch.cuda.max_memory_reserved(self._device) - self.used


def probe(
    make_model: Callable[[], nn.Module],
    card: Card,
    schedule: Schedule,
    ingredients: Ingredients,
    loader: Loader,
    memory: CpuMemory | GpuMemory,
    wanted: int,
    ranks: int,
    on_progress: Callable[[], None],
) -> Fit:
    """`wanted` is the largest pass that would be of use. The ranks probe alone, and then take the smallest answer."""
    config = replace(schedule.config, compile=False)
    model = make_model()
    shape, dtype = loader.reader.image_format(config.image_size)  # the largest size of a progressive recipe
    weight_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    slice_bytes = schedule.largest_rank_batch(ranks) * torch.empty(shape, dtype=getattr(torch, dtype)).nbytes
    on_gpu = isinstance(memory, GpuMemory)
    ahead = loader.batches_ahead(schedule.largest_rank_batch(ranks), config.image_size)
    batch_bytes = (3 if on_gpu else ahead + 2) * slice_bytes  # the one in use, and those made ahead
    reserve = batch_bytes + _reserve(weight_bytes, ranks, config.sync == "gossip", on_gpu)
    budget = memory.room - reserve

    def room_to_save(state_bytes: float) -> float:
        saving = (1 + config.averages_weights + (1 if on_gpu else 3)) * weight_bytes + state_bytes
        if saving > budget:
            raise _too_small(memory, saving + reserve, "its weights and their state", batch_bytes)
        return saving

    room_to_save(weight_bytes)  # a guess, before the optimizer is let make any
    learner = Learner(
        model, card, Schedule(config, schedule.train_samples), Sync(World(Heartbeat()), model), ingredients
    )
    state_bytes, _ = surviving_out_of_memory(lambda: _make_state(learner.optimizer))
    saving = room_to_save(float("inf") if state_bytes is None else state_bytes)
    outcomes: list[Outcome] = []

    def trial(size: int) -> float:
        """The peak of a step in passes of `size`, with the gradients of an earlier pass still held."""
        on_progress()
        batch = Batch(torch.zeros((size, *shape), dtype=getattr(torch, dtype)), torch.zeros(size, dtype=torch.int64))
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        peak = memory.measure(lambda: outcomes.append(learner.step(batch, 0, size)))
        return float("inf") if outcomes[-1].ran_out_here else peak

    size, need = search(trial, learner.floor, wanted, budget, verify=on_gpu)
    if not size:
        words = f" ({outcomes[-1].ran_out_here})" if outcomes[-1].ran_out_here else ""
        raise _too_small(memory, need + reserve, f"a pass of {learner.floor}{words}", batch_bytes)
    needed = format_bytes(memory.used + need + reserve)
    there = format_bytes(memory.used + memory.room)
    total = f"{needed} of {there} ({memory.source})"
    return Fit(size, f"needs about {total}", has_spare_memory=2 * (need + reserve) + saving < memory.room)


def _make_state(optimizer: ScheduledOptimizer) -> int:
    """Its bytes. Most optimizers make it in their first step, and one that wraps another may take a few."""
    for step in range(OWN_OPTIMIZER_STEPS if optimizer.part.is_own else 0 if optimizer.inner.state else 1):
        optimizer.step_without_data(step)
    return sum(each.nbytes for each in tree_leaves(optimizer.state_dict()) if isinstance(each, torch.Tensor))


def search(trial: Callable[[int], float], floor: int, wanted: int, budget: float, verify: bool) -> tuple[int, float]:
    """The size, or 0, and its peak. Doubles while that should fit, then follows the line through the last two."""
    began = time.monotonic()
    size = floor
    peak = trial(size)
    per_sample = 0.0
    if peak > budget:
        return 0, peak
    usable = budget - HEADROOM * (budget - peak)
    while size < wanted:
        larger = min(2 * size, wanted)
        slow = not verify and per_sample and time.monotonic() - began > CPU_SECONDS
        if slow or peak + (larger - size) * per_sample > usable:
            break
        if (larger_peak := trial(larger)) > budget:
            wanted = larger - 1 if per_sample else size
            break
        size, peak, per_sample = larger, larger_peak, max(0.0, larger_peak - peak) / (larger - size)
    best = min(wanted, size + max(0, int((usable - peak) / per_sample))) if per_sample else size
    while verify and best > size and trial(best) > usable:
        best = max(size, best * 7 // 8)
    return best, peak + (best - size) * per_sample


def _reserve(weight_bytes: int, ranks: int, gossips: bool, on_gpu: bool) -> int:
    """What the real run holds beyond a lone step and its batches: above all, the buffers of the exchange."""
    in_flight = 2 * min(weight_bytes, BUCKET_BYTES)  # gradients on their way into a bucket, and its copy on the wire
    exchange = 0 if ranks == 1 else GOSSIP_COPIES * weight_bytes if gossips else in_flight
    return exchange + (0 if on_gpu else UNSEEN_BYTES)


def _too_small(memory: CpuMemory | GpuMemory, need: float, what: str, batch_bytes: int) -> UserError:
    has = f"A rank has {format_bytes(max(0, memory.used + memory.room))} ({memory.source})"
    if batch_bytes > need / 2 and need - batch_bytes < memory.room:
        return UserError(
            f"{has}, but the batches that it loads ahead take {format_bytes(batch_bytes)}. "
            "Lower --global-batch-size or --image-size, share the batch among more ranks, or allow more memory."
        )
    amount = "more" if need == float("inf") else f"at least {format_bytes(memory.used + need)}"
    return UserError(
        f"{has}, but the model needs {amount} for {what}. "
        "Allow more memory, run fewer ranks on a node, or choose a smaller model or --image-size."
    )
