"""torch's optimizers and torchvision, without their import of torch's compiler: it doubles the time of a restart."""

import inspect
import sys
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

# torch wraps each of these in a guard against being compiled, and the guard does the import.
GUARDED = ("add_param_group", "state_dict", "load_state_dict", "step")
COMPILER_UTILS = "torch._dynamo.utils"


@cache
def eager(kind: type[torch.optim.Optimizer]) -> Any:
    methods = {name: torch.no_grad()(inspect.unwrap(getattr(kind, name))) for name in GUARDED}
    return type(kind.__name__, (kind,), methods)


def import_torchvision() -> Any:
    """It takes one function from the compiler, for an operator that no classifier has. That import is put off."""
    stand_in = _ImportedOnUse(COMPILER_UTILS)
    sys.modules.setdefault(COMPILER_UTILS, stand_in)
    try:
        return import_module("torchvision")
    finally:
        stand_in.withdraw()


class _ImportedOnUse(ModuleType):
    def is_compile_supported(self, device_type: str) -> bool:
        return bool(self._real().is_compile_supported(device_type))

    def __getattr__(self, name: str) -> Any:
        """Another release of torchvision may want more."""
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._real(), name)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]

    def _real(self) -> ModuleType:
        self.withdraw()
        return import_module(self.__name__)
