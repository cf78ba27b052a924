"""The votes by which all ranks learn what any of them has noticed, at the same point of the same step."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from hvdtrain import shared_files
from hvdtrain.runtime.options import RuntimeOptions
from hvdtrain.runtime.ranks.world import World
from hvdtrain.runtime.supervision.batch_script import Note, first_started
from hvdtrain.runtime.supervision.stopping import StopSignals

LOG_SECONDS = 30
STOP_FILE_SECONDS = 0.5
SAVE_MARGIN_SECONDS = (15, 120)


class StopReason(StrEnum):
    STOP_FILE = "stop_file"
    TIME_LIMIT = "time_limit"
    SIGNAL = "signal"


@dataclass
class Votes:
    """Each is the number of ranks that say so."""

    out_of_memory: int = 0
    diverged: int = 0
    skipped_samples: int = 0
    reshaped_buffers: int = 0
    save: int = 0
    log: int = 0
    stop_file: int = 0
    time_limit: int = 0
    signal: int = 0

    @property
    def stop_reason(self) -> StopReason | None:
        if self.stop_file:
            return StopReason.STOP_FILE
        if self.time_limit:
            return StopReason.TIME_LIMIT
        return StopReason.SIGNAL if self.signal else None

    def raise_if_stopped(self) -> None:
        if self.stop_reason:
            raise Stopped(self.stop_reason)


class Stopped(Exception):
    """Raised on every rank after a vote to stop."""

    def __init__(self, reason: StopReason) -> None:
        self.reason = reason


class Count(NamedTuple):
    votes: Votes
    flags: list[int]


def count(world: World, own: Votes, flags: Sequence[bool] = (), name: str = "votes") -> Count:
    """Sums the votes, and any further flags, in one small allreduce on the CPU."""
    word = torch.from_numpy(np.array([*vars(own).values(), *flags], dtype=np.int32))  # quicker than torch.tensor
    totals = world.begin_sum(word, name)().tolist()
    length = len(vars(own))
    votes = Votes(*totals[:length])
    if votes.signal and world.is_root:
        Note.STOP_SIGNAL.leave()  # so that a fault in the last save is not answered by a restart
    return Count(votes, totals[length:])


class Voter:
    """What this rank has to say. Only rank 0 looks at the clock and the file system."""

    def __init__(self, world: World, signals: StopSignals, options: RuntimeOptions, stop_file: Path | None) -> None:
        self._world = world
        self._signals = signals
        self._options = options
        self._stop_file = stop_file
        self._allowed_seconds = deadline(signals.started, options.time_limit_minutes) - signals.started
        self._last_save = self._last_log = self._last_cast = time.monotonic()
        self._last_look = -STOP_FILE_SECONDS
        self._asked: StopReason | None = None

    def cast(self) -> Votes:
        votes = Votes(signal=int(bool(self._signals.received)))
        if not self._world.is_root:
            return votes
        now = time.monotonic()
        minutes = self._options.checkpoint_minutes
        one_more_step = now - self._last_cast
        self._last_cast = now
        if now - self._last_look > STOP_FILE_SECONDS:
            self._last_look = now
            self._asked = self._asked or self._read_stop_files()
        votes.stop_file = int(self._asked is StopReason.STOP_FILE)
        votes.signal |= self._asked is StopReason.SIGNAL
        is_late = self._signals.seconds_since_start() + one_more_step > self._allowed_seconds
        votes.time_limit = int(self._asked is StopReason.TIME_LIMIT or is_late)
        votes.save = int(0 < minutes * 60 <= now - self._last_save)
        votes.log = int(not self._options.log_steps and now - self._last_log >= LOG_SECONDS)
        return votes

    def count(self) -> Votes:
        """A vote outside a step. Every rank must call it."""
        return count(self._world, self.cast(), name="first.votes").votes

    def note_save(self) -> None:
        self._last_save = time.monotonic()

    def note_log(self) -> None:
        self._last_log = time.monotonic()

    def _read_stop_files(self) -> StopReason | None:
        if self._stop_file and shared_files.exists(self._stop_file):
            return StopReason.STOP_FILE
        if Note.STOP_TIME_LIMIT.read() is not None:
            return StopReason.TIME_LIMIT
        return None if Note.STOP_SIGNAL.read() is None else StopReason.SIGNAL


def deadline(started: float, limit_minutes: float | None) -> float:
    """When to stop: the user's budget, or early enough before Slurm's end time to save."""
    deadlines = [float("inf") if limit_minutes is None else first_started(started) + limit_minutes * 60]
    if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdecimal() and int(end):
        shortest, longest = SAVE_MARGIN_SECONDS
        deadlines.append(int(end) - min(longest, max(shortest, (int(end) - started) / 10)))
    return min(deadlines)
