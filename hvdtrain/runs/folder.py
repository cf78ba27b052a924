"""The run folder: where each file lies, and those that describe the run."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from hvdtrain.config import Config
from hvdtrain.config.presets import Presets
from hvdtrain.files import read_json, write_json, write_text

SUMMARY_KEYS = (
    "status stop_reason message dataset step world_size batch_size global_batch_size train_samples val_samples "
    "val_top1 val_top5 val_loss images_per_second skipped_images"
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.presets = path / "presets.json"
        self.summary = path / "summary.json"
        self.metrics = path / "metrics.jsonl"
        self.weights = path / "model.safetensors"
        self.best_weights = path / "best.safetensors"
        self.stop_file = path / "STOP"
        self.checkpoints = path / "checkpoints"
        self.tensorboard = path / "tensorboard"
        self.logs = path / "logs"

    @classmethod
    def holding(cls, weights: Path) -> "RunFolder | None":
        """The run that this is the folder of, or a file or a checkpoint in."""
        folder = weights.absolute() if weights.is_dir() else weights.absolute().parent
        run = cls(folder.parent if folder.name == "checkpoints" else folder)
        return run if run.config.is_file() and run.checkpoints.is_dir() else None

    def attempt(self, number: int) -> "Attempt":
        return Attempt(self, number)

    def latest_attempt(self) -> "Attempt":
        """Number 0 where the run has never started."""
        numbers = [path.name.removeprefix("attempt-") for path in self.logs.glob("attempt-*")]
        return self.attempt(max((int(number) for number in numbers if number.isdecimal()), default=0))

    def write_presets(self, config: Config) -> None:
        write_json(self.presets, asdict(Presets.behind(config)))

    def write_config(self, config: Config) -> None:
        heading = "# Every setting of this run. Pass it to --config to run it again.\n"
        if self.config.exists() and not self.config.read_bytes().startswith(heading.encode()):
            self.config.replace(self.path / "config.yaml.orig")  # the user's own
        settings = {name: value for name, value in config.as_dict().items() if name != "run_dir"}
        write_text(self.config, heading + yaml.safe_dump(settings, sort_keys=False, default_flow_style=None))


@dataclass(frozen=True)
class Attempt:
    """One start of the run. The latest owns the run folder."""

    run: RunFolder
    number: int

    @property
    def folder(self) -> Path:
        return self.run.logs / f"attempt-{self.number:04d}"

    def owns_run(self) -> bool:
        return not self.run.attempt(self.number + 1).folder.exists()

    def write_summary(self, facts: dict[str, Any]) -> dict[str, Any]:
        summary = dict.fromkeys(SUMMARY_KEYS.split()) | facts | {"attempt": self.number, "run_dir": str(self.run.path)}
        if self.owns_run():
            write_json(self.run.summary, summary)
        return summary

    def summary(self) -> dict[str, Any]:
        """Empty unless this attempt wrote it."""
        summary = read_json(self.run.summary)
        return summary if summary.get("attempt") == self.number else {}
