"""From a Plan to a Loop that is ready to run. `state.add` gives each component what the checkpoint has for it."""

from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from hvdtrain.components.factories import Component
from hvdtrain.data import loader_setup
from hvdtrain.data.loading.loader import Loader
from hvdtrain.data.loading.plan import validation_requests
from hvdtrain.data.loading.reader import LEFT_OUT
from hvdtrain.data.loading.unreadable import SkippedImages
from hvdtrain.errors import JobError
from hvdtrain.evaluation.inference import Inference
from hvdtrain.evaluation.validation import Validator
from hvdtrain.models import fitting
from hvdtrain.runtime.folder.metrics_log import MetricsLog
from hvdtrain.runtime.folder.run_folder import Attempt
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.ranks import checks
from hvdtrain.runtime.state.modules import fit_buffers
from hvdtrain.runtime.state.run_state import Description, RunState
from hvdtrain.runtime.supervision.votes import Voter
from hvdtrain.runtime.text import join_lines
from hvdtrain.tasks.model_call import ModelCall
from hvdtrain.training.batches import Batches
from hvdtrain.training.best import BestWeights
from hvdtrain.training.early_stopping import EarlyStopping
from hvdtrain.training.hardware import Hardware, fit_to_hardware
from hvdtrain.training.hooks import Hooks
from hvdtrain.training.loop import Loop
from hvdtrain.training.model_card import describe_start
from hvdtrain.training.plan import Plan
from hvdtrain.training.published import PublishedWeights
from hvdtrain.training.reporter import Reporter
from hvdtrain.training.same_data import CONTENT, DataContent, dataset_facts
from hvdtrain.training.saving import Saver
from hvdtrain.training.step import Trainer
from hvdtrain.training.trainer_setup import SYNCS, make_trainer
from hvdtrain.training.validation import Validation

START_FROM_DATA_BATCH_SIZE = 64
NAMED_PARAMETERS = 4


def build(job: Job, plan: Plan, attempt: Attempt, progress: dict[str, Any]) -> Loop:
    """Every rank must call it. `progress` is kept up to date for `hvdtrain status`."""
    loader = loader_setup.make_loader(job, plan.config, plan.dataset, plan.card, plan.transform)
    state = RunState(plan.checkpoint, job.world.rank, job.world.size)
    trainer, hardware = _build_trainer(job, plan, state, loader)
    _add_descriptions(state, plan, hardware)
    loop = job.world.on_each(lambda: _build_loop(job, plan, attempt, progress, loader, trainer, hardware), "loop")
    loop.batches.skipped.check_earlier()
    return loop


def _build_loop(
    job: Job,
    plan: Plan,
    attempt: Attempt,
    progress: dict[str, Any],
    loader: Loader,
    trainer: Trainer,
    hardware: Hardware,
) -> Loop:
    """Builds everything around the step. It calls no collective."""
    config = plan.config
    schedule = plan.schedule
    dataset = plan.dataset
    run = attempt.run
    state = trainer.state

    log = state.add("metrics_log", MetricsLog(job.world, attempt))
    reporter = state.add("reporter", Reporter(job, schedule, trainer, log, progress))
    hooks = state.add("hooks", Hooks(plan.supplied.hooks, job, schedule, trainer, reporter))
    monitor = state.add("monitor", trainer.task.monitor(job, schedule, trainer.backward.rank_metrics))
    skipped = state.add("skipped_images", SkippedImages(job, dataset, config.max_skipped_share))
    state.add(CONTENT, DataContent(dataset, skipped))
    weights = state.add("published", PublishedWeights(trainer, plan.card))
    state.add("card", Description(lambda: weights.card().as_stored()))

    call = ModelCall(config, plan.card, job.topology.device, dataset.num_targets)
    inference = Inference(job, loader, call, config.val_batch_size or hardware.micro_batching.cut.call_size)
    validation = Validation(
        trainer=trainer,
        validator=Validator(inference, dataset.val_rows, skipped, plan.leakage, dataset.val_split),
        new_evaluator=plan.evaluators(),
        weights=weights,
        hooks=hooks,
        best=state.add("best", BestWeights(run, config, not dataset.validates_on_test, job.console.say)),
        early_stopping=state.add("early_stopping", EarlyStopping(schedule)),
        reporter=reporter,
    )
    state.add("validation", validation)
    reporter.show_results(validation.metrics, validation.best.main_value)
    return Loop(
        job=job,
        schedule=schedule,
        state=state,
        voter=Voter(job.world, job.signals, job.options, run.stop_file),
        batches=Batches(job, schedule, dataset, hardware.micro_batching.rows, loader, skipped, run),
        trainer=trainer,
        hooks=hooks,
        validation=validation,
        reporter=reporter,
        saver=Saver(run, trainer, weights, hardware, schedule),
        monitor=monitor,
    )


