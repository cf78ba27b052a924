"""What this rank is doing: read by the watchdog, and summed for the report on where the time goes."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import Any

from hvdtrain import shared_files
from hvdtrain.files import before_writing, write_json

LONGEST_GAP_SECONDS = 1
LOOK_SECONDS = 1


class Phase(StrEnum):
    """Those that are timed or acted on. Any other phase is a few words for a failure's message."""

    CONNECTING = "connecting"
    TRAINING = "training"
    LOADING_DATA = "loading data"
    COMPUTING = "computing"
    WAITING = "waiting"
    SAVING = "saving"
    VALIDATING = "validation"


MOMENTARY = frozenset({Phase.LOADING_DATA, Phase.COMPUTING, Phase.WAITING})  # they take turns within any other phase


class Stopwatch:
    """Counts only while the process runs. Read it often: a long gap between readings is taken for a suspension."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last_read = time.monotonic()

    def read(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._last_read, LONGEST_GAP_SECONDS)
        self._last_read = now
        return self._seconds


class Heartbeat:
    def __init__(self) -> None:
        self.phase = "starting"
        self.activity = self.phase  # the innermost phase that is not momentary
        self.step = 0
        self.in_collective = False
        self.last_beat = self._phase_began = self._last_heard = self._last_look = time.monotonic()
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._quiet = Stopwatch()
        self._quiet_since = self.last_beat
        self._progress_file: Path | None = None
        self._announce_seconds = math.inf
        self._announcement: dict[str, Any] = {}

    def share_in(self, folder: Path, stall_timeout: float) -> None:
        """A rank that works long between two collectives then says so there, to those that wait for it."""
        self._progress_file = folder / "progress.json"
        self._announce_seconds = stall_timeout / 10

    def beat(self) -> None:
        self.last_beat = time.monotonic()
        if self._progress_file and self.last_beat - self._last_heard > self._announce_seconds:
            self._last_heard = self.last_beat
            before_writing(self._progress_file)
            with suppress(OSError):
                self._progress_file.parent.mkdir(parents=True, exist_ok=True)
                write_json(self._progress_file, {"beat": self.last_beat, "phase": self.phase}, durable=False)

    def stalled_for(self, seconds: float) -> bool:
        """For one thread, which asks several times a second."""
        if self._quiet_since != self.last_beat or self._another_advanced():
            self._quiet = Stopwatch()
            self._quiet_since = self.last_beat
        return self._quiet.read() >= seconds

    def _another_advanced(self) -> bool:
        """Goes by a change in the file, since the time in it is another host's."""
        now = time.monotonic()
        is_due = now - max(self._last_look, self.last_beat) > min(self._announce_seconds, LOOK_SECONDS)
        if not (self._progress_file and self.in_collective and is_due):
            return False
        previous = self._announcement
        self._last_look = now
        self._announcement = shared_files.read_json(self._progress_file) or previous
        return self._announcement != previous

    @contextmanager
    def doing(self, phase: str) -> Iterator[None]:
        outer = self._switch(phase)
        outer_activity = self.activity
        if phase not in MOMENTARY:
            self.activity = phase
        yield
        self.activity = outer_activity
        self._switch(outer)  # not after an exception, whose report names the phase that raised it

    @contextmanager
    def collective(self) -> Iterator[None]:
        self.in_collective = True
        yield
        self.in_collective = False
        self.last_beat = self._last_heard = time.monotonic()

    def _switch(self, phase: str) -> str:
        now = time.monotonic()
        previous = self.phase
        self.seconds[previous] += now - self._phase_began
        self.phase = phase
        self._phase_began = now
        return previous
