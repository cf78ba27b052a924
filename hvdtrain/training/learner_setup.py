"""Brings the learner to where training starts: from the seed, pretrained weights, or a checkpoint."""

import gc
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from hvdtrain.components.factories import Component
from hvdtrain.config import Config
from hvdtrain.data import datasets
from hvdtrain.data.augment.transform import Transform, find_transform
from hvdtrain.data.loading.loader import Loader
from hvdtrain.data.loading.plan import validation_requests
from hvdtrain.data.loading.reader import LEFT_OUT
from hvdtrain.data.sources import Dataset
from hvdtrain.data.splits import leakage
from hvdtrain.errors import JobError
from hvdtrain.models import behaviour, building, fitting, pretrained
from hvdtrain.models.card import Card
from hvdtrain.models.pretrained import Pretrained
from hvdtrain.models.trial import Trial
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime import devices
from hvdtrain.runtime.gradients.gossip import Gossip
from hvdtrain.runtime.gradients.sync import Allreduce, Sync
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.ranks import checks
from hvdtrain.runtime.state.checkpoints import Checkpoint
from hvdtrain.runtime.state.modules import fit_buffers
from hvdtrain.training.component_checks import ImageFormat, check_components
from hvdtrain.training.hardware import fit_to_hardware
from hvdtrain.training.learner import Ingredients, Learner
from hvdtrain.training.model_card import describe_start, make_card
from hvdtrain.training.state import RunState
from hvdtrain.training.supplied import Supplied

SMALL_BATCH_NORM_PASS = 16
SHOWN_AT_ONCE = 64


def fetch_start(job: Job, config: Config, supplied: Supplied) -> Pretrained | None:
    """The pretrained weights of a new run."""
    if not (name := config.pretrained):
        return None
    named = building.chosen_name(config, supplied.model)
    return job.world.on_root(lambda: pretrained.fetch(name, named, config.offline), "pretrained")


def new_card(job: Job, config: Config, dataset: Dataset, start: Pretrained | None, supplied: Supplied) -> Card:
    card = make_card(config, dataset, start, supplied.model is not None)
    earlier = start.card if start else None
    if start and earlier and earlier.model == card.model != building.OWN_MODEL and not config.accept_changed_code:
        with job.heartbeat.doing("building the model"):
            job.world.on_root(lambda: behaviour.check_unchanged(earlier, start.origin), "pretrained.code")
    return leakage.record(card, dataset, earlier)


def make_learner(
    job: Job,
    schedule: Schedule,
    dataset: Dataset,
    state: RunState,
    card: Card,
    origin: Checkpoint | Pretrained | None,
    supplied: Supplied,
) -> tuple[Learner, Loader]:
    config = schedule.config
    world = job.world
    device = job.topology.device
    start, checkpoint = (origin, None) if isinstance(origin, Pretrained) else (None, origin)
    if start and config.leaves_size_to_weights and card.prepares_images:
        config = replace(config, image_size=card.image_size)
    loader = _make_loader(job, config, dataset, card, supplied)
    devices.configure(job.options, config.precision, world, job.topology)
    build = partial(building.build, card, config, supplied.model)
    ingredients = Ingredients(supplied.loss, supplied.optimizer, _class_counts(dataset))
    if not checkpoint or config.accept_changed_code:
        trial = Trial(build, card, device, config.precision)
        image = loader.reader.image_format(config.image_size)
        takes_format = _try_components(job, trial, replace(schedule, config=config), ingredients, image)
        state.fails_on_channels_last = config.channels_last and not takes_format
        gc.collect()  # the throwaway models, before memory is measured
    if config.channels_last and state.fails_on_channels_last:
        job.console.say("Your code fails on channels-last tensors, so the run goes on as with --no-channels-last.")
        config = replace(config, channels_last=False)
    schedule = replace(schedule, config=config)

    def make_model() -> nn.Module:
        return building.place(build(), device, config.channels_last)

    fit_to_hardware(job, state, make_model, card, schedule, ingredients, loader)
    model = world.on_each(make_model, "model")
    if start:
        kept_head, notes = world.on_each(lambda: fitting.load_into(model, start, card), "weights")
        job.console.say("\n".join([*describe_start(start, card, kept_head), *notes]))
    if checkpoint:
        fit_buffers(model, checkpoint["model"])
    if checkpoint and (differences := fitting.describe_differences(checkpoint["model"], model.state_dict())):
        raise JobError(f"The run's checkpoint is of another model: {differences}. Put it back, or use a new --run-dir.")
    if not (start or checkpoint) and hasattr(model, "start_from_data"):
        world.on_root(lambda: _start_from_data(model, config, card, dataset, loader), "model.data")
    if not checkpoint:
        world.broadcast_tensors([*model.parameters(), *model.buffers()], "initial")
    combine = Gossip if config.sync == "gossip" else Allreduce
    sync = combine(world, model, config, job.topology.wire) if world.size > 1 else Sync(world, model)
    checks.announce(checks.fabric(job.options, world, job.topology, job.network), job.console.say)
    learner = world.on_each(lambda: Learner(model, card, schedule, sync, ingredients), "learner")
    _check_slices(job, learner, state)
    if checkpoint:
        exact = len(checkpoint["ranks"]) == world.size
        saved = checkpoint["ranks"][world.rank] if exact else checkpoint
        world.on_each(lambda: learner.load_state_dict(saved), "resumed")
        if config.sync == "gossip" and not exact and max(checkpoint["world_size"], world.size) > 1:
            average = f"the average of the {checkpoint['world_size']} ranks that saved"
            whose = f"the replica of rank {checkpoint['survivor']}" if "survivor" in checkpoint else average
            job.console.say(f"Every rank resumes from {whose}.")
    size = sum(parameter.numel() for parameter in model.parameters())
    about = f"{card.model}, {size:,} parameters, {learner.objective.precision}"
    job.console.say(f"Model: {about}; loader processes a rank: {loader.processes}.")
    return learner, loader


