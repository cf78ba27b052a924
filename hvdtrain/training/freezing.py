"""What hooks freeze and unfreeze in the model. It stays so, also across a resume."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from hvdtrain.runtime.state.modules import modes_of, set_modes


class Freezing:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._requires_grad: dict[str, bool] = {}  # by name, of the parameters that a hook has changed
        self._training: dict[str, bool] = {}  # likewise, of the modules

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Around the hooks."""
        model = self._model
        flags = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
        modes = modes_of(model)
        with _noting_modes_set_on(model) as modes_set:
            yield
        changed = {name: each for name, each in model.named_parameters() if each.requires_grad != flags.get(name)}
        self._requires_grad |= {name: parameter.requires_grad for name, parameter in changed.items()}
        if modes_of(model) != modes:
            self._settle_modes(modes, was_evaluated=False in modes_set, changed=set(changed.values()))

    def checksum(self) -> int:
        """The same on ranks whose hooks did the same."""
        return zlib.crc32(repr([self._requires_grad, self._training]).encode())

    def state_dict(self) -> dict[str, dict[str, bool]]:
        return {"requires_grad": self._requires_grad, "training": self._training}

    def load_state_dict(self, state: dict[str, dict[str, bool]]) -> None:
        self._requires_grad = state["requires_grad"]
        self._training = state["training"]
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(self._requires_grad.get(name, parameter.requires_grad))
        set_modes({module: self._training.get(name, module.training) for name, module in self._model.named_modules()})

    def _settle_modes(self, before: dict[nn.Module, bool], was_evaluated: bool, changed: set[nn.Parameter]) -> None:
        """A hook that evaluates the model means no change, whether or not it calls train() afterwards."""
        if not self._model.training:
            set_modes(before)
        for name, module in self._model.named_modules():
            was_training = before.get(module, True)
            if module.training and not was_training:
                parameters = set(module.parameters())
                is_frozen = {parameter.requires_grad for parameter in parameters} == {False}
                if is_frozen or (was_evaluated and not parameters & changed):
                    set_modes({each: before.get(each, False) for each in module.modules()})
            if module.training != was_training:
                self._training[name] = module.training


@contextmanager
def _noting_modes_set_on(model: nn.Module) -> Iterator[list[bool]]:
    """Of calls of train() and eval() on the whole model. The class is patched, since a hook may copy the model."""
    modes = []
    train = nn.Module.train

    def noting(module: nn.Module, mode: bool = True) -> nn.Module:
        if module is model:
            modes.append(mode)
        return train(module, mode)

    nn.Module.train = noting  # type: ignore[method-assign, assignment]
    try:
        yield modes
    finally:
        nn.Module.train = train  # type: ignore[method-assign]
