"""What this rank is doing: read by the watchdog, and summed for the report on where the time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path

from hvdtrain.files import read_json, write_json


class Phase(StrEnum):
    """Those that are timed or acted on. Any other phase is a few words for a failure's message."""

    CONNECTING = "connecting"
    TRAINING = "training"
    LOADING_DATA = "loading data"
    COMPUTING = "computing"
    WAITING = "waiting"
    SAVING = "saving"


class Pulse:
    def __init__(self) -> None:
        self.phase = "starting"
        self.step = 0
        self.in_collective = False
        self.last_beat = time.monotonic()
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.progress_file: Path | None = None
        self._phase_began = time.monotonic()
        self._announced = 0.0

    def beat(self) -> None:
        self.last_beat = time.monotonic()

    def beat_for_all(self) -> None:
        """Progress in a long phase, such as indexing, that other ranks may be waiting for."""
        self.beat()
        if self.progress_file and self.last_beat - self._announced > 0.5:
            self._announced = self.last_beat
            with suppress(OSError):
                write_json(self.progress_file, {"time": time.time(), "phase": self.phase}, durable=False)

    def stalled_for(self, seconds: float) -> bool:
        if time.monotonic() - self.last_beat < seconds:
            return False
        announced = read_json(self.progress_file).get("time", 0) if self.progress_file and self.in_collective else 0
        return bool(time.time() - announced >= seconds)

    @contextmanager
    def doing(self, phase: str) -> Iterator[None]:
        outer = self._switch(phase)
        yield
        self._switch(outer)  # not after an exception, whose report names the phase that raised it

    @contextmanager
    def collective(self) -> Iterator[None]:
        self.in_collective = True
        yield
        self.in_collective = False
        self.beat()

    def _switch(self, phase: str) -> str:
        now, previous = time.monotonic(), self.phase
        self.seconds[previous] += now - self._phase_began
        self.phase, self._phase_began = phase, now
        return previous
