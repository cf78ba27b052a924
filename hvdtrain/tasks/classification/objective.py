"""From a batch to each sample's loss: mixing, the forward pass and accuracy, for training and validation alike."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from hvdtrain.config import Config
from hvdtrain.data.loading.loader import Batch
from hvdtrain.data.loading.transfer import in_memory_format
from hvdtrain.models.card import Card
from hvdtrain.models.outputs import in_fp32, logits_of
from hvdtrain.runtime.devices import autocast, resolve_precision
from hvdtrain.tasks.classification.losses import WHOLE, Loss, Terms, one_hot
from hvdtrain.tasks.classification.mixing import Mix, partners_of


@dataclass(frozen=True)
class Scored:
    """A row for each sample, on the device."""

    scores: torch.Tensor
    labels: torch.Tensor  # of a mixed sample, that of its larger part
    losses: torch.Tensor
    terms: Terms = field(default_factory=dict)  # of which they are the sum, if the loss names any
    outputs: Any = None  # all that the model gave

    def hits(self, top: int = 1) -> torch.Tensor:
        if top == 1:
            return self.scores.argmax(1) == self.labels
        likeliest = self.scores.topk(min(top, self.scores.shape[1])).indices
        return (likeliest == self.labels[:, None]).any(1)


class Objective:
    """Without a `loss`, it is plain cross-entropy, by which any two runs compare."""

    def __init__(self, config: Config, card: Card, device: torch.device, loss: Loss | None = None) -> None:
        self.precision = resolve_precision(config.precision, device)
        self._card = card
        self._device = device
        self._loss = loss
        self._channels_last = config.channels_last

    def score(self, model: Callable, batch: Batch, part: slice = slice(None), mix: Mix | None = None) -> Scored:
        images = self._card.normalise(batch.images[part].to(self._device))
        labels = partners = batch.labels[part].to(self._device)
        if mix:
            images = mix.blend(images, self._card.normalise(partners_of(batch.images, part).to(self._device)))
            partners = partners_of(batch.labels, part).to(self._device)
        images = in_memory_format(images, self._channels_last)
        own_share = mix.own_share if mix else None
        with autocast(self.precision, self._device):
            outputs = in_fp32(model(images))
            terms = self._terms(outputs, images, labels, partners, own_share)
        losses = reduce(torch.add, terms.values())
        terms.pop(WHOLE, None)
        return Scored(logits_of(outputs), partners if mix and mix.own_share < 0.5 else labels, losses, terms, outputs)

    def _terms(
        self, outputs: Any, images: torch.Tensor, labels: torch.Tensor, partners: torch.Tensor, share: float | None
    ) -> Terms:
        scores = logits_of(outputs)
        if self._loss is None:
            return {WHOLE: cross_entropy(scores, labels, reduction="none")}
        if share is None:
            return self._loss(outputs, labels, images)
        if not self._loss.takes_class_numbers:
            return self._loss(outputs, one_hot(partners, scores).lerp_(one_hot(labels, scores), share), images)
        own = self._loss(outputs, labels, images)
        other = self._loss(outputs, partners, images)
        return {name: share * own[name] + (1 - share) * other[name] for name in own}
