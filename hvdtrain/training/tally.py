"""The loss and the accuracy of the steps, read from the device a step late, so that the host can stay ahead."""

import math
from dataclasses import dataclass

import torch

from hvdtrain.job.devices import mark


@dataclass
class Sums:
    loss: float = 0
    correct: float = 0
    samples: int = 0


class Tally:
    """This rank's. What it tells leaves out the latest step, until `settle` is called."""

    def __init__(self, device: torch.device) -> None:
        self.sums = Sums()
        self.non_finite_steps = 0  # in a row
        self._device = device
        self._on_host = torch.zeros(2, pin_memory=device.type == "cuda")
        self._pending: tuple[torch.cuda.Event, int] | None = None

    def add(self, loss_and_correct: torch.Tensor, samples: int) -> None:
        self.settle()
        self._on_host.copy_(loss_and_correct, non_blocking=True)
        self._pending = mark(self._device), samples

    def settle(self) -> None:
        if self._pending:
            (copied, samples), self._pending = self._pending, None
            copied.synchronize()
            loss, correct = self._on_host.tolist()
            self.sums = Sums(self.sums.loss + loss, self.sums.correct + correct, self.sums.samples + samples)
            self.non_finite_steps = 0 if math.isfinite(loss) else self.non_finite_steps + 1

    def take(self) -> Sums:
        """All steps since the last call."""
        self.settle()
        sums, self.sums = self.sums, Sums()
        return sums
