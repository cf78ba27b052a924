"""Makes the buffers after a step depend on its micro-batches, and not on which ranks ran them.

Every micro-batch starts from the buffers that the step began with. Running statistics are then combined over all.
Other buffers and extra state cannot be averaged, so they are what the first micro-batch left.
"""

from collections.abc import Callable

import torch

from hvdtrain.runtime.gradients.buffers import BufferSnapshot, StepStart
from hvdtrain.runtime.gradients.cut import Cut
from hvdtrain.runtime.gradients.shared_buffers import SharedBuffers
from hvdtrain.runtime.gradients.statistics import StatisticsSum
from hvdtrain.runtime.gradients.sync import Sync


class BufferMerge:
    """In each try at a step: `begin`, `after_micro_batch` for each, and then `send` and `receive`, even on failure."""

    def __init__(self, start: StepStart, sync: Sync, wire: torch.device) -> None:
        self.start = start
        self._sync = sync
        self._wire = wire
        self._all_statistics = StatisticsSum(start.statistics, sync.is_exact) if start.statistics.slots else None
        self._after_first = BufferSnapshot(start.saved.slots, list(start.saved.extra_states))
        self._shared = SharedBuffers(sync.world, start.saved, sync.device, wire) if sync.shares_buffers else None
        self._arrived: Callable[[], torch.Tensor] | None = None

    def begin(self, cut: Cut, own: range) -> None:
        """`own` are the numbers of this rank's micro-batches."""
        self.start.remember()
        self._own = own
        self._combined = range(cut.count) if self._shared else own
        is_already_merged = len(own) == 1 and not (self._shared or self._sync.is_exact)
        self._statistics = None if is_already_merged else self._all_statistics
        if not cut.combines_statistics:
            self._combined = self._combined[:1]
        if self._statistics:
            self._statistics.begin()

    def after_micro_batch(self, number: int) -> None:
        if self._statistics and number in self._combined:
            self._statistics.add(number - self._combined.start, len(self._combined))
        has_first = self._own.start == self._combined.start
        if number != self._own[-1]:
            if number == self._combined.start:
                self._after_first.remember()
            self.start.statistics.restore()
            self.start.saved.restore()
        elif has_first and len(self._own) > 1:
            self._after_first.restore()

    def send(self, overflowed: torch.Tensor | None) -> bool:
        """`overflowed` is None where the loss is not scaled. Returns whether a buffer has changed its shape here."""
        self._watches_overflow = overflowed is not None
        parts = [self._statistics.total] if self._statistics else []
        if overflowed is not None:
            parts.append(overflowed.double().view(1))
        self._arrived = self._begin_sum(torch.cat(parts)) if parts else None
        return self._shared.send() if self._shared else False

    def receive(self, reshaped_anywhere: bool) -> None:
        if self._shared:
            self._shared.receive(reshaped_anywhere)
        if not self._arrived:
            return
        total = self._arrived().to(self._sync.device)
        if self._statistics:
            self._statistics.apply(total[: len(self._statistics.total)])
        if self._watches_overflow:  # an overflow on any rank leaves the weights unchanged, and so the buffers too
            self.start.restore_unless(total[-1] == 0)

    def _begin_sum(self, own: torch.Tensor) -> Callable[[], torch.Tensor]:
        if self._shared:
            return self._sync.world.begin_sum(own.to(self._wire), "statistics")
        return lambda: own
