"""From a batch to each sample's loss: mixing, the forward pass and accuracy, for training and validation alike."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn.functional import cross_entropy

from hvdtrain.config import Config
from hvdtrain.data.loader import Batch
from hvdtrain.job.devices import autocast, in_memory_format, resolve_precision
from hvdtrain.job.mixing import Mix, partners_of
from hvdtrain.models.card import Card


@dataclass(frozen=True)
class Scored:
    """A row for each sample, on the device."""

    scores: torch.Tensor
    labels: torch.Tensor  # of a mixed sample, that of its larger part
    losses: torch.Tensor

    def hits(self, top: int = 1) -> torch.Tensor:
        if top == 1:
            return self.scores.argmax(1) == self.labels
        likeliest = self.scores.topk(min(top, self.scores.shape[1])).indices
        return (likeliest == self.labels[:, None]).any(1)


class Objective:
    def __init__(self, config: Config, card: Card, device: torch.device, smoothing: float = 0) -> None:
        self.precision = resolve_precision(config.precision, device)
        self._card, self._device, self._smoothing, self._channels_last = card, device, smoothing, config.channels_last

    def score(self, model: Callable, batch: Batch, part: slice = slice(None), mix: Mix | None = None) -> Scored:
        images = self._card.normalise(batch.images[part].to(self._device))
        labels = batch.labels[part].to(self._device)
        if mix:
            images = mix.blend(images, self._card.normalise(partners_of(batch.images, part).to(self._device)))
        with autocast(self.precision, self._device):
            scores = model(in_memory_format(images, self._channels_last)).float()
        losses = self._losses(scores, labels)
        if not mix:
            return Scored(scores, labels, losses)
        partners = partners_of(batch.labels, part).to(self._device)
        losses = mix.own_share * losses + (1 - mix.own_share) * self._losses(scores, partners)
        return Scored(scores, labels if mix.own_share >= 0.5 else partners, losses)

    def _losses(self, scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return cross_entropy(scores, labels, reduction="none", label_smoothing=self._smoothing)
