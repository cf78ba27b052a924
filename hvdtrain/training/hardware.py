"""How many samples go through the model at once, chosen at the start."""

import gc
from collections.abc import Callable

import torch
from torch import nn

from hvdtrain.config import Config
from hvdtrain.data.loading.loader import Loader
from hvdtrain.models.card import Card
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.ranks import resources
from hvdtrain.training.learner import Ingredients
from hvdtrain.training.probe import CpuMemory, Fit, GpuMemory, probe
from hvdtrain.training.state import RunState


def fit_to_hardware(
    job: Job,
    state: RunState,
    make_model: Callable[[], nn.Module],
    card: Card,
    schedule: Schedule,
    ingredients: Ingredients,
    loader: Loader,
) -> None:
    """Sets the thread count and the pass size. On the hardware that a run left, it keeps those that it had."""
    config = schedule.config
    world = job.world
    # Threads split sums, so ranks with different counts could round differently and drift apart.
    cores = min(world.gather(job.topology.cores, "cores"))
    capacity = min(world.gather(_capacity(job), "capacity"))
    on_gpu = job.topology.device.type == "cuda"
    settings = (config.batch_size, config.memory_limit, config.threads)
    hardware = repr((world.size, job.topology.device.type, round(capacity / 2**28), *settings))
    if hardware == state.hardware:
        torch.set_num_threads(state.threads)
        job.console.say(f"Batch size {state.batch_size} a pass, as before.")
    else:
        state.threads = (1 if on_gpu else cores) if config.threads == "auto" else config.threads
        torch.set_num_threads(state.threads)
        with job.heartbeat.doing("probing memory"):
            fit = _choose(job, make_model, card, schedule, ingredients, loader)
        state.hardware = hardware
        state.batch_size = fit.batch_size
        state.has_spare_memory = fit.has_spare_memory
        job.console.say(f"Batch size {fit.batch_size} a pass: {fit.why}.")
    resources.keep_freed_memory(state.has_spare_memory)


def _choose(
    job: Job,
    make_model: Callable[[], nn.Module],
    card: Card,
    schedule: Schedule,
    ingredients: Ingredients,
    loader: Loader,
) -> Fit:
    config = schedule.config
    world = job.world
    wanted, why = _wanted(config, schedule.largest_rank_batch(world.size))
    if config.batch_size != "auto" and not config.memory_limit:
        return Fit(wanted, why, has_spare_memory=True)
    on_gpu = job.topology.device.type == "cuda"
    world.barrier("loaded")  # so that no rank counts as free what another has yet to load
    limit = config.memory_limit
    memory = GpuMemory(limit, job.topology) if on_gpu else CpuMemory(limit, job.topology, loader)
    world.barrier("measured")
    arguments = (make_model, card, schedule, ingredients, loader, memory, wanted, world.size, job.heartbeat.beat)
    fits = world.gather(world.on_each(lambda: probe(*arguments), "probe"), "fits")
    gc.collect()  # the throwaway model
    torch.cuda.empty_cache()
    least = min(fits, key=lambda fit: fit.batch_size)
    why = why if least.batch_size == wanted else f"the most that fits rank {fits.index(least)}, with headroom"
    return Fit(least.batch_size, f"{why}; it {least.why}", on_gpu or all(fit.has_spare_memory for fit in fits))


def _wanted(config: Config, slice_size: int) -> tuple[int, str]:
    limit = config.max_batch_size
    why = "the recipe's cap"
    if config.batch_size != "auto":
        limit = config.batch_size
        why = "as asked"
    return (limit, why) if limit and limit <= slice_size else (slice_size, "a rank's whole slice")


def _capacity(job: Job) -> int:
    if job.topology.device.type == "cuda":
        return torch.cuda.mem_get_info(job.topology.device)[1] // job.topology.ranks_on_my_gpu
    ranks = len(job.topology.neighbours)
    return min(size for _, size, _ in resources.node_memory(ranks)) // ranks
