"""The objects that a loop has registered, and the checks that it has registered all that trains."""

import gc
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hvdtrain.errors import UserError
from hvdtrain.runtime.gradients.buffers import BeforeStep, StepStart
from hvdtrain.runtime.state import checkpoints
from hvdtrain.runtime.state.checkpoints import PLAIN_STATE, RESERVED_NAMES, Checkpoint
from hvdtrain.runtime.state.modules import ModelState, fit_buffers
from hvdtrain.runtime.state.run_state import RunState, Stateful

OWN_NAMES = ("own_loop", "position", "cuts", "metrics_log")
REGISTER = "Pass it to run.restore(), or a resume would lose its state."


@dataclass(frozen=True)
class DictState:
    """A plain dict, which is filled in place."""

    content: dict[Any, Any]

    def state_dict(self) -> dict[str, Any]:
        return {"content": dict(self.content)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.content.clear()
        self.content.update(state["content"])


class Components:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = dict(given)
        self.modules = nn.ModuleList(each for each in given.values() if isinstance(each, nn.Module))
        self.optimizers = [each for each in given.values() if isinstance(each, Optimizer)]

    def check(self, device: object, checkpoint: Checkpoint | None) -> None:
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

    def add_to(self, state: RunState, start: StepStart) -> None:
        """Loads each from the checkpoint. An optimizer comes after its scheduler, which may set its learning rate."""
        for name, each in sorted(self.given.items(), key=lambda item: isinstance(item[1], Optimizer)):
            try:
                state.add(name, _as_stateful(each, start), is_trained=isinstance(each, nn.Module | Optimizer))
            except (RuntimeError, ValueError, KeyError) as error:
                cause = " ".join(str(error).split())
                raise UserError(
                    f"The saved state does not fit {name}: {cause} Put it back, or use a new folder."
                ) from None

    def has(self, thing: object) -> bool:
        return any(thing is each for each in self.given.values())

    def is_left_out(self, optimizer: Optimizer) -> bool:
        """Whether it trains a registered model, and is not part of a registered object, as a wrapper's own is."""
        if any(optimizer is each for given in self.given.values() for each in getattr(given, "__dict__", {}).values()):
            return False
        return not set(self.modules.parameters()).isdisjoint(_parameters_of(optimizer))

    def _problem(self, name: str, thing: Any, parameters: set[nn.Parameter], device: object) -> str:
        if name in (*RESERVED_NAMES, *OWN_NAMES):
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
        state = thing if isinstance(thing, dict) else thing.state_dict()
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


def _as_stateful(thing: Any, start: StepStart) -> Stateful:
    if isinstance(thing, nn.Module):
        return BeforeStep(ModelState(thing) if list(thing.parameters()) else thing, thing, start)
    return DictState(thing) if isinstance(thing, dict) else thing


def _parameters_of(optimizer: Optimizer) -> Iterator[nn.Parameter]:
    for group in optimizer.param_groups:
        yield from group["params"]
