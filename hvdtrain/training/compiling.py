"""--compile. One graph's backward gives all its gradients at its end, so ranks compile block by block."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
MAX_VARIANTS = 256  # of one function: each width of block, at each size of image and of pass


def compiled(model: nn.Module, by_block: bool) -> Callable[..., Any]:
    """Only the result is compiled. The model itself stays as it is, for validation and for copies."""
    torch._dynamo.config.recompile_limit = MAX_VARIANTS
    torch._dynamo.config.accumulated_recompile_limit = 4 * MAX_VARIANTS
    for block in blocks(model) if by_block else ():
        block.register_forward_pre_hook(_end_graph)
    return torch.compile(model, dynamic=False)


def blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of containers that hold layers themselves: a ResNet's residual blocks, say."""
    for child in module.children():
        is_stage = isinstance(child, CONTAINERS) and any(map(_has_parts, child.children()))
        if isinstance(module, CONTAINERS) and _has_parts(child) and not is_stage:
            yield child
        else:
            yield from blocks(child)


def _has_parts(module: nn.Module) -> bool:
    return bool(list(module.children()))


def _end_graph(*_: object) -> None:
    torch._dynamo.graph_break()
