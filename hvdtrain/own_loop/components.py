"""The objects that a loop has registered, and the checks that it has registered all that trains."""

import gc
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from hvdtrain.errors import UserError
from hvdtrain.runtime.gradients.buffers import BeforeStep, StepStart
from hvdtrain.runtime.state import checkpoints
from hvdtrain.runtime.state.checkpoints import PLAIN_STATE, RESERVED_NAMES, Checkpoint
from hvdtrain.runtime.state.modules import ModelState, fit_buffers, set_modes
from hvdtrain.runtime.state.run_state import RunState, Stateful

OWN_NAMES = ("own_loop", "position", "cuts", "metrics_log")
MODES = "modes"
REGISTER = "Pass it to run.restore(), or a resume would lose its state."


@dataclass(frozen=True)
class DictState:
    """A plain dict, which is filled in place. Its tensors come back to where they were."""

    content: dict[Any, Any]
    device: torch.device

    def state_dict(self) -> dict[str, Any]:
        content = dict(self.content)
        return {"content": content, "on_device": [getattr(leaf, "is_cuda", False) for leaf in tree_leaves(content)]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        on_device = iter(state["on_device"])
        self.content.clear()
        self.content.update(tree_map(lambda leaf: leaf.to(self.device) if next(on_device) else leaf, state["content"]))


@dataclass(frozen=True)
class PlainNumbers:
    """NumPy's scalars get into a state as easily as `lr = 0.1 * np.cos(x)`, and a checkpoint cannot hold them."""

    component: Stateful

    def state_dict(self) -> Any:
        return tree_map_only(np.generic, np.generic.item, self.component.state_dict())

    def load_state_dict(self, state: Any) -> None:
        self.component.load_state_dict(state)


@dataclass(frozen=True)
class Modes:
    """What is frozen, and what is in eval mode. A loop may change either once, and no state_dict() has it."""

    models: Mapping[str, nn.Module]

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {
                "requires_grad": [each.requires_grad for each in model.parameters()],
                "training": [each.training for each in model.modules()],
            }
            for name, model in self.models.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, model in self.models.items():
            for parameter, requires_grad in zip(model.parameters(), state[name]["requires_grad"], strict=True):
                parameter.requires_grad_(requires_grad)
            modules = list(model.modules())
            if len(modules) == len(state[name]["training"]):  # or else the model has been rewritten
                set_modes(dict(zip(modules, state[name]["training"], strict=True)))


class Components:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = dict(given)
        self.modules = nn.ModuleList(each for each in given.values() if isinstance(each, nn.Module))
        self.optimizers = [each for each in given.values() if isinstance(each, Optimizer)]

    def check(self, device: torch.device, checkpoint: Checkpoint | None) -> None:
        parameters = set(self.modules.parameters())
        if not parameters:
            raise UserError("run.restore() needs the model, as in run.restore(model=model, optimizer=optimizer).")
        for name, each in self.given.items():
            if problem := self._problem(name, each, parameters, device):
                raise UserError(f"{name}, in run.restore(), {problem}")
        for scheduler in self._unregistered_schedulers():
            raise UserError(f"A {type(scheduler).__name__} sets the learning rate, and is not registered. {REGISTER}")
        stored = checkpoint["own_loop"]["names"] if checkpoint else sorted(self.given)
        if stored != sorted(self.given):
            raise UserError(
                f"The run has saved {', '.join(stored)}, but run.restore() was given {', '.join(sorted(self.given))}. "
                "Give it the same names, or use a new folder."
            )

    def fit_buffers(self, checkpoint: Checkpoint) -> None:
        for name, each in self.given.items():
            if isinstance(each, nn.Module) and list(each.parameters()):
                fit_buffers(each, checkpoint[name])

    def add_to(self, state: RunState, start: StepStart, device: torch.device) -> None:
        """Loads each from the checkpoint. An optimizer comes after its scheduler, which may set its learning rate."""
        for name, each in sorted(self.given.items(), key=lambda item: isinstance(item[1], Optimizer)):
            try:
                state.add(name, _as_stateful(each, start, device), is_trained=isinstance(each, nn.Module | Optimizer))
            except (RuntimeError, ValueError, KeyError) as error:
                cause = " ".join(str(error).split())
                raise UserError(
                    f"The saved state does not fit {name}: {cause} Undo your change to it, or use a new folder."
                ) from None
        state.add(MODES, Modes({name: each for name, each in self.given.items() if isinstance(each, nn.Module)}))

    def has(self, thing: object) -> bool:
        return any(thing is each for each in self.given.values())

    def is_left_out(self, optimizer: Optimizer) -> bool:
        """Whether it trains a registered model, and is not part of a registered object, as a wrapper's own is."""
        for given in self.given.values():
            attributes = getattr(given, "__dict__", {})
            if any(optimizer is each for each in attributes.values()):
                return False
        return not set(self.modules.parameters()).isdisjoint(_parameters_of(optimizer))

    def _problem(self, name: str, thing: Any, parameters: set[nn.Parameter], device: torch.device) -> str:
        if name in (*RESERVED_NAMES, *OWN_NAMES, MODES):
            return "has a name that the run uses itself. Choose another."
        if not (isinstance(thing, dict) or (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"))):
            return f"is a {type(thing).__name__}. Give a dict, or an object with state_dict() and load_state_dict()."
        if isinstance(thing, nn.parallel.DistributedDataParallel) or hasattr(thing, "skip_synchronize"):
            return "sums gradients itself. run.backward() does that, so give the plain model and optimizer."
        if isinstance(thing, nn.Module):
            is_elsewhere = any(each.device != device for each in thing.parameters())
            return f"is not on {device}. First call {name}.to(run.device)." if is_elsewhere else ""
        if isinstance(thing, Optimizer) and any(each not in parameters for each in _parameters_of(thing)):
            return f"trains parameters of a module that is not registered. {REGISTER}"
        state = PlainNumbers(DictState(thing, device) if isinstance(thing, dict) else thing).state_dict()
        unstorable = checkpoints.unstorable(state, io.BytesIO())
        return f"holds {unstorable}. {PLAIN_STATE}" if unstorable else ""

    def _unregistered_schedulers(self) -> Iterator[LRScheduler]:
        """A chain of schedulers saves its members."""
        known = [each for each in self.given.values() if isinstance(each, LRScheduler)]
        for scheduler in known:
            known += getattr(scheduler, "_schedulers", [])
        for thing in gc.get_objects():
            if issubclass(type(thing), LRScheduler) and thing not in known and self.has(vars(thing).get("optimizer")):
                yield thing


def _as_stateful(thing: Any, start: StepStart, device: torch.device) -> Stateful:
    if isinstance(thing, nn.Module):
        return BeforeStep(ModelState(thing) if list(thing.parameters()) else thing, thing, start)
    return PlainNumbers(DictState(thing, device) if isinstance(thing, dict) else thing)


def _parameters_of(optimizer: Optimizer) -> Iterator[nn.Parameter]:
    for group in optimizer.param_groups:
        yield from group["params"]
