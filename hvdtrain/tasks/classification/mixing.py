"""Mixup and CutMix. One is drawn for a rank's whole slice, so the pass size changes no pair."""

import math
from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class Mix:
    """Each sample is mixed with the one before it in the slice, and keeps `own_share` of its label."""

    own_share: float
    box: tuple[slice, slice] | None = None

    def blend(self, images: torch.Tensor, partners: torch.Tensor) -> torch.Tensor:
        if self.box is None:
            return torch.lerp(partners, images, self.own_share)
        mixed = images.clone()
        mixed[..., *self.box] = partners[..., *self.box]
        return mixed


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


def partners_of(tensor: torch.Tensor, part: slice) -> torch.Tensor:
    return tensor[part.start - 1 : part.stop - 1] if part.start else torch.cat([tensor[-1:], tensor[: part.stop - 1]])
