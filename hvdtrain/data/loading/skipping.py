"""How many unreadable images a split may lose before its results no longer describe the data set."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

ALWAYS_ALLOWED = 5
MAX_CLASS_SHARE = 0.5


def check_unreadable(
    split: str, labels: np.ndarray, unreadable_labels: Sequence[int], classes: Sequence[str], max_share: float
) -> str:
    """A sentence that says how a split breaks the limit on unreadable images, or "" if it does not.

    `labels` are those of all images of the split, and `unreadable_labels` has one for each unreadable image.
    """
    num_unreadable = len(unreadable_labels)
    allowed = max(ALWAYS_ALLOWED, max_share * len(labels)) if max_share else 0
    if num_unreadable > allowed:
        return (
            f"{num_unreadable:,} of the {len(labels):,} {split} images cannot be read, "
            f"which is over the limit of {100 * max_share:g}%."
        )
    if max_share >= MAX_CLASS_SHARE:
        return ""
    for label, num_lost in sorted(Counter(unreadable_labels).items()):
        class_size = np.count_nonzero(labels == label)
        # An image without a label belongs to no class.
        if label >= 0 and num_lost > MAX_CLASS_SHARE * class_size:
            return (
                f"{num_lost:,} of the {class_size:,} {split} images of the class {classes[label]!r} cannot be read, "
                "which is over half of that class."
            )
    return ""
