"""Keeps a tracker up to date with a run folder. It only reads the run's files, and asks the tracker what it has."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from hvdtrain.config.loading import read_file
from hvdtrain.config.values import as_written
from hvdtrain.credentials import hide_credentials
from hvdtrain.errors import Status
from hvdtrain.runs import folds
from hvdtrain.runs.history import numbers
from hvdtrain.runtime.folder.lease import read_lease
from hvdtrain.runtime.folder.metrics_lines import parse_line
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.tracking.trackers import TRACKERS, Point, Sent

POINTS_AT_ONCE = 1000
POLL_SECONDS = 5


class Follower:
    def __init__(self, run: RunFolder, tracker: str) -> None:
        self.run = run
        folder = run.path.resolve()
        is_one_of_a_set = folder.name.removeprefix(folds.PREFIX).isdecimal()  # a sweep's task, or a fold
        name = f"{folder.parent.name}/{folder.name}" if is_one_of_a_set else folder.name
        self._tracker = TRACKERS[tracker](run, run_key(run), name.encode(errors="backslashreplace").decode())
        self._sent: Sent | None = None  # while the run is open there
        self._offset = 0
        self._last_line = b""

    @property
    def place(self) -> str:
        """Where the run is there, once it has been sent."""
        return hide_credentials(self._tracker.place)

    def catch_up(self) -> None:
        """After an error, the next call starts over from what the tracker has."""
        sent = self._sent
        self._sent = None
        if sent is None:
            self._offset = 0
            self._last_line = b""
            settings = {name: as_written(value) for name, value in read_file(self.run.config).items()}
            sent = self._tracker.open(settings)
        points = self._new_points(sent)
        while some := list(islice(points, POINTS_AT_ONCE)):
            self._tracker.send(some, sent)
        self._sent = sent

    def close(self, has_ended: bool) -> Status | None:
        self.catch_up()
        summary = {}
        status = None
        if has_ended:
            summary = self.run.latest_attempt().summary()
            status = Status(summary.get("status", Status.FAILED))  # a killed job leaves no summary
        self._sent = None
        self._tracker.close(status, summary)
        return status

    def _new_points(self, sent: Sent) -> Iterator[Point]:
        """Steps that a resume repeats are left out, since a tracker cannot delete the earlier values."""
        for line in filter(None, map(parse_line, self._new_lines())):
            step: int = line.pop("step")
            metrics = {self._tracker.spelling(name): value for name, value in numbers(line).items()}
            new = {name: value for name, value in metrics.items() if step > sent.get(name, -1)}
            if new:
                sent |= dict.fromkeys(new, step)
                yield step, new | {name: metrics[name] for name in self._tracker.AXES if name in metrics}

    def _new_lines(self) -> Iterator[bytes]:
        with suppress(FileNotFoundError), self.run.metrics.open("rb") as file:
            file.seek(self._offset - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:  # a resume has cut the file back
                self._offset = file.seek(0)
                self._last_line = b""
            while (line := file.readline()).endswith(b"\n"):
                self._offset += len(line)
                self._last_line = line
                yield line


def run_key(run: RunFolder) -> str:
    """From the folder's name and the process that first had it. It survives a requeue, and a move to another host."""
    folder = run.path.resolve()
    first = read_lease(run.attempt(1))
    identity: list[object] = [str(folder)]
    if first:
        identity = [folder.name, first.get("machine"), first.get("pid"), first.get("started")]
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]
