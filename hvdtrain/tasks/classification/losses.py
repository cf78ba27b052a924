"""The shipped losses, and `Loss`, which holds them and a user's to one contract."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from hvdtrain.components import factories
from hvdtrain.components.factories import Component
from hvdtrain.config import Config
from hvdtrain.models.building import place
from hvdtrain.models.outputs import logits_of
from hvdtrain.runtime.seeding import seed_generators

WHOLE = ""  # the name of a loss's only term
Terms = dict[str, torch.Tensor]
ClassWeights = str | Sequence[float] | None


class CrossEntropy(nn.Module):
    takes_class_numbers = True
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

    def forward(self, outputs: Any, labels: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
        scores = logits_of(outputs)
        weights = None if self.weights is None else _padded(self.weights, scores)
        return nn.functional.cross_entropy(scores, labels, weights, reduction="none", label_smoothing=self.smoothing)


class BinaryCrossEntropy(nn.Module):
    """Summed over the classes, as Mosaic has it, or their mean, as timm does. Targets over `threshold` count as 1."""

    weights: torch.Tensor | None

    def __init__(
        self,
        num_classes: int,
        class_counts: Sequence[int] = (),
        label_smoothing: float = 0,
        class_weights: ClassWeights = None,
        sum_classes: bool = True,
        threshold: float | None = None,
    ) -> None:
        super().__init__()
        self.smoothing = label_smoothing
        self.sum_classes = sum_classes
        self.threshold = threshold
        self.register_buffer("weights", _weights(class_weights, num_classes, class_counts))

    def forward(self, outputs: Any, labels: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
        scores = logits_of(outputs)
        shares = labels if labels.is_floating_point() else one_hot(labels, scores)
        targets = shares * (1 - self.smoothing) + self.smoothing / scores.shape[1]
        if self.threshold is not None:
            targets = (targets > self.threshold).float()
        by_class = nn.functional.binary_cross_entropy_with_logits(scores, targets, reduction="none")
        losses = by_class.sum(1) if self.sum_classes else by_class.mean(1)
        return losses if self.weights is None else losses * (shares * _padded(self.weights, scores)).sum(1)


SHIPPED = {"cross_entropy": CrossEntropy, "bce": BinaryCrossEntropy}


def find_loss(config: Config, own: Any = None) -> Component:
    return factories.resolve("loss", config.loss, config.loss_options, SHIPPED, own)


class Loss:
    """A loss that is a module lives on the device, in eval mode, and is not trained."""

    def __init__(
        self, config: Config, num_classes: int, device: torch.device, own: Any = None, class_counts: Sequence[int] = ()
    ) -> None:
        self.part = find_loss(config, own)
        seed_generators([config.seed, num_classes], device)  # so that every rank makes the same
        offered = {"class_counts": list(class_counts), "label_smoothing": config.label_smoothing, "config": config}
        made = self.part.make(num_classes=num_classes, offered=offered)
        if not callable(made):
            raise self.part.mistake(f"came out as {type(made).__name__}.")
        self.module = nn.Module()
        if isinstance(made, nn.Module):
            with self.part.blamed("could not be copied to the device"):
                made = self.module = place(copy.deepcopy(made) if made is own else made, device, config.channels_last)
            self.module.requires_grad_(False).eval()
        self._function = made
        self.takes_class_numbers = bool(getattr(made, "takes_class_numbers", False))
        self._buffers_at_first = {name: buffer.to("cpu", copy=True) for name, buffer in self.module.named_buffers()}

    def __call__(self, outputs: Any, labels: torch.Tensor, images: torch.Tensor) -> Terms:
        given = self._function(outputs, labels, images)
        terms = dict(given) if isinstance(given, Mapping) and given else {WHOLE: given}
        for name, term in terms.items():
            if not isinstance(term, torch.Tensor) or term.shape != labels.shape[:1]:
                raise self.part.mistake(_misshapen(name, term, len(labels)))
        return {str(name): term.float() for name, term in terms.items()}

    def changed_buffers(self) -> dict[str, torch.Tensor]:
        """All that a checkpoint needs: the factory makes the rest again, such as a teacher."""
        first = self._buffers_at_first
        return {name: now for name, now in self.module.named_buffers() if not _equal(now, first.get(name))}

    def load_buffers(self, saved: Mapping[str, torch.Tensor], device: torch.device) -> None:
        owners = dict(self.module.named_modules())
        for path, buffer in saved.items():
            owner, _, name = path.rpartition(".")
            if owner in owners:  # unless the code has changed
                setattr(owners[owner], name, buffer.to(device, copy=True))


def one_hot(labels: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(scores).scatter_(1, labels[:, None], 1)


def _equal(tensor: torch.Tensor, other: torch.Tensor | None) -> bool:
    return other is not None and torch.equal(tensor.cpu(), other)


def _misshapen(name: str, term: Any, samples: int) -> str:
    gives = "gives" if name == WHOLE else f"gives, as its term {name},"
    if not isinstance(term, torch.Tensor):
        return f"{gives} {type(term).__name__} and not a tensor."
    if term.numel() == 1 and samples > 1:
        return (
            f"{gives} one number for {samples} samples, so it is already averaged or summed. Pass reduction='none': "
            "the run averages over the global batch, whatever the ranks and passes."
        )
    return f"{gives} the shape {tuple(term.shape)} for {samples} samples, and not ({samples},)."


def _weights(asked: ClassWeights, num_classes: int, class_counts: Sequence[int]) -> torch.Tensor | None:
    """Balanced ones make every class count alike, and have a mean of 1 over the training images."""
    if asked is None:
        return None
    if asked == "balanced":
        counts = torch.tensor(class_counts or [1] * num_classes, dtype=torch.float64)
        return torch.where(counts > 0, counts.sum() / (counts.count_nonzero() * counts), 0).float()
    numbers = [each for each in asked if isinstance(each, int | float)] if isinstance(asked, Sequence) else []
    if len(numbers) != num_classes or min(numbers) < 0:
        raise ValueError(f"class_weights must be balanced, or {num_classes} numbers of at least 0, not {asked!r:.80}")
    return torch.tensor(numbers, dtype=torch.float32)


def _padded(weights: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """A model may have more outputs than the data has classes."""
    return nn.functional.pad(weights, (0, scores.shape[1] - len(weights)))
