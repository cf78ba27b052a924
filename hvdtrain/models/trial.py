"""Tries a model on noise before it is used. Only throwaway copies are run, so the trial leaves no trace."""

import io
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from hvdtrain.components.seeding import own_generators, seed_generators, seed_on_host
from hvdtrain.errors import UserError
from hvdtrain.models import building
from hvdtrain.models.card import Card
from hvdtrain.models.outputs import scores_of
from hvdtrain.models.state import cloned, load_state
from hvdtrain.runs.checkpoints import PLAIN_STATE, unstorable

SAMPLES = 2
Build = Callable[[], nn.Module]  # makes the model anew, on the CPU
KEEP_STATE = "Keep what it remembers in buffers that __init__ registers, or in get_extra_state()."


def check_fit(build: Build, card: Card, device: torch.device, channels_last: bool) -> bool:
    """Refuses a model that does not suit the images or the classes. Returns whether to use channels-last."""
    model = building.place(build(), device, channels_last).eval()
    try:
        for shape in dict.fromkeys(card.input_shapes):
            _check_logits(_outputs(model, card, _noise(shape, device, channels_last)), card)
    except UserError:
        if not (channels_last and building.is_users(card.model)):
            raise
        return check_fit(build, card, device, channels_last=False)  # Tensor.view() fails on that layout
    return channels_last


def check_contract(build: Build, card: Card, device: torch.device, channels_last: bool) -> None:
    """For a user's model, before a new run: what it returns is its logits, and its saved state is all of its state."""
    images = _noise(card.input_shapes[0], device, channels_last)
    trained, loaded = (building.place(build(), device, channels_last) for _ in range(2))
    _outputs(trained, card, 2 * images + 1)
    state = cloned(trained.state_dict())
    if problem := unstorable(state, io.BytesIO()):
        raise UserError(f"The model {card.model} has {problem} in its state_dict(). {PLAIN_STATE}")
    try:
        load_state(loaded, state)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"The model {card.model} cannot load the state that it saves: {cause} {KEEP_STATE}") from None
    expected, found = (_outputs(model.eval(), card, images) for model in (trained, loaded))
    _check_order(expected, trained, card)
    if not torch.allclose(scores_of(expected), scores_of(found), rtol=1e-2, atol=1e-3, equal_nan=True):
        raise UserError(
            f"The model {card.model} gives other logits after its state_dict() is loaded into a new copy, so its saved "
            f"weights would not be the ones that were validated. {KEEP_STATE}"
        )


def _noise(shape: tuple[int, ...], device: torch.device, channels_last: bool) -> torch.Tensor:
    images = torch.randn((SAMPLES, *shape), generator=torch.Generator().manual_seed(0)).to(device)
    return images.contiguous(memory_format=torch.channels_last) if channels_last else images


@torch.no_grad()
def _outputs(model: nn.Module, card: Card, images: torch.Tensor) -> Any:
    seed_on_host(0, own_generators(model) if building.is_users(card.model) else ())
    seed_generators([0], images.device)
    with building.explaining_failure(card, images.shape):
        return model(images)


def _check_logits(outputs: Any, card: Card) -> None:
    logits = scores_of(outputs)
    is_table = isinstance(logits, torch.Tensor) and logits.dim() == 2
    if not is_table or len(logits) != SAMPLES or logits.shape[1] < len(card.classes):
        got = tuple(logits.shape) if isinstance(logits, torch.Tensor) else type(logits).__name__
        raise UserError(
            f"{card.model} must return one score for each of {len(card.classes)} classes and {SAMPLES} images, "
            f"not {got}."
        )


def _check_order(outputs: Any, model: nn.Module, card: Card) -> None:
    """A head may have outputs to spare. But where another tensor has one column for each class, that is the head's."""
    columns = scores_of(outputs).shape[1]
    widths = [each.shape[1] for each in tree_leaves(outputs) if isinstance(each, torch.Tensor) and each.dim() == 2]
    widths += [layer.out_features for layer in model.modules() if isinstance(layer, nn.Linear)][-1:]
    if columns != len(card.classes) and len(card.classes) in widths:
        raise UserError(
            f"The first output of the model {card.model} has {columns} columns for {len(card.classes)} classes, so it "
            "is not that of the head. Return the logits alone, first in a tuple, or in a dict under the key logits."
        )
