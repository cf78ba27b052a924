"""The shipped losses. Each gives one value for each sample, as a user's does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from hvdtrain.models.outputs import logits_of

ClassWeights = str | Sequence[float] | None


class _ClassLoss(nn.Module):
    """A loss with label smoothing and optional class weights."""

    weights: torch.Tensor | None

    def __init__(
        self,
        num_classes: int,
        class_counts: Sequence[int] = (),
        label_smoothing: float = 0,
        class_weights: ClassWeights = None,
    ) -> None:
        super().__init__()
        self.smoothing = label_smoothing
        self.register_buffer("weights", _weights(class_weights, num_classes, class_counts))


class CrossEntropy(_ClassLoss):
    takes_class_numbers = True

    def forward(self, outputs: Any, labels: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
        logits = logits_of(outputs)
        weights = None if self.weights is None else padded(self.weights, logits)
        return nn.functional.cross_entropy(logits, labels, weights, reduction="none", label_smoothing=self.smoothing)


class BinaryCrossEntropy(_ClassLoss):
    """Summed over the classes, as Mosaic has it, or their mean, as timm does. Targets over `threshold` count as 1."""

    def __init__(
        self,
        num_classes: int,
        class_counts: Sequence[int] = (),
        label_smoothing: float = 0,
        class_weights: ClassWeights = None,
        sum_classes: bool = True,
        threshold: float | None = None,
    ) -> None:
        super().__init__(num_classes, class_counts, label_smoothing, class_weights)
        self.sum_classes = sum_classes
        self.threshold = threshold

    def forward(self, outputs: Any, labels: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
        logits = logits_of(outputs)
        probabilities = labels if labels.is_floating_point() else one_hot(labels, logits)
        targets = probabilities * (1 - self.smoothing) + self.smoothing / logits.shape[1]
        if self.threshold is not None:
            targets = (targets > self.threshold).float()
        by_class = nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        losses = by_class.sum(1) if self.sum_classes else by_class.mean(1)
        return losses if self.weights is None else losses * (probabilities * padded(self.weights, logits)).sum(1)


SHIPPED = {"cross_entropy": CrossEntropy, "bce": BinaryCrossEntropy}


def one_hot(labels: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(logits).scatter_(1, labels[:, None], 1)


def _weights(asked: ClassWeights, num_classes: int, class_counts: Sequence[int]) -> torch.Tensor | None:
    """Balanced ones make every class count alike, and have a mean of 1 over the training images."""
    if asked is None:
        return None
    if asked == "balanced":
        counts = torch.tensor(class_counts or [1] * num_classes, dtype=torch.float64)
        return torch.where(counts > 0, counts.sum() / (counts.count_nonzero() * counts), 0).float()
    return listed_weights(asked, num_classes)


def listed_weights(asked: ClassWeights, num_classes: int) -> torch.Tensor:
    numbers = [each for each in asked if isinstance(each, int | float)] if isinstance(asked, Sequence) else []
    if len(numbers) != num_classes or min(numbers) < 0:
        raise ValueError(f"class_weights must be balanced, or {num_classes} numbers of at least 0, not {asked!r:.80}")
    return torch.tensor(numbers, dtype=torch.float32)


def padded(weights: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """A model may have more outputs than the data has classes."""
    return nn.functional.pad(weights, (0, logits.shape[1] - weights.shape[-1]))
