"""How a step's global batch is cut into micro-batches, and how those are dealt to the ranks.

A micro-batch is what normalisation, dropout, mixing and the loss see together. So the cut affects a run's
results, and the number of ranks does not.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

SMALL_FOR_BATCH_NORM = 16  # with fewer samples, accuracy suffers
DETERMINISTIC_SIZE = 32  # the default micro-batch size of a deterministic run, which must not depend on the hardware


@dataclass(frozen=True, kw_only=True)
class Cut:
    samples: int  # in a step
    count: int  # of micro-batches, whose sizes differ by one at most
    size: int  # as --micro-batch-size would name it
    call_size: int  # the most samples in one forward call
    trains_batch_norm: bool = False
    is_separable: bool = False  # several forward calls give what one would
    is_fixed: bool = False  # nothing but the user may change it
    combines_statistics: bool = True  # or else the running statistics are the first micro-batch's
    changed_at: tuple[int, ...] = ()  # the steps after which the run had another cut

    @classmethod
    def at(cls, samples: int, size: int, **traits: Any) -> "Cut":
        return cls(samples=samples, count=1, size=samples, call_size=samples, **traits).resized(size)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Cut":
        return replace(cls(**stored), changed_at=tuple(stored["changed_at"]))

    def resized(self, size: int) -> "Cut":
        count = len(split_evenly(self.samples, size, self.minimum))
        size = min(size, divide_up(self.samples, count))
        return replace(self, count=count, size=size, call_size=size, combines_statistics=True)

    def recounted(self, count: int) -> "Cut":
        """Raises the number of micro-batches to `count`, or as near to it as a size and `max_count` allow."""
        count = min(count, self.max_count)
        return self.resized(divide_up(self.samples, count)) if count > self.count else self

    def halved(self, step: int) -> "Cut | None":
        """Halves each micro-batch on its own rank until a forward call is smaller. None if that is not allowed."""
        count = 2 * self.count
        while count <= self.max_count:
            size = divide_up(self.samples, count)
            if size < self.largest_call:
                finer = replace(self, count=count, size=size, call_size=size, combines_statistics=True)
                return finer.noting_change(step)
            count *= 2
        return None

    def noting_change(self, step: int) -> "Cut":
        return replace(self, changed_at=tuple(dict.fromkeys([*self.changed_at, step]))) if step else self

    @property
    def minimum(self) -> int:
        """BatchNorm cannot learn from one sample."""
        return 2 if self.trains_batch_norm else 1

    @property
    def max_count(self) -> int:
        """The most micro-batches that a lack of memory or the number of ranks may bring about."""
        least_size = SMALL_FOR_BATCH_NORM if self.trains_batch_norm else 1
        return self.count if self.is_fixed else max(self.count, self.samples // least_size)

    @property
    def largest_call(self) -> int:
        return largest_part(divide_up(self.samples, self.count), self.call_size, self.minimum)

    @property
    def is_repeatable(self) -> bool:
        """Whether a new run with --micro-batch-size `size` gives the same results."""
        return self.combines_statistics and not self.changed_at and self.resized(self.size).count == self.count

    def numbers_of(self, rank: int, ranks: int) -> range:
        """A rank's micro-batches. Rank 0 has the first, and another may have none."""
        return dealt(self.count, rank, ranks)

    def rows_of(self, numbers: range) -> slice:
        """The rows of the global batch that these micro-batches hold."""
        return slice(self.samples * numbers.start // self.count, self.samples * numbers.stop // self.count)

    def rows_of_micro_batch(self, number: int) -> slice:
        return self.rows_of(range(number, number + 1))

    def largest_rank_batch(self, ranks: int) -> int:
        return divide_up(self.samples * divide_up(self.count, ranks), self.count)

    def way_to(self, size: int) -> str:
        """Tells the user how to get a smaller size, which nothing may choose for them."""
        return f"pass --micro-batch-size {size} ({self.price_of(size)})"

    def price_of(self, size: int) -> str:
        if self.trains_batch_norm and size < SMALL_FOR_BATCH_NORM:
            return f"BatchNorm then sees under {SMALL_FOR_BATCH_NORM} samples, and accuracy may suffer"
        return "that changes the result"


def dealt(count: int, rank: int, ranks: int) -> range:
    return range(divide_up(count * rank, ranks), divide_up(count * (rank + 1), ranks))


def split_evenly(samples: int, size: int, minimum: int = 1) -> list[slice]:
    """33 samples at a size of 32 are 16 + 17. A part goes over `size` rather than under `minimum`."""
    count = max(1, min(divide_up(samples, size), samples // minimum))
    ends = [samples * number // count for number in range(count + 1)]
    return [slice(start, stop) for start, stop in pairwise(ends)]


def largest_part(samples: int, size: int, minimum: int = 1) -> int:
    return divide_up(samples, len(split_evenly(samples, size, minimum)))


def divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
