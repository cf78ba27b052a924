"""Finds a model's factory, and gets a new model from it."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from hvdtrain.components import factories
from hvdtrain.eager import import_torchvision
from hvdtrain.errors import UserError
from hvdtrain.models import timm_models, transformers_models
from hvdtrain.models.card import Card
from hvdtrain.models.model_names import (
    OWN_MODEL,
    OwnModel,
    full_name,
    is_from_library,
)
from hvdtrain.models.small import SMALL_MODELS
from hvdtrain.models.timm_models import is_timm
from hvdtrain.models.transformers_models import is_transformers
from hvdtrain.runtime.seeding import seed_on_host

# With these, the libraries' builders read files and URLs. Options may come from a file of weights.
LOADING_OPTIONS = {"weights", "pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir"}
# Users' factories whose models have been found to share no tensors, so that they need not be copied.
_factories_of_fresh_models: WeakValueDictionary[int, Any] = WeakValueDictionary()


def factory(name: str, channels: int = 1, shape: tuple[int, int] = (1, 1)) -> Callable[..., nn.Module]:
    """Something to call with `num_classes`."""
    if name in SMALL_MODELS:
        return partial(SMALL_MODELS[name], channels=channels, shape=shape)
    if name == OWN_MODEL:
        raise UserError("These weights belong to a model given in Python. Name it with --model package.module:factory.")
    if ":" in name:
        return factories.import_factory("model", name)
    name = full_name(name)
    if is_timm(name):
        return partial(timm_models.create, name, shape)
    if is_transformers(name):
        return partial(transformers_models.create, name)
    options: dict[str, object] = {"image_size": shape[0]} if name.startswith("vit_") else {}
    if name in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True}
    return partial(import_torchvision().models.get_model, name, **options)


def find_model(card: Card, own: OwnModel | None) -> factories.Component:
    shipped = {card.model: factory(card.model, card.channels, card.built_for)} if own is None else {}
    return factories.resolve("model", card.model, card.model_options, shipped, own)


def construct(card: Card, seed: int, own: OwnModel | None) -> nn.Module:
    refused = LOADING_OPTIONS & set(card.model_options)
    if is_from_library(card.model) and refused:
        raise UserError(f"{min(refused)} cannot be an option of {card.model}. Name weights with --pretrained.")
    component = find_model(card, own)

    def make() -> nn.Module:
        seed_on_host(seed)
        model = component.make(num_classes=len(card.classes))
        if not isinstance(model, nn.Module):
            raise component.mistake(f"came out as {type(model).__name__}.")
        return model

    model = make()
    # A copy's hooks would still call the original, so only what the user holds on to is copied.
    if not component.is_own or _factories_of_fresh_models.get(id(component.factory)) is component.factory:
        return model
    if _tensors(model) & _tensors(make()):
        with component.blamed("could not be copied, so build all of its layers inside a factory"):
            return _copy(model).cpu()
    with suppress(TypeError):  # not every callable has weak references
        _factories_of_fresh_models[id(component.factory)] = component.factory
    return model


def with_factory(card: Card, own: OwnModel | None) -> list[Any]:
    """A user's model and what makes it, which between them lead to all of its code."""
    return [factory(card.model) if own is None else own, construct(card, 0, own)]


def _tensors(model: nn.Module) -> set[torch.Tensor]:
    return {*model.parameters(), *model.buffers()}


def _copy(model: nn.Module) -> nn.Module:
    """deepcopy refuses computed tensors, which pruning and weight norm keep on their modules."""
    values = [value for module in model.modules() for value in vars(module).values()]
    computed = [value for value in values if isinstance(value, torch.Tensor) and not value.is_leaf]
    return copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in computed})
