"""Sets runs side by side: the settings that differ, their metrics, and the spread over seeds."""

import json
import math
import os
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hvdtrain.config.schema import DATA_PATHS, DATA_READING, RECIPE, SETTINGS
from hvdtrain.errors import Status, UserError
from hvdtrain.files import read_json
from hvdtrain.runs import provenance
from hvdtrain.runs.history import numbers, read_metrics
from hvdtrain.runs.settings import read_settings
from hvdtrain.runs.standing import State
from hvdtrain.runtime.folder.metrics_lines import Line
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.tasks import MAIN_METRIC, METRICS
from hvdtrain.tasks.metric import LATEST, PREFIX, VAL_LOSS

Cells = dict[str, Any]
ALWAYS_SHOWN = (MAIN_METRIC.name, VAL_LOSS.name)
SHOWN = [name for name, setting in SETTINGS.items() if setting.metadata["group"] != "run" and name != "stage_dir"]
SHOWN += ["max_steps", "val_epochs", "world_size"]
# val_epochs decides which weights can be the best, and when patience ends.
SAME_RECIPE = [name for name in (*RECIPE, "max_steps", "val_epochs") if name != "seed"]
SAME_WORK = [name for name, setting in SETTINGS.items() if setting.metadata["group"] in ("model", "images")]
SAME_WORK += [*DATA_PATHS, "synthetic", "precision"]
# Runs of one recipe get no mean if they differ in one of these. Each name is that of a property of Compared.
ALSO_THE_SAME = {
    "data": "their data, or in its place where a run has no digest of it",
    "code": "their own Python code, which each keeps in code/",
    "micro_batches": "their micro-batches, or under gossip in their number of ranks",
    "parents": "where they have branched from",
}


@dataclass(frozen=True)
class Compared:
    run: RunFolder
    status: str
    settings: dict[str, Any]
    summary: dict[str, Any]
    lines: list[Line]
    seconds: float | None
    standing: Mapping[str, Any]

    @classmethod
    def read(cls, run: RunFolder, standing: Mapping[str, Any]) -> "Compared":
        """`standing` also knows of an attempt with no summary. A run that never began to train has no settings."""
        status = standing["status"]
        summary = read_json(run.summary)
        if run.summary.exists() and summary.get("status") not in list(Status):
            raise UserError(f"{run.summary} is damaged, or is not hvdtrain's.")
        if not run.config.exists():
            if run.metrics.exists():
                raise UserError("Its config.yaml is missing.")
            return cls(run, status, {}, {}, [], None, standing)
        settings = read_settings(run) | {"world_size": provenance.recorded(run).get("world_size")}
        settings["reference_batch_size"] = settings["reference_batch_size"] or settings["global_batch_size"]
        recorded = numbers(summary).get("elapsed_seconds") if status in list(Status) else None
        lines = read_metrics(run, strict=True)
        if status == Status.FINISHED:
            _check_complete(run, summary, lines)
        return cls(run, status, settings, summary, lines, recorded or standing["elapsed_seconds"], standing)

    @property
    def recipe(self) -> str:
        """Without the seed."""
        return _canonical([self.settings.get(name) for name in SAME_RECIPE])

    @cached_property
    def work(self) -> str:
        """What a sample costs. The batch may grow with the ranks."""
        return _canonical([self.settings.get(name) for name in SAME_WORK])

    @property
    def data(self) -> str:
        """The fingerprint is of names and labels alone, which a resized or corrupted copy has too."""
        place = [self.settings[name] for name in DATA_PATHS + DATA_READING]
        return _canonical([self.summary.get("fingerprint"), self.summary.get("data_content") or place])

    @property
    def micro_batches(self) -> str:
        size = self.summary.get("micro_batch_size") or self.summary.get("batch_size")
        ranks = self.settings["world_size"] if self.settings["sync"] == "gossip" else None
        return _canonical([size, self.summary.get("micro_batch_size_changed_at") or [], ranks])

    @property
    def parents(self) -> str:
        """Two branches are alike if they left like runs at the same steps."""
        return _canonical([[parent["step"], parent["settings"]] for parent in self.summary.get("parents", [])])

    @cached_property
    def code(self) -> frozenset[str]:
        """The fingerprints of the user's components. No setting tells apart two that were given in Python."""
        return frozenset(file.name for file in self.run.code.glob("*.py"))

    def metrics(self, names: Sequence[str]) -> Cells:
        """The best validation is that of best.safetensors. Until the run has said which, the main metric does.

        A test split chooses nothing, so there it is the last.
        """
        validations = [line for line in map(numbers, self.lines) if MAIN_METRIC.name in line]
        best_step = self.summary.get("best_step") if self.status in list(Status) else None
        by = LATEST if any(line.get("val_split") == "test" for line in self.lines) else MAIN_METRIC.name
        best = max(validations, key=lambda line: (line["step"] == best_step, line[by]), default={})
        last = validations[-1] if validations else {}
        row = {"epoch": numbers(self.lines[-1]).get("epoch") if self.lines else None, "best_epoch": best.get("epoch")}
        row |= {_column(name, at_best=True): best.get(name) for name in names}
        row |= {_column(name, at_best=False): last.get(name) for name in names}
        return row | {"seconds": self.seconds}


