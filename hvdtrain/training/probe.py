"""Finds the largest forward call that fits, by running whole steps on a throwaway model."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import psutil
import torch
from torch.utils._pytree import tree_leaves

from hvdtrain.config import Config
from hvdtrain.data.loading.loader import Loader
from hvdtrain.errors import UserError
from hvdtrain.optim.scheduled import ScheduledOptimizer
from hvdtrain.runtime import allocator
from hvdtrain.runtime.console import format_bytes
from hvdtrain.runtime.devices import surviving_out_of_memory
from hvdtrain.runtime.gradients.cut import Cut
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.out_of_memory import OutOfMemory
from hvdtrain.runtime.ranks import resources
from hvdtrain.runtime.ranks.topology import Topology
from hvdtrain.runtime.ranks.world import World
from hvdtrain.runtime.state.run_state import RunState
from hvdtrain.runtime.supervision.heartbeat import Heartbeat
from hvdtrain.training.plan import Plan
from hvdtrain.training.trainer_setup import SYNCS, make_trainer

HEADROOM = 0.1
CPU_SECONDS = 2
OWN_OPTIMIZER_STEPS = 6
WORKER_BYTES = 2**26
UNSEEN_BYTES = 2**25  # logs, buffers of MPI, and the allocator's own waste


@dataclass(frozen=True)
class Fit:
    call_size: int
    needed: str
    available: str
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
        allocator.keep_freed_memory(False)
        resources.forget_peak_memory()  # that of an earlier probe would hide this one's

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


def probe(job: Job, plan: Plan, loader: Loader, memory: CpuMemory | GpuMemory, recomputes: bool) -> Fit:
    """The ranks probe alone, and then take the smallest answer."""
    plan = replace(plan, config=replace(plan.config, compile=False), checkpoint=None)
    config = plan.config
    device = job.topology.device
    on_gpu = isinstance(memory, GpuMemory)
    model = plan.new_model(device)
    weight_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    rank_batch_size = plan.cut.largest_rank_batch(job.world.size)
    batches_held = 3 if on_gpu else loader.batches_ahead(rank_batch_size, config.image_height) + 2
    # The image size is the largest of a progressive recipe.
    batch_bytes = batches_held * rank_batch_size * loader.reader.image_bytes(config.image_height)
    reserve = batch_bytes + _reserve(config, weight_bytes, job.world.size, on_gpu)
    budget = memory.room - reserve

    def room_to_save(state_bytes: float) -> float:
        saving = (1 + config.averages_weights + (1 if on_gpu else 3)) * weight_bytes + state_bytes
        if saving > budget:
            raise _too_small(memory, saving + reserve, "its weights and their state", batch_bytes)
        return saving

    room_to_save(weight_bytes)  # a guess, since the optimizer has made no state yet
    alone = World(Heartbeat())
    trainer = make_trainer(plan, alone, RunState(), model, plan.cut, recomputes, device, job.console.say)
    trainer.backward.micro_batching.may_recompute = False
    minimum = plan.cut.minimum
    state_bytes, _ = surviving_out_of_memory(lambda: _make_state(trainer.optimizer))
    saving = room_to_save(float("inf") if state_bytes is None else state_bytes)
    errors: list[str] = []

    def peak_of(size: int) -> float:
        """Of a step with one micro-batch of `size`, and with the gradients of an earlier one still held."""
        job.heartbeat.beat()
        batch = trainer.task.blank_batch(size, loader.reader.image_format(config.image_height))
        for parameter in trainer.optimizer.trained:
            parameter.grad = torch.zeros_like(parameter)
        trainer.state.step = 0
        trainer.backward.micro_batching.deal(Cut.at(size, size, is_fixed=True))  # so that it tries no other
        try:
            return memory.measure(lambda: trainer.step(batch))
        except OutOfMemory as error:
            errors.append(error.cause)
            return float("inf")

    size, need = search(peak_of, minimum, plan.cut.largest_call, budget, verify=on_gpu)
    if not size:
        cause = f" ({errors[-1]})" if errors else ""
        raise _too_small(memory, need + reserve, f"a micro-batch of {minimum}{cause}", batch_bytes)
    needed = format_bytes(memory.used + need + reserve)
    available = format_bytes(memory.used + memory.room)
    has_spare_memory = 2 * (need + reserve) + saving < memory.room
    return Fit(size, needed, f"{available} ({memory.source})", has_spare_memory)


def _make_state(optimizer: ScheduledOptimizer) -> int:
    """Returns the state's bytes. Most optimizers make it in their first step, but a wrapper may take a few steps."""
    if optimizer.component.is_own:
        for step in range(OWN_OPTIMIZER_STEPS):
            optimizer.step_without_data(step)
    elif not optimizer.optimizers[0].state:
        optimizer.step_without_data(0)
    return sum(each.nbytes for each in tree_leaves(optimizer.state_dict()) if isinstance(each, torch.Tensor))


def search(
    peak_of: Callable[[int], float], minimum: int, wanted: int, budget: float, verify: bool
) -> tuple[int, float]:
    """The size, or 0, and its peak. Doubles while that should fit, then follows the line through the last two."""
    began = time.monotonic()
    size = minimum
    peak = peak_of(size)
    per_sample = 0.0
    if peak > budget:
        return 0, peak
    usable = budget - HEADROOM * (budget - peak)
    while size < wanted:
        larger = min(2 * size, wanted)
        slow = not verify and per_sample and time.monotonic() - began > CPU_SECONDS
        if slow or peak + (larger - size) * per_sample > usable:
            break
        if (larger_peak := peak_of(larger)) > budget:
            wanted = larger - 1 if per_sample else size
            break
        per_sample = max(0.0, larger_peak - peak) / (larger - size)
        size = larger
        peak = larger_peak
    best = min(wanted, size + max(0, int((usable - peak) / per_sample))) if per_sample else size
    while verify and best > size and peak_of(best) > usable:
        best = max(size, best * 7 // 8)
    return best, peak + (best - size) * per_sample


def _reserve(config: Config, weight_bytes: int, ranks: int, on_gpu: bool) -> int:
    """What the real run holds beyond a lone step and its batches."""
    exchange = SYNCS[config.sync].reserve_bytes(weight_bytes) if ranks > 1 else 0
    best_weights = weight_bytes
    return exchange if on_gpu else exchange + best_weights + UNSEEN_BYTES


def _too_small(memory: CpuMemory | GpuMemory, need: float, what: str, batch_bytes: int) -> UserError:
    has = f"A rank has {format_bytes(max(0, memory.used + memory.room))} ({memory.source})"
    if batch_bytes > need / 2 and need - batch_bytes < memory.room:
        return UserError(
            f"{has}, but the batches that it loads ahead take {format_bytes(batch_bytes)}. "
            "Lower --global-batch-size or --image-size, use more ranks, or allow more memory."
        )
    amount = "more" if need == float("inf") else f"at least {format_bytes(memory.used + need)}"
    return UserError(
        f"{has}, but the model needs {amount} for {what}. "
        "Allow more memory, run fewer ranks on a node, or choose a smaller model or --image-size."
    )
