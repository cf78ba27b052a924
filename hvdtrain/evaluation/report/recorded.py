"""What a run folder has on record, read once for all sections of the page."""

from typing import Any, NamedTuple

from hvdtrain.config.values import as_written
from hvdtrain.files import read_json
from hvdtrain.runs import history, provenance
from hvdtrain.runs.settings import read_settings
from hvdtrain.runtime.folder.metrics_lines import Line
from hvdtrain.runtime.folder.run_folder import RunFolder


class Recorded(NamedTuple):
    folder: RunFolder
    settings: dict[str, Any]  # in the types that YAML has, and without credentials
    summary: dict[str, Any]  # empty while the run is going on
    provenance: dict[str, Any]
    lines: list[Line]

    @classmethod
    def read(cls, run: RunFolder) -> "Recorded":
        settings = {name: as_written(value) for name, value in read_settings(run).items()}
        return cls(run, settings, read_json(run.summary), provenance.recorded(run), history.read_metrics(run))

    @property
    def validations(self) -> list[dict[str, float]]:
        return [line for line in map(history.numbers, self.lines) if "val_loss" in line and "epoch" in line]

    def validation_at(self, step: int | None) -> dict[str, float]:
        """Empty if there was none."""
        return next((line for line in self.validations if line["step"] == step), {})