class Comparison:
    def __init__(self, runs: Sequence[Compared], sorted_by: str | None = None) -> None:
        shared = os.path.commonpath([each.run.path.parent for each in runs])
        self.runs = {os.path.relpath(each.run.path, shared): each for each in runs}
        begun = [each for each in runs if each.settings]
        self.differing = [name for name in SHOWN if _differs([each.settings[name] for each in begun], name)]
        criteria = [name for each in runs if isinstance(name := each.summary.get("best_by"), str)]
        self._metrics = list(dict.fromkeys([*ALWAYS_SHOWN, *(name for name in criteria if name != LATEST)]))
        if sorted_by:
            self._sort(sorted_by.removeprefix("--").replace("-", "_"))

    def settings_of(self, run: Compared) -> Cells:
        return {name: run.settings.get(name) for name in self.differing}

    def rows(self) -> list[Cells]:
        return [
            {
                "run": name,
                **self.settings_of(run),
                "status": run.status,
                **run.metrics(self._metrics),
                **self._speed(run),
            }
            for name, run in self.runs.items()
        ]

    def _speed(self, run: Compared) -> Cells:
        """Where the ranks differ. The speed-up is over the same work on the fewest ranks."""
        if "world_size" not in self.differing:
            return {}
        ranks = run.settings.get("world_size")
        throughput = run.standing["images_per_second"]
        alike = [each for each in self.runs.values() if each.standing["images_per_second"] and each.work == run.work]
        slowest = min(alike, key=lambda each: each.settings["world_size"] or math.inf, default=run)
        return {
            "images_per_second": throughput,
            "speed_up": throughput and throughput / slowest.standing["images_per_second"],
            "rank_hours": ranks and run.seconds and ranks * run.seconds / 3600,
        }

    def _sort(self, typed: str) -> None:
        """Runs without a value come last."""
        rows = {row["run"]: row for row in self.rows()}
        columns = list(next(iter(rows.values())))
        other_names = {name: _column(name, at_best=True) for name in self._metrics} | {"time": "seconds"}
        column = other_names.get(typed, typed)
        if column not in columns:
            raise UserError(f"--sort {typed} is no column of this table. Choose one of: {', '.join(columns)}.")
        known = {name: row[column] for name, row in rows.items() if row[column] is not None}
        are_numbers = all(isinstance(value, int | float) for value in known.values())
        order = sorted(
            known,
            key=lambda name: known[name] if are_numbers else str(known[name]),
            reverse=self._is_higher_better(column),
        )
        self.runs = {name: self.runs[name] for name in order} | self.runs

    def _is_higher_better(self, column: str) -> bool:
        lower = {metric.name for metric in METRICS if metric.is_lower_better}
        criteria = [each.settings.get("best_by", "") for each in self.runs.values()]
        lower |= {name.removeprefix("min:") for name in criteria if name.startswith("min:")}
        higher = [_column(name, at_best) for name in self._metrics if name not in lower for at_best in (True, False)]
        return column in (*higher, "images_per_second", "speed_up")

    def over_seeds(self) -> Iterator[tuple[Cells, Cells]]:
        """For finished runs that differ only in seed: a row of means, and one of sample standard deviations."""
        groups: defaultdict[object, dict[int, str]] = defaultdict(dict)
        for name, run in self.runs.items():
            if run.status == Status.FINISHED:
                experiment = (run.recipe, *(getattr(run, aspect) for aspect in ALSO_THE_SAME))
                groups[experiment].setdefault(run.settings["seed"], name)  # a repeat is no new sample
        for names in (list(group.values()) for group in groups.values() if len(group) > 1):
            members = [self.runs[name] for name in names]
            shared = {
                name: value
                for name, value in self.settings_of(members[0]).items()
                if all(member.settings[name] == value for member in members)
            }
            metrics = [member.metrics(self._metrics) for member in members]
            columns = {name: [row[name] for row in metrics] for name in metrics[0]}
            whole = {name: values for name, values in columns.items() if None not in values}
            heading = {"run": ", ".join(names), **shared}
            yield (
                heading | {"status": "mean"} | {name: statistics.fmean(values) for name, values in whole.items()},
                heading | {"status": "std"} | {name: statistics.stdev(values) for name, values in whole.items()},
            )

    def warnings(self) -> Iterator[str]:
        for key in ("fingerprint", "data_content"):
            if len({_canonical(run.summary[key]) for run in self.runs.values() if run.summary.get(key)}) > 1:
                yield "WARNING: These runs did not all have the same data, so their metrics may not compare."
                break
        firsts: dict[str, str] = {}
        for name, run in self.runs.items():
            if run.status in (Status.FAILED, State.DEAD):
                yield f"{name} has failed, so it is in no mean: {run.standing['last_stop']}"
            if not run.settings:
                continue
            first = firsts.setdefault(run.recipe, name) if run.status == Status.FINISHED else name
            for aspect, words in ALSO_THE_SAME.items():
                if getattr(run, aspect) != getattr(self.runs[first], aspect):
                    yield f"{first} and {name} differ in {words}. So they get no mean together."
            if warning := run.summary.get("val_warning"):
                yield f"{name}: {warning}"


def _column(metric: str, at_best: bool) -> str:
    """The loss of the best weights need not be the lowest, so it is not called the best."""
    name = metric.removeprefix(PREFIX)
    if not at_best:
        return f"last_{name}"
    return f"{name}_at_best" if metric == VAL_LOSS.name else f"best_{name}"


def _check_complete(run: RunFolder, summary: dict[str, Any], lines: list[Line]) -> None:
    """A finished run's metrics end with the validation that its summary gives, and hold the best one."""
    by_step = {line["step"]: line[MAIN_METRIC.name] for line in map(numbers, lines) if MAIN_METRIC.name in line}
    last = (summary.get("step"), summary.get(MAIN_METRIC.name))
    if list(by_step.items())[-1:] != [last] or summary.get("best_step") not in (None, *by_step):
        raise UserError(f"{run.metrics} is damaged: its validations are not those that {run.summary.name} gives.")


def _differs(values: list[Any], name: str) -> bool:
    known = [value for value in values if value is not None or name in SETTINGS]  # a live run has no summary yet
    return any(value != known[0] for value in known)


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=repr)
