"""What rank 0 writes about a run as it starts, and what it says of runs that came before."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from hvdtrain.components.frozen_modules import Modules
from hvdtrain.config import Config
from hvdtrain.config.schema import COMPONENTS
from hvdtrain.errors import unwritable_run_dir
from hvdtrain.files import before_writing
from hvdtrain.models import seen_images, trust
from hvdtrain.runs import command as commands
from hvdtrain.runs import provenance, settings, slurm_jobs
from hvdtrain.runs.command import Command
from hvdtrain.runs.reading_commands import freeze
from hvdtrain.runs.twins import note_on_twin
from hvdtrain.runtime.folder.run_folder import Attempt, RunFolder
from hvdtrain.runtime.gradients.cut import Cut
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.state import checkpoints
from hvdtrain.training import branching
from hvdtrain.training.plan import Plan

RECORDED = ("step", "micro_batch_size", "fingerprint", "data_content")  # of the summary's fields


def on_taking(job: Job, run: RunFolder, command: Command | None) -> None:
    """A new run is frozen at once, since it may be requeued while it still reads its data."""
    slurm_jobs.record_this_job(run, has_begun=True)
    if not command:
        return
    for note in command.notes:
        job.console.say(note)
    if not (run.config.exists() or run.saved_steps()):
        job.console.say(note_on_twin(run, command.config))
        freeze(run, command)


def write_run(job: Job, run: RunFolder, command: Command | None, asked: Config, plan: Plan, cut: Cut) -> None:
    config = plan.config
    if config.micro_batch_size == "auto" and cut.is_repeatable and config.sync != "gossip":
        config = replace(config, micro_batch_size=cut.size)  # so that config.yaml repeats the run
    if plan.checkpoint and not plan.branches_from:
        checkpoints.set_damaged_aside(run, plan.checkpoint["step"], job.console.say)
    else:
        settings.write_presets(run, asked, config)
        trust.record_start(run)
    if plan.branches_from:
        branching.copy_metrics(plan.branches_from, run)
    plan.code.save_sources(run)
    seen_images.write(run, plan.card)
    settings.write_config(run, replace(config, accept_changed_code=False))  # the flag holds for one attempt only
    factories = [plan.card.model, *(getattr(config, kind) for kind in COMPONENTS)]
    trust.allow(run, *factories)
    if command:
        freeze(run, replace(command, modules=command.modules.with_those_of(factories)))
    else:
        _freeze_modules_alone(run, Modules().with_those_of(factories))


def record_attempt(job: Job, attempt: Attempt, command: Command | None, plan: Plan, fields: dict[str, Any]) -> None:
    device = job.topology.device
    now = provenance.of_this_process(has_our_flags=bool(command)) | {
        "world_size": job.world.size,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
        "code_fingerprints": plan.code.fingerprints,
        "val_content": plan.dataset.val_content(),
        **{name: fields.get(name) for name in RECORDED},
    }
    for note in _notes_on_earlier(attempt.run, plan, now):
        job.console.say(note)
    try:
        provenance.record(attempt, now)
    except OSError as error:
        raise unwritable_run_dir(attempt.folder, error) from None


def _notes_on_earlier(run: RunFolder, plan: Plan, now: dict[str, Any]) -> Iterator[str]:
    if plan.checkpoint:
        if changes := provenance.changed_versions(provenance.recorded(plan.branches_from or run)):
            yield f"Since the last attempt, {'; '.join(changes)}."
        return
    files = (layer.file for layer in plan.config.origin.layers if layer.is_of_run and layer.file)
    for original in filter(None, map(RunFolder.holding, files)):
        if original.path != run.path and (found := list(provenance.differences(provenance.recorded(original), now))):
            yield f"NOTE: This run may not give the result of {original.path}: {'; '.join(found)}."


def _freeze_modules_alone(run: RunFolder, modules: Modules) -> None:
    """An earlier command no longer describes the run, once Python has gone on with it."""
    try:
        before_writing(run.frozen)
        (run.frozen / commands.FILE).unlink(missing_ok=True)
        if modules.by_name:
            modules.save(run.frozen)
    except OSError as error:
        raise unwritable_run_dir(run.frozen, error) from None
    trust.allow_copies(modules)
