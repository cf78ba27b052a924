"""Copies a state. Tensors that were one stay one, so that a checkpoint holds them once."""

import copy
from collections.abc import Callable
from typing import Any

import torch


def copied(state: Any) -> Any:
    return _convert(state, torch.Tensor.clone, {})


def copied_to_host(state: Any) -> Any:
    return _convert(state, lambda tensor: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format), {})


def moved_to_host(state: Any) -> Any:
    """For halted training. A change of layout would load a kernel, which waits for NCCL's, and so for a dead rank."""
    return _convert(state, torch.Tensor.cpu, {})


def _convert(value: Any, convert: Callable[[torch.Tensor], torch.Tensor], done: dict[Any, torch.Tensor]) -> Any:
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, torch.Tensor):
        key: Any = id(value)
        if type(value) is torch.Tensor and value.layout == torch.strided:
            key = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
        if key not in done:
            done[key] = convert(value.detach())
        return done[key]
    if isinstance(value, dict):
        converted = copy.copy(value)  # it may be a Counter, or an OrderedDict
        for name, item in value.items():
            converted[name] = _convert(item, convert, done)
        return converted
    if type(value) in (list, tuple):
        return type(value)(_convert(item, convert, done) for item in value)
    return copy.deepcopy(value)
