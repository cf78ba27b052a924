"""Tries a model on noise before it is used. Only throwaway copies are run, so the trial leaves no trace."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from hvdtrain.components.generators import own_generators
from hvdtrain.errors import UserError
from hvdtrain.models import building, model_names
from hvdtrain.models.card import Card
from hvdtrain.models.outputs import logits_of
from hvdtrain.runtime.devices import autocast, resolve_precision
from hvdtrain.runtime.seeding import seed_generators, seed_on_host
from hvdtrain.runtime.state.checkpoints import PLAIN_STATE, unstorable
from hvdtrain.runtime.state.modules import cloned, load_state

SAMPLES = 2
KEEP_STATE = "Keep what it remembers in buffers that __init__ registers, or in get_extra_state()."


@dataclass(frozen=True)
class Trial:
    build: Callable[[], nn.Module]  # makes the model anew, on the CPU
    card: Card
    device: torch.device
    precision: str

    def check_fit(self, channels_last: bool, trains: bool, unused_model: nn.Module | None = None) -> bool:
        """Refuses a model that does not suit the images or the classes. Returns whether to use channels-last.

        `unused_model` saves building one, and is spoilt.
        """
        may_switch = channels_last and model_names.is_users(self.card.model)  # Tensor.view() fails on channels-last
        model = self.build() if unused_model is None else unused_model
        building.place(model, self.device, channels_last)
        model.eval()
        try:
            for shape in dict.fromkeys(self.card.input_shapes):
                self._check_logits(self._run(model, self._noise(shape, channels_last)))
        except UserError:
            if not may_switch:
                raise
            return self.check_fit(channels_last=False, trains=trains)
        if may_switch and trains and self._training_forward(self.new_model(True), True) is None:
            return self._training_forward(self.new_model(False), False) is None
        return channels_last

    def check_contract(self, channels_last: bool) -> None:
        """For a user's model: what it returns is its logits, and its state_dict() has all that they depend on."""
        name = self.card.model
        images = self._noise(self.card.input_shapes[0], channels_last)
        trained = self.new_model(channels_last)
        if (outputs := self._training_forward(trained, channels_last)) is not None:
            self._check_logits(outputs)
            self._check_order(outputs, trained)
        state = cloned(trained.state_dict())
        if problem := unstorable(state, io.BytesIO()):
            raise UserError(f"The model {name} has {problem} in its state_dict(). {PLAIN_STATE}")
        loaded = self.new_model(channels_last)
        try:
            load_state(loaded, state)
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:300]
            raise UserError(f"The model {name} cannot load the state that it saves: {cause} {KEEP_STATE}") from None
        trained.eval()
        loaded.eval()
        expected = self._run(trained, images)
        found = self._run(loaded, images)
        self._check_order(expected, trained)
        if not torch.allclose(logits_of(expected), logits_of(found), rtol=1e-2, atol=1e-3, equal_nan=True):
            raise UserError(
                f"The model {name} gives other logits after its state_dict() is loaded into a new copy, so its saved "
                f"weights would not be the ones that were validated. {KEEP_STATE}"
            )

    def _training_forward(self, model: nn.Module, channels_last: bool) -> Any:
        """Its outputs, or None if it fails. That is no refusal, since the model may need a larger batch."""
        try:
            return self._run(model, 2 * self._noise(self.card.input_shapes[0], channels_last) + 1)
        except UserError:
            return None

    def new_model(self, channels_last: bool) -> nn.Module:
        return building.place(self.build(), self.device, channels_last)

    def _noise(self, shape: tuple[int, ...], channels_last: bool) -> torch.Tensor:
        images = torch.randn((SAMPLES, *shape), generator=torch.Generator().manual_seed(0)).to(self.device)
        return images.contiguous(memory_format=torch.channels_last) if channels_last else images

    def _run(self, model: nn.Module, images: torch.Tensor) -> Any:
        seed_on_host(0, own_generators(model) if model_names.is_users(self.card.model) else ())
        seed_generators([0], self.device)
        explained = building.explaining_failure(self.card, images.shape)
        precision = resolve_precision(self.precision, self.device)
        with explained, torch.set_grad_enabled(model.training), autocast(precision, self.device):
            return model(images.clone())  # it may change its input

    def _check_logits(self, outputs: Any) -> None:
        logits = logits_of(outputs)
        num_classes = len(self.card.classes)
        is_table = isinstance(logits, torch.Tensor) and logits.dim() == 2
        if not is_table or len(logits) != SAMPLES or logits.shape[1] < num_classes:
            got = tuple(logits.shape) if isinstance(logits, torch.Tensor) else type(logits).__name__
            raise UserError(
                f"{self.card.model} must return one logit for each of {num_classes} classes and {SAMPLES} images, "
                f"not {got}."
            )

    def _check_order(self, outputs: Any, model: nn.Module) -> None:
        """A head may have extra outputs. But a tensor with one column for each class is the head's."""
        columns = logits_of(outputs).shape[1]
        num_classes = len(self.card.classes)
        widths = [each.shape[1] for each in tree_leaves(outputs) if isinstance(each, torch.Tensor) and each.dim() == 2]
        widths += [layer.out_features for layer in model.modules() if isinstance(layer, nn.Linear)][-1:]
        if columns != num_classes and num_classes in widths:
            raise UserError(
                f"The first output of the model {self.card.model} has {columns} columns for {num_classes} classes, so "
                "it is not that of the head. Return the logits alone, first in a tuple, or in a dict under logits."
            )
