"""Sets runs side by side: the settings that differ, their metrics, and the spread over seeds."""

import json
import math
import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hvdtrain.config.schema import DATA_PATHS, DATA_READING, DEFAULTS, RECIPE, SETTINGS
from hvdtrain.errors import Status, UserError, did_you_mean
from hvdtrain.files import read_json
from hvdtrain.runs import evaluations, folds, provenance
from hvdtrain.runs.history import numbers, read_metrics, validates_on_test
from hvdtrain.runs.settings import read_settings
from hvdtrain.runs.standing import State
from hvdtrain.runtime.folder.metrics_lines import Line
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.tasks.metric import LATEST, PREFIX, VAL_LOSS, Metric
from hvdtrain.tasks.names import METRICS, main_metric_in

Cells = dict[str, Any]
SHOWN = [name for name, setting in SETTINGS.items() if setting.metadata["group"] != "run" and name != "stage_dir"]
SHOWN += ["max_steps", "val_epochs", "world_size"]
# val_epochs decides which weights can be the best, and when patience ends.
SAME_RECIPE = [name for name in (*RECIPE, "max_steps", "val_epochs") if name not in ("seed", "fold")]
SAME_WORK = [name for name, setting in SETTINGS.items() if setting.metadata["group"] in ("model", "images")]
SAME_WORK += [*DATA_PATHS, "synthetic", "precision"]
# Runs of one recipe are not averaged if they differ in one of these. Each name is that of a property of Compared.
ALSO_THE_SAME = {
    "data": "their data, or in its path if a run has no checksum of it",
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
        if settings["group_column"] == "none":
            settings["group_column"] = None
        settings["reference_batch_size"] = settings["reference_batch_size"] or settings["global_batch_size"]
        recorded = numbers(summary).get("elapsed_seconds") if status in list(Status) else None
        lines = read_metrics(run, strict=True)
        if lines and all(line.get("val_split") in (None, *evaluations.SPLITS) for line in lines):
            settings["split_seed"] = DEFAULTS["split_seed"]  # it has not been used to draw a split
        if status == Status.FINISHED:
            _check_complete(run, summary, lines)
        return cls(run, status, settings, summary, lines, recorded or standing["elapsed_seconds"], standing)

    @property
    def recipe(self) -> str:
        """Without the seed and the fold."""
        return _canonical([self.settings.get(name) for name in SAME_RECIPE])

    @property
    def experiment(self) -> object:
        """The same for runs that differ only in their seed or their fold."""
        return self.recipe, *(getattr(self, aspect) for aspect in ALSO_THE_SAME)

    @property
    def main_metric(self) -> Metric:
        return main_metric_in(self.settings)

    @cached_property
    def kept(self) -> dict[str, dict[str, Any]]:
        """By split, what `hvdtrain evaluate` has kept in the run."""
        return {split: facts for split in evaluations.SPLITS if (facts := evaluations.latest(self.run, split))}

    @cached_property
    def validates_on_test(self) -> bool:
        return validates_on_test(self.lines)

    @cached_property
    def work(self) -> str:
        """The settings that decide what a sample costs. The batch size is left out, as it may grow with the ranks."""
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
        """Two branches are alike if they started at the same steps from runs with the same settings."""
        return _canonical([[parent["step"], parent["settings"]] for parent in self.summary.get("parents", [])])

    @cached_property
    def code(self) -> frozenset[str]:
        """The fingerprints of the user's components. No setting tells apart two that were given in Python."""
        return frozenset(file.name for file in self.run.code.glob("*.py"))

    def metrics(self, names: Sequence[str]) -> Cells:
        """The best validation is that of best.safetensors. Until the summary names it, the main metric decides.

        A test split never chooses the best weights, so there the last validation counts as the best.
        """
        main = self.main_metric
        validations = [line for line in map(numbers, self.lines) if main.name in line]
        best_step = self.summary.get("best_step") if self.status in list(Status) else None
        by = LATEST if self.validates_on_test else main.name
        sign = -1 if by != LATEST and main.is_lower_better else 1
        best = max(validations, key=lambda line: (line["step"] == best_step, sign * line[by]), default={})
        last = validations[-1] if validations else {}
        row = {"epoch": numbers(self.lines[-1]).get("epoch") if self.lines else None, "best_epoch": best.get("epoch")}
        row |= {_column(name, at_best=True): best.get(name) for name in names}
        row |= {_column(name, at_best=False): last.get(name) for name in names}
        return row | {"seconds": self.seconds}


class Comparison:
    def __init__(self, runs: Sequence[Compared], sorted_by: str | None = None, chosen: Sequence[str] = ()) -> None:
        """`chosen` names metrics to show, in place of the usual ones."""
        shared = os.path.commonpath([each.run.path.parent for each in runs])
        self.runs = {os.path.relpath(each.run.path, shared): each for each in runs}
        begun = [each for each in runs if each.settings]
        self.differing = [name for name in SHOWN if _differs([each.settings[name] for each in begun], name)]
        criteria = [name for each in runs if isinstance(name := each.summary.get("best_by"), str)]
        main = [each.main_metric.name for each in begun or runs]
        usual = [*main, VAL_LOSS.name, *(name for name in criteria if name != LATEST)]
        asked_for = [self._logged_name(name) for name in chosen]
        self._metrics = list(dict.fromkeys(asked_for or usual))
        self.chosen = self._metrics if chosen else list(dict.fromkeys(main))
        if sorted_by:
            self._sort(sorted_by.removeprefix("--").replace("-", "_"))

    def _logged_name(self, typed: str) -> str:
        lines = [line for run in self.runs.values() for line in (*run.lines, *run.kept.values())]
        validations = [line for line in lines if "val_samples" in line]
        known = list(dict.fromkeys(name for line in validations for name in numbers(line)))
        for name in (PREFIX + typed, typed):
            if name in known:
                return name
        metrics = [name.removeprefix(PREFIX) for name in known if name.startswith(PREFIX)]
        raise UserError(
            f"These runs have no metric {typed}.{did_you_mean(typed, metrics)} They have: {', '.join(metrics)}."
        )

    def settings_of(self, run: Compared) -> Cells:
        return {name: run.settings.get(name) for name in self.differing}

    def rows(self) -> list[Cells]:
        return [
            {
                "run": name,
                **self.settings_of(run),
                "status": run.status,
                **self._results(run),
                **self._speed(run),
            }
            for name, run in self.runs.items()
        ]

    def _results(self, run: Compared) -> Cells:
        """A test split is named wherever one is scored."""
        row = run.metrics(self._metrics)
        if any(each.validates_on_test for each in self.runs.values()):
            row = {"split": evaluations.TEST if run.validates_on_test else evaluations.VALIDATION} | row
        if any(evaluations.TEST in each.kept for each in self.runs.values()):
            tested = numbers(run.kept.get(evaluations.TEST, {}))
            row |= {_test_column(name): tested.get(name) for name in self.chosen}
        return row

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
            raise UserError(f"--sort {typed} is not a column of this table. Choose one of: {', '.join(columns)}.")
        known = {name: row[column] for name, row in rows.items() if row[column] is not None}
        are_numbers = all(isinstance(value, int | float) for value in known.values())
        order = sorted(
            known,
            key=lambda name: known[name] if are_numbers else str(known[name]),
            reverse=self._is_higher_better(column),
        )
        self.runs = {name: self.runs[name] for name in order} | self.runs

    def _is_higher_better(self, column: str) -> bool:
        lower = {metric.name for metrics in METRICS.values() for metric in metrics if metric.is_lower_better}
        criteria = [each.settings.get("best_by", "") for each in self.runs.values()]
        lower |= {name.removeprefix("min:") for name in criteria if name.startswith("min:")}
        higher = [_column(name, at_best) for name in self._metrics if name not in lower for at_best in (True, False)]
        higher += [_test_column(name) for name in self.chosen if name not in lower]
        return column in (*higher, "images_per_second", "speed_up")

    @cached_property
    def experiments(self) -> list[dict[str, Compared]]:
        """The finished runs by name, in sets that differ only in seed or fold."""
        sets: defaultdict[object, dict[object, str]] = defaultdict(dict)
        for name, run in self.runs.items():
            if run.status == Status.FINISHED:
                sample = (run.settings["seed"], run.settings["fold"] or 0)
                sets[run.experiment].setdefault(sample, name)  # a repeat is no new sample
        return [{name: self.runs[name] for name in each.values()} for each in sets.values()]

    def shared_settings(self, members: Sequence[Compared]) -> Cells:
        own = self.settings_of(members[0])
        return {name: value for name, value in own.items() if all(each.settings[name] == value for each in members)}

    def spreads(self) -> Iterator[tuple[Cells, Cells]]:
        """For each set of several runs: a row of means, and one of sample standard deviations."""
        for runs in (each for each in self.experiments if len(each) > 1):
            members = list(runs.values())
            results = list(map(self._results, members))
            columns = {name: [row[name] for row in results] for name in results[0] if name != "split"}
            whole = {name: values for name, values in columns.items() if None not in values}
            if differ_in_test_images(members):
                whole = {name: values for name, values in whole.items() if name not in map(_test_column, self.chosen)}
            heading = {"run": name_of_set(runs), **self.shared_settings(members)}
            yield (
                heading | {"status": "mean"} | {name: statistics.fmean(values) for name, values in whole.items()},
                heading | {"status": "std"} | {name: statistics.stdev(values) for name, values in whole.items()},
            )

    def warnings(self) -> Iterator[str]:
        for key in ("fingerprint", "data_content"):
            if len({_canonical(run.summary[key]) for run in self.runs.values() if run.summary.get(key)}) > 1:
                yield "WARNING: These runs did not all have the same data, so their metrics may not be comparable."
                break
        for runs in self.experiments:
            first_run = next(iter(runs.values()))
            expected = len({run.settings["seed"] for run in runs.values()}) * (first_run.settings["folds"] or 1)
            if len(runs) < expected and len(runs) > 1:
                yield f"WARNING: {name_of_set(runs)} has only {len(runs)} of its {expected} folds."
        if differ_in_test_images(self.runs.values()):
            yield "WARNING: These runs were tested on different images, so their test metrics are not comparable."
        firsts: dict[str, str] = {}
        for name, run in self.runs.items():
            if run.status in (Status.FAILED, State.DEAD):
                yield f"{name} has failed, so it is left out of the means: {run.standing['last_stop']}"
            if not run.settings:
                continue
            first = firsts.setdefault(run.recipe, name) if run.status == Status.FINISHED else name
            for aspect, words in ALSO_THE_SAME.items():
                if getattr(run, aspect) != getattr(self.runs[first], aspect):
                    yield f"{first} and {name} differ in {words}. So they are not averaged together."
            if warning := run.summary.get("val_warning"):
                yield f"{name}: {warning}"


def name_of_set(runs: Mapping[str, Compared]) -> str:
    """Folds go by the folder that holds them, where they have their usual names."""
    are_folds = all(run.run.path.name == f"{folds.PREFIX}{run.settings['fold']}" for run in runs.values())
    if len(runs) == 1 or not are_folds:
        return ", ".join(runs)
    folders = (os.path.dirname(name) or run.run.path.parent.name for name, run in runs.items())
    return ", ".join(dict.fromkeys(folders))


def _column(metric: str, at_best: bool) -> str:
    """The loss of the best weights need not be the lowest, so it is not called the best."""
    name = metric.removeprefix(PREFIX)
    if not at_best:
        return f"last_{name}"
    return f"{name}_at_best" if metric == VAL_LOSS.name else f"best_{name}"


def differ_in_test_images(runs: Iterable[Compared]) -> bool:
    tested = (run.kept[evaluations.TEST] for run in runs if evaluations.TEST in run.kept)
    return len({facts["val_content"] for facts in tested}) > 1


def _test_column(metric: str) -> str:
    return f"test_{metric.removeprefix(PREFIX)}"


def _check_complete(run: RunFolder, summary: dict[str, Any], lines: list[Line]) -> None:
    """A finished run's metrics end with the validation that its summary gives, and hold the best one."""
    main = main_metric_in(summary).name
    by_step = {line["step"]: line[main] for line in lines if main in line}
    last = (summary.get("step"), summary.get(main))
    if list(by_step.items())[-1:] != [last] or summary.get("best_step") not in (None, *by_step):
        raise UserError(f"{run.metrics} is damaged: its validations are not those that {run.summary.name} gives.")


def _differs(values: list[Any], name: str) -> bool:
    known = [value for value in values if value is not None or name in SETTINGS]  # a live run has no summary yet
    return any(value != known[0] for value in known)


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=repr)
