"""Tells whether a model's code still computes what it did, from its outputs for made-up weights and images.

Trained weights would serve as well, but a rank that saves alone after a failure cannot run the model.
Weights files store these numbers, so the way to make the weights and the images must never change.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from hvdtrain.components.generators import own_generators
from hvdtrain.components.source_code import SourceCode
from hvdtrain.config import Config
from hvdtrain.errors import UserError, is_out_of_memory
from hvdtrain.models import building, constructing, model_names, trust
from hvdtrain.models.card import Card
from hvdtrain.models.outputs import logits_of
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.seeding import seed_on_host

CONTRASTS = (0.25, 1, 8)  # one for each image. The largest shows a changed clamp or activation
KEPT_COLUMNS = 16
TOLERANCE = 2e-4  # of the largest value in a row. Another CPU rounds otherwise
ROUNDING = 3e-6
ACCEPT = "pass --accept-changed-code"
Matrix = list[list[float]]


def record(card: Card, own: model_names.OwnModel | None) -> Card:
    """Adds the reference logits and gradients of a user's model to its card.

    The card gets none if the logits depend on rounding, as after quantisation, or differ in each build.
    """
    if not model_names.is_users(card.model):
        return card
    logits = _logits(card, own)
    if not logits or _differ(logits, _logits(card, own, jitter=ROUNDING)):
        return replace(card, reference_logits=[], reference_gradients=[])
    return replace(card, reference_logits=logits, reference_gradients=_gradients(card, own))


def predicts_otherwise(card: Card, own: model_names.OwnModel | None = None) -> bool:
    return bool(card.reference_logits) and _differ(card.reference_logits, _logits(card, own))


def trains_as_before(card: Card, own: model_names.OwnModel | None) -> bool:
    return bool(card.reference_gradients) and not _differ(card.reference_gradients, _gradients(card, own))


def check_unchanged(card: Card, origin: str) -> None:
    """For weights with this card, before they are used."""
    run = RunFolder.holding(Path(origin))
    if predicts_otherwise(card) or _departs_from_saved_source(card, run):
        raise UserError(
            f"The code of the model {card.model} has changed since {origin} was trained, so the weights would give "
            f"other results. Restore the code from the run's folder code/. {trust.where_copies_are(run)}"
            f"If the change is intended, {ACCEPT}."
        )


def _departs_from_saved_source(card: Card, run: RunFolder | None) -> bool:
    """For weights without reference logits."""
    if card.reference_logits or not run or not model_names.is_users(card.model):
        return False
    return SourceCode(constructing.with_factory(card, None)).departs_from(run.code.glob("model-*.py"))


def _logits(card: Card, own: model_names.OwnModel | None, jitter: float = 0) -> Matrix:
    @torch.no_grad()
    def compute(model: nn.Module, images: torch.Tensor) -> Matrix:
        model.eval()
        return logits_of(model(images * (1 + jitter)))[:, :KEPT_COLUMNS].tolist()

    return _try(compute, card, own)


def _gradients(card: Card, own: model_names.OwnModel | None) -> Matrix:
    """Their norms in training mode, which show dropout, further outputs and frozen layers."""

    def compute(model: nn.Module, images: torch.Tensor) -> Matrix:
        outputs = [each for each in tree_leaves(model(images)) if getattr(each, "requires_grad", False)]
        torch.stack([each.float().square().mean() for each in outputs]).sum().backward()
        norms = [0.0 if each.grad is None else float(each.grad.norm()) for each in model.parameters()]
        return [[sum(norms[first::KEPT_COLUMNS]) for first in range(KEPT_COLUMNS)]]

    return _try(compute, card, own)


def _try(compute: Callable[[nn.Module, torch.Tensor], Matrix], card: Card, own: model_names.OwnModel | None) -> Matrix:
    """Gives nothing for a model that cannot run so, such as one that needs a GPU."""
    model = building.build(card, Config(), own)
    _make_up_state(model)
    noise = np.random.RandomState(0).standard_normal((len(CONTRASTS), *card.input_shapes[0]))
    images = torch.from_numpy(noise * np.reshape(CONTRASTS, (-1, 1, 1, 1))).float()
    seed_on_host(0, own_generators(model))
    try:
        rows = compute(model, images)
    except Exception as error:
        if is_out_of_memory(error) and card.reference_logits:  # that is no sign of a change
            raise
        return []
    return rows if np.isfinite(rows).all() else []


@torch.no_grad()
def _make_up_state(model: nn.Module) -> None:
    """The initial state would not do: some weights are zero, and a model that is given as an object may be random."""
    saved = model.state_dict().keys()
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name in saved and buffer.numel()]
    for name, tensor in [*model.named_parameters(), *buffers]:
        if tensor.is_floating_point():
            made_up = _made_up_values(name, tensor.shape, is_weight=isinstance(tensor, nn.Parameter))
            tensor.data = made_up.to(tensor.dtype).where(tensor.isfinite(), tensor)
        elif not tensor.is_complex():  # indices, masks and counts
            period = int(tensor.max()) + 1 or 1
            tensor.data = (torch.arange(tensor.numel()) % period).view(tensor.shape).to(tensor.dtype)


def _made_up_values(name: str, shape: torch.Size, is_weight: bool) -> torch.Tensor:
    """Of a size at which activations neither vanish nor explode."""
    values = torch.as_tensor(np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape))
    if is_weight and len(shape) > 1:
        return values * math.sqrt(6 / max(1, math.prod(shape[1:])))
    return values / 4 + (0 if name.endswith(("bias", "mean")) else 1)


def _differ(then: Matrix, now: Matrix) -> bool:
    if np.shape(then) != np.shape(now):
        return True
    return bool((np.abs(np.subtract(then, now)) > TOLERANCE * np.abs(then).max(axis=1, keepdims=True)).any())
