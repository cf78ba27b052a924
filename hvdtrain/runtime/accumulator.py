"""Sums the metrics of steps. It reads them from the device a step late, so that the host can stay ahead."""

import math
from collections.abc import Callable, Mapping

import torch

from hvdtrain.runtime.devices import mark

LOSS = "loss"
TERM = f"{LOSS}_"  # begins the name of a term of the loss
SAMPLES = "samples"
Sums = dict[str, float]  # over samples, by name. SAMPLES says how many there were


def add_to(total: Sums, more: Mapping[str, float]) -> None:
    for name, value in more.items():
        total[name] = total.get(name, 0) + value


class MetricAccumulator:
    """The sums over this rank's samples. They leave out the latest step until `settle` is called."""

    def __init__(self, device: torch.device) -> None:
        self.sums: Sums = {}
        self.non_finite_steps = 0  # in a row
        self._device = device
        self._on_host = torch.zeros(0)
        self._pending: tuple[torch.cuda.Event, int, list[str]] | None = None
        self._listeners: list[Callable[[Sums], None]] = []

    def subscribe(self, listener: Callable[[Sums], None]) -> None:
        """It gets the sums of each step, once they are on the host."""
        self._listeners.append(listener)

    def add(self, sums: Mapping[str, torch.Tensor], samples: int) -> None:
        self.settle()
        values = torch.stack(list(sums.values()))
        if (values.shape, values.dtype) != (self._on_host.shape, self._on_host.dtype):
            self._on_host = torch.zeros(len(sums), dtype=values.dtype, pin_memory=self._device.type == "cuda")
        self._on_host.copy_(values, non_blocking=True)
        self._pending = mark(self._device), samples, list(sums)

    def settle(self) -> None:
        if not self._pending:
            return
        copied, samples, names = self._pending
        self._pending = None
        copied.synchronize()
        step = dict(zip(names, self._on_host.tolist(), strict=True))
        step[SAMPLES] = samples
        add_to(self.sums, step)
        self.non_finite_steps = 0 if math.isfinite(step[LOSS]) else self.non_finite_steps + 1
        for listener in self._listeners:
            listener(step)

    def take(self) -> Sums:
        """Returns the sums of all steps since the last call."""
        self.settle()
        sums = self.sums
        self.sums = {}
        return sums
