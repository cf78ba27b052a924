"""Finds the blocks of any model."""

from collections.abc import Iterator

from torch import nn

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of containers that hold layers themselves: a ResNet's residual blocks, say."""
    for child in module.children():
        is_stage = isinstance(child, CONTAINERS) and any(map(_has_layers, child.children()))
        if isinstance(module, CONTAINERS) and _has_layers(child) and not is_stage:
            yield child
        else:
            yield from blocks(child)


def _has_layers(module: nn.Module) -> bool:
    return bool(list(module.children()))
