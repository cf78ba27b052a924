"""Copies and loads a model's state. It is always saved and loaded in training mode, since eval() may change it."""

import base64
import io
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from hvdtrain.runtime.state.copying import copied

State = dict[str, Any]  # tensors, and whatever get_extra_state() gives
EXTRA_STATE = "_extra_state"


def modes_of(model: nn.Module) -> dict[nn.Module, bool]:
    """Whether each module is in training mode, parents first."""
    return {module: module.training for module in model.modules()}


def set_modes(modes: Mapping[nn.Module, bool]) -> None:
    for module, is_training in modes.items():
        if module.training != is_training:
            module.train(is_training)


def buffer_names(module: nn.Module) -> list[str]:
    """Its own, also those that are None. TorchScript's container has no iterator."""
    return [name for name, _ in module._buffers.items()]


def has_extra_state(module: nn.Module) -> bool:
    overrides_it = type(module).get_extra_state is not nn.Module.get_extra_state
    return overrides_it and not isinstance(module, torch.jit.ScriptModule)


def cloned(state: Mapping[str, Any]) -> State:
    """Tied tensors get a copy each, so that every entry can be changed in place."""
    return {name: copied(value) for name, value in state.items()}


@torch.no_grad()
def load_state(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Without the versions of its modules, torch would take the state for one in an old format."""
    versioned: Any = OrderedDict(state)
    versioned._metadata = getattr(model.state_dict(), "_metadata", None)
    fit_buffers(model, state)
    model.load_state_dict(versioned)


def fit_buffers(model: nn.Module, state: Mapping[str, Any]) -> None:
    """A buffer may have taken its shape from the first input, or may have been None until then."""
    device = next(model.parameters()).device
    for prefix, module in model.named_modules():
        for name, buffer in list(module._buffers.items()):
            saved = state.get(f"{prefix}.{name}" if prefix else name)
            if isinstance(saved, torch.Tensor) and (buffer is None or buffer.shape != saved.shape):
                setattr(module, name, saved.to(device, copy=True))


def to_text(state: Mapping[str, Any]) -> str:
    file = io.BytesIO()
    torch.save(dict(state), file)
    return base64.b64encode(file.getvalue()).decode()


def from_text(text: str, gpu: torch.device | None = None) -> State:
    """Tensors that were on a GPU go to this one, or else to the CPU."""

    def place(storage: Any, origin: str) -> Any:
        return storage.cuda(gpu) if gpu and origin.startswith("cuda") else storage

    return torch.load(io.BytesIO(base64.b64decode(text)), map_location=place, weights_only=True)


class ModelState:
    """Makes a model a component of a RunState."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def state_dict(self) -> State:
        return dict(self._model.state_dict())

    def load_state_dict(self, state: State) -> None:
        load_state(self._model, state)
