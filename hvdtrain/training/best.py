"""Which weights are the best by --best-by, when --patience has run out, and best.safetensors."""

import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass

import torch

from hvdtrain.config import Config
from hvdtrain.errors import JobError, did_you_mean
from hvdtrain.evaluation import figures
from hvdtrain.files import atomic_write
from hvdtrain.models.card import Card, step_of, write_weights
from hvdtrain.runs import checkpoints
from hvdtrain.runs.folder import RunFolder
from hvdtrain.training.state import RunState

PATIENCE = "patience"  # as a stop_reason


@dataclass(frozen=True)
class Criterion:
    figure: str
    is_lower_better: bool

    @classmethod
    def of(cls, best_by: str) -> "Criterion":
        direction, _, name = best_by.partition(":")
        if direction not in ("min", "max") or not name:
            name, direction = best_by, "min" if "loss" in best_by.lower() or "error" in best_by.lower() else "max"
        return cls(f"val_{name}" if f"val_{name}" in figures.NAMES else name, direction == "min")

    def beats(self, value: float, other: float | None) -> bool:
        """Of equals, the earlier stays."""
        return math.isfinite(value) and (other is None or (value < other if self.is_lower_better else value > other))


def check_figure(config: Config, has_hooks: bool) -> None:
    """What a hook will log is not known beforehand."""
    if (name := Criterion.of(config.best_by).figure) not in figures.NAMES and not has_hooks:
        raise JobError(
            f"--best-by {name} is no figure of this run.{did_you_mean(name, figures.NAMES)} "
            f"Choose one of {', '.join(figures.NAMES)}, or one that a hook logs after a validation."
        )


def weigh(state: RunState, config: Config, is_regular: bool, tell: Callable[[str], None]) -> None:
    """Sets the latest validation against the earlier ones.

    Patience counts only regular ones, so that a pause with --max-steps does not move the end of the run.
    """
    criterion = Criterion.of(config.best_by)
    if not isinstance(value := state.validation.get(criterion.figure), int | float):
        hint = did_you_mean(criterion.figure, state.validation)
        tell(f"WARNING: No hook logged {criterion.figure}, so this validation does not count for --best-by.{hint}")
        return
    if criterion.beats(value, state.best_value):
        state.best_step, state.best_value, state.best_top1 = state.step, value, state.validation["val_top1"]
    if not is_regular:
        return
    if criterion.beats(value, state.best_regular_value):
        state.best_regular_value, state.stale_validations = value, 0
        return
    state.stale_validations += 1
    if config.patience and state.stale_validations >= config.patience:
        state.ended_by = state.ended_by or PATIENCE


def describe(state: RunState, config: Config, run: RunFolder) -> str:
    figure, lines = Criterion.of(config.best_by).figure, []
    if state.ended_by == PATIENCE:
        lines.append(f"Ended by --patience {config.patience}: {figure} has not improved for that many validations.")
    if run.best_weights.exists() and state.best_value is not None:
        lines.append(f"Best: {run.best_weights}, of step {state.best_step}, with {figure} {state.best_value:.4g}")
    return "\n".join(lines)


def publish(run: RunFolder, best_step: int | None, saved_step: int | None = None) -> None:
    """Brings best.safetensors into line with the run. `saved_step` has just been written to model.safetensors."""
    if best_step is None:
        return
    if best_step == saved_step:
        with run.weights.open("rb") as latest, atomic_write(run.best_weights) as best:
            shutil.copyfileobj(latest, best)
    elif step_of(run.best_weights) != best_step:  # an older release's run, or one that was killed in between
        checkpoint = checkpoints.path_for(run, best_step)
        if checkpoint.exists() and checkpoints.is_intact(checkpoint):
            content = torch.load(checkpoint, map_location="cpu", weights_only=True, mmap=True)
            write_weights(run.best_weights, content["ema"] or content["model"], Card(**content["card"]), best_step)
