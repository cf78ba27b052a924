"""From what the user asked for to a Plan. All input is accepted or refused here, for `train`, `--dry-run` and `tune`.

Every rank must make these calls. They write nothing to the run folder.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from hvdtrain import extras
from hvdtrain.config import Config
from hvdtrain.config.loading import refuse_credentials
from hvdtrain.config.tasks import CLASSIFICATION, MULTILABEL
from hvdtrain.data import datasets
from hvdtrain.data.index_cache import NEW, Begun
from hvdtrain.data.sources import Dataset
from hvdtrain.data.splits import choosing, leakage
from hvdtrain.data.targets import count_known, count_positives
from hvdtrain.errors import JobError, unwritable_run_dir
from hvdtrain.models import behaviour, constructing, model_names, pretrained
from hvdtrain.models.card import Card
from hvdtrain.models.weights import Pretrained
from hvdtrain.optim.ema import EmaSchedule
from hvdtrain.runs.foreign_files import refuse_foreign_files
from hvdtrain.runs.reading_commands import parent_of
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.ranks.world import World
from hvdtrain.runtime.state import checkpoints
from hvdtrain.tasks.evaluator import MAX_RANKED_LOGITS
from hvdtrain.tasks.names import AUROC
from hvdtrain.tasks.outputs import Head
from hvdtrain.tasks.own_metric import find_own_metric, try_out
from hvdtrain.training import branching, component_checks, idle_settings, own_code, resume, same_data, same_recipe
from hvdtrain.training.criterion import Criterion, check_best_by
from hvdtrain.training.hooks import check_hooks
from hvdtrain.training.model_card import make_card
from hvdtrain.training.plan import Plan
from hvdtrain.training.supplied import Supplied

T = TypeVar("T")


class Alone:
    """In place of a World, for checks that are made before any rank exists."""

    def on_root(self, work: Callable[[], T], name: str) -> T:
        return work()

    on_each = on_root


@dataclass(frozen=True)
class Request:
    config: Config  # as it was asked for
    supplied: Supplied
    run: RunFolder | None  # None for a new run whose folder has no name yet
    stand_in_data: Dataset | None = None  # for a dry run that names no data


def check_request(
    world: World | Alone,
    config: Config,
    supplied: Supplied,
    run: RunFolder | None,
    stand_in_data: Dataset | None = None,
    checks_paths: bool = True,
) -> Request:
    """The quick checks, so that most mistakes are refused before a run folder is made."""
    if checks_paths and (source := config.from_run):
        world.on_root(lambda: branching.check_source(source, run), "source.path")
    if checks_paths and supplied.train_data is None and stand_in_data is None:
        world.on_root(lambda: datasets.check_paths(config), "paths")
    if (model := config.model) and supplied.model is None:
        world.on_each(lambda: constructing.factory(model), "model.name")
    config = supplied.named_in(config)
    world.on_each(lambda: (supplied.components(config), check_hooks(supplied.hooks)), "components")
    if tracker := config.track:
        world.on_root(lambda: extras.require(tracker, f"--track {tracker}"), "tracker")
    world.on_root(lambda: _check_folder(config, supplied, run), "run-folder.checked")
    return Request(config, supplied, run, stand_in_data)


def resolve(job: Job, request: Request) -> Plan:
    plan = _resumed_plan(job, request, request.run) if request.run else None
    if not plan and (source := request.config.from_run):
        plan = _branched_plan(job, request, source)
    plan = plan or _new_plan(job, request)
    with job.heartbeat.doing("building the model"):
        plan = _with_code(job, plan, plan.branches_from or request.run)
        return plan if plan.finished_summary else component_checks.checked(job, plan)


def _resumed_plan(job: Job, request: Request, run: RunFolder) -> Plan | None:
    """None for a run that has never saved."""
    world = job.world
    stand_in = world.on_root(lambda: resume.stand_in_checkpoint(run), "stand-in")
    checkpoint = stand_in or resume.load_checkpoint(job, run, lambda: checkpoints.read_latest(run))
    if not checkpoint:
        return None
    if request.config.from_run:
        world.on_root(lambda: branching.refuse_other_source(request.config, checkpoint, run), "source")
    config = resume.resumed_config(job, request.config, request.supplied, checkpoint, run)
    dataset = _open_dataset(job, config, request, same_data.begun_with(checkpoint))
    plan = resume.resumed_plan(job, config, request.supplied, dataset, checkpoint, run, is_branch=False)
    if stand_in and not plan.finished_summary:
        raise JobError(world.on_root(lambda: str(checkpoints.none_is_good(run)), "no-checkpoint"))
    return plan


def _branched_plan(job: Job, request: Request, source: Path) -> Plan:
    parent = job.world.on_root(lambda: parent_of(source), "parent")
    checkpoint = resume.load_checkpoint(job, parent, lambda: branching.read_source(source))
    assert checkpoint
    begun = resume.begun_run(job, request.config, request.supplied, checkpoint, parent)
    config, parents_values = same_recipe.for_branch(request.config, begun)
    dataset = _open_dataset(job, config, request, same_data.begun_with(checkpoint))
    plan = resume.resumed_plan(job, config, request.supplied, dataset, checkpoint, parent, is_branch=True)
    return branching.as_branch(plan, parent, source, parents_values)


def _check_folder(config: Config, supplied: Supplied, run: RunFolder | None) -> None:
    if run:
        try:
            refuse_foreign_files(run, config)
            if checkpoints.oldest_first(run):  # a resume keeps the settings that the run began with
                return
        except OSError as error:
            raise unwritable_run_dir(run.path, error) from None
        _refuse_overwriting_pretrained(config, run)
    refuse_credentials(config)
    idle_settings.check_early(config, supplied)
    if not config.metric:
        check_best_by(config, supplied.hooks)
    if config.deterministic and (config.sync == "gossip" or config.fp16_allreduce):
        flag = "--fp16-allreduce" if config.fp16_allreduce else "--sync gossip"
        raise JobError(
            f"--deterministic gives the same bits on any number of ranks, and with {flag} the result depends on "
            "that number. Choose one of the two."
        )


def _refuse_overwriting_pretrained(config: Config, run: RunFolder) -> None:
    """A run whose checkpoints were deleted starts anew, and would write over the weights that it has left."""
    for read in pretrained.files_of(config.pretrained) if config.pretrained else ():
        if read.resolve() in (run.weights.resolve(), run.best_weights.resolve()):
            raise JobError(f"A new run would replace {read}, which it starts from. Choose another --run-dir.")


def _open_dataset(job: Job, config: Config, request: Request, begun: Begun = NEW) -> Dataset:
    if request.stand_in_data:
        return request.stand_in_data
    return datasets.open_dataset(job, config, request.supplied.train_data, request.supplied.val_data, begun=begun)


def _new_plan(job: Job, request: Request) -> Plan:
    config = request.config
    supplied = request.supplied
    dataset = _open_dataset(job, config, request)
    weights = _fetch_pretrained(job, config, supplied)
    earlier = weights.card if weights else None
    if earlier:
        earlier = leakage.recall(earlier, dataset)
    dataset = choosing.for_training(dataset, config, start=earlier)
    card = make_card(config, dataset, weights, supplied.model is not None)
    if weights and config.leaves_size_to_weights and card.prepares_images:
        config = replace(config, image_size=card.image_size)
    if weights and earlier and earlier.model == card.model != model_names.OWN_MODEL and not config.accept_changed_code:
        with job.heartbeat.doing("building the model"):
            job.world.on_root(lambda: behaviour.check_unchanged(earlier, weights.origin), "pretrained.code")
    card = leakage.record(card, dataset, earlier)
    leaked = leakage.find(card, dataset)
    plan = Plan(config=config, supplied=supplied, dataset=dataset, card=card, leakage=leaked, pretrained=weights)
    _refuse_misleading_metrics(plan)
    job.world.on_root(lambda: _check_metrics(plan), "metrics")
    with job.heartbeat.doing("building the model"):
        idle = job.world.on_root(lambda: idle_settings.check_plan(request.config, plan), "idle-settings")
    if idle:
        job.console.say(f"These settings of the config do nothing in this run: {', '.join(idle)}.")
    return plan


def _fetch_pretrained(job: Job, config: Config, supplied: Supplied) -> Pretrained | None:
    name = config.pretrained
    if not name:
        return None
    model = model_names.chosen_name(config, supplied.model)
    with job.heartbeat.doing("fetching the pretrained weights"):
        return job.world.on_root(lambda: pretrained.fetch(name, model, config.offline), "pretrained")


def _refuse_misleading_metrics(plan: Plan) -> None:
    if plan.config.averages_weights:
        EmaSchedule(plan.schedule).check()
    supplied = plan.supplied
    # One object that a script passes as both splits asks for the metrics on training data.
    is_asked_for = supplied.val_data is not None and supplied.val_data is supplied.train_data
    if plan.leakage.is_total and not is_asked_for:
        raise JobError(
            "Every validation image has been trained on, or is also in the training set, so the accuracy would be too "
            "high. Name other images with --val-dir, or hold some out with --val-holdout 0.1."
        )
    if plan.leakage.is_unknown:
        raise JobError(
            "It is not known which images the --pretrained weights were trained on, so the accuracy on images from "
            "the training set could be too high. Name images that the weights have not seen with --val-dir."
        )


def _check_metrics(plan: Plan) -> None:
    config = plan.config
    dataset = plan.dataset
    if metric := find_own_metric(config, plan.supplied.metric):
        check_best_by(config, plan.supplied.hooks, try_out(metric, Head.of(plan.card), dataset))
    if config.task == MULTILABEL:
        counted = dataset.source.targets, np.asarray(dataset.val_rows)
        positives = count_positives(*counted)
        if not ((positives > 0) & (positives < count_known(*counted))).any():
            raise JobError(
                "No label has both positive and negative validation images, so there is no mAP. "
                "Raise --val-holdout, or give --val-dir."
            )
    is_too_large = config.task == CLASSIFICATION and len(dataset.val_rows) * len(dataset.classes) > MAX_RANKED_LOGITS
    if is_too_large and Criterion.of(config).metric == AUROC.name and not plan.supplied.hooks:
        raise JobError(f"AUROC is limited to {MAX_RANKED_LOGITS:,} images times classes. Choose another --best-by.")


def _with_code(job: Job, plan: Plan, run: RunFolder | None) -> Plan:
    """With the record of the user's code, and a card that has the reference outputs of today's model."""
    card = plan.card.without_image_lists()

    def check() -> tuple[own_code.CodeRecord, Card]:
        code = own_code.OwnCode(plan.config, plan.supplied, card)
        if not (run and plan.checkpoint):
            return code.record(), behaviour.record(card, plan.supplied.model)
        step = plan.checkpoint["step"]
        then = own_code.CodeRecord(**plan.checkpoint["code"])
        changed = code.changed_since(then, run)
        if changed and not plan.config.accept_changed_code:
            raise own_code.refusal(changed, run)
        if plan.finished_summary or 0 < plan.schedule.last_step <= step:  # today's code will not train it
            return then, card
        if changed:
            job.console.say(f"From step {step} on, the run uses the changed code.")
        now = code.record(changed_at=[*then.changed_at, step] if changed else then.changed_at)
        needs_reference = own_code.MODEL in changed or not card.reference_logits
        return now, behaviour.record(card, plan.supplied.model) if needs_reference else card

    code, recorded = job.world.on_root(check, "own-code")
    references = {name: getattr(recorded, name) for name in ("reference_logits", "reference_gradients")}
    return replace(plan, code=code, card=replace(plan.card, **references))
