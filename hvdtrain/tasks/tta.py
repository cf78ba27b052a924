"""Test-time augmentation (TTA): averages a model's logits over several views of each image."""

from typing import NamedTuple

import torch
from torch import nn

from hvdtrain.models.outputs import logits_of


class View(NamedTuple):
    weight: float
    mirrored: bool = False
    shift: int = 0  # pixels, along the diagonal

    def of(self, images: torch.Tensor) -> torch.Tensor:
        if self.shift and min(images.shape[2:]) > 1:  # a negative margin crops. One pixel has nothing to reflect
            images = nn.functional.pad(images, (self.shift, -self.shift) * 2, "reflect")
        return images.flip(-1) if self.mirrored else images


def _both_ways(weight: float, shift: int = 0) -> list[View]:
    return [View(weight / 2, mirrored, shift) for mirrored in (False, True)]


VIEWS = {
    "one": [View(1)],
    "mirror": _both_ways(1),
    "mirror_shift": _both_ways(0.5) + _both_ways(0.25, 1) + _both_ways(0.25, -1),
}


class WithTta(nn.Module):
    """A model as it is tested. `outputs` are those that it may choose among, if not all."""

    def __init__(self, model: nn.Module, views: str, outputs: list[int] | slice = slice(None)) -> None:
        super().__init__()
        self.model = model
        self._views = VIEWS[views]
        self._outputs = outputs

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        weighted = [view.weight * logits_of(self.model(view.of(images))).float() for view in self._views]
        return sum(weighted[1:], weighted[0])[:, self._outputs]
