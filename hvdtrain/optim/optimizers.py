"""The optimizers."""

import inspect
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from hvdtrain.components import factories
from hvdtrain.components.factories import Component, Factory
from hvdtrain.config import Config
from hvdtrain.eager import eager
from hvdtrain.optim.airbench import AirbenchSgd
from hvdtrain.optim.groups import parameter_groups
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.seeding import seed_generators
from hvdtrain.runtime.state.modules import State, cloned

Groups = list[dict[str, Any]]
OPTIMIZER_METHODS = ("param_groups", "step", "zero_grad", "state_dict", "load_state_dict")
OF_THIS_START = ("params", "fused", "foreach", "capturable")  # the rest of a group may be the optimizer's state


class ScheduledOptimizer:
    """Any torch optimizer, whose groups keep the ratio to the scheduled rate that they were made with."""

    def __init__(self, model: nn.Module, schedule: Schedule, own: Any = None) -> None:
        config = schedule.config
        peak = schedule.peak_lr or 1.0
        self._schedule = schedule
        self._device = next(model.parameters()).device
        self.part = find_optimizer(config, own)
        offered = {
            "momentum": config.momentum,
            "nesterov": config.nesterov and config.momentum > 0,
            "weight_decay": config.weight_decay,
            "model": model,
            "total_steps": schedule.scheduled_steps,
            "config": config,
        }
        seed_generators([config.seed], self._device)
        self.inner = self.part.make(parameter_groups(model, config, peak), lr=peak, offered=offered)
        if not all(hasattr(self.inner, name) for name in OPTIMIZER_METHODS):  # a wrapper need not be a subclass
            raise self.part.mistake(f"came out as {type(self.inner).__name__}.")
        with self.part.blamed("has a group without a rate"):
            self._ratios = [float(group["lr"]) / peak for group in self.inner.param_groups]
        _give_fused_sgd_its_buffers(self.inner)
        self.has_eval_mode = all(callable(getattr(self.inner, name, None)) for name in ("train", "eval"))
        self._switch_to("train")

    @torch.no_grad()
    def state_in_eval_mode(self, model: nn.Module) -> State:
        """A schedule-free optimizer trains at one point, and its eval() moves the weights to its result."""
        parameters = list[torch.Tensor](model.parameters())
        before = [parameter.clone() for parameter in parameters]
        self._switch_to("eval")
        state = cloned(model.state_dict())
        self._switch_to("train")
        torch._foreach_copy_(parameters, before)  # the way back may have rounded them
        return state

    def _switch_to(self, mode: str) -> None:
        if self.has_eval_mode:
            with self.part.blamed(f"failed in {mode}()"):
                getattr(self.inner, mode)()

    def prepare(self, step: int) -> None:
        rate = self._schedule.lr(step)
        for group, ratio in zip(self.inner.param_groups, self._ratios, strict=True):
            group["lr"] = rate * ratio
        if self.part.is_own:  # it may draw noise, which must be the same on every rank
            seed_generators([self._schedule.config.seed, step], self._device)

    def step_without_data(self, step: int) -> None:
        """On a throwaway model, to see the state that the optimizer makes."""
        self.prepare(step)
        for group in self.inner.param_groups:
            for parameter in group["params"]:
                parameter.grad = torch.randn_like(parameter).mul_(1e-3) if parameter.requires_grad else None
        with self.part.blamed("failed in its step"):
            self.inner.step()

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        with self.part.blamed("cannot take up the state that it saved"):
            if "param_groups" in saved:
                saved = saved | {"param_groups": _merged(self.state_dict()["param_groups"], saved["param_groups"])}
            self.inner.load_state_dict(saved)
        # Fused kernels walk a parameter and its state in memory order, so the state must take the parameter's strides.
        for parameter, state in getattr(self.inner, "state", {}).items():
            for name, value in state.items() if isinstance(parameter, nn.Parameter) else ():
                is_like = isinstance(value, torch.Tensor) and value.shape == parameter.shape
                if is_like and value.stride() != parameter.stride():
                    state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def find_optimizer(config: Config, own: Any = None) -> Component:
    if isinstance(own, torch.optim.Optimizer):
        raise factories.resolve("optimizer", "", {}, {}, own).mistake(
            "is already made, for parameters that the run does not train: it builds its own copy of the model. "
            f"Pass the class, or functools.partial({type(own).__name__}, ...)."
        )
    part = factories.resolve("optimizer", config.optimizer, config.optimizer_options, _shipped(), own)
    if {"lr", "weight_decay"} & {*part.options, *getattr(own, "keywords", ())}:
        raise part.mistake("gets its rate and its weight decay with each group. Use --lr and --weight-decay.")
    if _needs_closure(part.factory):
        raise part.mistake("needs a closure, and a step has one backward over the global batch. Choose another.")
    if part.is_own:
        return part
    takes = inspect.signature(part.factory).parameters
    if config.weight_decay and "weight_decay" not in takes:
        raise part.mistake("has no weight decay. Use --weight-decay 0.")
    if "betas" in takes and "momentum" not in takes:
        return replace(part, factory=partial(part.factory, betas=(config.momentum, takes["betas"].default[1])))
    return part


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


