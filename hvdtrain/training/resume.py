"""The rules for going on from a checkpoint: the same recipe, on the same data."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdtrain.config import Config
from hvdtrain.config.presets import Presets
from hvdtrain.config.schema import RECIPE, SETTINGS
from hvdtrain.config.values import as_written
from hvdtrain.data.sources import Dataset
from hvdtrain.data.splits import choosing, leakage
from hvdtrain.errors import JobError, Status
from hvdtrain.files import read_json
from hvdtrain.migrations.checkpoint import upgrade_on_ranks, without_inflated_best
from hvdtrain.migrations.settings import read_presets, upgrade_settings
from hvdtrain.models import building, seen_images, trust
from hvdtrain.models.card import Card
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.state import checkpoints
from hvdtrain.runtime.state.checkpoints import Checkpoint
from hvdtrain.runtime.text import shell_word
from hvdtrain.training import same_data
from hvdtrain.training.early_stopping import PATIENCE
from hvdtrain.training.hooks import HOOK
from hvdtrain.training.model_card import with_tensor_shape
from hvdtrain.training.plan import Plan
from hvdtrain.training.supplied import Supplied


def load_checkpoint(job: Job, run: RunFolder) -> Checkpoint | None:
    """Rank 0 alone reads the file. Its bytes travel far quicker than its tensors would."""
    world = job.world
    with job.heartbeat.doing("loading the checkpoint"):
        stored = world.on_root(lambda: checkpoints.read_latest(run), "checkpoint")
        if not stored:
            return None
        checkpoint = world.on_each(lambda: checkpoints.parse(stored, run), "checkpoint.parsed")
        return upgrade_on_ranks(world, checkpoint, run)


def resumed_config(job: Job, asked: Config, supplied: Supplied, checkpoint: Checkpoint, run: RunFolder) -> Config:
    world = job.world
    stored = checkpoint["card"]["model"]
    named = building.chosen_name(asked, supplied.model)
    if named not in (stored, building.OWN_MODEL):  # it is the stored one that gets built
        named = None
    world.on_root(lambda: trust.check_model_name(stored, named, run.path, run), "trust")
    presets = world.on_root(lambda: read_presets(run), "presets")
    config = _continued_config(asked, presets, checkpoint, run.path, job.console.say)
    world.on_root(lambda: trust.check_kept_components(asked, config, run), "trust.components")
    return config


def resumed_plan(
    job: Job, config: Config, supplied: Supplied, dataset: Dataset, checkpoint: Checkpoint, run: RunFolder
) -> Plan:
    stored = with_tensor_shape(Card(**checkpoint["card"]), dataset)
    stored = replace(stored, model_options=stored.model_options | config.model_options)  # a run stores no credentials
    card = job.world.on_root(lambda: seen_images.added_to(stored, run), "seen")
    dataset = choosing.for_training(dataset, config, resumed=card)
    same_data.check_same_names(dataset, checkpoint, run.path)
    last_step = Schedule(config, len(dataset.train_rows)).last_step
    summary = job.world.on_root(lambda: _summary_if_finished(run, checkpoint["step"], last_step), "finished")
    if same_data.has_other_content(dataset, checkpoint):
        if not config.accept_changed_data:
            raise same_data.refusal_of_other_content(run.path)
        if summary:
            raise JobError(f"{run.path} finished on the earlier images. To score today's, use hvdtrain evaluate.")
        job.console.say(f"From step {checkpoint['step']} on, the run uses the changed images.")
    card = leakage.record(card, dataset, card)
    leaked = leakage.find(card, dataset)
    return Plan(
        config=config,
        supplied=supplied,
        dataset=dataset,
        card=card,
        leakage=leaked,
        checkpoint=without_inflated_best(checkpoint, excludes_images=bool(len(leaked.excluded_rows))),
        finished_summary=summary,
        trained_loss_parameters=tuple(checkpoint["loss"]),
        fails_on_channels_last=checkpoint["fails_on_channels_last"],
    )


def _summary_if_finished(run: RunFolder, step: int, last_step: int) -> dict[str, Any] | None:
    summary = read_json(run.summary)
    if summary.get("status") != Status.FINISHED or summary["step"] != step or not run.weights.exists():
        return None
    return summary if step >= last_step or summary["stop_reason"] in (HOOK, PATIENCE) else None


def _continued_config(
    config: Config, presets: Presets, checkpoint: Checkpoint, run_dir: Path, tell: Callable[[str], None]
) -> Config:
    """Today's hardware and run settings, with the run's own recipe and schedule. `presets` are the run's."""
    then = Config(**upgrade_settings(checkpoint["config"]))
    if config.leaves_size_to_weights and building.follows_its_weights(checkpoint["card"]["model"]):
        config = replace(config, image_size=presets.defaults["image_size"])
    # Judged by the run's own presets, the command differs from it only in what the user has changed.
    replayed = presets.replay(config)
    if config.model == checkpoint["card"]["model"]:  # the run may have had that name from its pretrained weights
        then = replace(then, model=config.model)
    # With no reference batch size, the learning rate is meant for the global batch, as in the run's config.yaml.
    if then.reference_batch_size is None and config.reference_batch_size == then.global_batch_size:
        then = replace(then, reference_batch_size=config.reference_batch_size)
    # A run stores no credentials, so they are the command's.
    alike = [name for name in RECIPE if as_written(getattr(config, name)) == as_written(getattr(then, name))]
    then = replace(then, **{name: getattr(config, name) for name in alike})
    differing = [name for name in RECIPE if getattr(config, name) != getattr(then, name)]
    epochs = replayed["epochs"] if "epochs" in differing else then.epochs
    scheduled = then.schedule_epochs or then.epochs
    ratios = (epochs / scheduled, epochs / then.epochs)
    changes = [
        f"{name} was {getattr(then, name)}, and is now {getattr(config, name)}"
        for name in differing
        if not _unchanged(name, getattr(then, name), replayed[name], scheduled, ratios)
    ]
    afresh = f"To start from its weights instead, use a new --run-dir and --pretrained {shell_word(run_dir)}"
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
            f"The learning rate of {run_dir} ends at zero after {scheduled} epochs, so more would learn nothing. "
            f"{afresh}"
        )
    return config


def _unchanged(name: str, then: Any, now: Any, scheduled_epochs: int, ratios: tuple[float, float]) -> bool:
    if name == "epochs":
        return bool(now >= then)
    if name == "schedule_epochs":
        return now in (None, scheduled_epochs)
    if then != now and SETTINGS[name].metadata["follows"] == "epochs":  # a new --epochs has scaled it
        old, new = (value if isinstance(value, tuple) else (value,) for value in (then, now))
        return len(old) == len(new) and any(all(map(math.isclose, (x * ratio for x in old), new)) for ratio in ratios)
    return bool(then == now)
