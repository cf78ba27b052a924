"""This rank's micro-batches, and what is done when they do not fit into memory."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from hvdtrain.runtime.gradients.cut import Cut, split_evenly
from hvdtrain.runtime.out_of_memory import OutOfMemory, Shortage
from hvdtrain.runtime.ranks.world import World


class MicroBatch(NamedTuple):
    number: int  # in the step, whichever rank has it
    rows: slice  # of this rank's batch
    calls: list[slice]  # its own rows in each forward call


class MicroBatching:
    """Owns the cut, and whether activations are recomputed. Both are the same on every rank."""

    def __init__(
        self,
        world: World,
        tell: Callable[[str], None],
        cut: Cut,
        recomputes: bool = False,
        may_recompute: bool = False,
        way_to: Callable[[Cut, int], str] = Cut.way_to,
    ) -> None:
        """`way_to` tells the user how to ask for a micro-batch size."""
        self.recomputes = recomputes
        self.has_run_out = False
        self.is_exhausted = False  # nothing was left to try
        self.may_recompute = may_recompute
        self._world = world
        self._tell = tell
        self._way_to = way_to
        self.deal(cut)

    def deal(self, cut: Cut) -> None:
        self.cut = cut
        self.numbers = cut.numbers_of(self._world.rank, self._world.size)
        self.rows = cut.rows_of(self.numbers)  # of the global batch
        self.samples = self.rows.stop - self.rows.start
        self.working_ranks = min(cut.count, self._world.size)

    def own(self) -> list[MicroBatch]:
        return [self._micro_batch(number) for number in self.numbers]

    def make_room(self, shortage: Shortage, step: int) -> None:
        """Remedies that do not change the result come first. `step` is the number of finished steps."""
        self.has_run_out = True
        cut = self.cut
        half = max(cut.minimum, cut.largest_call // 2)
        can_shrink = replace(cut, call_size=half).largest_call < cut.largest_call
        if cut.is_separable and can_shrink:
            self.cut = replace(cut, call_size=half)
            remedy = f"with at most {half} samples in a forward call, which leaves the result alone"
        elif self.may_recompute and not self.recomputes:
            self.recomputes = True
            remedy = "and recompute activations from now on, which is slower and leaves the result alone"
        elif finer := cut.halved(step):
            # The rank keeps its rows, which are being loaded ahead.
            factor = finer.count // cut.count
            self.numbers = range(factor * self.numbers.start, factor * self.numbers.stop)
            self.cut = finer
            remedy = f"with a micro-batch size of {finer.size}, which changes the result"
        else:
            self.is_exhausted = True
            raise OutOfMemory(shortage, self._way_to(cut, half) if can_shrink else "")
        self._tell(f"{shortage.description}. All ranks repeat that work {remedy}.")

    def _micro_batch(self, number: int) -> MicroBatch:
        rows = self.cut.rows_of_micro_batch(number)
        calls = split_evenly(rows.stop - rows.start, self.cut.call_size, self.cut.minimum)
        return MicroBatch(number, slice(rows.start - self.rows.start, rows.stop - self.rows.start), calls)
