"""The threads and the micro-batch size that suit the hardware. On the hardware that a run left, it keeps its own."""

import gc
from dataclasses import asdict, dataclass
from typing import Any

import torch

from hvdtrain.config import Config
from hvdtrain.data.loading.loader import Loader
from hvdtrain.runtime.gradients.micro_batches import MicroBatching
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.ranks import resources
from hvdtrain.training.plan import Plan
from hvdtrain.training.probe import CpuMemory, Fit, GpuMemory, probe


@dataclass(frozen=True)
class HardwareFit:
    hardware: str  # describes it
    threads: int
    micro_batch_size: int
    has_spare_memory: bool


@dataclass(frozen=True)
class Hardware:
    """The fit as it stands, which running out of memory changes."""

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
        """After no size fitted, the next attempt probes anew."""
        hardware = "" if self.micro_batching.is_exhausted else self.fit.hardware
        return asdict(HardwareFit(hardware, self.fit.threads, self.micro_batching.size, self.has_spare_memory))


def fit_to_hardware(job: Job, plan: Plan, loader: Loader) -> HardwareFit:
    """Every rank must call it, before the model is built."""
    config = plan.config
    world = job.world
    device = job.topology.device
    # Threads split sums, so ranks with different counts could round differently and drift apart.
    cores = min(world.gather(job.topology.cores, "cores"))
    capacity = min(world.gather(_capacity(job), "capacity"))
    settings = (config.batch_size, config.memory_limit, config.threads)
    hardware = repr((world.size, device.type, round(capacity / 2**28), *settings))
    if plan.checkpoint and plan.checkpoint["hardware"]["hardware"] == hardware:
        fit = HardwareFit(**plan.checkpoint["hardware"])
        torch.set_num_threads(fit.threads)
        job.console.say(f"Micro-batch size {fit.micro_batch_size}, as before.")
    else:
        usual_threads = 1 if device.type == "cuda" else cores
        threads = usual_threads if config.threads == "auto" else config.threads
        torch.set_num_threads(threads)
        with job.heartbeat.doing("probing memory"):
            probed = _choose(job, plan, loader)
        fit = HardwareFit(hardware, threads, probed.micro_batch_size, probed.has_spare_memory)
        job.console.say(f"Micro-batch size {fit.micro_batch_size}: {probed.why}.")
    resources.keep_freed_memory(fit.has_spare_memory)
    return fit


def _choose(job: Job, plan: Plan, loader: Loader) -> Fit:
    config = plan.config
    world = job.world
    wanted, why = _wanted(config, plan.schedule.largest_rank_batch(world.size))
    limit = config.memory_limit
    if config.batch_size != "auto" and not limit:
        return Fit(wanted, why, has_spare_memory=True)
    on_gpu = job.topology.device.type == "cuda"
    world.barrier("loaded")  # so that no rank counts as free what another has yet to load
    memory = GpuMemory(limit, job.topology) if on_gpu else CpuMemory(limit, job.topology, loader)
    world.barrier("measured")
    fits = world.gather(world.on_each(lambda: probe(job, plan, loader, memory, wanted), "probe"), "fits")
    gc.collect()  # the throwaway model
    torch.cuda.empty_cache()
    least = min(fits, key=lambda fit: fit.micro_batch_size)
    if least.micro_batch_size != wanted:
        why = f"the most that fits rank {fits.index(least)}, with headroom"
    return Fit(least.micro_batch_size, f"{why}; it {least.why}", on_gpu or all(fit.has_spare_memory for fit in fits))


def _wanted(config: Config, rank_batch_size: int) -> tuple[int, str]:
    if config.batch_size != "auto" and config.batch_size <= rank_batch_size:
        return config.batch_size, "as asked"
    if config.batch_size == "auto" and config.max_batch_size and config.max_batch_size <= rank_batch_size:
        return config.max_batch_size, "the recipe's cap"
    return rank_batch_size, "a rank's whole batch"


def _capacity(job: Job) -> int:
    if job.topology.device.type == "cuda":
        return torch.cuda.mem_get_info(job.topology.device)[1] // job.topology.ranks_on_my_gpu
    ranks = len(job.topology.neighbours)
    return min(size for _, size, _ in resources.node_memory(ranks)) // ranks
