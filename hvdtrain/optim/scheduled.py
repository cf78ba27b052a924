"""Drives any torch optimizer by the run's schedule, and takes on parameters that are unfrozen during the run."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from hvdtrain.optim.groups import Groups, parameter_groups
from hvdtrain.optim.optimizers import find_optimizer, offered_settings
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.seeding import seed_generators
from hvdtrain.runtime.state.modules import State, cloned

OPTIMIZER_METHODS = ("param_groups", "step", "zero_grad", "state_dict", "load_state_dict")
OF_THIS_ATTEMPT = ("params", "fused", "foreach", "capturable")  # the rest of a group may be the optimizer's state
UNFROZEN = "unfrozen"
OWN_STREAM = (0, 1)  # after the seed and the step. With zeros alone, it would be that of the first micro-batch


class ScheduledOptimizer:
    """Each group keeps the ratio to the scheduled learning rate that it was made with.

    Parameters that are unfrozen later get a further optimizer from the same factory, which may group them as it likes.
    """

    def __init__(self, model: nn.Module, schedule: Schedule, given: Any = None, loss: nn.Module | None = None) -> None:
        self.component = find_optimizer(schedule.config, given)
        self.optimizers: list[Any] = []
        self._model = model
        self._loss = loss
        self._schedule = schedule
        self._device = next(model.parameters()).device
        self._ratios: list[list[float]] = []
        self._frozen = {name: each for name, each in model.named_parameters() if not each.requires_grad}
        self._unfrozen: list[list[str]] = []  # the parameters of each further optimizer
        self._of_loss = [] if loss is None else [each for each in loss.parameters() if each.requires_grad]
        self._clipped = [*model.parameters(), *self._of_loss]
        self._add_optimizer(self._make(self.trained))
        self.has_eval_mode = all(callable(getattr(self.optimizers[0], name, None)) for name in ("train", "eval"))
        self._switch_to("train")

    @property
    def trained(self) -> list[nn.Parameter]:
        """All that have been trainable at any time."""
        of_model = [each for name, each in self._model.named_parameters() if name not in self._frozen]
        return of_model + self._of_loss

    @property
    def lr_ratio(self) -> float:
        """To the scheduled learning rate. It is 1 unless the factory has given every group another one."""
        ratios = self._ratios[0]
        return 1 if any(math.isclose(ratio, 1) for ratio in ratios) else max(ratios, default=1)

    def newly_unfrozen(self) -> list[str]:
        return [name for name, parameter in self._frozen.items() if parameter.requires_grad]

    def take_on(self, names: Sequence[str]) -> None:
        parameters = [self._frozen.pop(name) for name in names]
        for parameter in parameters:
            parameter.requires_grad_()  # on a resume too, the factory sees them as it did the first time
        held = {parameter for optimizer in self.optimizers for parameter in _parameters_of(optimizer)}
        optimizer = self._make(parameters)
        for group in optimizer.param_groups:  # a factory that names `model` may take all of it every time
            group["params"] = [parameter for parameter in group["params"] if parameter not in held]
        self._add_optimizer(optimizer)
        self._unfrozen.append(list(names))
        self._switch_to("train")

    def step(self, step: int, scaler: torch.amp.GradScaler) -> None:
        """The update that follows `step` finished ones."""
        self._prepare(step)
        optimizer: Any = self.optimizers[0] if len(self.optimizers) == 1 else _Together(self.optimizers)
        scaler.unscale_(optimizer)
        if self._schedule.config.clip_grad_norm:
            nn.utils.clip_grad_norm_(self._clipped, self._schedule.config.clip_grad_norm)
        scaler.step(optimizer)
        scaler.update()
        if self.component.is_own:
            for each in self.optimizers:
                each.zero_grad()  # it may do more than drop them

    def step_without_data(self, step: int) -> None:
        """On a throwaway model, to see the state that the optimizer makes."""
        self._prepare(step)
        for optimizer in self.optimizers:
            for parameter in _parameters_of(optimizer):
                parameter.grad = torch.randn_like(parameter).mul_(1e-3) if parameter.requires_grad else None
            with self.component.blamed("failed in its step"):
                optimizer.step()

    @torch.no_grad()
    def state_in_eval_mode(self) -> State:
        """A schedule-free optimizer trains at one point, and its eval() moves the weights to its result."""
        parameters = list[torch.Tensor](self.trained)
        before = [parameter.clone() for parameter in parameters]
        self._switch_to("eval")
        state = cloned(self._model.state_dict())
        self._switch_to("train")
        torch._foreach_copy_(parameters, before)  # the way back may have rounded them
        return state

    def state_dict(self) -> dict[str, Any]:
        first, *further = (optimizer.state_dict() for optimizer in self.optimizers)
        if not further:
            return first
        unfrozen = [{"names": names, "state": state} for names, state in zip(self._unfrozen, further, strict=True)]
        return {**first, UNFROZEN: unfrozen}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        first = dict(saved)
        with self.component.blamed("cannot load the state that it saved"):
            for further in first.pop(UNFROZEN, []):
                self.take_on(further["names"])
                _load(self.optimizers[-1], further["state"])
            _load(self.optimizers[0], first)

    def _make(self, parameters: Sequence[nn.Parameter]) -> Any:
        config = self._schedule.config
        peak = self._schedule.peak_lr or 1.0
        offered = offered_settings(self.component, config)
        offered |= {"model": self._model, "total_steps": self._schedule.scheduled_steps}
        seed_generators([config.seed], self._device)
        groups = parameter_groups(self._model, config, peak, parameters, self._loss)
        optimizer = self.component.make(groups, lr=peak, offered=offered)
        if not all(hasattr(optimizer, name) for name in OPTIMIZER_METHODS):  # a wrapper need not be a subclass
            raise self.component.mistake(f"came out as {type(optimizer).__name__}.")
        return optimizer

    def _add_optimizer(self, optimizer: Any) -> None:
        peak = self._schedule.peak_lr or 1.0
        with self.component.blamed("has a group without a learning rate"):
            self._ratios.append([float(group["lr"]) / peak for group in optimizer.param_groups])
        _give_fused_sgd_its_buffers(optimizer)
        self.optimizers.append(optimizer)

    def _prepare(self, step: int) -> None:
        lr = self._schedule.lr(step)
        for optimizer, ratios in zip(self.optimizers, self._ratios, strict=True):
            for group, ratio in zip(optimizer.param_groups, ratios, strict=True):
                group["lr"] = lr * ratio
        if self.component.is_own:  # it may draw noise, which must be the same on every rank
            seed_generators([self._schedule.config.seed, step, *OWN_STREAM], self._device)

    def _switch_to(self, mode: str) -> None:
        if self.has_eval_mode:
            with self.component.blamed(f"failed in {mode}()"):
                for optimizer in self.optimizers:
                    getattr(optimizer, mode)()


class _Together:
    """Several optimizers as one for GradScaler, so that an overflow in any of them skips the step of all."""

    def __init__(self, optimizers: list[Any]) -> None:
        self.param_groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._step_supports_amp_scaling = getattr(optimizers[0], "_step_supports_amp_scaling", False)
        self._optimizers = optimizers

    def step(self) -> None:
        from_scaler = {name: vars(self)[name] for name in ("grad_scale", "found_inf") if name in vars(self)}
        for optimizer in self._optimizers:
            vars(optimizer).update(from_scaler)
            optimizer.step()
            for name in from_scaler:
                delattr(optimizer, name)


def _parameters_of(optimizer: Any) -> Iterator[nn.Parameter]:
    for group in optimizer.param_groups:
        yield from group["params"]


def _load(optimizer: Any, saved: dict[str, Any]) -> None:
    if "param_groups" in saved:
        saved = saved | {"param_groups": _merged(optimizer.state_dict()["param_groups"], saved["param_groups"])}
    optimizer.load_state_dict(saved)
    # Fused kernels walk a parameter and its state in memory order, so the state must take the parameter's strides.
    for parameter, state in getattr(optimizer, "state", {}).items():
        if not isinstance(parameter, nn.Parameter):
            continue
        for name, value in state.items():
            is_like = isinstance(value, torch.Tensor) and value.shape == parameter.shape
            if is_like and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _merged(today: Groups, saved: Groups) -> Groups:
    if [len(group["params"]) for group in today] != [len(group["params"]) for group in saved]:
        raise ValueError("its parameter groups have changed")
    return [
        now | {key: value for key, value in then.items() if key not in OF_THIS_ATTEMPT}
        for now, then in zip(today, saved, strict=True)
    ]


def _give_fused_sgd_its_buffers(optimizer: Any) -> None:
    """It leaves them uninitialised if its first step overflows, and fails if only some exist."""
    if not isinstance(optimizer, torch.optim.SGD):
        return
    for group in optimizer.param_groups:
        if group["fused"] and group["momentum"]:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
