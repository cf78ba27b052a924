"""The rules for going on from a checkpoint: the same recipe, on the same data."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hvdtrain.config import Config
from hvdtrain.config.loading import read_file
from hvdtrain.data.sources import Dataset
from hvdtrain.data.splits import choosing, leakage
from hvdtrain.errors import JobError, Status
from hvdtrain.files import read_json
from hvdtrain.migrations.checkpoint import upgrade_on_ranks, without_inflated_best
from hvdtrain.migrations.settings import read_presets, upgrade_settings
from hvdtrain.models import model_names, seen_images, trust
from hvdtrain.models.card import Card, read_weights
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runs import provenance
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.state import checkpoints
from hvdtrain.runtime.state.checkpoints import Checkpoint
from hvdtrain.training import same_data, same_recipe
from hvdtrain.training.early_stopping import PATIENCE
from hvdtrain.training.hooks import HOOK
from hvdtrain.training.model_card import with_tensor_shape
from hvdtrain.training.plan import Plan
from hvdtrain.training.same_recipe import BegunRun
from hvdtrain.training.supplied import Supplied


def load_checkpoint(job: Job, run: RunFolder, read: Callable[[], bytes | None]) -> Checkpoint | None:
    checkpoint = checkpoints.load_on_ranks(job.world, run, read)
    if not checkpoint:
        return None
    if "own_loop" in checkpoint:
        raise JobError(f"{run.path} is the run of a loop that calls hvdtrain.open_run. Run that script to go on.")
    with job.heartbeat.doing("loading the checkpoint"):
        return upgrade_on_ranks(job.world, checkpoint, run)


def begun_run(job: Job, asked: Config, supplied: Supplied, checkpoint: Checkpoint, run: RunFolder) -> BegunRun:
    """Refuses a model that the checkpoint alone has chosen."""
    stored = checkpoint["card"]["model"]
    named = model_names.chosen_name(asked, supplied.model)
    if named not in (stored, model_names.OWN_MODEL):  # it is the stored one that gets built
        named = None
    job.world.on_root(lambda: trust.check_model_name(stored, named, run.path, run), "trust")
    presets = job.world.on_root(lambda: read_presets(run), "presets")
    return BegunRun(run.path, checkpoint["config"], stored, presets)


def resumed_config(job: Job, asked: Config, supplied: Supplied, checkpoint: Checkpoint, run: RunFolder) -> Config:
    config = same_recipe.for_resume(asked, begun_run(job, asked, supplied, checkpoint, run), job.console.say)
    job.world.on_root(lambda: trust.check_kept_components(asked, config, run), "trust.components")
    return replace(config, from_run=upgrade_settings(checkpoint["config"])["from_run"])


def stand_in_checkpoint(run: RunFolder) -> Checkpoint | None:
    """For a finished run whose checkpoints are gone: enough to tell whether a command is the run's own."""
    summary = read_json(run.summary)
    if (
        run.saved_steps()
        or summary.get("status") != Status.FINISHED
        or not (run.weights.exists() and run.config.exists())
    ):
        return None
    _, card, step = read_weights(run.weights)
    if not card:
        return None
    return {
        "step": step,
        "config": read_file(run.config),
        "card": card.as_stored(),
        "data": {"fingerprint": card.trained_on} | {name: summary[name] for name in same_data.FACTS if name in summary},
        same_data.CONTENT: {"digest": summary.get(same_data.CONTENT, ""), "without_rows": []},
        "skipped_images": {"rows": []},
        "code": {"fingerprints": provenance.recorded(run).get("code_fingerprints", {})},
        "parents": summary.get("parents", []),
        "validation": {"metrics": summary},
        "best": {"step": None, "weights": {}},
        "loss": {},
        "fails_on_channels_last": False,
    }


def resumed_plan(
    job: Job,
    config: Config,
    supplied: Supplied,
    dataset: Dataset,
    checkpoint: Checkpoint,
    run: RunFolder,
    is_branch: bool,
) -> Plan:
    """`run` is the one that saved the checkpoint."""
    stored = with_tensor_shape(Card(**checkpoint["card"]), dataset)
    stored = replace(stored, model_options=stored.model_options | config.model_options)  # a run stores no credentials
    card = job.world.on_root(lambda: seen_images.added_to(stored, run), "seen")
    dataset = choosing.for_training(dataset, config, resumed=card)
    same_data.check_same_names(dataset, checkpoint, run.path)
    last_step = Schedule(config, len(dataset.train_rows)).last_step
    summary = None
    if not is_branch:
        summary = job.world.on_root(lambda: _summary_if_finished(run, checkpoint["step"], last_step), "finished")
    if same_data.has_other_content(dataset, checkpoint):
        if not config.accept_changed_data:
            raise same_data.refusal_of_other_content(run.path)
        if summary:
            raise JobError(
                f"{run.path} finished on the earlier images. For metrics on the new ones, use hvdtrain evaluate."
            )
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
        parents=checkpoint.get("parents", []),
        trained_loss_parameters=tuple(checkpoint["loss"]),
        fails_on_channels_last=checkpoint["fails_on_channels_last"],
    )


def _summary_if_finished(run: RunFolder, step: int, last_step: int) -> dict[str, Any] | None:
    summary = read_json(run.summary)
    if summary.get("status") != Status.FINISHED or summary["step"] != step or not run.weights.exists():
        return None
    return summary if step >= last_step or summary["stop_reason"] in (HOOK, PATIENCE) else None
