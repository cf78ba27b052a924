"""The smallest network of Keller Jordan's airbench: it whitens patches, and has three stages of two convolutions."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import torch
from torch import nn

PATCH_SIDE = 2
WHITENING_IMAGES = 5000
VARIANCE_FLOOR = 5e-4
LOGIT_SCALE = 1 / 9


class Whitening(nn.Conv2d):
    """Gives each principal component of a patch at unit variance, with either sign. Only its bias learns."""

    bias: nn.Parameter

    def __init__(self, channels: int) -> None:
        super().__init__(channels, 2 * channels * PATCH_SIDE**2, PATCH_SIDE)
        self.weight.requires_grad_(False)
        nn.init.zeros_(self.bias)
        self._bias_learns = True

    def let_bias_learn(self, learns: bool) -> None:
        """If it does not, backward ends a layer sooner."""
        self._bias_learns = learns

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return nn.functional.conv2d(images, self.weight, self.bias if self._bias_learns else self.bias.detach())

    @torch.no_grad()
    def fit(self, batches: Iterable[torch.Tensor]) -> None:
        products = torch.zeros((), dtype=torch.float64)
        patch_count = 0
        images_left = WHITENING_IMAGES
        for images in batches:
            patches = nn.functional.unfold(images[:images_left].cpu(), PATCH_SIDE).transpose(1, 2).flatten(0, 1)
            products = products + patches.double().T @ patches.double()
            patch_count += len(patches)
            images_left -= len(images)
            if images_left <= 0:
                break
        variances, directions = torch.linalg.eigh(products / max(1, patch_count))
        filters = (directions / (variances + VARIANCE_FLOOR).sqrt()).T.flip(0)  # the strongest first
        self.weight.copy_(torch.cat([filters, -filters]).view(self.weight.shape))


class Airbench93(nn.Module):
    def __init__(
        self, num_classes: int, channels: int, shape: tuple[int, int], widths: Sequence[int] = (64, 128, 128)
    ) -> None:
        super().__init__()
        self.whitening = Whitening(channels)
        stages = [_stage(inputs, width) for inputs, width in pairwise([self.whitening.out_channels, *widths])]
        self.stages = nn.Sequential(*stages)
        self.head = nn.Linear(widths[-1], num_classes, bias=False)

    def start_from_data(self, batches: Iterable[torch.Tensor]) -> None:
        self.whitening.fit(batches)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.stages(nn.functional.gelu(self.whitening(images)))
        return self.head(features.flatten(2).max(2).values) * LOGIT_SCALE


def _stage(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        _convolution(inputs, width),
        nn.MaxPool2d(2),
        _norm(width),
        nn.GELU(),
        _convolution(width, width),
        _norm(width),
        nn.GELU(),
    )


def _convolution(inputs: int, outputs: int) -> nn.Conv2d:
    """It begins by passing its inputs on."""
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(layer.weight[:inputs])
    return layer


def _norm(width: int) -> nn.BatchNorm2d:
    """It learns no scale, and its statistics follow quickly, as lookahead needs."""
    layer = nn.BatchNorm2d(width, eps=1e-12, momentum=0.4)
    layer.weight.requires_grad_(False)
    return layer
