"""Reads a run's settings and metrics.jsonl, of any release, while the run may still be writing them."""

import json
import math
from contextlib import suppress
from typing import Any

from hvdtrain.components.factories import GIVEN_IN_PYTHON
from hvdtrain.config.loading import read_file
from hvdtrain.config.presets import stored_settings
from hvdtrain.config.values import as_written
from hvdtrain.errors import UserError
from hvdtrain.files import read_json
from hvdtrain.runtime.folder.run_folder import RunFolder

Line = dict[str, Any]


def read_settings(run: RunFolder) -> dict[str, Any]:
    """To show. config.yaml keeps the recipe's model even where Python gave another, since a requeue goes by it."""
    was_given = read_json(run.summary).get("model") == GIVEN_IN_PYTHON
    shown = {name: as_written(value) for name, value in read_file(run.config).items()}  # without credentials
    return stored_settings(shown) | ({"model": GIVEN_IN_PYTHON} if was_given else {})


def read_metrics(run: RunFolder, strict: bool = False) -> list[Line]:
    """Its whole lines. A damaged one is passed over, or refused if `strict`."""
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


def length_until(run: RunFolder, step: int, validated_step: int | None) -> int:
    """The bytes of the lines that a run keeps when it resumes from `step`."""
    length = 0
    with suppress(OSError):
        *whole, _unfinished = run.metrics.read_bytes().split(b"\n")
        for raw in whole:
            line = parse_line(raw) or {"step": 0}
            if line["step"] > step or ("val_top1" in line and line["step"] == step != validated_step):
                break
            length += len(raw) + 1
    return length


def parse_line(raw: bytes) -> Line | None:
    try:
        line = json.loads(raw)
    except (ValueError, RecursionError):
        return None
    return line if isinstance(line, dict) and isinstance(line.get("step"), int) else None


def numbers(line: Line) -> dict[str, float]:
    """Without its texts, and without the figures that were not finite."""
    return {name: value for name, value in line.items() if isinstance(value, int | float) and math.isfinite(value)}


def curve(lines: list[Line], figure: str) -> tuple[list[float], list[float]]:
    """The epochs at which `figure` was logged, and its values."""
    having = [line for line in map(numbers, lines) if figure in line and "epoch" in line]
    return [line["epoch"] for line in having], [line[figure] for line in having]
