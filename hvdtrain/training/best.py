"""Which weights are the best by --best-by, when --patience has run out, and best.safetensors."""

import difflib
import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hvdtrain.components.source_code import SourceCode
from hvdtrain.config import Config
from hvdtrain.errors import JobError, did_you_mean
from hvdtrain.files import atomic_write
from hvdtrain.models.card import Card, lists_images, step_of, write_weights
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.state import checkpoints
from hvdtrain.tasks.classification import metrics
from hvdtrain.training.state import RunState

PATIENCE = "patience"  # as a stop_reason
LAST = "step"  # as a criterion: the latest weights are the best
NEAR_MISS = 0.8  # of difflib's similarity


@dataclass(frozen=True)
class Criterion:
    figure: str
    is_lower_better: bool

    @classmethod
    def of(cls, best_by: str) -> "Criterion":
        direction, _, name = best_by.partition(":")
        if direction not in ("min", "max") or not name:
            name = best_by
            direction = "min" if "loss" in best_by.lower() or "error" in best_by.lower() else "max"
        return cls(f"val_{name}" if f"val_{name}" in metrics.NAMES else name, direction == "min")

    def beats(self, value: float, other: float | None) -> bool:
        """Of equals, the earlier stays."""
        return math.isfinite(value) and (other is None or (value < other if self.is_lower_better else value > other))


def check_metric(config: Config, hooks: Sequence[Any]) -> None:
    """What a hook will log is not known beforehand, so with hooks only a near miss of a shipped name is refused."""
    name = Criterion.of(config.best_by).figure
    if name in metrics.NAMES:
        return
    if hooks:
        spelling = name.lower().removeprefix("val_")
        shipped = [each.removeprefix("val_") for each in metrics.NAMES]
        is_in_a_hook = name in "".join(SourceCode(list(hooks)).texts())
        if name != config.best_by or is_in_a_hook or not difflib.get_close_matches(spelling, shipped, 1, NEAR_MISS):
            return
    raise JobError(
        f"--best-by {name} is no metric of this run.{did_you_mean(name, metrics.NAMES)} Choose one of "
        f"{', '.join(metrics.NAMES)}. For one that a hook logs after a validation, write max:{name} or min:{name}."
    )


def weigh(state: RunState, config: Config, is_regular: bool, tell: Callable[[str], None]) -> None:
    """Sets the latest validation against the earlier ones.

    Patience counts only regular ones, so that a pause with --max-steps does not move the end of the run.
    """
    if state.best_by == LAST:
        _keep_if_best(state, Criterion(LAST, is_lower_better=False), state.step)
        return
    criterion = Criterion.of(config.best_by)
    if not isinstance(value := state.validation.get(criterion.figure), int | float):
        hint = did_you_mean(criterion.figure, state.validation)
        tell(f"WARNING: No hook logged {criterion.figure}, so this validation does not count for --best-by.{hint}")
        if state.best_by != criterion.figure or state.best_step is None:  # so that there are best weights at all
            _keep_if_best(state, Criterion.of("val_top1"), state.validation["val_top1"])
        return
    _keep_if_best(state, criterion, value)
    if not is_regular:
        return
    if criterion.beats(value, state.best_regular_value):
        state.best_regular_value = value
        state.stale_validations = 0
        return
    state.stale_validations += 1
    if config.patience and state.stale_validations >= config.patience:
        state.ended_by = state.ended_by or PATIENCE


def _keep_if_best(state: RunState, criterion: Criterion, value: float) -> None:
    if criterion.beats(value, state.best_value if state.best_by == criterion.figure else None):
        state.best_by = criterion.figure
        state.best_step = state.step
        state.best_value = value
        state.best_top1 = state.validation["val_top1"]


def describe(state: RunState, config: Config, run: RunFolder) -> str:
    lines = []
    if state.ended_by == PATIENCE:
        lines.append(
            f"Ended by --patience {config.patience}: {state.best_by} has not improved for that many validations."
        )
    if run.best_weights.exists() and state.best_by == LAST:
        lines.append(f"Best: {run.best_weights} holds the last validated weights, since a test split must not choose.")
    elif run.best_weights.exists() and state.best_value is not None:
        lines.append(
            f"Best: {run.best_weights}, of step {state.best_step}, with {state.best_by} {state.best_value:.4g}"
        )
    return "\n".join(lines)


def publish(run: RunFolder, best_step: int | None, saved_step: int | None = None) -> None:
    """Brings best.safetensors into line with the run. `saved_step` has just been written to model.safetensors."""
    if best_step is None:
        return
    if best_step == saved_step:
        with run.weights.open("rb") as latest, atomic_write(run.best_weights) as best:
            shutil.copyfileobj(latest, best)
    # An older release's run, or one that was killed in between.
    elif step_of(run.best_weights) != best_step or lists_images(run.best_weights):
        checkpoint = checkpoints.path_for(run, best_step)
        if checkpoint.exists() and checkpoints.is_intact(checkpoint):
            content = torch.load(checkpoint, map_location="cpu", weights_only=True, mmap=True)
            if weights := checkpoints.published_weights(content):
                write_weights(run.best_weights, weights, Card(**content["card"]), best_step)
