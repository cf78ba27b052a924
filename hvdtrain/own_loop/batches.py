"""What a loop hands to run.backward(): the global batch, of which each call of its loss gets some rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from hvdtrain.errors import UserError


@dataclass(frozen=True)
class Batch:
    """From run.loader(). Its length is that of the global batch, but it holds only this rank's micro-batches."""

    _samples: int
    _micro_batches: list[tuple[slice, Any]]  # rows of the global batch, and those samples, collated
    _has_default_collate: bool

    def __len__(self) -> int:
        return self._samples

    def __iter__(self) -> Any:
        raise UserError(
            "A batch from run.loader() cannot be unpacked, since each rank has only a part of it. "
            "Pass it to run.backward(), whose loss function gets the inputs and targets of each micro-batch."
        )


def count_samples(inputs: Sequence[Any]) -> int:
    leaves = tree_leaves(tuple(inputs), is_leaf=lambda each: isinstance(each, list))
    if uncut := [type(each).__name__ for each in leaves if isinstance(each, list | np.ndarray)]:
        raise UserError(
            f"An input of type {uncut[0]} cannot be cut into micro-batches. Give tensors, or a run.loader()."
        )
    lengths = {len(each) for each in leaves if _has_rows(each)}
    if len(lengths) != 1 or 0 in lengths:
        found = f"these have {' and '.join(map(str, sorted(lengths)))} rows" if lengths else "there are none"
        raise UserError(f"The inputs must be tensors with a row for each sample of the global batch, but {found}.")
    return lengths.pop()


def arguments_for(inputs: Sequence[Any], rows: slice, device: torch.device) -> list[Any]:
    """Those rows of each input, on the device. A Batch of tuples gives an argument for each element."""
    arguments = []
    for each in inputs:
        if isinstance(each, Batch):
            arguments += unpacked(_rows_of_batch(each, rows))
        else:
            arguments.append(_rows_of(each, rows))
    return on_device(arguments, device)


def unpacked(collated: Any) -> list[Any]:
    return list(collated) if type(collated) in (tuple, list) else [collated]


def on_device(arguments: list[Any], device: torch.device) -> list[Any]:
    if device.type == "cpu":
        return arguments
    return list(tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, non_blocking=True), arguments))


def _has_rows(thing: Any) -> bool:
    return isinstance(thing, Batch) or (isinstance(thing, torch.Tensor) and thing.ndim > 0)


def _rows_of(tensors: Any, rows: slice) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor[rows] if tensor.ndim else tensor, tensors)


def _rows_of_batch(batch: Batch, rows: slice) -> Any:
    """After an out-of-memory error, a micro-batch may be smaller than the one that was loaded."""
    loaded, collated = next(each for each in batch._micro_batches if each[0].start <= rows.start < each[0].stop)
    if loaded == rows:
        return collated
    if not (batch._has_default_collate and all(isinstance(each, torch.Tensor) for each in tree_leaves(collated))):
        raise UserError(
            "A batch from a collate_fn, or with more than tensors, cannot be divided when memory runs out. "
            f"Give micro_batch_size={rows.stop - rows.start} to open_run."
        )
    return _rows_of(collated, slice(rows.start - loaded.start, rows.stop - loaded.start))
