"""Fits a run to the cores and the memory at hand. A resume on the same hardware keeps the earlier choices."""

import gc
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import torch

from hvdtrain.data.loading.loader import Loader
from hvdtrain.errors import FailureReason, JobError
from hvdtrain.runtime import allocator
from hvdtrain.runtime.gradients.cut import Cut, divide_up
from hvdtrain.runtime.gradients.micro_batches import MicroBatching
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.ranks import resources
from hvdtrain.training.cutting import describe_cut, stored_cut
from hvdtrain.training.plan import Plan
from hvdtrain.training.probe import CpuMemory, Fit, GpuMemory, probe


@dataclass(frozen=True)
class HardwareFit:
    hardware: str  # the ranks, the memory and the settings that this fit was made for
    threads: int
    recomputes: bool
    has_spare_memory: bool


class MemoryFit(NamedTuple):
    cut: Cut
    why: str
    recomputes: bool
    has_spare_memory: bool


@dataclass(frozen=True)
class Hardware:
    """The current fit. It changes when a rank runs out of memory."""

    fit: HardwareFit
    micro_batching: MicroBatching
    on_gpu: bool

    @property
    def has_spare_memory(self) -> bool:
        return self.fit.has_spare_memory and not self.micro_batching.has_run_out

    @property
    def has_room_for_checkpoint(self) -> bool:
        """For a copy of it on the host, from which it is written while training goes on."""
        return self.on_gpu or self.has_spare_memory

    def as_stored(self) -> dict[str, Any]:
        """If no micro-batch size has fitted, the next attempt probes the memory again."""
        hardware = "" if self.micro_batching.is_exhausted else self.fit.hardware
        return asdict(HardwareFit(hardware, self.fit.threads, self.micro_batching.recomputes, self.has_spare_memory))


def fit_to_hardware(job: Job, plan: Plan, loader: Loader) -> tuple[HardwareFit, Cut]:
    """Every rank must call it, before the model is built."""
    config = plan.config
    world = job.world
    capacity = min(world.gather(_capacity(job), "capacity"))
    asked_threads = min(filter(None, world.gather(config.asked_threads, "threads")), default=None)
    settings = (config.batch_size, config.memory_limit, asked_threads or "auto")
    hardware = repr((world.size, job.topology.device.type, round(capacity / 2**28), *settings))
    threads = asked_threads or _auto_threads(job, plan)
    if plan.checkpoint and plan.checkpoint["hardware"]["hardware"] == hardware and _keeps_its_cut(plan):
        fit = HardwareFit(**plan.checkpoint["hardware"])
        fit = replace(fit, recomputes=fit.recomputes or config.recompute_activations)
        torch.set_num_threads(fit.threads)
        cut = stored_cut(plan.checkpoint)
        why = "as before"
    else:
        torch.set_num_threads(threads)
        with job.heartbeat.doing("probing memory"):
            cut, why, recomputes, has_spare_memory = _fit_to_memory(job, plan, loader)
        fit = HardwareFit(hardware, threads, recomputes, has_spare_memory)
    job.console.say(describe_cut(cut, world.size, why))
    if fit.recomputes:
        job.console.say("Activations are recomputed to save memory, which is slower but does not change the results.")
    allocator.keep_freed_memory(fit.has_spare_memory)
    return fit, cut


def _keeps_its_cut(plan: Plan) -> bool:
    assert plan.checkpoint
    before = stored_cut(plan.checkpoint)
    return plan.cut == (replace(before, call_size=plan.cut.call_size) if before.is_separable else before)


def _auto_threads(job: Job, plan: Plan) -> int:
    """Threads split sums, so another number of them rounds differently. All ranks must have the same."""
    config = plan.config
    cores = min(job.world.gather(job.topology.cores, "cores"))
    if config.deterministic:
        return plan.checkpoint["hardware"]["threads"] if plan.checkpoint else 1
    return 1 if job.topology.device.type == "cuda" else cores


def _fit_to_memory(job: Job, plan: Plan, loader: Loader) -> MemoryFit:
    config = plan.config
    cut = plan.cut
    why = _origin_of_size(plan)
    recomputes = config.recompute_activations
    if config.batch_size != "auto" and not config.memory_limit:
        return MemoryFit(cut, why, recomputes, has_spare_memory=True)
    fit = _probe_all_ranks(job, plan, loader, recomputes)
    lowered = _lowered(plan, fit.call_size, job.world.size)
    # Recomputing is slow. It pays where it keeps a size that somebody has chosen, or where nothing else will do.
    keeps_chosen_size = cut.size == config.max_batch_size and not (lowered and lowered.count == cut.count)
    if plan.may_recompute and not recomputes and (keeps_chosen_size or not lowered):
        with_recomputing = _probe_all_ranks(job, plan, loader, recomputes=True)
        if with_recomputing.call_size >= cut.largest_call or not lowered:
            fit = with_recomputing
            lowered = _lowered(plan, fit.call_size, job.world.size)
            recomputes = True
    if not lowered:
        raise JobError(
            f"A micro-batch of {cut.size} does not fit: a rank has {fit.available}, which holds {fit.call_size} "
            f"samples. Allow more memory, or {cut.way_to(fit.call_size)}.",
            FailureReason.OUT_OF_MEMORY,
        )
    if lowered.count != cut.count:
        why = "the most that fits, with headroom"
    why += f"; a forward call of {min(fit.call_size, cut.largest_call)} needs about {fit.needed} of {fit.available}"
    return MemoryFit(lowered, why, recomputes, fit.has_spare_memory and not recomputes)


def _lowered(plan: Plan, call_size: int, ranks: int) -> Cut | None:
    """The cut whose forward calls hold at most so many samples, or None if nothing may choose that."""
    cut = plan.cut
    if call_size >= cut.largest_call:
        return cut
    if cut.is_separable:
        return replace(cut, call_size=call_size)
    needed_count = divide_up(cut.samples, call_size)
    if plan.checkpoint or needed_count > cut.max_count:
        return None
    return cut.recounted(divide_up(needed_count, ranks) * ranks)


def _origin_of_size(plan: Plan) -> str:
    config = plan.config
    if config.micro_batch_size != "auto" or plan.cut.size == config.batch_size:
        return "as asked"
    if plan.checkpoint:
        return "as before"
    if plan.cut.size == config.max_batch_size:
        return "as in the recipe"
    return "the whole batch" if plan.cut.count == 1 else "the batch is divided evenly"


def _probe_all_ranks(job: Job, plan: Plan, loader: Loader, recomputes: bool) -> Fit:
    world = job.world
    limit = plan.config.memory_limit
    on_gpu = job.topology.device.type == "cuda"
    world.barrier("loaded")  # so that no rank counts as free what another has yet to load
    memory = GpuMemory(limit, job.topology) if on_gpu else CpuMemory(limit, job.topology, loader)
    world.barrier("measured")
    fits = world.gather(world.on_each(lambda: probe(job, plan, loader, memory, recomputes), "probe"), "fits")
    gc.collect()  # the throwaway model
    torch.cuda.empty_cache()
    least = min(fits, key=lambda fit: fit.call_size)
    return replace(least, has_spare_memory=on_gpu or all(fit.has_spare_memory for fit in fits))


def _capacity(job: Job) -> int:
    if job.topology.device.type == "cuda":
        return torch.cuda.mem_get_info(job.topology.device)[1] // job.topology.ranks_on_my_gpu
    ranks = len(job.topology.neighbours)
    return min(size for _, size, _ in resources.node_memory(ranks)) // ranks
