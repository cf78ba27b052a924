"""Targets that are a vector for each image: several labels, numbers, or the probabilities of classes.

Such an image still has one main label, by which the data is ordered, stratified and balanced.
"""

from collections.abc import Iterator

import numpy as np

from hvdtrain.config.tasks import CLASSIFICATION, MULTILABEL, REGRESSION
from hvdtrain.errors import UserError

Label = int | np.ndarray  # a class; or the main label, then the targets, and then --extra-columns
NONE = np.empty((0, 0))
MISSING = 255  # in an array of bytes, which holds only 0 and 1 besides
POSITIVE = 0.5  # a label of a multi-label image counts as present from here on
SUM_TOLERANCE = 0.02  # probabilities are often saved with two decimals
CHUNK_VALUES = 2**22


def compact(values: np.ndarray) -> np.ndarray:
    """Labels of 0 and 1 take a byte each."""
    is_missing = np.isnan(values)
    if ((values == 0) | (values == 1) | is_missing).all():
        return np.where(is_missing, MISSING, values).astype(np.uint8)
    return values


def as_floats(stored: np.ndarray) -> np.ndarray:
    """A missing value is NaN."""
    return np.where(stored == MISSING, np.nan, stored) if stored.dtype == np.uint8 else stored


def joined(parts: list[np.ndarray]) -> np.ndarray:
    are_alike = len({part.dtype for part in parts}) == 1
    return np.concatenate(parts if are_alike else list(map(as_floats, parts)))


def in_chunks(stored: np.ndarray, rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """Those rows, or all, as floats."""
    rows = np.arange(len(stored)) if rows is None else rows
    size = max(1, CHUNK_VALUES // stored.shape[1])
    for start in range(0, len(rows), size):
        yield as_floats(stored[rows[start : start + size]])


def count_positives(stored: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
    return sum(((chunk >= POSITIVE).sum(0) for chunk in in_chunks(stored, rows)), np.zeros(stored.shape[1], np.int64))


def count_known(stored: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
    return sum(((~np.isnan(chunk)).sum(0) for chunk in in_chunks(stored, rows)), np.zeros(stored.shape[1], np.int64))


def main_labels(task: str, stored: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """The likeliest class; or an image's rarest label, by the counts in `positives`; or 0 for numbers."""
    found = [np.empty(0, np.int64)]
    for chunk in in_chunks(stored):
        if task == MULTILABEL:
            is_present = chunk >= POSITIVE
            rarest = np.where(is_present, positives, np.inf).argmin(1)
            found.append(np.where(is_present.any(1), rarest, positives.argmax()))
        else:
            found.append(chunk.argmax(1) if task == CLASSIFICATION else np.zeros(len(chunk), np.int64))
    return np.concatenate(found).astype(np.int32)


def checked(task: str, values: np.ndarray, source: object) -> np.ndarray:
    """Refuses values that the task cannot learn. Probabilities are made to add up to exactly 1."""
    if np.isinf(values).any():
        raise UserError(f"{source} has an infinite target. Write a number, or leave it empty.")
    if task == REGRESSION:
        return values
    if len(outside := values[(values < 0) | (values > 1)]):
        uncertain = " To take -1 for a missing label, pass --drop-unlabelled." if outside[0] == -1 else ""
        raise UserError(
            f"{source} has the label {outside[0]:g}, but each of several labels must be from 0 to 1, or empty. "
            f"For targets that are numbers, pass --task regression.{uncertain if task == MULTILABEL else ''}"
        )
    if task == MULTILABEL:
        return values
    sums = values.sum(-1, keepdims=True)
    is_wrong = ~(np.abs(sums - 1) <= SUM_TOLERANCE) & ~np.isnan(values).all(-1, keepdims=True)
    if is_wrong.any():
        raise UserError(
            f"{source} gives several labels for one image, which add up to {sums[is_wrong][0]:g}. If an image may "
            "have any number of labels, pass --task multilabel; if they are numbers, --task regression. "
            "As soft labels of classes, they must all be given, and add up to 1."
        )
    return values / sums
