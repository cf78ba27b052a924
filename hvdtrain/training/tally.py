"""The loss and the accuracy of the steps, read from the device a step late, so that the host can stay ahead."""

import math
from collections import Counter
from dataclasses import dataclass, field

import torch

from hvdtrain.job.devices import mark
from hvdtrain.job.objective import Scored

Figures = dict[str, torch.Tensor]  # sums over samples, on the device: loss, correct, and loss_NAME for each term


@torch.no_grad()
def add_pass(sums: Figures, scored: Scored) -> None:
    terms = {f"loss_{name}": term for name, term in scored.terms.items()}
    for name, values in {"loss": scored.losses, "correct": scored.hits(), **terms}.items():
        total = values.sum(dtype=torch.float32)
        sums[name] = sums[name] + total if name in sums else total


@dataclass
class Sums:
    loss: float = 0
    correct: float = 0
    samples: int = 0
    terms: Counter[str] = field(default_factory=Counter)


class Tally:
    """This rank's. What it tells leaves out the latest step, until `settle` is called."""

    def __init__(self, device: torch.device) -> None:
        self.sums = Sums()
        self.non_finite_steps = 0  # in a row
        self._device = device
        self._on_host = torch.zeros(2, pin_memory=device.type == "cuda")
        self._pending: tuple[torch.cuda.Event, int, list[str]] | None = None

    def add(self, sums: Figures, samples: int) -> None:
        self.settle()
        if len(sums) != len(self._on_host):
            self._on_host = torch.zeros(len(sums), pin_memory=self._device.type == "cuda")
        self._on_host.copy_(torch.stack(list(sums.values())), non_blocking=True)
        self._pending = mark(self._device), samples, list(sums)

    def settle(self) -> None:
        if self._pending:
            (copied, samples, names), self._pending = self._pending, None
            copied.synchronize()
            terms = dict(zip(names, self._on_host.tolist(), strict=True))
            loss, correct, sums = terms.pop("loss"), terms.pop("correct"), self.sums
            self.sums = Sums(sums.loss + loss, sums.correct + correct, sums.samples + samples, sums.terms)
            self.sums.terms.update(terms)
            self.non_finite_steps = 0 if math.isfinite(loss) else self.non_finite_steps + 1

    def take(self) -> Sums:
        """All steps since the last call."""
        self.settle()
        sums, self.sums = self.sums, Sums()
        return sums
