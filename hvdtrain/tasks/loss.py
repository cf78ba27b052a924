"""Holds a loss, shipped or a user's, to one contract, and owns what it learns and remembers."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from hvdtrain.components.factories import Component, named_arguments
from hvdtrain.config import Config
from hvdtrain.models.building import place
from hvdtrain.runtime.seeding import seed_generators
from hvdtrain.runtime.state.modules import modes_of, set_modes

WHOLE = ""  # the name of a loss's only term
Terms = dict[str, torch.Tensor]


class Loss:
    """A loss that is a module lives on the device. What does not learn in it is frozen, and in eval mode."""

    def __init__(
        self,
        component: Component,
        config: Config,
        num_classes: int,
        offered: Mapping[str, Any],
        device: torch.device,
        trained: Sequence[str] | None = (),
    ) -> None:
        """`trained` names the parameters that learn. With None, none is frozen yet: see teachers.py."""

        def make() -> Any:
            seed_generators([config.seed, num_classes], device)  # so that every rank makes the same
            return component.make(num_classes=num_classes, offered=offered)

        self.component = component
        self.function = make()
        self.module = nn.Module()
        self._device = device
        if not callable(self.function):
            raise component.mistake(f"came out as {type(self.function).__name__}.")
        if isinstance(self.function, nn.Module):
            with component.blamed("could not be copied to the device"):
                # A copy's forward hooks would still call the original, so only what the user holds on to is copied.
                if component.is_made or (trained and set(self.function.parameters()) & set(make().parameters())):
                    self.function = copy.deepcopy(self.function)
                self.module = place(self.function, device, config.channels_last)
        self.arguments = named_arguments(getattr(self.function, "forward", self.function))
        self.trained = {name: each for name, each in self.module.named_parameters() if name in (trained or ())}
        self._freeze_the_rest(keeps_flags=trained is None)
        self._buffers_at_first = {name: buffer.to("cpu", copy=True) for name, buffer in self.module.named_buffers()}

    def terms(self, given: Any, samples: int) -> Terms:
        """Checks what `function` gave."""
        terms = dict(given) if isinstance(given, Mapping) and given else {WHOLE: given}
        for name, term in terms.items():
            if not isinstance(term, torch.Tensor) or term.shape != (samples,):
                raise self.component.mistake(_misshapen(name, term, samples))
        return {str(name): term.float() for name, term in terms.items()}

    def changed_buffers(self) -> dict[str, torch.Tensor]:
        first = self._buffers_at_first
        return {name: now for name, now in self.module.named_buffers() if not _equal(now, first.get(name))}

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The factory makes the rest again, such as a teacher."""
        return self.changed_buffers() | {name: parameter.detach() for name, parameter in self.trained.items()}

    @torch.no_grad()
    def load_state_dict(self, saved: Mapping[str, torch.Tensor]) -> None:
        owners = dict(self.module.named_modules())
        for path, tensor in saved.items():
            owner, _, name = path.rpartition(".")
            if path in self.trained:
                with self.component.blamed(f"cannot load its saved {path}"):
                    self.trained[path].copy_(tensor)
            elif owner in owners:  # unless the code has changed
                setattr(owners[owner], name, tensor.to(self._device, copy=True))

    def _freeze_the_rest(self, keeps_flags: bool) -> None:
        as_made = modes_of(self.module)
        self.module.eval()
        if keeps_flags:
            return
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(name in self.trained)
        if self.trained:
            self.module.training = as_made[self.module]
        for member in self.module.children():
            if any(parameter.requires_grad for parameter in member.parameters()):
                set_modes({module: as_made[module] for module in member.modules()})


def _equal(tensor: torch.Tensor, other: torch.Tensor | None) -> bool:
    return other is not None and torch.equal(tensor.cpu(), other)


def _misshapen(name: str, term: Any, samples: int) -> str:
    gives = "gives" if name == WHOLE else f"gives, as its term {name},"
    if not isinstance(term, torch.Tensor):
        return f"{gives} {type(term).__name__} and not a tensor."
    if term.numel() == 1 and samples > 1:
        return (
            f"{gives} one number for {samples} samples, so it is already averaged or summed. Pass reduction='none': "
            "the run averages over the global batch, whatever the ranks and micro-batches."
        )
    return f"{gives} the shape {tuple(term.shape)} for {samples} samples, and not ({samples},)."
