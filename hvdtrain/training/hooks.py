"""A user's code after a step and after a validation. Every rank calls it; rank 0's figures count, and any may stop."""

import copy
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hvdtrain.config.parts import Part
from hvdtrain.evaluation import figures as validation_figures
from hvdtrain.job.lifecycle import Job
from hvdtrain.runs.checkpoints import PLAIN_STATE, unstorable
from hvdtrain.runs.folder import SUMMARY_KEYS
from hvdtrain.training.learner import Learner
from hvdtrain.training.reporter import Reporter
from hvdtrain.training.state import RunState

HOOK = "hook"  # as a stop_reason
MOMENTS = ("after_step", "after_validation")
RUN_S_OWN_NAMES = {
    *SUMMARY_KEYS.split(),
    *validation_figures.NAMES,
    *["epoch", "lr", "train_loss", "train_top1", "memory_mib", "last_step", "attempt", "run_dir"],
    *["val_skipped", "val_trained_on", "val_warning"],
}


@dataclass
class Run:
    """What a hook is given."""

    step: int  # how many are done
    epoch: float
    last_step: int
    lr: float  # of the latest step
    model: nn.Module  # the one in training
    validation: Mapping[str, Any]  # the figures of the latest
    rank: int
    _figures: dict[str, float] = field(default_factory=dict)
    _stops: bool = False

    def log(self, **figures: float | torch.Tensor) -> None:
        if taken := RUN_S_OWN_NAMES & set(figures):
            raise ValueError(f"the run logs {min(taken)} itself, so choose another name")
        self._figures |= {name: float(value) for name, value in figures.items()}

    def stop(self) -> None:
        """The run is validated, saved and finished."""
        self._stops = True


class LiveState:
    """Stands for a hook's state in RunState. A save copies RunState deeply, and so gets the state of that moment."""

    def __init__(self, hook: Any) -> None:
        self._hook = hook

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self._hook.state_dict())


def check_hooks(hooks: Sequence[Any]) -> dict[Part, Any]:
    """Each under the name that its state is saved by."""
    named: dict[Part, Any] = {}
    for hook in hooks:
        name = getattr(hook, "__name__", type(hook).__name__)
        twins = sum(type(other).__name__ == name for other in named.values())
        part = Part("hook", f"{name} {twins + 1}" if twins else name, type(hook), {})
        if isinstance(hook, type):
            raise part.mistake(f"is a class. Pass an instance, such as {name}().")
        if not any(callable(getattr(hook, moment, None)) for moment in MOMENTS):
            raise part.mistake("would never be called.")
        if hasattr(hook, "state_dict") != hasattr(hook, "load_state_dict"):
            raise part.mistake("has only one of the two methods that keep state.")
        _check_state(part, hook)
        named[part] = hook
    return named


class Hooks:
    def __init__(self, hooks: Sequence[Any], job: Job, state: RunState, learner: Learner, reporter: Reporter) -> None:
        self._job, self._state, self._learner, self._reporter = job, state, learner, reporter
        self._hooks, self._unchecked = check_hooks(hooks), set(MOMENTS)
        for part, hook in self._hooks.items():
            if not hasattr(hook, "state_dict"):
                continue
            if part.name in state.hooks:
                with part.blamed("cannot take up the state that it saved"):
                    hook.load_state_dict(state.hooks[part.name])
            state.hooks[part.name] = LiveState(hook)

    def after_step(self) -> None:
        if figures := self._call("after_step"):
            self._reporter.log_figures(figures)

    def after_validation(self) -> None:
        """Its figures join the validation's, so that --best-by may name one."""
        if (figures := self._call("after_validation")) is not None:
            self._state.validation |= self._job.world.broadcast(figures, "hooks.figures")

    def _call(self, moment: str) -> dict[str, float] | None:
        """This rank's figures; None if no hook is for this moment. The ranks then agree whether to stop."""
        if not (called := {part: hook for part, hook in self._hooks.items() if hasattr(hook, moment)}):
            return None
        run, state = self._describe_run(), self._state
        with self._job.pulse.doing(f"a hook's {moment}"):
            for part, hook in called.items():
                with part.blamed(f"failed in {moment}"):
                    getattr(hook, moment)(run)
                if moment in self._unchecked:
                    _check_state(part, hook)
        self._unchecked.discard(moment)
        self._learner.resume_training()
        if self._job.world.sum(torch.tensor([int(run._stops)]), "hooks.stop") and not state.ended_by:
            state.ended_by = HOOK
            self._job.console.say(f"A hook ends the run at step {state.step}.")
        return run._figures

    def _describe_run(self) -> Run:
        step, schedule = self._state.step, self._learner.schedule
        return Run(
            step=step,
            epoch=step / schedule.steps_per_epoch,
            last_step=schedule.last_step,
            lr=schedule.lr(max(0, step - 1)),
            model=self._learner.model,
            validation=dict(self._state.validation),
            rank=self._job.world.rank,
        )


def _check_state(part: Part, hook: Any) -> None:
    with part.blamed("failed in state_dict"):
        state = hook.state_dict() if hasattr(hook, "state_dict") else None
    if problem := unstorable(state, io.BytesIO()):
        raise part.mistake(f"has {problem} in its state_dict(). {PLAIN_STATE}")
