"""The best weights. Every rank and every checkpoint holds them with their metric, so no fault separates the two."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hvdtrain.config import Config
from hvdtrain.errors import did_you_mean
from hvdtrain.models.card import Card, step_of
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.state.modules import State
from hvdtrain.tasks.metric import LATEST
from hvdtrain.tasks.names import MAIN_METRIC
from hvdtrain.training.criterion import Criterion


@dataclass(frozen=True)
class Best:
    by: str  # the metric that chose them, which may not be the one that was asked for
    step: int | None = None
    value: float | None = None  # of that metric
    main_value: float | None = None  # of the task's main metric
    weights: State = field(default_factory=dict)
    card: dict[str, Any] = field(default_factory=dict)


class BestWeights:
    def __init__(self, run: RunFolder, config: Config, may_choose: bool, tell: Callable[[str], None]) -> None:
        """`may_choose` is false for a run that validates on a test split. Its latest weights then count as the best."""
        self._run = run
        self._criterion = Criterion.of(config)
        self._main = MAIN_METRIC[config.task]
        self._best = Best(self._criterion.metric if may_choose else LATEST)
        self._tell = tell

    @property
    def step(self) -> int | None:
        return self._best.step

    @property
    def main_value(self) -> float | None:
        return self._best.main_value

    def consider(self, step: int, metrics: Mapping[str, Any], weights: State, card: Card) -> None:
        """`weights` are those that got the `metrics`."""
        best = self._best
        criterion = Criterion(LATEST, is_lower_better=False) if best.by == LATEST else self._criterion
        value = criterion.value_in({LATEST: step, **metrics})
        if value is None:
            hint = did_you_mean(criterion.metric, metrics)
            cause = f"No hook logged {criterion.metric}"
            self._tell(f"WARNING: {cause}, so this validation does not count for --best-by.{hint}")
            if best.by == criterion.metric and best.step is not None:
                return
            criterion = Criterion(self._main.name, self._main.is_lower_better)  # so that there are best weights at all
            value = metrics[self._main.name]
        if criterion.beats(value, best.value if best.by == criterion.metric else None):
            self._best = Best(criterion.metric, step, value, metrics[self._main.name], weights, card.as_stored())

    def describe(self) -> str:
        best = self._best
        file = self._run.best_weights
        if best.step is not None and best.by == LATEST:
            return f"Best: {file} holds the last validated weights, since a test split must not be used to select them."
        if best.value is not None:
            return f"Best: {file}, of step {best.step}, with {best.by} {best.value:.4g}"
        return ""

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self._best))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = Best(**state)

    def summary_fields(self) -> dict[str, Any]:
        """A failure may have kept the best weights from their file. Then the summary claims nothing."""
        best = self._best
        if step_of(self._run.best_weights) != best.step:
            best = Best(best.by)
        checkpoint = None if best.step is None else self._run.checkpoint(best.step)
        return {
            "best_by": best.by,
            "best_step": best.step,
            "best_value": best.value,
            self._main.name_of_best: best.main_value,
            "best_checkpoint": checkpoint.name if checkpoint and checkpoint.exists() else None,
        }
