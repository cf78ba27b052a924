"""How many unreadable images a split may lose before its results no longer describe the data set."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

ALWAYS_ALLOWED = 5
MAX_CLASS_FRACTION = 0.5


def classes_of(labels: np.ndarray, num_targets: int) -> np.ndarray:
    """An image with a vector of targets belongs to no class."""
    return np.full_like(labels, -1) if num_targets else labels


def check_unreadable(
    split: str, labels: np.ndarray, unreadable_labels: Sequence[int], classes: Sequence[str], max_fraction: float
) -> str:
    """A sentence that says how a split breaks the limit on unreadable images, or "" if it does not.

    `labels` are those of all images of the split, and `unreadable_labels` has one for each unreadable image.
    """
    num_unreadable = len(unreadable_labels)
    allowed = max(ALWAYS_ALLOWED, max_fraction * len(labels)) if max_fraction else 0
    if num_unreadable > allowed:
        return (
            f"{num_unreadable:,} of the {len(labels):,} {split} images cannot be read, "
            f"which is over the limit of {100 * max_fraction:g}%."
        )
    if max_fraction >= MAX_CLASS_FRACTION:
        return ""
    for label, num_lost in sorted(Counter(unreadable_labels).items()):
        class_size = np.count_nonzero(labels == label)
        # An image without a label belongs to no class.
        if label >= 0 and num_lost > MAX_CLASS_FRACTION * class_size:
            return (
                f"{num_lost:,} of the {class_size:,} {split} images of the class {classes[label]!r} cannot be read, "
                "which is over half of that class."
            )
    return ""
