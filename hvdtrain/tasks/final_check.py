"""Warns when a run has ended without learning anything."""

from collections.abc import Callable, Mapping
from typing import Any

from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.job import Job
from hvdtrain.tasks.totals import Totals

FEWEST_STEPS = 50  # a trial of a few steps shows nothing


class FinalCheck:
    def __init__(self, job: Job, schedule: Schedule, evidence: Callable[[Mapping[str, float]], str]) -> None:
        """`evidence` says how the metrics show it, or is empty if they do not."""
        self.warning: str | None = None
        self._job = job
        self._schedule = schedule
        self._evidence = evidence

    def state_dict(self) -> dict[str, Any]:
        return {"warning": self.warning}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.warning = state["warning"]

    def summary_fields(self) -> dict[str, Any]:
        return {"at_chance": self.warning}

    def after_step(self, step: int) -> None:
        """Does nothing, because only a validation can show it."""

    def after_validation(self, step: int, is_last: bool, totals: Totals) -> None:
        self.warning = None
        has_had_time = is_last and step >= min(FEWEST_STEPS, self._schedule.total_steps)
        if has_had_time and (evidence := self._evidence(totals.metrics())):
            self.warning = (
                f"WARNING: The run is at chance at step {step}: in validation, {evidence}. Try another --lr, or more "
                "--epochs. Or the labels do not belong to the images: look at them with `hvdtrain inspect`."
            )
            self._job.console.say(self.warning)