def _try_components(job: Job, trial: Trial, schedule: Schedule, ingredients: Ingredients, image: ImageFormat) -> bool:
    """Returns whether to use channels-last, on which Tensor.view() fails. The probe explains a lack of memory."""
    world = job.world
    config = schedule.config

    def on_each_rank(check: Callable[[], bool | None], name: str) -> list[bool | None]:
        return world.gather(world.on_each(lambda: devices.surviving_out_of_memory(check)[0], name), name)

    def try_the_others(channels_last: bool) -> None:
        in_format = replace(schedule, config=replace(config, channels_last=channels_last))
        make_model = partial(trial.new_model, channels_last)
        _warn(job, lambda: check_components(make_model, trial.card, in_format, ingredients, image), "parts.check")

    takes_format = False not in on_each_rank(lambda: trial.check_fit(config.channels_last, trains=True), "model.fit")
    channels_last = config.channels_last and takes_format
    if building.is_users(trial.card.model):
        on_each_rank(lambda: trial.check_contract(channels_last), "model.contract")
    if channels_last:
        with suppress(JobError):  # any other cause shows again
            try_the_others(channels_last=True)
            return True
    try_the_others(channels_last=False)
    return False


def _make_loader(job: Job, config: Config, dataset: Dataset, card: Card, supplied: Supplied) -> Loader:
    if not (part := find_transform(config, supplied.transform)):
        return datasets.make_loader(job, config, dataset, card)
    if dataset.source.ready_shape:
        raise JobError(str(part.mistake("has no image to work on: the data set gives float tensors.")))
    transform = job.world.on_each(lambda: Transform(part, config), "transform")
    shape = (config.image_size, config.image_size, dataset.source.channels)
    _warn(job, lambda: list(transform.check(shape, job.has_forkserver)), "transform.check")
    return datasets.make_loader(job, config, dataset, card, transform)


def _start_from_data(model: Any, config: Config, card: Card, dataset: Dataset, loader: Loader) -> None:
    """The model takes as many training images as it wants: shuffled, and prepared as for validation."""
    rows = np.random.RandomState(config.seed).permutation(dataset.train_rows)
    device = next(model.parameters()).device
    batches = loader.batches(validation_requests(rows, SHOWN_AT_ONCE, rank=0, size=1, side=card.crop))
    inputs = (card.normalise(batch.images[batch.labels != LEFT_OUT].to(device)) for batch in batches)
    with (
        closing(batches),
        torch.no_grad(),
        Component("model", card.model, model, {}).blamed("failed in start_from_data"),
    ):
        model.start_from_data(inputs)


def _class_counts(dataset: Dataset) -> list[int]:
    """Of the images that are trained on. Noise has the same number in each."""
    if not len(dataset.train_labels):
        return [1] * len(dataset.classes)
    labels = dataset.train_labels[np.asarray(dataset.train_rows)]
    return np.bincount(labels, minlength=len(dataset.classes)).tolist()


def _warn(job: Job, trial: Callable[[], list[str]], name: str) -> None:
    for warning in job.world.on_each(trial, name):
        job.console.say(warning)


def _check_slices(job: Job, learner: Learner, state: RunState) -> None:
    batch = learner.schedule.global_batch_size
    ranks = job.world.size
    if batch < ranks * learner.floor:
        raise JobError(
            f"A global batch of {batch} is too small for {ranks} ranks, which need at least {learner.floor} each. "
            "Raise --global-batch-size, or start fewer ranks."
        )
    if state.batch_size < learner.floor:
        raise JobError("BatchNorm cannot train on one sample at a time. Use --batch-size 2 or more.")
    if learner.floor > 1 and state.batch_size < SMALL_BATCH_NORM_PASS:
        job.console.say(
            f"WARNING: BatchNorm sees only {state.batch_size} samples at a time; under 16, accuracy suffers."
        )
