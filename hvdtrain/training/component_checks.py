"""Tries the model, the loss, the optimizer and the transform before a run, on throwaway copies."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

from hvdtrain.config.schema import DEFAULTS
from hvdtrain.data.augment.transform import Transform, find_transform
from hvdtrain.errors import FailureReason, JobError
from hvdtrain.models import fitting, frozen_layers, model_names
from hvdtrain.models.trial import Trial
from hvdtrain.optim.checks import WELL_TRIED, check_optimizer
from hvdtrain.runtime.devices import surviving_out_of_memory
from hvdtrain.runtime.job import Job
from hvdtrain.tasks.choosing import make_task
from hvdtrain.tasks.loss_checks import check_loss
from hvdtrain.training.cutting import choose_cut, stored_cut
from hvdtrain.training.plan import Plan
from hvdtrain.training.recomputing import recomputable_blocks
from hvdtrain.training.separability import Traits, find_traits

T = TypeVar("T")


class ModelFindings(NamedTuple):
    takes_channels_last: bool
    trains_batch_norm: bool


def checked(job: Job, plan: Plan) -> Plan:
    """Returns the plan with what the trials have found. A resume skips them, unless its code may have changed."""
    plan = _with_transform(job, plan)
    asked_for_channels_last = plan.config.channels_last
    if not plan.checkpoint or plan.config.accept_changed_code:
        if asked_for_channels_last:
            plan = replace(plan, fails_on_channels_last=False)
        plan, traits = _tried(job, plan)
        gc.collect()  # the throwaway models, before memory is measured
    else:
        before = stored_cut(plan.checkpoint)
        traits = Traits(before.trains_batch_norm, before.is_separable)
    plan = replace(plan, cut=choose_cut(plan, job.world.size, traits))
    if plan.config.recompute_activations:
        job.world.on_root(lambda: _check_blocks(plan), "blocks")
    if asked_for_channels_last and plan.fails_on_channels_last:
        job.console.say("Your code fails on channels-last tensors, so the run goes on as with --no-channels-last.")
        return _without_channels_last(plan)
    return plan


def _with_transform(job: Job, plan: Plan) -> Plan:
    config = plan.config
    source = plan.dataset.source
    component = find_transform(config, plan.supplied.transform)
    if not component:
        return plan
    if source.ready_shape:
        raise JobError(str(component.mistake("has no image to work on: the data set gives float tensors.")))
    transform = job.world.on_each(lambda: Transform(component, config), "transform")
    shape = (*config.image_shape, source.channels)
    for warning in job.world.on_each(lambda: list(transform.check(shape, job.has_forkserver)), "transform.check"):
        job.console.say(warning)
    return replace(plan, transform=transform)


def _tried(job: Job, plan: Plan) -> tuple[Plan, Traits]:
    """Tensor.view() fails on channels-last tensors, so a component that fails on them is tried without."""
    trial = Trial(plan.new_model_on_cpu, plan.card, job.topology.device, plan.config.precision)
    found = list(filter(None, _on_each_rank(job, lambda: _check_model(plan, trial), "model.fit")))
    if plan.config.channels_last and not all(model.takes_channels_last for model in found):
        plan = _without_channels_last(plan)
    if model_names.is_users(plan.card.model):
        _on_each_rank(job, lambda: trial.check_contract(plan.config.channels_last), "model.contract")
    try:
        plan = _with_loss_and_optimizer(job, plan)
    except JobError:
        if not plan.config.channels_last:
            raise
        plan = _with_loss_and_optimizer(job, _without_channels_last(plan))  # any other cause shows again
    if any(model.trains_batch_norm for model in found):
        return plan, Traits(trains_batch_norm=True, is_separable=False)
    traits, _ = job.world.on_root(lambda: surviving_out_of_memory(lambda: find_traits(plan)), "traits")
    return plan, traits or Traits(trains_batch_norm=False, is_separable=False)


def _check_model(plan: Plan, trial: Trial) -> ModelFindings:
    model = plan.new_model_on_cpu()
    trains_batch_norm = frozen_layers.trains_batch_norm(model)
    if plan.pretrained:
        fitting.load_into(model, plan.pretrained, plan.card)
    takes_channels_last = trial.check_fit(plan.config.channels_last, trains=True, unused_model=model)
    return ModelFindings(takes_channels_last, trains_batch_norm)


def _check_blocks(plan: Plan) -> None:
    if not recomputable_blocks(plan.new_model_on_cpu()):
        raise JobError(
            f"--recompute-activations finds no blocks in the model {plan.card.model}. A block is a module with layers "
            "of its own, inside an nn.Sequential or nn.ModuleList. Drop the flag, or group the layers so."
        )


def _with_loss_and_optimizer(job: Job, plan: Plan) -> Plan:
    config = plan.config
    device = job.topology.device

    def try_loss(trained: tuple[str, ...] | None = None) -> tuple[list[str], list[str]]:
        task = make_task(config, plan.card, plan.dataset, device, plan.supplied.loss, trained)
        return check_loss(task, plan.new_model(device), plan.new_reader().image_format(config.image_height))

    def try_optimizer() -> list[str]:
        model = plan.new_model(device)
        task = plan.new_task(device)
        return list(check_optimizer(model, task.loss.module, plan.schedule, lambda: plan.new_optimizer(model, task)))

    warnings: list[str] = []
    if config.loss != (DEFAULTS | config.implied)["loss"] or config.loss_options:
        found = next(filter(None, _on_each_rank(job, try_loss, "loss.check")), None)
        if found is None:
            raise JobError(
                "There is not enough memory to try the loss on a few images. Allow more, or run fewer ranks on a node.",
                FailureReason.OUT_OF_MEMORY,
            )
        warnings, trained = found
        if not plan.checkpoint:
            plan = replace(plan, trained_loss_parameters=tuple(trained))
        if plan.trained_loss_parameters:  # a trained loss is in training mode, where it may behave differently
            by_rank = _on_each_rank(job, lambda: try_loss(plan.trained_loss_parameters), "loss.again")
            more_warnings, _ = by_rank[0] or ([], [])
            warnings = list(dict.fromkeys(warnings + more_warnings))
    if config.optimizer not in WELL_TRIED or config.optimizer_options:
        warnings += _on_each_rank(job, try_optimizer, "optimizer.check")[0] or []
    for warning in warnings:
        job.console.say(warning)
    return plan


def _without_channels_last(plan: Plan) -> Plan:
    return replace(plan, config=replace(plan.config, channels_last=False), fails_on_channels_last=True)


def _on_each_rank(job: Job, trial: Callable[[], T], name: str) -> list[T | None]:
    """Every rank's result. None stands for a lack of memory, which the probe will explain."""
    result = job.world.on_each(lambda: surviving_out_of_memory(trial)[0], name)
    return job.world.gather(result, name)