def _merged(today: Groups, saved: Groups) -> Groups:
    if [len(group["params"]) for group in today] != [len(group["params"]) for group in saved]:
        raise ValueError("its parameter groups have changed")
    return [
        now | {key: value for key, value in then.items() if key not in OF_THIS_START}
        for now, then in zip(today, saved, strict=True)
    ]


def _give_fused_sgd_its_buffers(optimizer: torch.optim.Optimizer) -> None:
    """It leaves them uninitialised if its first step overflows, and fails if only some exist."""
    for group in optimizer.param_groups if isinstance(optimizer, torch.optim.SGD) else ():
        for parameter in group["params"] if group["fused"] and group["momentum"] else ():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def decoupled_sgd(
    groups: Groups, lr: float, momentum: float, nesterov: bool, weight_decay: float, decay_at_peak: bool = False
) -> torch.optim.Optimizer:
    """A step shrinks a weight by rate x decay; or with `decay_at_peak`, as Mosaic's, by rate / peak rate x decay."""
    from timm.optim import SGDW

    for group in groups if decay_at_peak else ():
        group["weight_decay"] /= lr
    return SGDW(groups, lr, momentum, weight_decay=weight_decay, nesterov=nesterov)


class Lars(torch.optim.Optimizer):
    """MLPerf's: the rate and the trust ratio enter before the momentum, and spared tensors get no trust ratio."""

    _step_supports_amp_scaling = True  # GradScaler then hands over `found_inf` instead of waiting to read it

    def __init__(
        self, groups: Groups, lr: float, momentum: float, weight_decay: float, trust_coefficient: float = 0.001
    ) -> None:
        rates = {"lr": lr, "trust_coefficient": trust_coefficient}
        super().__init__(groups, rates | {"momentum": momentum, "weight_decay": weight_decay})
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        overflow = getattr(self, "found_inf", None)
        for group in self.param_groups:
            weights = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not weights:
                continue
            gradients = [weight.grad for weight in weights]
            decay = group["weight_decay"]
            rates = torch.full((len(weights),), float(group["lr"]), device=weights[0].device)
            if not group.get("spared"):
                size, pull = (torch.stack(torch._foreach_norm(tensors)) for tensors in (weights, gradients))
                trust = group["trust_coefficient"] * size / (pull + decay * size)
                rates *= torch.where((size > 0) & (pull > 0), trust, 1)
            buffers = [self.state[weight]["momentum_buffer"] for weight in weights]
            velocities = torch._foreach_add(gradients, weights, alpha=decay)
            torch._foreach_mul_(velocities, list(rates))
            torch._foreach_add_(velocities, buffers, alpha=group["momentum"])
            if overflow is None:
                torch._foreach_copy_(buffers, velocities)
                torch._foreach_sub_(weights, velocities)
                continue
            for weight, buffer, velocity in zip(weights, buffers, velocities, strict=True):
                torch.where(overflow.view(()) > 0, buffer, velocity, out=buffer)
                weight.sub_(torch.where(overflow.view(()) > 0, 0, velocity))
