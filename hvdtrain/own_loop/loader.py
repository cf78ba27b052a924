"""run.loader(): the steps of an epoch, in an order that the seed alone decides."""

from collections.abc import Callable, Iterator

import numpy as np

from hvdtrain.errors import UserError
from hvdtrain.own_loop.batches import Batch
from hvdtrain.own_loop.course import Course, Purpose
from hvdtrain.own_loop.loading import Request, Source


class Loader:
    def __init__(
        self, started: Callable[[], Course], seed: int, source: Source, batch_size: int, shuffle: bool
    ) -> None:
        """It may be made before run.restore(), since a scheduler may need its length."""
        if not 0 < batch_size <= source.samples:
            raise UserError(
                f"The loader's batch size must be from 1 to the {source.samples:,} samples, not {batch_size}."
            )
        self._started = started
        self._seed = seed
        self._source = source
        self._batch_size = batch_size
        self._shuffle = shuffle

    def __len__(self) -> int:
        return self._source.samples // self._batch_size

    def __iter__(self) -> Iterator[Batch]:
        course = self._started()
        course.begin_batches(self._source.samples, self._batch_size)
        epoch = course.position.epoch
        batches = range(course.position.batch, len(self))
        micro_batching = course.cuts.of(self._batch_size)
        own_rows = [micro_batching.cut.rows_of_micro_batch(number) for number in micro_batching.numbers]
        loaded = self._source.load(self._requests(epoch, batches, own_rows))
        for _ in batches:
            micro_batches = [(rows, next(loaded)) for rows in own_rows]
            batch = Batch(self._batch_size, micro_batches, self._source.has_default_collate)
            course.begin_step()
            with course.leavable(is_whole_loop=False):
                yield batch
            course.end_step()
        course.begin_own_code(epoch, Purpose.AFTER_BATCHES)

    def _requests(self, epoch: int, batches: range, own_rows: list[slice]) -> Iterator[Request]:
        """RandomState's stream is frozen, so a run resumes in the same order under any later NumPy."""
        seed = self._seed
        order = np.arange(self._source.samples)
        if self._shuffle:
            np.random.RandomState([seed, epoch]).shuffle(order)
        for batch in batches:
            first = batch * self._batch_size
            for rows in own_rows:
                indices = order[first + rows.start : first + rows.stop].tolist()
                yield Request(indices, [seed, epoch, Purpose.SAMPLES, first + rows.start])
