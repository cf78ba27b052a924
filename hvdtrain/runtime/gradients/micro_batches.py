"""Cuts a rank's batch into micro-batches, and repeats work in smaller ones when any rank runs out of memory."""

import socket
from collections.abc import Callable, Iterator
from itertools import pairwise

import torch

from hvdtrain.errors import FailureReason, JobError
from hvdtrain.runtime.devices import OutOfMemoryTrap
from hvdtrain.runtime.ranks import resources
from hvdtrain.runtime.ranks.world import World


class OutOfMemory(JobError):
    """Even the smallest micro-batch that is allowed does not fit. The run is still sound, and can be saved."""

    def __init__(self, message: str, cause: str) -> None:
        super().__init__(message, FailureReason.OUT_OF_MEMORY)
        self.cause = cause


class MicroBatches(OutOfMemoryTrap):
    """One try at a batch. Go through its rows inside `with`, and keep no tensor in a variable that outlives it."""

    def __init__(self, rows: list[slice]) -> None:
        super().__init__()
        self._rows = rows

    def __iter__(self) -> Iterator[slice]:
        return iter(self._rows)


class MicroBatching:
    """Owns the micro-batch size, which is the same on every rank."""

    def __init__(
        self, world: World, tell: Callable[[str], None], size: int, minimum: int = 1, least_unasked: int = 1
    ) -> None:
        """Under `minimum` the model cannot train. Under `least_unasked` it would learn less."""
        self.size = size
        self.minimum = minimum
        self._least_unasked = least_unasked
        self.has_run_out = False
        self.is_exhausted = False  # it has run out at the smallest size
        self._world = world
        self._tell = tell

    def until_they_fit(
        self, samples: int, most_samples: int, where: str, any_ran_out: Callable[[bool], bool]
    ) -> Iterator[MicroBatches]:
        """Every rank must go through it. `most_samples` is the largest batch of any rank.

        After each try, `any_ran_out` is told whether this rank ran out of memory, and asks the others.
        """
        while True:
            micro_batches = MicroBatches(split_evenly(samples, self.size, self.minimum))
            yield micro_batches
            if not any_ran_out(bool(micro_batches.error)):
                return
            self._shrink(most_samples, where, micro_batches.error)

    def objection_to(self, size: int, samples: int) -> str:
        """Why a lack of memory may not cut a rank's batch at that size, with the fix; or nothing."""
        largest = _largest(samples, size, self.minimum)
        if largest >= min(self._least_unasked, samples):
            return ""
        return (
            f"With micro-batches of {largest}, BatchNorm would see too few samples, and accuracy would suffer. "
            f"Allow more memory, or accept that with --batch-size {size}."
        )

    def _shrink(self, most_samples: int, where: str, error_here: str) -> None:
        self.has_run_out = True
        torch.cuda.empty_cache()
        resources.give_back_all_freed_memory()
        reports = self._world.gather((socket.gethostname(), error_here), "out-of-memory")
        rank = next(rank for rank, (_, error) in enumerate(reports) if error)
        host, error = reports[rank]
        what = f"Rank {rank} on {host} ran out of memory {where} ({error})"
        size = smaller(self.size, most_samples, self.minimum)
        if size is None:
            self.is_exhausted = True
            fix = "Free some, or run fewer ranks on a node, and run the same command again"
            raise OutOfMemory(f"{what}, even with the smallest micro-batch. {fix}.", error)
        if objection := self.objection_to(size, most_samples):
            self.is_exhausted = True
            raise OutOfMemory(f"{what}. {objection}", error)
        self.size = size
        self._tell(f"{what}. All ranks repeat that work with a micro-batch size of {size}.")


def split_evenly(samples: int, size: int, minimum: int = 1) -> list[slice]:
    """33 samples at a size of 32 are 16 + 17. A micro-batch goes over `size` rather than under `minimum`."""
    count = max(1, min(-(-samples // size), samples // minimum))
    ends = [samples * number // count for number in range(count + 1)]
    return [slice(start, stop) for start, stop in pairwise(ends)]


def smaller(size: int, samples: int, minimum: int) -> int | None:
    """Half of the micro-batch that has just failed, or None if they can get no smaller."""
    failed = _largest(samples, size, minimum)
    halved = max(minimum, failed // 2)
    return halved if _largest(samples, halved, minimum) < failed else None


def _largest(samples: int, size: int, minimum: int) -> int:
    return max(rows.stop - rows.start for rows in split_evenly(samples, size, minimum))
