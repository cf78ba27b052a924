"""Tells the parameters of a loss that are to learn from those of a teacher, which people often leave unfrozen."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

LossOfImages = Callable[[torch.Tensor], torch.Tensor]  # with the same outputs, labels and seed in every call


class Input(NamedTuple):
    shape: torch.Size
    magnitude: float


def find_trained(loss: nn.Module, losses_of: LossOfImages, images: torch.Tensor) -> tuple[list[str], list[str]]:
    """The names of the parameters that learn, and of the teachers that get a gradient but do not."""
    candidates = {name: parameter for name, parameter in loss.named_parameters() if parameter.requires_grad}
    if not candidates:
        return [], []
    gradients = torch.autograd.grad(losses_of(images).sum(), list(candidates.values()), allow_unused=True)
    reached = [name for name, gradient in zip(candidates, gradients, strict=True) if gradient is not None]
    teachers = _teachers(loss, losses_of, images) & set(map(_member, reached))
    return [name for name in reached if _member(name) not in teachers], sorted(teachers)


def _teachers(loss: nn.Module, losses_of: LossOfImages, images: torch.Tensor) -> set[str]:
    """The loss's own submodules with a trainable layer whose input depends on the images.

    One that reads only what a frozen teacher gives is a projector, and learns.
    """
    readers = _inputs_that_follow(loss, losses_of, images)
    layers = {name: module for name, module in loss.named_modules() if not list(module.children())}
    trainable = {_member(name) for name in readers if name in layers and _is_trainable(layers[name])}
    members = [loss.get_submodule(member) for member in set(map(_member, readers))]
    if any(list(member.parameters()) and not _is_trainable(member) for member in members):
        given_images = [name for name, shape in readers.items() if len(shape) == 4 and shape[1] == images.shape[1]]
        trainable &= set(map(_member, given_images))
    scripted = {_member(name) for name, module in loss.named_modules() if isinstance(module, torch.jit.ScriptModule)}
    return trainable | scripted  # those take no hook, and are made to be run as they are


@torch.no_grad()
def _inputs_that_follow(loss: nn.Module, losses_of: LossOfImages, images: torch.Tensor) -> dict[str, torch.Size]:
    """The submodules with an input that changes with the images, each with the shape of that input."""
    first = _inputs(loss, partial(losses_of, images))
    again = _inputs(loss, partial(losses_of, images))  # a loss that keeps state differs from call to call
    other = _inputs(loss, partial(losses_of, images.flip(-1) + 1))
    found = {}
    for name, inputs in first.items():
        for one, same, changed in zip(inputs, again.get(name, []), other.get(name, []), strict=False):
            if one == same != changed:
                found[name] = one.shape
                break
    return found


def _inputs(loss: nn.Module, call: Callable[[], object]) -> dict[str, list[Input]]:
    inputs: dict[str, list[Input]] = {}

    def note(name: str, module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        for each in (*arguments, *keywords.values()):
            if isinstance(each, torch.Tensor) and each.is_floating_point():
                inputs.setdefault(name, []).append(Input(each.shape, float(each.abs().sum(dtype=torch.float64))))

    hooks = [
        module.register_forward_pre_hook(partial(note, name), with_kwargs=True)
        for name, module in loss.named_modules()
        if name and not isinstance(module, torch.jit.ScriptModule)
    ]
    try:
        call()
    finally:
        for hook in hooks:
            hook.remove()
    return inputs


def _is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _member(name: str) -> str:
    return name.partition(".")[0]
