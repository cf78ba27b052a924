"""Halves the pass, on all ranks together, when one has run out of memory."""

import torch

from hvdtrain.data.loading.plan import split_evenly
from hvdtrain.errors import FailureReason, JobError
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.ranks import resources


class OutOfMemory(JobError):
    """The run is still sound, and can be saved."""


def smaller(batch_size: int, slice_size: int, floor: int) -> int | None:
    """Half of the pass that has just failed, or None if passes can get no smaller."""
    failed = _longest(slice_size, batch_size, floor)
    halved = max(floor, failed // 2)
    return halved if _longest(slice_size, halved, floor) < failed else None


def note_out_of_memory(job: Job, words_here: str, where: str, next_size: int | None) -> int:
    """Every rank calls it, and gets the size to go on with."""
    rank, words = next(each for each in enumerate(job.world.gather(words_here, "out-of-memory")) if each[1])
    what = f"Rank {rank} on {job.topology.members[rank].host} ran out of memory {where} ({words})"
    torch.cuda.empty_cache()
    resources.keep_freed_memory(False)
    if next_size is None:
        fix = "Free some, or run fewer ranks on a node, and run the same command again"
        raise OutOfMemory(f"{what}, even with the smallest pass. {fix}.", FailureReason.OUT_OF_MEMORY)
    job.console.say(f"{what}. All ranks repeat that work with batch size {next_size}.")
    return next_size


def _longest(slice_size: int, batch_size: int, floor: int) -> int:
    return max(part.stop - part.start for part in split_evenly(slice_size, batch_size, floor))
