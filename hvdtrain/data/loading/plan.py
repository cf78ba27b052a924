"""Which samples each step takes: a pure function of the seed and the step."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hvdtrain.runtime.gradients.cut import dealt, divide_up

Rows = range | np.ndarray


@dataclass(frozen=True)
class BatchRequest:
    """Rows of a source to make into images. `position` is the first row's in its order. Only training has an epoch."""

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
        # Copies of an image lie far apart in a step, so that they are not normalised or mixed together.
        self._spread = np.argsort(np.arange(global_batch_size) % repeats, kind="stable")

    def request(self, step: int, own: slice, side: int) -> BatchRequest:
        """For those rows of the step's global batch."""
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
        chosen = self._order[(first + self._spread[own]) // self.repeats]
        return BatchRequest(take(self.rows, chosen), side, epoch, first + own.start)


def _balanced(order: np.ndarray, labels: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """The classes take turns to fill an order of the same length. One repeats an image only when it has no other."""
    by_class = order[np.argsort(labels[order], kind="stable")]
    _, starts, counts = np.unique(labels[by_class], return_index=True, return_counts=True)
    rounds = np.arange(len(order)) // len(counts)
    classes = np.resize(random.permutation(len(counts)), len(order))
    return random.permutation(by_class[starts[classes] + rounds % counts[classes]])


def validation_requests(
    rows: Rows, batch_size: int, rank: int, ranks: int, side: int, batches_per_rank: int = 1
) -> Iterator[BatchRequest]:
    """Every row once, in as many rounds on every rank. Batches are dealt whole, so a rank may get none in a round."""
    in_round = batch_size * batches_per_rank * ranks
    for first in range(0, len(rows), in_round):
        places = np.arange(first, min(first + in_round, len(rows)))
        own = dealt(divide_up(len(places), batch_size), rank, ranks)
        start = own.start * batch_size
        yield BatchRequest(take(rows, places[start : own.stop * batch_size]), side, position=first + start)


def take(rows: Rows, places: np.ndarray) -> np.ndarray:
    return places + rows.start if isinstance(rows, range) else rows[places]
