"""The rules for going on from a checkpoint: the same recipe, on the same data."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdtrain.config import Config
from hvdtrain.config.presets import Presets, stored_settings
from hvdtrain.config.schema import RECIPE, SETTINGS
from hvdtrain.config.values import as_written
from hvdtrain.data.sources import Dataset
from hvdtrain.errors import JobError
from hvdtrain.models.timm_models import is_timm
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.state.checkpoints import Checkpoint


def dataset_facts(dataset: Dataset) -> dict[str, Any]:
    return {
        "dataset": dataset.name,
        "train_samples": len(dataset.train_rows),
        "val_samples": len(dataset.val_rows),
        "fingerprint": dataset.fingerprint,
    }


def continued_config(
    config: Config, presets: Presets, checkpoint: Checkpoint, run_dir: Path, tell: Callable[[str], None]
) -> Config:
    """Today's hardware and run settings, with the run's own recipe and schedule. `presets` are the run's."""
    then = Config(**stored_settings(checkpoint["config"]))
    if config.leaves_size_to_weights and is_timm(checkpoint["card"]["model"]):
        config = replace(config, image_size=presets.defaults["image_size"])
    # Judged by the run's own presets, the command differs from it only in what the user has changed.
    replayed = presets.replay(config)
    if config.model == checkpoint["card"]["model"]:  # the run may have had that name from its pretrained weights
        then = replace(then, model=config.model)
    # A run stores no credentials, so they are the command's.
    alike = [name for name in RECIPE if as_written(getattr(config, name)) == as_written(getattr(then, name))]
    then = replace(then, **{name: getattr(config, name) for name in alike})
    checkpoint["card"]["model_options"] = checkpoint["card"].get("model_options", {}) | then.model_options
    differing = [name for name in RECIPE if getattr(config, name) != getattr(then, name)]
    epochs = replayed["epochs"] if "epochs" in differing else then.epochs
    scheduled = then.schedule_epochs or then.epochs
    ratios = (epochs / scheduled, epochs / then.epochs)
    changes = [
        f"{name} was {getattr(then, name)}, and is now {getattr(config, name)}"
        for name in differing
        if not _unchanged(name, getattr(then, name), replayed[name], scheduled, ratios)
    ]
    afresh = f"To start from its weights instead, use a new --run-dir and --pretrained {run_dir}"
    if changes:
        raise JobError(f"{run_dir} holds a run with another recipe: {'; '.join(changes)}. Put that back. {afresh}")
    if outdated := [name for name in differing if replayed[name] != getattr(config, name)]:
        own = ", ".join(f"{name} {getattr(then, name)}" for name in outdated)
        tell(f"The shipped recipe or the defaults have changed since this run began. It keeps its own {own}.")
    kept: dict[str, Any] = {name: getattr(then, name) for name in RECIPE} | {"epochs": epochs}
    if epochs > scheduled:
        kept["schedule_epochs"] = scheduled
    config = replace(config, **kept)
    schedule = Schedule(config, checkpoint["data"]["train_samples"])
    if config.epochs > then.epochs and schedule.lr(schedule.scheduled_steps) == 0:
        raise JobError(
            f"The rate of {run_dir} ends at zero after {scheduled} epochs, so more would learn nothing. {afresh}"
        )
    return config


def check_same_data(dataset: Dataset, checkpoint: Checkpoint, run_dir: Path) -> None:
    then = checkpoint["data"]
    now = dataset_facts(dataset)
    changed = [name for name in now if name in then and then[name] != now[name]]  # an older run knows fewer facts
    differences = [f"{name} was {then[name]}, and is now {now[name]}" for name in changed]
    if set(changed) - {"dataset"}:
        raise JobError(
            f"{run_dir} holds a run on another data set: {'; '.join(differences)}. Name the same images; "
            f"or use a new --run-dir, and --pretrained {run_dir} to start from its weights."
        )


def _unchanged(name: str, then: Any, now: Any, scheduled_epochs: int, ratios: tuple[float, float]) -> bool:
    if name == "epochs":
        return bool(now >= then)
    if name == "schedule_epochs":
        return now in (None, scheduled_epochs)
    if then != now and SETTINGS[name].metadata["follows"] == "epochs":  # a new --epochs has scaled it
        old, new = (value if isinstance(value, tuple) else (value,) for value in (then, now))
        return len(old) == len(new) and any(all(map(math.isclose, (x * ratio for x in old), new)) for ratio in ratios)
    return bool(then == now)
