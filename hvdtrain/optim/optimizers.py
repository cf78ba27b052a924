"""Finds an optimizer by its name. `_shipped` lists ours."""

import inspect
from functools import partial
from typing import Any

import torch

from hvdtrain.components import factories
from hvdtrain.components.factories import Component, Factory
from hvdtrain.config import Config
from hvdtrain.eager import eager
from hvdtrain.optim.airbench import AirbenchSgd
from hvdtrain.optim.groups import Groups
from hvdtrain.optim.lars import Lars


def find_optimizer(config: Config, given: Any = None) -> Component:
    if isinstance(given, torch.optim.Optimizer):
        raise factories.resolve("optimizer", "", {}, {}, given).mistake(
            "is already made, for parameters that the run does not train: it builds its own copy of the model. "
            f"Pass the class, or functools.partial({type(given).__name__}, ...)."
        )
    component = factories.resolve("optimizer", config.optimizer, config.optimizer_options, _shipped(), given)
    if {"lr", "weight_decay"} & {*component.options, *getattr(given, "keywords", ())}:
        raise component.mistake(
            "gets its learning rate and weight decay from each parameter group. Use --lr and --weight-decay."
        )
    if _needs_closure(component.factory):
        raise component.mistake("needs a closure, and a step has one backward over the global batch. Choose another.")
    if config.weight_decay and not component.is_own and not component.takes("weight_decay"):
        raise component.mistake("has no weight decay. Use --weight-decay 0.")
    return component


def offered_settings(optimizer: Component, config: Config) -> dict[str, Any]:
    """The factory gets those that it names."""
    offered: dict[str, Any] = {
        "momentum": config.momentum,
        "nesterov": config.nesterov and config.momentum > 0,
        "weight_decay": config.weight_decay,
        "config": config,
    }
    if _has_momentum_in_betas(optimizer):
        offered["betas"] = (config.momentum, *optimizer.default_of("betas")[1:])
    return offered


def gets_setting(optimizer: Component, name: str) -> bool:
    return optimizer.gets_setting("betas" if name == "momentum" and _has_momentum_in_betas(optimizer) else name)


def _has_momentum_in_betas(optimizer: Component) -> bool:
    return not optimizer.takes("momentum") and isinstance(optimizer.default_of("betas"), tuple | list)


def _shipped() -> dict[str, Factory | str]:
    classes: dict[str, Any] = {name.lower(): each for name, each in vars(torch.optim).items() if inspect.isclass(each)}
    del classes["optimizer"]
    fused = {name: partial(eager(classes[name]), fused=True) for name in ("sgd", "adam", "adamw")}
    # torch's own Muon refuses convolutions.
    others = {"lars": eager(Lars), "lamb": "timm.optim:Lamb", "muon": "timm.optim:Muon", "sgdw": decoupled_sgd}
    return {**classes, **fused, **others, "airbench": AirbenchSgd}


def _needs_closure(factory: Factory) -> bool:
    step = getattr(getattr(factory, "func", factory), "step", None)
    closure = inspect.signature(step).parameters.get("closure") if step else None
    return closure is not None and closure.default is closure.empty


def decoupled_sgd(
    groups: Groups, lr: float, momentum: float, nesterov: bool, weight_decay: float, decay_at_peak: bool = False
) -> torch.optim.Optimizer:
    """A step shrinks a weight by lr x decay. With `decay_at_peak`, it uses lr / peak lr x decay, as Mosaic's does."""
    from timm.optim import SGDW

    if decay_at_peak:
        for group in groups:
            group["weight_decay"] /= lr
    return SGDW(groups, lr, momentum, weight_decay=weight_decay, nesterov=nesterov)
