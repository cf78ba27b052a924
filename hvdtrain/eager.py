"""torch's optimizers, without their import of its compiler, which costs seconds where torchvision is not needed."""

import inspect
from functools import cache
from typing import Any

import torch

# torch wraps each of these in a guard against being compiled, and the guard does the import.
GUARDED = ("add_param_group", "state_dict", "load_state_dict", "step")


@cache
def eager(kind: type[torch.optim.Optimizer]) -> Any:
    methods = {name: torch.no_grad()(inspect.unwrap(getattr(kind, name))) for name in GUARDED}
    return type(kind.__name__, (kind,), methods)
