"""AUROC and average precision of each label, exactly, and with the same bits on any number of ranks.

Both follow from how many negative images score below each positive one. So only the positives' scores travel, each
rank counts its own negatives, and the counts are summed.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from hvdtrain.runtime.ranks.world import World

LABELS_AT_ONCE = 32


class Areas(NamedTuple):
    """In percent, for each label. NaN where a label has no positive image, or no negative one."""

    auroc: np.ndarray
    average_precision: np.ndarray


class Ranking:
    def __init__(self, labels: int) -> None:
        self._labels = labels
        self._negatives = [np.empty((labels, 0), np.float32)]  # scores by label; NaN where the image is no negative
        self._positive_labels = [np.empty(0, np.int32)]
        self._positive_scores = [np.empty(0, np.float32)]

    def add(self, scores: np.ndarray, is_positive: np.ndarray, is_negative: np.ndarray) -> None:
        """Each is images x labels. A score that is NaN counts as the worst that it could be."""
        scores = np.where(np.isnan(scores), np.where(is_positive, -np.inf, np.inf), scores).astype(np.float32)
        self._negatives.append(np.where(is_negative, scores, np.float32("nan")).T)
        self._positive_labels.append(is_positive.nonzero()[1].astype(np.int32))
        self._positive_scores.append(scores[is_positive])

    def areas(self, world: World | None) -> Areas:
        """With a world, every rank must call it."""
        positives = self._positives(world)
        counts = np.concatenate(list(self._count_negatives(positives)))
        if world:
            counts = world.sum(torch.from_numpy(counts), "validation.negatives").numpy()
        ends = np.cumsum([2 * len(scores) + 1 for scores in positives])
        areas = [_areas(scores, own) for scores, own in zip(positives, np.split(counts, ends), strict=False)]
        return Areas(*(100 * np.array(areas).T))

    def _positives(self, world: World | None) -> list[np.ndarray]:
        """Each label's scores of all ranks, from the lowest."""
        own = np.concatenate(self._positive_labels), np.concatenate(self._positive_scores)
        of_ranks = world.gather(own, "validation.positives") if world else [own]
        labels, scores = map(np.concatenate, zip(*of_ranks, strict=True))
        ends = np.cumsum(np.bincount(labels, minlength=self._labels))
        return [np.sort(own) for own in np.split(scores[np.argsort(labels, kind="stable")], ends[:-1])]

    def _count_negatives(self, positives: list[np.ndarray]) -> Iterator[np.ndarray]:
        """For each label: those below each positive, those not above each, and all."""
        for first in range(0, self._labels, LABELS_AT_ONCE):
            labels = slice(first, first + LABELS_AT_ONCE)
            block = np.concatenate([each[labels] for each in self._negatives], axis=1)
            for column, scores in zip(block, positives[labels], strict=True):
                negatives = np.sort(column[~np.isnan(column)])
                below, not_above = (negatives.searchsorted(scores, side) for side in ("left", "right"))
                yield np.concatenate([below, not_above, [len(negatives)]]).astype(np.int64)


def _areas(positives: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    negatives = counts[-1]
    if not (len(positives) and negatives):
        return np.nan, np.nan
    below, not_above = np.split(counts[:-1], 2)
    hits = len(positives) - positives.searchsorted(positives)  # with each positive's score as the threshold
    auroc = (below + not_above).mean() / (2 * negatives)
    return auroc, (hits / (hits + negatives - below)).mean()
