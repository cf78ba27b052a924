"""Which samples each rank takes at each step: a pure function of the seed and the step."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

Rows = range | np.ndarray


@dataclass(frozen=True)
class BatchRequest:
    """Rows of a source to make into images. Training has an epoch, and the first row's position in its order."""

    rows: np.ndarray
    side: int
    epoch: int | None = None
    position: int = 0


class StepPlan:
    """With `balance_by`, which has a label at each row's number, an epoch holds as much of one class as of another."""

    def __init__(
        self, rows: Rows, global_batch_size: int, seed: int, repeats: int = 1, balance_by: np.ndarray | None = None
    ) -> None:
        self.rows = rows
        self.global_batch_size = global_batch_size
        self.seed = seed
        self.repeats = repeats
        self.steps_per_epoch = len(rows) // global_batch_size
        self._labels = None if balance_by is None else balance_by[take(rows, np.arange(len(rows)))]
        self._epoch = -1
        self._order = np.empty(0, np.int32)
        # Copies of an image lie far apart in a step, so that they go to different ranks and are not mixed together.
        self._spread = np.argsort(np.arange(global_batch_size) % repeats, kind="stable")

    def slice(self, step: int, rank: int, size: int, side: int) -> BatchRequest:
        epoch, within = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.arange(len(self.rows), dtype=np.int32)
            # RandomState's stream is frozen, so a run resumes in the same order under any later NumPy.
            random = np.random.RandomState([self.seed, epoch])
            random.shuffle(self._order)
            if self._labels is not None:
                self._order = _balanced(self._order, self._labels, random)
        first = within * self.global_batch_size
        own = rows_of_rank(self.global_batch_size, rank, size)
        chosen = self._order[(first + self._spread[own]) // self.repeats]
        return BatchRequest(take(self.rows, chosen), side, epoch, first + own.start)


def _balanced(order: np.ndarray, labels: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """The classes take turns to fill an order of the same length. One repeats an image only when it has no other."""
    by_class = order[np.argsort(labels[order], kind="stable")]
    _, starts, counts = np.unique(labels[by_class], return_index=True, return_counts=True)
    rounds = np.arange(len(order)) // len(counts)
    classes = np.resize(random.permutation(len(counts)), len(order))
    return random.permutation(by_class[starts[classes] + rounds % counts[classes]])


def validation_requests(rows: Rows, per_rank: int, rank: int, size: int, side: int) -> Iterator[BatchRequest]:
    """Every row once, in the same number of rounds on every rank. A slice may be empty."""
    for first in range(0, len(rows), per_rank * size):
        round_ = np.arange(first, min(first + per_rank * size, len(rows)))
        yield BatchRequest(take(rows, round_[rows_of_rank(len(round_), rank, size)]), side)


def rows_of_rank(count: int, rank: int, size: int) -> slice:
    return slice(count * rank // size, count * (rank + 1) // size)


def take(rows: Rows, places: np.ndarray) -> np.ndarray:
    return places + rows.start if isinstance(rows, range) else rows[places]
