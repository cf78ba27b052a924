"""The run folder: where each file lies, and those that describe the run."""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from hvdtrain import shared_files
from hvdtrain.config import Config
from hvdtrain.config.loading import read_file
from hvdtrain.config.presets import Presets
from hvdtrain.errors import UserError
from hvdtrain.files import before_writing, read_json, to_json, write_json, write_text

SUMMARY_KEYS = (
    "status stop_reason message dataset step world_size batch_size global_batch_size train_samples val_samples "
    "val_top1 val_top5 val_loss images_per_second skipped_images"
)
FULL_CONFIG = "config.full.yaml"
USERS_CONFIG = "config.yaml.orig"
SPARE_BYTES = 2**16


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / (FULL_CONFIG if os.path.exists(path / FULL_CONFIG) else "config.yaml")
        self.presets = path / "presets.json"
        self.summary = path / "summary.json"
        self.metrics = path / "metrics.jsonl"
        self.weights = path / "model.safetensors"
        self.best_weights = path / "best.safetensors"
        self.seen_images = path / "seen-images.npz"
        self.stop_file = path / "STOP"
        self.checkpoints = path / "checkpoints"
        self.tensorboard = path / "tensorboard"
        self.code = path / "code"
        self.logs = path / "logs"
        self.origin = self.logs / "origin.json"

    @classmethod
    def holding(cls, weights: Path) -> "RunFolder | None":
        """The run that this is the folder of, or a file or a checkpoint in."""
        folder = weights.absolute() if weights.is_dir() else weights.absolute().parent
        run = cls(folder.parent if folder.name == "checkpoints" else folder)
        return run if run.config.is_file() and run.checkpoints.is_dir() else None

    def find_best(self) -> Path | None:
        """best.safetensors; or for a run of release 0.1.0, which wrote none, its best checkpoint."""
        checkpoint = self.checkpoints / Path(str(read_json(self.summary).get("best_checkpoint"))).name
        return next((file for file in (self.best_weights, checkpoint) if file.is_file()), None)

    def attempt(self, number: int) -> "Attempt":
        return Attempt(self, number)

    def latest_attempt(self) -> "Attempt":
        """Number 0 where the run has never started."""
        numbers = [path.name.removeprefix("attempt-") for path in shared_files.glob(self.logs, "attempt-*")]
        return self.attempt(max((int(number) for number in numbers if number.isdecimal()), default=0))

    def write_presets(self, config: Config, **defaults: Any) -> None:
        write_json(self.presets, asdict(Presets.behind(config, **defaults)))

    def write_config(self, config: Config) -> None:
        heading = "# Every setting of this run. Pass it to --config to run it again.\n"
        before_writing(self.config)
        if _names_run_dir(self.config):  # the same command must read the same file, or it would not come back here
            self.config = self.path / FULL_CONFIG
        elif self.config.exists() and not self.config.read_bytes().startswith(heading.encode()):
            self.config.replace(self.path / USERS_CONFIG)
        settings = {name: value for name, value in config.as_dict().items() if name != "run_dir"}
        write_text(self.config, heading + yaml.safe_dump(settings, sort_keys=False, default_flow_style=None))


@dataclass(frozen=True)
class Attempt:
    """One start of the run. The latest owns the run folder."""

    run: RunFolder
    number: int
    token: str = ""  # known to its own ranks: a folder that is removed and made again reuses the numbers

    @property
    def folder(self) -> Path:
        return self.run.logs / f"attempt-{self.number:04d}"

    @property
    def spare(self) -> Path:
        """Room that is kept for the summary, should the disk fill."""
        return self.folder / ".spare"

    def claim(self) -> None:
        """Raises FileExistsError if another job was quicker."""
        self.folder.mkdir()
        (self.folder / f".owner-{self.token}").touch()
        previous = self.run.attempt(self.number - 1)
        for path in (*previous.folder.glob(".owner-*"), previous.spare):
            with suppress(OSError):
                path.unlink()
        self.spare.write_bytes(os.urandom(SPARE_BYTES))  # random, since some file systems compress

    def owns_run(self) -> bool:
        if self.token:
            try:
                (self.folder / f".owner-{self.token}").read_bytes()  # NFS asks its server on open, but not on stat
            except (FileNotFoundError, NotADirectoryError):
                return False
            except OSError:
                pass  # a passing fault proves nothing
        return not self.has_successor()

    def has_successor(self) -> bool:
        return shared_files.exists(self.run.attempt(self.number + 1).folder)

    def write_summary(self, facts: dict[str, Any]) -> dict[str, Any]:
        summary = dict.fromkeys(SUMMARY_KEYS.split()) | facts | {"attempt": self.number, "run_dir": str(self.run.path)}
        if self.owns_run():
            try:
                write_json(self.run.summary, summary)
            except OSError:
                if not self._write_summary_in_spare(summary):
                    self.run.summary.unlink(missing_ok=True)  # an earlier start's "finished" must not stand
                    raise
        return summary

    def summary(self) -> dict[str, Any]:
        """Empty unless this attempt wrote it."""
        summary = shared_files.read_json(self.run.summary)
        return summary if summary.get("attempt") == self.number else {}

    def _write_summary_in_spare(self, summary: dict[str, Any]) -> bool:
        with suppress(OSError):
            with self.spare.open("r+") as spare:
                spare.write(to_json(summary) + "\n")
                spare.truncate()
            self.spare.replace(self.run.summary)
            return True
        return False


def _names_run_dir(config: Path) -> bool:
    with suppress(UserError):
        return bool(read_file(config).get("run_dir"))
    return False
