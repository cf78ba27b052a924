"""The running statistics of normalisation layers, as if one device had run a step's micro-batches in turn.

Each micro-batch starts from the same statistics. Its change counts as much as the later ones would have left of it,
so the changes can be summed in any order.
"""

import math
from itertools import accumulate
from typing import Any

import torch

from hvdtrain.runtime.exact import STATISTIC_BITS, on_grid
from hvdtrain.runtime.gradients.buffers import COUNTER, VARIANCE, BufferSnapshot, buffers_in


class StatisticsSum:
    """All its vectors are fp64, and hold the means, variances and counters of all layers."""

    def __init__(self, start: BufferSnapshot, is_exact: bool) -> None:
        self._groups = start.groups
        self._is_exact = is_exact
        self._device = self._groups[0].before.device
        slots = [slot for group in self._groups for slot in group.slots]
        lengths = [buffer.numel() for buffer in buffers_in(slots)]
        starts = accumulate(lengths, initial=0)
        counters = {layer: first for (layer, name), first in zip(slots, starts, strict=False) if name == COUNTER}
        self._layers: list[Any] = list(counters)
        self._counters = torch.tensor(list(counters.values()), device=self._device)

        def for_each_element(values: list[Any]) -> torch.Tensor:
            return torch.tensor(values).repeat_interleave(torch.tensor(lengths)).to(self._device)

        numbers = {layer: number for number, layer in enumerate(self._layers)}
        self._weight_at = for_each_element([len(numbers) if name == COUNTER else numbers[each] for each, name in slots])
        self._lowest = for_each_element([0.0 if name == VARIANCE else -math.inf for _, name in slots]).double()
        self._weight_of_counters = self._lowest.new_ones(1)
        self._momenta: list[float | None] = []
        self.total = torch.zeros_like(self._lowest)

    def begin(self) -> None:
        self._before = torch.cat([group.before.double() for group in self._groups])
        self.total.zero_()
        momenta = [layer.momentum for layer in self._layers]  # a hook may change them
        if momenta != self._momenta:
            self._momenta = momenta
            decays = [math.nan if momentum is None else 1 - momentum for momentum in momenta]
            self._decays = torch.tensor(decays, dtype=torch.float64, device=self._device)

    def add(self, number: int, count: int) -> None:
        """The change that this one of `count` micro-batches has made."""
        change = torch.cat([group.read().double() for group in self._groups]).sub_(self._before)
        updates = change[self._counters].clamp_(min=1)  # InstanceNorm does not count its own
        weights = self._decays ** (updates * (count - 1 - number))
        if None in self._momenta:  # such a layer keeps the plain average of all its updates
            earlier = self._before[self._counters]
            weights = weights.where(~self._decays.isnan(), (earlier + updates) / (earlier + count * updates))
        change *= torch.cat([weights, self._weight_of_counters]).index_select(0, self._weight_at)
        self.total += on_grid(change, STATISTIC_BITS) if self._is_exact else change

    def apply(self, total: torch.Tensor) -> None:
        # A layer that the micro-batches call unequally often could otherwise get a negative variance.
        merged = torch.maximum(self._before + total, self._lowest)
        for group, part in zip(self._groups, merged.split([len(group.after) for group in self._groups]), strict=True):
            group.after.copy_(part)
            group.write()
