"""Tries an optimizer on a throwaway model: a broken contract is an error, and a lost guarantee is a warning."""

import inspect
import io
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from hvdtrain.components.source_code import SourceCode
from hvdtrain.optim.groups import NO_DECAY
from hvdtrain.optim.schedule import Schedule
from hvdtrain.optim.scheduled import ScheduledOptimizer
from hvdtrain.runtime.gradients.sync import checksum
from hvdtrain.runtime.state.checkpoints import PLAIN_STATE, unstorable
from hvdtrain.runtime.state.modules import load_state

STEPS = 3  # before a save, and again after it
WELL_TRIED = ("sgd", "adam", "adamw", "lars")


def check_optimizer(
    model: nn.Module, loss: nn.Module, schedule: Schedule, new_optimizer: Callable[[], ScheduledOptimizer]
) -> Iterator[str]:
    optimizer = new_optimizer()
    component = optimizer.component
    if not component.is_own:
        optimizer.step_without_data(0)
        return
    for setting, value in _overruled(optimizer, schedule):
        raise component.mistake(
            f"has its own {setting} of {value}, which would do nothing: each group brings one. "
            f"Remove it, and pass --{setting.replace('_', '-')} {value}."
        )
    named = dict(model.named_parameters()) | dict(loss.named_parameters("the loss"))
    held = {parameter for group in optimizer.optimizers[0].param_groups for parameter in group["params"]}
    if not held <= set(named.values()):
        raise component.mistake("holds parameters that are not the model's. Use those of the groups that it gets.")
    if optimizer.lr_ratio != 1 and _ignores_lr(optimizer, model, loss, schedule):
        own = f"{optimizer.lr_ratio * schedule.peak_lr:g}"
        raise component.mistake(f"sets a learning rate of {own} itself, so --lr does nothing. Use the lr that it gets.")
    if left_out := [name for name, each in named.items() if each.requires_grad and each not in held]:
        yield component.warning(f"leaves out {len(left_out)} parameters, such as {left_out[0]}: they are not trained.")
    _take_steps(optimizer, range(STEPS))
    saved = io.BytesIO()
    if problem := unstorable([model.state_dict(), optimizer.state_dict()], saved):
        raise component.mistake(f"has {problem} in its state_dict(). {PLAIN_STATE}")
    _take_steps(optimizer, range(STEPS, 2 * STEPS))
    uninterrupted = checksum(model.parameters())

    del optimizer
    saved.seek(0)
    with saved:
        weights, state = torch.load(saved, map_location="cpu", weights_only=True)
    optimizer = new_optimizer()
    load_state(model, weights)
    optimizer.load_state_dict(state)
    _take_steps(optimizer, range(STEPS, 2 * STEPS))
    if checksum(model.parameters()) != uninterrupted:
        yield component.warning(
            "takes other steps after a save and a load, so the run loses exact resume. "
            "Keep all that it remembers in its state_dict()."
        )


def _overruled(optimizer: ScheduledOptimizer, schedule: Schedule) -> Iterator[tuple[str, Any]]:
    """What the factory chose for the whole optimizer, and no group has."""
    made = optimizer.optimizers[0]
    classes = type(made).__mro__
    # A number that is typed may equal the class's default.
    typed = SourceCode(optimizer.component.factory).keywords_passed_to(
        ["__init__", *(each.__name__ for each in classes)]
    )
    for name, ours in (("lr", schedule.peak_lr or 1), ("weight_decay", schedule.config.weight_decay)):
        harmless = [None, ours, *(group.get(name) for group in made.param_groups if not group.get(NO_DECAY))]
        if name not in typed:
            arguments = [inspect.signature(each.__init__).parameters.get(name) for each in classes]  # type: ignore[misc]
            harmless += [argument.default for argument in arguments if argument]
        if (value := getattr(made, "defaults", {}).get(name)) not in harmless:
            yield name, value


def _take_steps(optimizer: ScheduledOptimizer, steps: range) -> None:
    for step in steps:
        optimizer.step_without_data(step)


def _ignores_lr(optimizer: ScheduledOptimizer, model: nn.Module, loss: nn.Module, schedule: Schedule) -> bool:
    """A factory may scale the learning rate. If it does, `lr_ratio` stays the same when --lr is doubled."""
    doubled = replace(schedule, config=replace(schedule.config, lr=2 * schedule.config.lr))
    other = ScheduledOptimizer(model, doubled, optimizer.component.factory, loss)
    return not math.isclose(other.lr_ratio, optimizer.lr_ratio)
