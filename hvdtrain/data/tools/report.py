"""How a data set was read: in full for `hvdtrain inspect`, and in a few lines at every start."""

from typing import Any

import numpy as np

from hvdtrain.data.index import Index

FIRST_CLASSES = 5
UNITS = {"files": "files", "members": "archive members", "rows": "table rows"}


def describe(index: Index) -> dict[str, Any]:
    facts = index.facts
    train_samples = len(index.train_rows)
    splits = {"train": index.labels[:train_samples], "val": index.labels[train_samples:]}
    counts = {split: np.bincount(labels, minlength=len(index.classes)).tolist() for split, labels in splits.items()}
    left_out = {unit: sum(kind["count"] for kind in facts["left_out"] if kind["unit"] == unit) for unit in UNITS}
    return {
        "name": facts["name"],
        "layout": facts["layout"],
        "fingerprint": facts["fingerprint"],
        "splits": {split: len(labels) for split, labels in splits.items()},
        "test_images": len(index.test_rows),
        "classes": [
            {"class": name, "train": train, "val": val}
            for name, train, val in zip(index.classes, counts["train"], counts["val"], strict=True)
        ],
        "account": {
            unit: {"found": found, "used": found - left_out[unit], "left_out": left_out[unit]}
            for unit, found in facts["found"].items()
        },
        "left_out": facts["left_out"],
        "notices": facts["notices"],
    }


def short_form(index: Index) -> list[str]:
    facts = index.facts
    classes = index.classes
    names = ", ".join(classes[:FIRST_CLASSES]) + (", ..." if len(classes) > FIRST_CLASSES else "")
    return [
        f"Reading {facts['name']}: {facts['layout']}.",
        f"Found {len(index.train_rows):,} training and {len(index.val_rows):,} validation images "
        f"in {len(classes):,} classes: {names}",
        *map(_left_out, facts["left_out"]),
        *facts["notices"],
    ]


def _left_out(kind: dict[str, Any]) -> str:
    count = kind["count"]
    unit = UNITS[kind["unit"]]
    prefix = "WARNING: " if kind["warn"] else ""
    example = kind["examples"][0]
    if count > 1:
        return f"{prefix}Left out {count:,} {unit} ({kind['reason']}), such as {example}"
    return f"{prefix}Left out {count} {unit.removesuffix('s')} ({kind['reason']}): {example}"
