"""How a data set was read: in full for `hvdtrain inspect`, and in a few lines when a job starts."""

from typing import Any

import numpy as np

from hvdtrain.config.tasks import CLASSIFICATION, REGRESSION, count_outputs
from hvdtrain.data import targets
from hvdtrain.data.formats.assembling import IN_TEST_SPLIT
from hvdtrain.data.index import Index

FIRST_CLASSES = 5
UNITS = {"files": "files", "members": "archive members", "rows": "table rows"}


def describe(index: Index) -> dict[str, Any]:
    facts = index.facts
    train_samples = len(index.train_rows)
    splits = {"train": np.arange(train_samples), "val": np.arange(train_samples, len(index.labels))}
    left_out = {unit: sum(kind["count"] for kind in facts["left_out"] if kind["unit"] == unit) for unit in UNITS}
    return {
        "name": facts["name"],
        "layout": facts["layout"],
        "fingerprint": facts["fingerprint"],
        "task": index.task,
        "splits": {split: len(rows) for split, rows in splits.items()},
        "test_images": len(index.test_rows),
        "validates_on_test": facts["validates_on_test"],
        "classes": _classes(index, splits),
        "account": {
            unit: {"found": found, "used": found - left_out[unit], "left_out": left_out[unit]}
            for unit, found in facts["found"].items()
        },
        "left_out": facts["left_out"],
        "notices": facts["notices"],
    }


def _classes(index: Index, splits: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    """How many images have each class or label, or a value for each target."""
    columns = {split: _counts(index, rows) for split, rows in splits.items()}
    if index.task != CLASSIFICATION:
        columns["missing"] = len(index.targets) - targets.count_known(index.targets)
    if index.task == REGRESSION:
        summaries: dict[str, Any] = {"min": np.nanmin, "mean": np.nanmean, "max": np.nanmax}
        columns |= {name: summarise(index.targets, 0) for name, summarise in summaries.items()}
    return [
        {"class": name} | {column: values[number].item() for column, values in columns.items()}
        for number, name in enumerate(index.classes)
    ]


def _counts(index: Index, rows: np.ndarray) -> np.ndarray:
    if index.task == CLASSIFICATION:
        return np.bincount(index.labels[rows], minlength=len(index.classes))
    return (targets.count_known if index.task == REGRESSION else targets.count_positives)(index.targets, rows)


def short_form(index: Index) -> list[str]:
    facts = index.facts
    classes = index.classes
    names = ", ".join(classes[:FIRST_CLASSES]) + (", ..." if len(classes) > FIRST_CLASSES else "")
    other_split = "test" if facts["validates_on_test"] else "validation"
    lines = [
        f"Reading {facts['name']}: {facts['layout']}.",
        f"Found {len(index.train_rows):,} training and {len(index.val_rows):,} {other_split} images "
        f"{'in' if index.task == CLASSIFICATION else 'with'} {count_outputs(index.task, len(classes))}: {names}",
    ]
    if index.test_rows:
        lines.append(f"The test split has {len(index.test_rows):,} more images, for `hvdtrain evaluate --split test`.")
    lines += [_left_out(kind) for kind in facts["left_out"] if kind["reason"] != IN_TEST_SPLIT]
    return [*lines, *facts["notices"]]


def _left_out(kind: dict[str, Any]) -> str:
    count = kind["count"]
    unit = UNITS[kind["unit"]]
    prefix = "WARNING: " if kind["warn"] else ""
    example = kind["examples"][0]
    if count > 1:
        return f"{prefix}Left out {count:,} {unit} ({kind['reason']}), such as {example}"
    return f"{prefix}Left out {count} {unit.removesuffix('s')} ({kind['reason']}): {example}"
