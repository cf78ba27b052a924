"""The folds of a cross-validation. They are stratified, keep groups and duplicates whole, and cover every row once."""

import warnings

import numpy as np

from hvdtrain.data.splits.holdout import draws_of
from hvdtrain.errors import JobError

MAX_GROUPS_BY_STRATA = 2**27  # scikit-learn counts them in a dense table
MAX_QUANTILES = 10


def assign(strata: np.ndarray, units: np.ndarray, count: int, seed: int, are_groups: bool) -> np.ndarray:
    """Each row's fold, from 1. Rows of one unit stay together: a group, or an image with its duplicates."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    _, first_rows, unit_of_row = np.unique(draws_of(units, seed), return_index=True, return_inverse=True)
    if len(first_rows) < count:
        kind = "groups" if are_groups else "different images"
        raise JobError(f"--folds {count} needs as many {kind}, but the training split has {len(first_rows)}.")
    if are_groups and len(first_rows) * len(np.unique(strata)) > MAX_GROUPS_BY_STRATA:
        raise JobError(
            f"Folds are limited to {MAX_GROUPS_BY_STRATA:,} groups times classes. "
            "Give each row its fold in a column, and use --split-column and --split-values."
        )
    # The units are numbered in the order of their draws, so the splitters need not shuffle.
    if are_groups:
        splits = StratifiedGroupKFold(count).split(strata, _pooled(strata, count), unit_of_row)
    else:
        splits = StratifiedKFold(count).split(first_rows, _pooled(strata[first_rows], count))
    folds = np.zeros(len(strata), np.int32)
    with warnings.catch_warnings(action="ignore"):  # of a class with fewer images than there are folds
        for number, (_, held) in enumerate(splits, 1):
            folds[held] = number
    return folds if are_groups else folds[unit_of_row]


def quantiles(values: np.ndarray, folds: int) -> np.ndarray:
    """As strata for a target that is a number. Missing values form the last."""
    count = max(1, min(MAX_QUANTILES, len(values) // folds))
    edges = np.nanquantile(values, np.linspace(0, 1, count + 1)[1:])
    return np.searchsorted(edges, values)


def _pooled(strata: np.ndarray, folds: int) -> np.ndarray:
    """scikit-learn refuses data in which no class could be in every fold."""
    return strata if np.bincount(strata).max() >= folds else np.zeros_like(strata)
