"""--patience: finishes a run whose metric has stopped improving."""

from collections.abc import Mapping
from typing import Any

from hvdtrain.optim.schedule import Schedule
from hvdtrain.training.criterion import Criterion

PATIENCE = "patience"  # as a stop_reason


class EarlyStopping:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._patience = schedule.config.patience
        self._criterion = Criterion.of(schedule.config)
        self._best_value: float | None = None
        self._stale_validations = 0  # since that value

    @property
    def ended_by(self) -> str:
        return PATIENCE if self._patience and self._stale_validations >= self._patience else ""

    def consider(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Only regular validations count, so that a pause with --max-steps does not move the end of the run."""
        value = self._criterion.value_in(metrics)
        if value is None or not self._schedule.validates_at(step):
            return
        if self._criterion.beats(value, self._best_value):
            self._best_value = value
            self._stale_validations = 0
        else:
            self._stale_validations += 1

    def describe(self) -> str:
        metric = self._criterion.metric
        return f"Ended by --patience {self._patience}: {metric} has not improved for that many validations."

    def state_dict(self) -> dict[str, Any]:
        return {"best_value": self._best_value, "stale_validations": self._stale_validations}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best_value = state["best_value"]
        self._stale_validations = state["stale_validations"]
