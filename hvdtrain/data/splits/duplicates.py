"""Images that a data set holds more than once: within a split, across its splits, and under different labels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hvdtrain.data.index import Index
from hvdtrain.data.splits.identities import among, of_labels

EXAMPLES = 3
KINDS = {
    "within_train": "training images repeat an earlier one",
    "within_val": "validation images repeat an earlier one",
    "across_splits": "validation images are also in the training split",
    "with_another_label": "images repeat an earlier one under another label",
}


def find(index: Index) -> dict[str, dict[str, Any]]:
    """For each of KINDS, a count, and a few pairs of a duplicate and its original."""
    identities = index.identities
    labels = of_labels(index.labels, index.targets, index.classes)
    split = len(index.train_rows)
    original = _first_rows(identities)
    original_in_val = split + _first_rows(identities[split:])

    def pairs(rows: np.ndarray, original_of: Callable[[int], int] = original.item) -> dict[str, Any]:
        examples = [[index.name(row), index.name(original_of(row))] for row in rows[:EXAMPLES].tolist()]
        return {"count": len(rows), "examples": examples}

    val_rows = np.arange(split, len(identities))
    return {
        "within_train": pairs(np.flatnonzero(original[:split] != np.arange(split))),
        "within_val": pairs(val_rows[original_in_val != val_rows], lambda row: original_in_val.item(row - split)),
        "across_splits": pairs(val_rows[among(identities[split:], identities[:split])]),
        "with_another_label": pairs(np.flatnonzero(labels != labels[original])),
    }


def describe(found: dict[str, dict[str, Any]]) -> list[str]:
    lines = []
    for kind, words in KINDS.items():
        if count := found[kind]["count"]:
            duplicate, original = found[kind]["examples"][0]
            lines.append(f"Duplicates: {count:,} {words}, such as {duplicate}, which is {original}.")
    return lines or ["Duplicates: none."]


def _first_rows(identities: np.ndarray) -> np.ndarray:
    _, first, which = np.unique(identities, return_index=True, return_inverse=True)
    return first[which]
