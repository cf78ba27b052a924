"""BlurPool (Zhang, 2019): a blur before each stride, so that a small shift of the image changes little."""

import torch
from torch import nn

from hvdtrain.errors import UserError

BUFFER = "blur_filter"  # saved with the weights, so that a network without the blur refuses them
LEAST_CHANNELS = 16  # so the image itself stays sharp


def add_blur_pool(model: nn.Module, max_pools: bool) -> None:
    """With hooks, so that every layer keeps its name and its type."""
    layers = [layer for layer in model.modules() if _takes_blur(layer, max_pools)]
    if not layers:
        raise UserError("The model has no strided layer to blur. Use --blur-pool off.")
    for layer in layers:
        binomial = torch.tensor([0.25, 0.5, 0.25])
        layer.register_buffer(BUFFER, binomial.outer(binomial))
        if isinstance(layer, nn.MaxPool2d):
            layer.register_forward_hook(_StridedBlur(layer.stride))
            layer.stride = 1
        else:
            layer.register_forward_pre_hook(_blur_input)


def _takes_blur(layer: nn.Module, max_pools: bool) -> bool:
    if isinstance(layer, nn.MaxPool2d):
        return max_pools and layer.stride not in (1, (1, 1))
    return isinstance(layer, nn.Conv2d) and max(layer.stride) > 1 and layer.in_channels >= LEAST_CHANNELS


def _blur_input(layer: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return _blurred(layer, inputs[0], stride=1)


class _StridedBlur:
    def __init__(self, stride: int | tuple[int, ...]) -> None:
        self.stride = stride

    def __call__(self, layer: nn.Module, inputs: object, maxima: torch.Tensor) -> torch.Tensor:
        return _blurred(layer, maxima, self.stride)


def _blurred(layer: nn.Module, features: torch.Tensor, stride: int | tuple[int, ...]) -> torch.Tensor:
    channels = features.shape[1]
    filters = getattr(layer, BUFFER).repeat(channels, 1, 1, 1)
    return nn.functional.conv2d(features, filters, stride=stride, padding=1, groups=channels)
