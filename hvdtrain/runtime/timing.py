"""Where a rank's time goes, and whether one rank holds the others up."""

import time
from collections import Counter
from collections.abc import Iterable

import torch

from hvdtrain.runtime.job import Job
from hvdtrain.runtime.supervision.heartbeat import Phase

BUSY_PHASES = (Phase.LOADING_DATA, Phase.COMPUTING)
STEP_PHASES = (*BUSY_PHASES, Phase.WAITING, Phase.TRAINING)
TRAINING_PHASES = (*STEP_PHASES, Phase.SAVING)
SLOW_FACTOR = 1.5
SLOW_SECONDS = 1
REPEAT_WARNING_SECONDS = 600


class PhaseTimer:
    """This rank's seconds in each phase since the timer was made or restarted."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.restart()

    def restart(self) -> None:
        self._at_start = Counter(self._job.heartbeat.seconds)

    def seconds(self, phases: Iterable[Phase]) -> float:
        now = self._job.heartbeat.seconds
        return sum(now[phase] - self._at_start[phase] for phase in phases)

    def seconds_of_all_ranks(self, phases: Iterable[Phase]) -> list[float]:
        """The sum over the ranks, for each phase. Every rank must call it."""
        own = torch.tensor([self.seconds([phase]) for phase in phases], dtype=torch.float64)
        return self._job.world.sum(own, "phases").tolist()


class SlowRankWatch:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._timer = PhaseTimer(job)
        self._last_named: dict[int, float] = {}

    def busy_seconds(self) -> float:
        return self._timer.seconds(BUSY_PHASES)

    def check(self, busy_here: float, busy_in_all: float, working_ranks: int) -> None:
        """Every rank must call it, with its `busy_seconds` scaled to an equal batch, and the sum of those."""
        world = self._job.world
        if working_ranks == 1 or busy_in_all <= SLOW_SECONDS:
            return
        longest, rank = world.largest(busy_here, "busy")
        usual = (busy_in_all - longest) / (working_ranks - 1)
        self._timer.restart()
        is_slow = longest > SLOW_FACTOR * usual and longest - usual > SLOW_SECONDS / 2
        now = time.monotonic()
        if is_slow and now - self._last_named.get(rank, -REPEAT_WARNING_SECONDS) >= REPEAT_WARNING_SECONDS:
            self._last_named[rank] = now
            evidence = f"{longest:.1f} s for work that took the others {usual:.1f} s"
            self._job.console.say(f"WARNING: rank {rank} on {self._job.topology.hosts[rank]} is slow: {evidence}.")