def _add_descriptions(state: RunState, plan: Plan, hardware: Hardware) -> None:
    """What `resolve` and `fit_to_hardware` read when the run resumes."""
    unchanging = {
        "config": plan.config.as_dict(),
        "data": dataset_facts(plan.dataset),
        "code": plan.code.as_stored(),
        "parents": plan.parents,
        "fails_on_channels_last": plan.fails_on_channels_last,
    }
    for name in unchanging:
        state.add(name, Description(partial(unchanging.get, name)))
    state.add("hardware", Description(hardware.as_stored))
    state.add("cut", Description(lambda: asdict(hardware.micro_batching.cut)))


def _build_trainer(job: Job, plan: Plan, state: RunState, loader: Loader) -> tuple[Trainer, Hardware]:
    world = job.world
    say = job.console.say
    fit, cut = fit_to_hardware(job, plan, loader)
    model = _starting_model(job, plan, loader)
    trainer = make_trainer(plan, world, state, model, cut, fit.recomputes, job.topology.wire, say)
    checks.announce(checks.fabric(job.options, world, job.topology, job.network), say)
    if plan.checkpoint:
        say(SYNCS[plan.config.sync].resume_note(plan.checkpoint, world.size))
    parameters = sum(parameter.numel() for parameter in model.parameters())
    about = f"{plan.card.model}, {parameters:,} parameters, {trainer.task.precision}"
    say(f"Model: {about}; loader processes per rank: {loader.processes}.")
    if (ratio := trainer.optimizer.lr_ratio) != 1:
        peak = ratio * plan.schedule.peak_lr
        say(f"The optimizer scales the learning rate, so the schedule's peak is {peak:.4g}.")
    if of_loss := list(trainer.task.loss.trained):
        more = ", ..." if len(of_loss) > NAMED_PARAMETERS else "."
        say(f"These parameters of the loss are trained too: {', '.join(of_loss[:NAMED_PARAMETERS])}{more}")
    return trainer, Hardware(fit, trainer.backward.micro_batching, on_gpu=job.topology.device.type == "cuda")


def _starting_model(job: Job, plan: Plan, loader: Loader) -> nn.Module:
    """The model with its initial weights. For a resume, it is only made ready to load the checkpoint."""
    world = job.world
    model = world.on_each(lambda: plan.new_model(job.topology.device), "model")
    if plan.checkpoint:
        fit_buffers(model, plan.checkpoint["model"])
        if differences := fitting.describe_differences(plan.checkpoint["model"], model.state_dict()):
            fix = "Put it back, or use a new --run-dir."
            raise JobError(f"The run's checkpoint is of another model: {differences}. {fix}")
    elif pretrained := plan.pretrained:
        kept_head, notes = world.on_each(lambda: fitting.load_into(model, pretrained, plan.card), "weights")
        job.console.say(join_lines([*describe_start(pretrained, plan.card, kept_head), *notes]))
    elif hasattr(model, "start_from_data"):
        world.on_root(lambda: _start_from_data(model, plan, loader), "model.data")
    return model


def _start_from_data(model: Any, plan: Plan, loader: Loader) -> None:
    """The model takes as many training images as it wants: shuffled, and prepared as for validation."""
    card = plan.card
    device = next(model.parameters()).device
    rows = np.random.RandomState(plan.config.seed).permutation(plan.dataset.train_rows)
    batches = loader.batches(validation_requests(rows, START_FROM_DATA_BATCH_SIZE, rank=0, ranks=1, side=card.crop))
    inputs = (card.normalise(batch.images[batch.labels != LEFT_OUT].to(device)) for batch in batches)
    blamed = Component("model", card.model, model, {}).blamed("failed in start_from_data")
    with closing(batches), torch.no_grad(), blamed:
        model.start_from_data(inputs)
