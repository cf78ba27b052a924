"""Reads metrics.jsonl, while the run may still be writing it."""

import sys
from contextlib import suppress

from hvdtrain.errors import UserError
from hvdtrain.files import read_json
from hvdtrain.runs.evaluations import TEST
from hvdtrain.runs.settings import read_settings
from hvdtrain.runtime.folder.metrics_lines import Line, parse_line
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.tasks.metric import LATEST
from hvdtrain.tasks.names import main_metric_in


def read_metrics(run: RunFolder, strict: bool = False) -> list[Line]:
    """Its whole lines. A damaged one is skipped, or refused if `strict`."""
    try:
        *whole, _unfinished = run.metrics.read_bytes().split(b"\n")
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UserError(f"Cannot read {run.metrics}: {error.strerror}.") from None
    lines = [parse_line(raw) for raw in whole]
    if strict and None in lines:
        raise UserError(f"Line {lines.index(None) + 1} of {run.metrics} is damaged.")
    return [line for line in lines if line]


def numbers(line: Line) -> dict[str, float]:
    """Without its texts, and without the metrics that were not finite."""
    largest = sys.float_info.max
    return {name: value for name, value in line.items() if isinstance(value, int | float) and abs(value) <= largest}


def curve(lines: list[Line], metric: str) -> tuple[list[float], list[float]]:
    """The epochs at which `metric` was logged, and its values."""
    having = [line for line in map(numbers, lines) if metric in line and "epoch" in line]
    return [line["epoch"] for line in having], [line[metric] for line in having]


def validates_on_test(lines: list[Line]) -> bool:
    return any(line.get("val_split") == TEST for line in lines)


def best_by(run: RunFolder) -> str:
    """The metric that chooses the run's best weights. A live run has no summary to say it."""
    if named := read_json(run.summary).get("best_by"):
        return str(named)
    with suppress(UserError):
        if validates_on_test(read_metrics(run)):
            return LATEST
        return read_settings(run)["best_by"].removeprefix("min:").removeprefix("max:")
    return main_metric_in(read_json(run.summary)).name
