"""Repeats work on all ranks when any of them runs out of memory."""

import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from hvdtrain.errors import FailureReason, JobError
from hvdtrain.runtime import allocator
from hvdtrain.runtime.devices import OutOfMemoryTrap
from hvdtrain.runtime.ranks.world import World

FREE_SOME = "Free some memory, or run fewer ranks on a node, and run the same command again"


@dataclass(frozen=True)
class Shortage:
    description: str
    cause: str  # the error's first sentence


class OutOfMemory(JobError):
    """Nothing that is allowed makes the work fit. The run is still sound, and can be saved."""

    def __init__(self, shortage: Shortage, other_fix: str = "") -> None:
        if other_fix:
            message = f"{shortage.description}. {FREE_SOME}; or {other_fix}."
        else:
            message = f"{shortage.description}, even with the smallest micro-batch. {FREE_SOME}."
        super().__init__(message, FailureReason.OUT_OF_MEMORY)
        self.cause = shortage.cause


def until_it_fits(
    world: World, where: str, any_ran_out: Callable[[bool], bool], make_room: Callable[[Shortage], None]
) -> Iterator[OutOfMemoryTrap]:
    """Every rank must go through it. Do the work inside `with`, and keep no tensor in a variable that outlives that.

    After each try, `any_ran_out` is told whether this rank ran out of memory, and asks the others.
    `make_room` raises OutOfMemory if it cannot.
    """
    while True:
        attempt = OutOfMemoryTrap()
        yield attempt
        if not any_ran_out(bool(attempt.error)):
            return
        torch.cuda.empty_cache()
        allocator.give_back_all_freed_memory()
        reports = world.gather((socket.gethostname(), attempt.error), "out-of-memory")
        rank = next(rank for rank, (_, error) in enumerate(reports) if error)
        host, error = reports[rank]
        make_room(Shortage(f"Rank {rank} on {host} ran out of memory {where} ({error})", error))
