"""Sets runs side by side: the settings that differ, their figures, and the spread over seeds."""

import json
import os
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hvdtrain.config.schema import RECIPE, SETTINGS
from hvdtrain.errors import Status, UserError
from hvdtrain.files import read_json
from hvdtrain.runs.history import Line, numbers, read_metrics, read_settings
from hvdtrain.runtime.folder.run_folder import RunFolder

Cells = dict[str, Any]
FIGURES = ("val_top1", "val_loss")
SHOWN = [name for name, setting in SETTINGS.items() if setting.metadata["group"] != "run" and name != "stage_dir"]
SHOWN += ["max_steps", "world_size"]
SAME_EXPERIMENT = [name for name in (*RECIPE, "max_steps") if name != "seed"]


@dataclass(frozen=True)
class Compared:
    run: RunFolder
    status: str
    settings: dict[str, Any]
    summary: dict[str, Any]
    lines: list[Line]
    seconds: float | None

    @classmethod
    def read(cls, run: RunFolder, status: str, seconds: float | None) -> "Compared":
        """The status and the seconds are those of `hvdtrain status`, which also knows of a start with no summary."""
        summary = read_json(run.summary)
        if run.summary.exists() and summary.get("status") not in list(Status):
            raise UserError(f"{run.summary} is damaged, or is not hvdtrain's.")
        if not run.config.exists():
            raise UserError(f"It has no config.yaml, so it never began to train. {summary.get('message', '')}".strip())
        settings = read_settings(run) | {"world_size": summary.get("world_size")}
        recorded = numbers(summary).get("elapsed_seconds") if status in list(Status) else None
        return cls(run, status, settings, summary, read_metrics(run, strict=True), recorded or seconds)

    @property
    def experiment(self) -> str:
        """Its data and its recipe, without the seed."""
        return _canonical([self.summary.get("fingerprint"), *(self.settings[each] for each in SAME_EXPERIMENT)])

    @cached_property
    def code(self) -> frozenset[str]:
        """The fingerprints of the user's parts. No setting tells apart two that were given in Python."""
        return frozenset(file.name for file in self.run.code.glob("*.py"))

    def figures(self, names: Sequence[str]) -> Cells:
        """The best validation is that of best.safetensors. Until the run has said which, it goes by top-1.

        A test split chooses nothing, so there it is the last.
        """
        validations = [line for line in map(numbers, self.lines) if "val_top1" in line]
        best_step = self.summary.get("best_step") if self.status in list(Status) else None
        by = "step" if any(line.get("val_split") == "test" for line in self.lines) else "val_top1"
        best = max(validations, key=lambda line: (line["step"] == best_step, line[by]), default={})
        last = validations[-1] if validations else {}
        row = {"epoch": numbers(self.lines[-1]).get("epoch") if self.lines else None, "best_epoch": best.get("epoch")}
        for prefix, line in (("best", best), ("last", last)):
            row |= {f"{prefix}_{name.removeprefix('val_')}": line.get(name) for name in names}
        return row | {"seconds": self.seconds}


class Comparison:
    def __init__(self, runs: Sequence[Compared]) -> None:
        shared = os.path.commonpath([each.run.path.parent for each in runs])
        self.runs = {os.path.relpath(each.run.path, shared): each for each in runs}
        self.differing = [name for name in SHOWN if _differs([each.settings[name] for each in runs], name)]
        criteria = [name for each in runs if isinstance(name := each.summary.get("best_by"), str)]
        self._figures = list(dict.fromkeys([*FIGURES, *(name for name in criteria if name != "step")]))

    def settings_of(self, run: Compared) -> Cells:
        return {name: run.settings[name] for name in self.differing}

    def rows(self) -> list[Cells]:
        return [
            {"run": name, **self.settings_of(run), "status": run.status, **run.figures(self._figures)}
            for name, run in self.runs.items()
        ]

    def over_seeds(self) -> Iterator[tuple[Cells, Cells]]:
        """For finished runs that differ only in seed: a row of means, and one of sample standard deviations."""
        groups: defaultdict[object, dict[int, str]] = defaultdict(dict)
        for name, run in self.runs.items():
            if run.status == Status.FINISHED:
                groups[run.experiment, run.code].setdefault(run.settings["seed"], name)  # a repeat is no new sample
        for names in (list(group.values()) for group in groups.values() if len(group) > 1):
            members = [self.runs[name] for name in names]
            shared = {
                name: value
                for name, value in self.settings_of(members[0]).items()
                if all(member.settings[name] == value for member in members)
            }
            figures = [member.figures(self._figures) for member in members]
            columns = {name: [row[name] for row in figures] for name in figures[0]}
            whole = {name: values for name, values in columns.items() if None not in values}
            heading = {"run": ", ".join(names), **shared}
            yield (
                heading | {"status": "mean"} | {name: statistics.fmean(values) for name, values in whole.items()},
                heading | {"status": "std"} | {name: statistics.stdev(values) for name, values in whole.items()},
            )

    def doubts(self) -> Iterator[str]:
        if (
            len({_canonical(run.summary["fingerprint"]) for run in self.runs.values() if "fingerprint" in run.summary})
            > 1
        ):
            yield "WARNING: These runs did not all have the same data, so their figures may not compare."
        firsts: dict[str, str] = {}
        for name, run in self.runs.items():
            if run.code != self.runs[first := firsts.setdefault(run.experiment, name)].code:
                yield f"{first} and {name} differ in their own Python code, which each keeps in code/."
            if warning := run.summary.get("val_warning"):
                yield f"{name}: {warning}"


def _differs(values: list[Any], name: str) -> bool:
    known = [value for value in values if value is not None or name in SETTINGS]  # a live run has no summary yet
    return any(value != known[0] for value in known)


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=repr)
