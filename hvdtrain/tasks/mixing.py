"""Mixup and CutMix. One is drawn for each micro-batch, and holds for all its forward calls."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from hvdtrain.data.loading.loader import Batch
from hvdtrain.models.card import Card


@dataclass(frozen=True)
class Mix:
    """Each sample is mixed with the one before it in its micro-batch, and keeps `weight` of its label."""

    weight: float
    box: tuple[slice, slice] | None = None

    def blend(self, images: torch.Tensor, partners: torch.Tensor) -> torch.Tensor:
        if self.box is None:
            return torch.lerp(partners, images, self.weight)
        mixed = images.clone()
        mixed[..., *self.box] = partners[..., *self.box]
        return mixed


@dataclass(frozen=True)
class MixedBatch:
    batch: Batch
    mix: Mix | None
    other_labels: torch.Tensor | None = None  # of unrelated images, on which the predictions score what chance would

    def inputs(self, rows: slice, card: Card, device: torch.device) -> torch.Tensor:
        images = card.normalise(self.batch.images[rows].to(device))
        if self.mix is None:
            return images
        return self.mix.blend(images, card.normalise(_partners(self.batch.images, rows).to(device)))

    def records(self, rows: slice, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """The samples' own, and those of the samples that they are mixed with."""
        own = self.batch.records[rows].to(device)
        if self.mix is None:
            return own, own
        return own, _partners(self.batch.records, rows).to(device)


def draw_mix(mixup: float, cutmix: float, height: int, width: int, seed: list[int]) -> Mix | None:
    if not (mixup or cutmix):
        return None
    random = np.random.RandomState(seed)
    if not cutmix or (mixup and random.rand() < 0.5):
        return Mix(float(random.beta(mixup, mixup)))
    reach = math.sqrt(1 - random.beta(cutmix, cutmix)) / 2
    rows, columns = (
        slice(max(0, centre - int(reach * length)), min(length, centre + int(reach * length)))
        for length, centre in ((height, random.randint(height)), (width, random.randint(width)))
    )
    return Mix(1 - (rows.stop - rows.start) * (columns.stop - columns.start) / (height * width), (rows, columns))


def _partners(tensor: torch.Tensor, rows: slice) -> torch.Tensor:
    if rows.start:
        return tensor[rows.start - 1 : rows.stop - 1]
    return torch.cat([tensor[-1:], tensor[: rows.stop - 1]])
