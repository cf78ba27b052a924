"""Which settings may differ from those of the run that a command goes on from."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hvdtrain.config import Config
from hvdtrain.config.presets import Presets
from hvdtrain.config.schema import RECIPE, SETTINGS
from hvdtrain.config.values import as_written
from hvdtrain.errors import JobError
from hvdtrain.migrations.settings import upgrade_settings
from hvdtrain.models import model_names
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.text import shell_word

FREE_IN_A_BRANCH = (
    *("lr", "reference_batch_size", "scale_lr", "final_lr", "lr_by_epoch"),
    *("schedule", "decay_fraction", "warmup_epochs", "warmup_from", "lr_milestones"),
    *("epochs", "schedule_epochs", "resize_epochs", "patience"),
)


@dataclass(frozen=True)
class BegunRun:
    path: Path
    settings: Mapping[str, Any]  # as it stored them
    model: str  # the name that it built, which its pretrained weights may have given
    presets: Presets


def for_resume(asked: Config, run: BegunRun, tell: Callable[[str], None]) -> Config:
    """Today's hardware and run settings, with the run's own recipe and schedule."""
    config, then = _made_comparable(asked, run)
    # Judged by the run's own presets, the command differs from it only in what the user has changed.
    replayed = run.presets.replay(config)
    differing = _differing(config, then)
    epochs = replayed["epochs"] if "epochs" in differing else then.epochs
    scheduled = then.schedule_epochs or then.epochs
    ratios = (epochs / scheduled, epochs / then.epochs)
    changed = [
        name for name in differing if not _unchanged(name, getattr(then, name), replayed[name], scheduled, ratios)
    ]
    if changed:
        advice = _way_to_branch(run) if set(changed) <= set(FREE_IN_A_BRANCH) else _way_to_fine_tune(run)
        changes = _describe_changes(changed, then, config)
        raise JobError(f"{run.path} holds a run with another recipe: {changes}. Put that back. {advice}")
    if outdated := [name for name in differing if replayed[name] != getattr(config, name)]:
        own = ", ".join(f"{name} {getattr(then, name)}" for name in outdated)
        tell(f"The shipped recipe or the defaults have changed since this run began. It keeps its own {own}.")
    kept: dict[str, Any] = {name: getattr(then, name) for name in RECIPE} | {"epochs": epochs}
    if epochs > scheduled:
        kept["schedule_epochs"] = scheduled
    config = replace(config, **kept)
    if config.epochs > then.epochs and _ends_at_zero(config):
        raise JobError(
            f"The learning rate of {run.path} ends at zero after {scheduled} epochs, so more would learn nothing. "
            f"{_way_to_branch(run)}"
        )
    return config


def for_branch(asked: Config, parent: BegunRun) -> tuple[Config, dict[str, Any]]:
    """The branch's config, and the parent's values of the settings that differ."""
    config, then = _made_comparable(asked, parent)
    differing = _differing(config, then)
    if fixed := [name for name in differing if name not in FREE_IN_A_BRANCH]:
        raise JobError(
            f"A branch may change only the learning rate, the schedule and the length, but "
            f"{_describe_changes(fixed, then, config)}. Without --config, it takes the settings of {parent.path}. "
            f"{_way_to_fine_tune(parent)}"
        )
    return config, {name: as_written(getattr(then, name)) for name in differing}


def _made_comparable(config: Config, run: BegunRun) -> tuple[Config, Config]:
    """The command's settings and the run's, without the differences that are only in how they are written."""
    then = Config(**upgrade_settings(run.settings))
    if config.leaves_size_to_weights and model_names.follows_its_weights(run.model):
        config = replace(config, image_size=run.presets.defaults["image_size"])
    if config.model == run.model:
        then = replace(then, model=config.model)
    if then.seed_of_split == config.seed_of_split:
        then = replace(then, split_seed=config.split_seed)
    if {then.group_column, config.group_column} == {None, "none"}:
        then = replace(then, group_column=config.group_column)
    # With no reference batch size, the learning rate is meant for the global batch, as in the run's config.yaml.
    if then.reference_batch_size is None and config.reference_batch_size == then.global_batch_size:
        then = replace(then, reference_batch_size=config.reference_batch_size)
    # A run stores no credentials, so they are the command's.
    alike = [name for name in RECIPE if as_written(getattr(config, name)) == as_written(getattr(then, name))]
    return config, replace(then, **{name: getattr(config, name) for name in alike})


def _differing(config: Config, then: Config) -> list[str]:
    return [name for name in RECIPE if getattr(config, name) != getattr(then, name)]


def _describe_changes(names: list[str], then: Config, now: Config) -> str:
    return "; ".join(f"{name} was {getattr(then, name)}, and is now {getattr(now, name)}" for name in names)


def _way_to_branch(run: BegunRun) -> str:
    return f"To go on with another schedule, branch into a new --run-dir with --from {shell_word(run.path)}"


def _way_to_fine_tune(run: BegunRun) -> str:
    return f"To start from its weights instead, use a new --run-dir and --pretrained {shell_word(run.path)}"


def _ends_at_zero(config: Config) -> bool:
    schedule = Schedule(config, train_samples=config.global_batch_size)  # it ends alike for any number
    return schedule.lr(schedule.scheduled_steps) == 0


def _unchanged(name: str, then: Any, now: Any, scheduled_epochs: int, ratios: tuple[float, float]) -> bool:
    if name == "epochs":
        return bool(now >= then)
    if name == "schedule_epochs":
        return now in (None, scheduled_epochs)
    if then != now and SETTINGS[name].metadata["follows"] == "epochs":  # a new --epochs has scaled it
        old, new = (value if isinstance(value, tuple) else (value,) for value in (then, now))
        return len(old) == len(new) and any(all(map(math.isclose, (x * ratio for x in old), new)) for ratio in ratios)
    return bool(then == now)
