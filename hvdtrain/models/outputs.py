"""What a model returns: its logits, alone or in a tuple or a mapping with more."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def logits_of(outputs: Any) -> Any:
    """The first of a tuple; the logits of a mapping or a named tuple, or else its first."""
    if isinstance(outputs, tuple) and hasattr(outputs, "logits"):
        return outputs.logits
    if isinstance(outputs, Mapping) and outputs:
        return outputs["logits"] if "logits" in outputs else next(iter(outputs.values()))
    return outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs


def each_tensor(change: Callable[[torch.Tensor], torch.Tensor], outputs: Any) -> Any:
    return change(outputs) if isinstance(outputs, torch.Tensor) else tree_map_only(torch.Tensor, change, outputs)


def in_fp32(outputs: Any) -> Any:
    return each_tensor(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, outputs)
