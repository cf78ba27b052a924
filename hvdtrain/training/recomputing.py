"""Recomputes each block's activations in backward, and so keeps only its input. The result has the same bits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hvdtrain.models.blocks import blocks
from hvdtrain.runtime.gradients.buffers import BufferSlot
from hvdtrain.runtime.gradients.micro_batches import MicroBatching
from hvdtrain.runtime.state.modules import buffer_names


def recomputable_blocks(model: nn.Module) -> list[nn.Module]:
    """A block that begins by overwriting its input cannot be run again."""
    return [block for block in dict.fromkeys(blocks(model)) if not getattr(_first_layer(block), "inplace", False)]


class TrainingForward:
    """Calls the model for a step. The model itself stays as it is, for validation and for copies."""

    def __init__(self, model: nn.Module, usual: Callable[..., Any], micro_batching: MicroBatching) -> None:
        """`usual` is the model, or what --compile has made of it."""
        self._model = model
        self._usual = usual
        self._micro_batching = micro_batching
        self._blocks = recomputable_blocks(model)

    def __call__(self, *inputs: Any) -> Any:
        if not self._micro_batching.recomputes:
            return self._usual(*inputs)
        patched = [block for block in self._blocks if "forward" not in vars(block)]
        for block in patched:
            vars(block)["forward"] = partial(_checkpointed, block, block.forward)
        try:
            return self._model(*inputs)
        finally:
            for block in patched:
                del vars(block)["forward"]


def _checkpointed(block: nn.Module, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    inputs = tuple(list(each) if isinstance(each, list) else each for each in inputs)  # a DenseNet's list grows
    slots = [(module, name) for module in block.modules() for name in buffer_names(module)]
    before = {slot: _cloned(slot[0]._buffers[slot[1]]) for slot in slots}
    return checkpoint(
        partial(forward, **options), *inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), _using(before))
    )


@contextmanager
def _using(buffers: dict[BufferSlot, torch.Tensor | None]) -> Iterator[None]:
    """The recomputation sees the buffers that forward saw, and does not update the real ones again."""
    real = {(module, name): module._buffers[name] for module, name in buffers}
    for (module, name), buffer in buffers.items():
        module._buffers[name] = buffer
    try:
        yield
    finally:
        for (module, name), buffer in real.items():
            module._buffers[name] = buffer


def _cloned(buffer: torch.Tensor | None) -> torch.Tensor | None:
    return None if buffer is None else buffer.clone()


def _first_layer(module: nn.Module) -> nn.Module:
    first = next(module.children(), None)
    return module if first is None else _first_layer(first)
