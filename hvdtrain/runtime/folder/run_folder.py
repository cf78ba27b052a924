"""The run folder: where each file lies, and those that describe the run."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdtrain import shared_files
from hvdtrain.files import read_json, to_json, write_json

SUMMARY_FORMAT_VERSION = 1
FULL_CONFIG = "config.full.yaml"
RESERVE_BYTES = 2**16


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary = path / "summary.json"
        self.metrics = path / "metrics.jsonl"
        self.weights = path / "model.safetensors"
        self.best_weights = path / "best.safetensors"
        self.stop_file = path / "STOP"
        self.checkpoints = path / "checkpoints"
        self.tensorboard = path / "tensorboard"
        self.evaluations = path / "evaluations"  # what `hvdtrain evaluate` found
        self.code = path / "code"
        self.frozen = path / "frozen"  # the command and the user's modules, as the latest attempt had them
        self.submitted = path / "submitted"  # the same, as `hvdtrain submit` found them
        self.logs = path / "logs"
        self.train_log = self.logs / "train.log"
        self.origin = self.logs / "origin.json"

    @property
    def config(self) -> Path:
        full = self.path / FULL_CONFIG
        return full if os.path.exists(full) else self.path / "config.yaml"

    @classmethod
    def holding(cls, weights: Path) -> "RunFolder | None":
        """The run that this is the folder of, or a file or a checkpoint in."""
        folder = weights.absolute() if weights.is_dir() else weights.absolute().parent
        run = cls(folder.parent if folder.name == "checkpoints" else folder)
        return run if run.config.is_file() and (run.checkpoints.is_dir() or run.summary.is_file()) else None

    def saved_steps(self) -> list[int]:
        """Those that have a checkpoint, in order."""
        names = (re.fullmatch(r"step-(\d{9})", path.stem) for path in self.checkpoints.glob("step-*.pt"))
        return sorted(int(name[1]) for name in names if name)

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:09d}.pt"

    def source_file(self, component: str, fingerprint: str) -> Path:
        return self.code / f"{component.replace(' ', '-')}-{fingerprint}.py"

    def attempt(self, number: int) -> "Attempt":
        return Attempt(self, number)

    def latest_attempt(self) -> "Attempt":
        """Number 0 where the run has never started."""
        numbers = [path.name.removeprefix("attempt-") for path in shared_files.glob(self.logs, "attempt-*")]
        return self.attempt(max((int(number) for number in numbers if number.isdecimal()), default=0))


@dataclass(frozen=True)
class Attempt:
    """One start of the run's ranks. The latest owns the run folder."""

    run: RunFolder
    number: int
    token: str = ""  # known to its own ranks: a folder that is removed and made again reuses the numbers

    @property
    def folder(self) -> Path:
        return self.run.logs / f"attempt-{self.number:04d}"

    @property
    def reserve(self) -> Path:
        """A file that holds disk space for the summary, in case the disk fills up."""
        return self.folder / ".spare"

    @property
    def blank_summary(self) -> Path:
        """The keys that every summary of this attempt has, also one that is written after all ranks have died."""
        return self.folder / "blank-summary.json"

    @property
    def earlier_summary(self) -> Path:
        """The run's summary.json, as this attempt found it."""
        return self.folder / "earlier-summary.json"

    def claim(self) -> None:
        """Raises FileExistsError if another job was quicker."""
        self.folder.mkdir()
        (self.folder / f".owner-{self.token}").touch()
        previous = self.run.attempt(self.number - 1)
        for path in (*previous.folder.glob(".owner-*"), previous.reserve):
            with suppress(OSError):
                path.unlink()
        self.reserve.write_bytes(os.urandom(RESERVE_BYTES))  # random, since some file systems compress

    def owns_run(self) -> bool:
        if self.token:
            try:
                (self.folder / f".owner-{self.token}").read_bytes()  # NFS asks its server on open, but not on stat
            except (FileNotFoundError, NotADirectoryError):
                return False
            except OSError:
                pass  # a temporary fault proves nothing
        return not self.has_successor()

    def has_successor(self) -> bool:
        return shared_files.exists(self.run.attempt(self.number + 1).folder)

    def write_summary(self, facts: dict[str, Any]) -> dict[str, Any]:
        summary = read_json(self.blank_summary) | facts
        summary |= {"attempt": self.number, "run_dir": str(self.run.path), "format_version": SUMMARY_FORMAT_VERSION}
        if self.owns_run():
            try:
                write_json(self.run.summary, summary)
            except OSError:
                if not self._write_summary_in_reserve(summary):
                    self.run.summary.unlink(missing_ok=True)  # an earlier attempt's "finished" must not stand
                    raise
        return summary

    def summary(self) -> dict[str, Any]:
        """Empty unless this attempt wrote it."""
        summary = shared_files.read_json(self.run.summary)
        return summary if summary.get("attempt") == self.number else {}

    def _write_summary_in_reserve(self, summary: dict[str, Any]) -> bool:
        with suppress(OSError):
            with self.reserve.open("r+") as file:
                file.write(to_json(summary) + "\n")
                file.truncate()
            self.reserve.replace(self.run.summary)
            return True
        return False
