"""A user's code after a step and after a validation. Every rank calls it; rank 0's metrics count, and any may stop.

A call counts only once all ranks have made it. Until then, a checkpoint holds the model and the hooks as they were
before it, and a resume makes the call again.
"""

import io
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hvdtrain.components.factories import Component
from hvdtrain.errors import JobError, UserError
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.seeding import seed_generators
from hvdtrain.runtime.state.checkpoints import PLAIN_STATE, unstorable
from hvdtrain.training.freezing import Freezing
from hvdtrain.training.reporter import Reporter
from hvdtrain.training.step import Trainer
from hvdtrain.training.summary import reserved_metrics

HOOK = "hook"  # as a stop_reason
MOMENTS = ("after_step", "after_validation")
STREAMS = {"after_step": (0, 2), "after_validation": (0, 3)}  # apart from the micro-batches' and the optimizer's


@dataclass
class HookContext:
    """What a hook is given as `run`."""

    step: int  # how many are done
    epoch: float
    last_step: int
    lr: float  # of the latest step
    model: nn.Module  # the one in training
    validation: Mapping[str, Any]  # the metrics of the latest validation
    rank: int
    _reserved: set[str] = field(default_factory=set)
    _metrics: dict[str, float] = field(default_factory=dict)
    _stops: bool = False

    @torch.no_grad()
    def log(self, **metrics: float | torch.Tensor) -> None:
        if taken := self._reserved & set(metrics):
            raise UserError(f"A hook logs {min(taken)}, but the run logs that itself. Choose another name.")
        self._metrics |= {name: float(value) for name, value in metrics.items()}

    def stop(self) -> None:
        """The run is validated, saved and finished."""
        self._stops = True


class Hook:
    """Wraps one of the user's hooks, and checks that it keeps its contract."""

    def __init__(self, name: str, given: Any) -> None:
        self.given = given
        self._component = Component("hook", name, type(given), {})
        self._has_been_called = False
        if isinstance(given, type):
            raise self._component.mistake(f"is a class. Pass an instance, such as {name}().")
        if not any(callable(getattr(given, moment, None)) for moment in MOMENTS):
            raise self._component.mistake("would never be called.")
        if hasattr(given, "state_dict") != hasattr(given, "load_state_dict"):
            raise self._component.mistake("has only one of the two methods that keep state.")
        self._check_state()

    def call(self, moment: str, context: HookContext) -> None:
        getattr(self.given, moment)(context)
        if not self._has_been_called:
            self._has_been_called = True
            self._check_state()

    def state_dict(self) -> Any:
        with self._component.blamed("failed in state_dict"):
            return self.given.state_dict() if hasattr(self.given, "state_dict") else None

    def load_state_dict(self, state: Any) -> None:
        if state is not None and hasattr(self.given, "load_state_dict"):
            with self._component.blamed("cannot load the state that it saved"):
                self.given.load_state_dict(state)

    def _check_state(self) -> None:
        if problem := unstorable(self.state_dict(), io.BytesIO()):
            raise self._component.mistake(f"has {problem} in its state_dict(). {PLAIN_STATE}")


def check_hooks(hooks: Sequence[Any]) -> dict[str, Hook]:
    """Returns each hook under the name by which its state is saved."""
    named = {}
    seen = Counter[str]()
    for given in hooks:
        kind = getattr(given, "__name__", type(given).__name__)
        seen[kind] += 1
        name = kind if seen[kind] == 1 else f"{kind} {seen[kind]}"
        named[name] = Hook(name, given)
    return named


class Hooks:
    def __init__(
        self, hooks: Sequence[Any], job: Job, schedule: Schedule, trainer: Trainer, reporter: Reporter
    ) -> None:
        self.ended_by = ""
        self._hooks = check_hooks(hooks)
        self._job = job
        self._schedule = schedule
        self._state = trainer.state
        self._model = trainer.model
        self._reporter = reporter
        self._freezing = Freezing(trainer.model)
        self._called_after_step = 0
        self._saved_states: dict[str, Any] = {}  # also of hooks that this attempt lacks

    def is_due(self) -> bool:
        """Whether the latest step still lacks its call."""
        return self._called_after_step != self._state.step and bool(self._having("after_step"))

    def after_step(self, validation: Mapping[str, Any]) -> None:
        if not self.is_due():
            return
        metrics, root_has_metrics = self._call("after_step", validation)
        with self._state.committing():
            self._called_after_step = self._state.step
            if root_has_metrics:
                self._reporter.log_metrics(metrics)

    def after_validation(self, validation: Mapping[str, Any]) -> dict[str, float]:
        """Returns rank 0's metrics. The caller commits the call, together with the validation."""
        if not self._having("after_validation"):
            return {}
        metrics, _ = self._call("after_validation", validation)
        return self._job.world.broadcast(metrics, "hooks.metrics")

    def state_dict(self) -> dict[str, Any]:
        return {
            "states": self._saved_states | {name: hook.state_dict() for name, hook in self._hooks.items()},
            "called_after_step": self._called_after_step,
            "has_ended_run": bool(self.ended_by),
            "freezing": self._freezing.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved_states = dict(state["states"])
        for name, hook in self._hooks.items():
            hook.load_state_dict(self._saved_states.pop(name, None))
        self._called_after_step = state["called_after_step"]
        self.ended_by = HOOK if state["has_ended_run"] else ""
        self._freezing.load_state_dict(state["freezing"])

    def _having(self, moment: str) -> dict[str, Hook]:
        return {name: hook for name, hook in self._hooks.items() if hasattr(hook.given, moment)}

    def _call(self, moment: str, validation: Mapping[str, Any]) -> tuple[dict[str, float], bool]:
        """Returns what this rank's hooks logged, and whether rank 0's logged anything."""
        job = self._job
        self._state.set_aside("model", "hooks")
        context = self._context(validation)
        seed = [self._schedule.config.seed, self._state.step, *STREAMS[moment]]
        seed_generators(seed, job.topology.device)  # what a hook draws is the same on every rank, and after a resume
        with self._freezing.recording():
            for name, hook in self._having(moment).items():
                with job.watchdog.unlimited(f"{moment} of the hook {name}"):
                    hook.call(moment, context)
        checksum = self._freezing.checksum()
        own = [context._stops, job.world.is_root and bool(context._metrics), checksum]
        stops, root_has_metrics, checksums = job.world.sum(torch.tensor(own, dtype=torch.int64), "hooks").tolist()
        if checksums != job.world.size * checksum:
            raise JobError(
                f"At step {self._state.step}, a hook froze or unfroze layers on some ranks and not on the others. "
                "Change the model in the same way on all ranks."
            )
        if stops and not self.ended_by:
            self.ended_by = HOOK
            job.console.say(f"A hook ends the run at step {self._state.step}.")
        return context._metrics, bool(root_has_metrics)

    def _context(self, validation: Mapping[str, Any]) -> HookContext:
        step = self._state.step
        return HookContext(
            step=step,
            epoch=step / self._schedule.steps_per_epoch,
            last_step=self._schedule.last_step,
            lr=self._schedule.lr(max(0, step - 1)),
            model=self._model,
            validation=dict(validation),
            rank=self._job.world.rank,
            _reserved=reserved_metrics(self._schedule.config.task),
        )
