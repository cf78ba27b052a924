"""--compile. One graph's backward gives all its gradients at its end, so ranks compile block by block."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hvdtrain.models.blocks import blocks

MAX_VARIANTS = 256  # of one function: each width of block, at each size of image and of micro-batch


def compiled(model: nn.Module, by_block: bool) -> Callable[..., Any]:
    """Only the result is compiled. The model itself stays as it is, for validation and for copies."""
    torch._dynamo.config.recompile_limit = MAX_VARIANTS
    torch._dynamo.config.accumulated_recompile_limit = 4 * MAX_VARIANTS
    if by_block:
        for block in blocks(model):
            block.register_forward_pre_hook(_end_graph)
    return torch.compile(model, dynamic=False)


def _end_graph(*_: object) -> None:
    torch._dynamo.graph_break()
