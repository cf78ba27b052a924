"""A user's code after a step and after a validation. Every rank calls it; rank 0's figures count, and any may stop."""

import copy
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hvdtrain.components.factories import Component
from hvdtrain.data.splits.leakage import INFLATED_TOP1
from hvdtrain.runtime.folder.run_folder import SUMMARY_KEYS
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.state.checkpoints import PLAIN_STATE, unstorable
from hvdtrain.tasks.classification import metrics as validation_figures
from hvdtrain.training.learner import Learner
from hvdtrain.training.reporter import Reporter
from hvdtrain.training.state import RunState

HOOK = "hook"  # as a stop_reason
MOMENTS = ("after_step", "after_validation")
RUN_S_OWN_NAMES = {
    *SUMMARY_KEYS.split(),
    *validation_figures.NAMES,
    *["epoch", "lr", "train_loss", "train_top1", "memory_mib", "last_step", "attempt", "run_dir"],
    *["val_skipped", "val_trained_on", "val_warning", "val_split", INFLATED_TOP1],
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

    @torch.no_grad()
    def log(self, **figures: float | torch.Tensor) -> None:
        if taken := RUN_S_OWN_NAMES & set(figures):
            raise ValueError(f"the run logs {min(taken)} itself, so choose another name")
        self._figures |= {name: float(value) for name, value in figures.items()}

    def stop(self) -> None:
        """The run is validated, saved and finished."""
        self._stops = True


class Hook:
    """It is called once at each moment, even where a resume comes to that moment again."""

    def __init__(self, name: str, own: Any) -> None:
        self.own = own
        self._part = Component("hook", name, type(own), {})
        self._latest: dict[str, dict[str, Any]] = {}  # at each kind of moment: the step, and what it asked for
        if isinstance(own, type):
            raise self._part.mistake(f"is a class. Pass an instance, such as {name}().")
        if not any(callable(getattr(own, moment, None)) for moment in MOMENTS):
            raise self._part.mistake("would never be called.")
        if hasattr(own, "state_dict") != hasattr(own, "load_state_dict"):
            raise self._part.mistake("has only one of the two methods that keep state.")
        self._check_state()

    def call(self, moment: str, run: Run) -> dict[str, Any]:
        """Returns the figures that it logged, whether it asks to stop, and whether those are news."""
        before = self._latest.get(moment)
        if before and before["step"] == run.step:
            return before | {"is_new": False}
        with self._part.blamed(f"failed in {moment}"):
            getattr(self.own, moment)(run)
        if not before:
            self._check_state()
        self._latest[moment] = {"step": run.step, "figures": run._figures, "stops": run._stops}
        return self._latest[moment] | {"is_new": True}

    def __deepcopy__(self, memo: Any) -> dict[str, Any]:
        """It stands in RunState, which a save copies deeply. So its state is fetched only then."""
        return copy.deepcopy({"state": self._state(), "latest": self._latest})

    def load(self, saved: dict[str, Any]) -> None:
        self._latest = saved["latest"]
        if saved["state"] is not None and hasattr(self.own, "load_state_dict"):
            with self._part.blamed("cannot take up the state that it saved"):
                self.own.load_state_dict(saved["state"])

    def _state(self) -> Any:
        with self._part.blamed("failed in state_dict"):
            return self.own.state_dict() if hasattr(self.own, "state_dict") else None

    def _check_state(self) -> None:
        if problem := unstorable(self._state(), io.BytesIO()):
            raise self._part.mistake(f"has {problem} in its state_dict(). {PLAIN_STATE}")


def check_hooks(given: Sequence[Any]) -> dict[str, Hook]:
    """Each under the name that its state is saved by."""
    hooks = {}
    seen = Counter[str]()
    for own in given:
        kind = getattr(own, "__name__", type(own).__name__)
        seen[kind] += 1
        name = kind if seen[kind] == 1 else f"{kind} {seen[kind]}"
        hooks[name] = Hook(name, own)
    return hooks


class Hooks:
    def __init__(self, given: Sequence[Any], job: Job, state: RunState, learner: Learner, reporter: Reporter) -> None:
        self._job = job
        self._state = state
        self._learner = learner
        self._reporter = reporter
        hooks = check_hooks(given)
        for name, hook in hooks.items():
            if name in state.hooks:
                hook.load(state.hooks[name])
        state.hooks |= hooks
        self._at = {moment: [hook for hook in hooks.values() if hasattr(hook.own, moment)] for moment in MOMENTS}

    def after_step(self) -> None:
        if not (self._at["after_step"] and self._state.step):
            return
        for answer in self._call("after_step"):
            if answer["is_new"] and answer["figures"]:
                self._reporter.log_figures(answer["figures"])

    def after_validation(self) -> None:
        """Its figures join the validation's, so that --best-by may name one."""
        if self._at["after_validation"]:
            for answer in self._job.world.broadcast(self._call("after_validation"), "hooks.figures"):
                self._state.validation |= answer["figures"]

    def _call(self, moment: str) -> list[dict[str, Any]]:
        """The ranks then agree whether to stop."""
        job = self._job
        state = self._state
        with job.heartbeat.doing(f"a hook's {moment}"), self._learner.gate.changing():
            answers = [hook.call(moment, self._describe_run()) for hook in self._at[moment]]
        self._learner.resume_training()
        stops = any(answer["stops"] for answer in answers)
        if job.world.sum(torch.tensor([int(stops)]), "hooks.stop") and not state.ended_by:
            state.ended_by = HOOK
            job.console.say(f"A hook ends the run at step {state.step}.")
        return answers

    def _describe_run(self) -> Run:
        step = self._state.step
        schedule = self._learner.schedule
        return Run(
            step=step,
            epoch=step / schedule.steps_per_epoch,
            last_step=schedule.last_step,
            lr=schedule.lr(max(0, step - 1)),
            model=self._learner.model,
            validation=dict(self._state.validation),
            rank=self._job.world.rank,
        )
