"""The control word: what any rank has noticed, known to all at the same point of the same step."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from hvdtrain.cluster.supervision.batch_script import Note
from hvdtrain.cluster.world import World
from hvdtrain.config import Config
from hvdtrain.job.lifecycle import Job

LOG_SECONDS = 30
STOP_FILE_SECONDS = 0.5
SAVE_MARGIN_SECONDS = (15, 120)


@dataclass
class Votes:
    """Each is the number of ranks that say so."""

    out_of_memory: int = 0
    diverged: int = 0
    skipped_images: int = 0
    save: int = 0
    log: int = 0
    stop_file: int = 0
    time_limit: int = 0
    signal: int = 0

    @property
    def stop_reason(self) -> str | None:
        return next((reason for reason in ("stop_file", "time_limit", "signal") if getattr(self, reason)), None)


def count(world: World, own: Votes, flags: Sequence[bool] = (), name: str = "votes") -> tuple[Votes, list[int]]:
    """Sums the votes, and any further flags, in one small allreduce on the CPU."""
    word = torch.tensor([*vars(own).values(), *flags], dtype=torch.int32)
    totals, length = world.sum(word, name).tolist(), len(vars(own))
    return Votes(*totals[:length]), totals[length:]


class Ballot:
    """What this rank has to say. Only rank 0 looks at the clock and the file system."""

    def __init__(self, job: Job, config: Config, stop_file: Path | None) -> None:
        self._job, self._config, self._stop_file = job, config, stop_file
        self._deadline = deadline(job.signals.started, config.time_limit_minutes)
        self.last_save = self.last_log = self._last_cast = time.monotonic()
        self._last_look, self._asked = -STOP_FILE_SECONDS, ""

    def cast(self) -> Votes:
        votes = Votes(signal=int(bool(self._job.signals.received)))
        if not self._job.world.is_root:
            return votes
        now, minutes = time.monotonic(), self._config.checkpoint_minutes
        one_more_step, self._last_cast = now - self._last_cast, now
        if now - self._last_look > STOP_FILE_SECONDS:
            self._last_look, self._asked = now, self._asked or self._read_stop_files()
        votes.stop_file = int(self._asked == "stop_file")
        votes.signal |= self._asked == "signal"
        votes.time_limit = int(self._asked == "time_limit" or time.time() + one_more_step > self._deadline)
        votes.save = int(0 < minutes * 60 <= now - self.last_save)
        votes.log = int(not self._config.log_steps and now - self.last_log >= LOG_SECONDS)
        return votes

    def _read_stop_files(self) -> str:
        if self._stop_file and self._stop_file.exists():
            return "stop_file"
        if Note.STOP_TIME_LIMIT.read() is not None:
            return "time_limit"
        return "" if Note.STOP_SIGNAL.read() is None else "signal"


def deadline(started: float, limit_minutes: float | None) -> float:
    """When to stop: the user's budget, or early enough before Slurm's end time to save."""
    deadlines = [float("inf") if limit_minutes is None else started + limit_minutes * 60]
    if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdecimal() and int(end):
        shortest, longest = SAVE_MARGIN_SECONDS
        deadlines.append(int(end) - min(longest, max(shortest, (int(end) - started) / 10)))
    return min(deadlines)
