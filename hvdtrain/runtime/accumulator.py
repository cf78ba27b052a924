"""The loss and the accuracy of the steps, read from the device a step late, so that the host can stay ahead."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field

import torch

from hvdtrain.runtime.devices import mark
from hvdtrain.tasks.classification.objective import Scored

Figures = dict[str, torch.Tensor]  # sums over samples, on the device: those of Sums, and loss_NAME for each term
LATEST_STEPS = 10


@torch.no_grad()
def add_pass(sums: Figures, scored: Scored, other_labels: torch.Tensor) -> None:
    guesses = scored.scores.argmax(1)
    hits = {"correct": guesses == scored.labels, "lucky": guesses == other_labels.to(guesses.device)}
    terms = {f"loss_{name}": term for name, term in scored.terms.items()}
    for name, values in {"loss": scored.losses, **hits, **terms}.items():
        total = values.sum(dtype=torch.float32)
        sums[name] = sums[name] + total if name in sums else total


@dataclass
class Sums:
    loss: float = 0
    correct: float = 0
    samples: int = 0
    terms: Counter[str] = field(default_factory=Counter)
    lucky: float = 0  # guesses that are right for another image

    def add(self, other: "Sums") -> None:
        self.loss += other.loss
        self.correct += other.correct
        self.samples += other.samples
        self.terms.update(other.terms)
        self.lucky += other.lucky


class MetricAccumulator:
    """This rank's. What it tells leaves out the latest step, until `settle` is called."""

    def __init__(self, device: torch.device) -> None:
        self.sums = Sums()
        self.window = Sums()  # this and the next three are for ChanceWatch
        self.latest: deque[Sums] = deque(maxlen=LATEST_STEPS)
        self.first_loss = self.highest_loss = 0.0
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
            (copied, samples, names) = self._pending
            self._pending = None
            copied.synchronize()
            terms = dict(zip(names, self._on_host.tolist(), strict=True))
            loss, correct, lucky = map(terms.pop, ("loss", "correct", "lucky"))
            self._count(Sums(loss, correct, samples, Counter(terms), lucky))

    def take(self) -> Sums:
        """All steps since the last call."""
        self.settle()
        sums = self.sums
        self.sums = Sums()
        return sums

    def _count(self, step: Sums) -> None:
        self.sums.add(step)
        self.window.add(step)
        self.latest.append(step)
        self.non_finite_steps = 0 if math.isfinite(step.loss) else self.non_finite_steps + 1
        if not self.non_finite_steps:
            self.first_loss = self.first_loss or step.loss / step.samples
            self.highest_loss = max(self.highest_loss, step.loss / step.samples)
