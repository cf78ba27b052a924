"""Puts a run together, in the order that lets a mistake cost least, and says how it ended."""

import shlex
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from hvdtrain.config import Config
from hvdtrain.config.presets import Presets
from hvdtrain.data import datasets
from hvdtrain.data.loading.loader import Batch, Loader
from hvdtrain.data.loading.plan import StepPlan
from hvdtrain.data.loading.transfer import copied_ahead
from hvdtrain.data.loading.unreadable import SkippedImages
from hvdtrain.data.sources import Dataset
from hvdtrain.data.splits import choosing, leakage
from hvdtrain.data.splits.leakage import Leakage
from hvdtrain.errors import EXIT_FINISHED, EXIT_STOPPED, JobError, Status
from hvdtrain.evaluation.scoring import Scorer
from hvdtrain.evaluation.validation import Validator
from hvdtrain.files import read_json
from hvdtrain.models import behaviour, building, seen_images, trust
from hvdtrain.models.card import Card
from hvdtrain.optim.ema import EmaSchedule
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.folder.attempt_record import AttemptRecord
from hvdtrain.runtime.folder.metrics_log import MetricsLog
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.ranks import checks
from hvdtrain.runtime.state import checkpoints
from hvdtrain.runtime.state.checkpointer import Checkpointer
from hvdtrain.runtime.state.checkpoints import Checkpoint
from hvdtrain.runtime.state.survivor import Survivor
from hvdtrain.runtime.supervision.batch_script import Note
from hvdtrain.runtime.supervision.heartbeat import Phase
from hvdtrain.runtime.supervision.votes import StopReason, Voter
from hvdtrain.tasks.classification.chance import ChanceWatch
from hvdtrain.tracking.process import LAST_SECONDS, TrackerProcess
from hvdtrain.training import best, own_code
from hvdtrain.training.hooks import Hooks, check_hooks
from hvdtrain.training.learner import Learner
from hvdtrain.training.learner_setup import fetch_start, make_learner, new_card
from hvdtrain.training.loop import Loop
from hvdtrain.training.model_card import with_tensor_shape
from hvdtrain.training.profiling import profiled
from hvdtrain.training.reporter import Reporter
from hvdtrain.training.resume import check_same_data, continued_config, dataset_facts
from hvdtrain.training.state import RunState
from hvdtrain.training.supplied import Supplied

STOPPED_BY = {
    StopReason.STOP_FILE: "the stop file",
    StopReason.TIME_LIMIT: "the time limit",
    StopReason.SIGNAL: "a signal",
}


def train(job: Job, tracker: TrackerProcess, config: Config, name: str, supplied: Supplied) -> dict[str, Any]:
    """Returns the summary, on every rank."""
    world = job.world
    say = job.console.say
    problems = list(checks.problems(job.options, job.launch, job.topology, job.network))
    checks.announce(checks.merge(world, job.topology, problems, "checks"), say)
    if supplied.train_data is None:
        world.on_root(lambda: datasets.check_paths(config), "paths")
    if (model := config.model) and supplied.model is None:
        world.on_each(lambda: building.factory(model, 1, 1), "model.name")
    config = supplied.named_in(config)
    world.on_each(lambda: (supplied.parts(config), check_hooks(supplied.hooks)), "parts")
    if not supplied.hooks:
        best.check_metric(config, hooks=())
    world.on_root(tracker.check, "tracker")
    record = AttemptRecord(job, config, name)
    checkpoint = _load_checkpoint(job, record.run)
    if checkpoint:
        config = _resumed_config(job, config, checkpoint, record.run, supplied)
    else:
        world.on_root(lambda: best.check_metric(config, supplied.hooks), "best-by")
        world.on_root(lambda: record.run.write_presets(config), "presets")
        world.on_root(lambda: trust.record_start(record.run), "origin")
    dataset = datasets.open_dataset(job, config, supplied.train_data, supplied.val_data)
    if dataset.question and not checkpoint:
        raise JobError(dataset.question)
    start = None if checkpoint else fetch_start(job, config, supplied)
    if checkpoint:
        stored = with_tensor_shape(Card(**checkpoint["card"]), dataset)
        card = world.on_root(lambda: seen_images.added_to(stored, record.run), "seen")
        dataset = choosing.for_training(dataset, config, resumed=card)
        check_same_data(dataset, checkpoint, record.run.path)
        card = leakage.record(card, dataset, card)
        state = RunState(**checkpoint["state"])
    else:
        seen = leakage.recall(start.card, dataset) if start and start.card else None
        dataset = choosing.for_training(dataset, config, start=seen)
        card = new_card(job, config, dataset, start, supplied)
        state = RunState(best_by=best.LAST if dataset.validates_on_test else "")
    state.best_by = state.best_by or best.Criterion.of(config.best_by).figure
    schedule = Schedule(config, len(dataset.train_rows))
    leaked = leakage.find(card, dataset)
    if not checkpoint:
        _refuse_untrue_result(schedule, leaked, supplied)
    elif len(leaked.excluded_rows) and leakage.INFLATED_TOP1 not in state.validation:  # an older release scored them
        state.forget_best_metric()
    record.facts |= dataset_facts(dataset)
    record.facts.update(global_batch_size=schedule.global_batch_size, last_step=schedule.last_step)
    with job.heartbeat.doing("building the model"):
        card = _check_own_code(job, record.run, schedule, supplied, state, card)
    if checkpoint and (summary := world.on_root(lambda: _summary_if_finished(record, schedule, state), "finished")):
        is_paused = state.step < schedule.total_steps and not state.ended_by
        more = "Raise or drop --max-steps" if is_paused else "Choose a new --run-dir"
        say(f"This run is already finished, at step {state.step}. {more} to train more.")
        return summary
    say(job.topology.table())
    say(_describe_data(dataset, leaked))
    say("\n".join(schedule.describe(world.size)))

    with job.heartbeat.doing("building the model"):
        learner, loader = make_learner(job, schedule, dataset, state, card, checkpoint or start, supplied)
    checkpoint = start = None  # their tensors
    world.on_root(lambda: seen_images.write(record.run, card), "seen.written")
    record.facts["model"] = learner.card.model
    if (side := learner.config.image_size) != config.image_size:  # the weights chose it, so it is the run's default
        world.on_root(lambda: record.run.write_presets(config, image_size=side), "presets.size")
    say(f"Resuming {record.run.path} from step {state.step}." if state.step else f"The run is in {record.run.path}")
    record.begin_training(lambda: state.summary_fields(record.run), state.step)
    loop = _make_loop(job, record, learner, loader, dataset, leaked, state, supplied.hooks)
    tracker.follow(record.attempt)
    batches = _batches(job, record, learner.schedule, dataset, loader, state.step)
    with job.heartbeat.doing(Phase.TRAINING), closing(batches):
        stop_reason = loop.run(batches)
    job.console.close_bar()
    with job.watchdog.allowing(LAST_SECONDS):
        return world.on_root(lambda: _conclude(job, tracker, record, loop, stop_reason), "summary")


def _load_checkpoint(job: Job, run: RunFolder) -> Checkpoint | None:
    """Rank 0 alone reads the file. Its bytes travel far quicker than its tensors would."""
    with job.heartbeat.doing("loading the checkpoint"):
        stored = job.world.on_root(lambda: checkpoints.read_latest(run, job.console.say), "checkpoint")
        return job.world.on_each(lambda: checkpoints.parse(stored, run), "checkpoint.parsed") if stored else None


def _resumed_config(job: Job, asked: Config, checkpoint: Checkpoint, run: RunFolder, supplied: Supplied) -> Config:
    world = job.world
    stored = checkpoint["card"]["model"]
    named = building.chosen_name(asked, supplied.model)
    named = named if named in (stored, building.OWN_MODEL) else None  # it is the stored one that gets built
    world.on_root(lambda: trust.check_model_name(stored, named, run.path, run), "trust")
    presets = world.on_root(lambda: Presets.read(run.presets), "presets")
    config = continued_config(asked, presets, checkpoint, run.path, job.console.say)
    world.on_root(lambda: trust.check_kept_components(asked, config, run), "trust.parts")
    return config


def _refuse_untrue_result(schedule: Schedule, leaked: Leakage, supplied: Supplied) -> None:
    """Before a new run. One object that a script passes as both splits asks for the accuracy on training data."""
    if schedule.config.averages_weights:
        EmaSchedule(schedule).check()
    if leaked.is_total and (supplied.val_data is None or supplied.val_data is not supplied.train_data):
        raise JobError(
            "Every validation image has been trained on, or is also in the training set, so the accuracy would be too "
            "high. Name other images with --val-dir, or hold some out with --val-holdout 0.1."
        )
    if leaked.is_unknown:
        raise JobError(
            "It is not known which images the --pretrained weights were trained on, so the accuracy on images from "
            "the training set could be too high. Name images that the weights have not seen with --val-dir."
        )


def _check_own_code(
    job: Job, run: RunFolder, schedule: Schedule, supplied: Supplied, state: RunState, card: Card
) -> Card:
    """Refuses changed code unless the user accepts it. Returns the card with the reference outputs of today's code."""
    config = schedule.config

    def check() -> tuple[dict[str, str], bool, Card]:
        code = own_code.OwnCode(config, supplied, card, run.code)
        changed = code.changed_since(state.own_code)
        if changed and not config.accept_changed_code:
            raise own_code.refusal(changed, run.path)
        if state.step and state.is_finished(schedule.last_step):  # today's code will not train it
            return state.own_code, False, card
        code.save()
        needs_reference = own_code.MODEL in changed or not card.reference_logits
        return code.fingerprints, bool(changed), behaviour.record(card, supplied.model) if needs_reference else card

    state.own_code, has_changed, card = job.world.on_root(check, "own-code")
    if has_changed:
        state.code_changed_at = [*state.code_changed_at, state.step]
        job.console.say(f"From step {state.step} on, the run uses the changed code.")
    return card


def _describe_data(dataset: Dataset, leaked: Leakage) -> str:
    purpose = {"validation": "validate on", "hold-out": "validate on, held out", "test": "test on"}[dataset.val_split]
    counts = f"{len(dataset.train_rows):,} images to train on, {len(dataset.val_rows):,} to {purpose}"
    line = f"Data: {dataset.name}, {len(dataset.classes)} classes; {counts}."
    if excluded := len(leaked.excluded_rows):
        return f"{line}\n{excluded:,} of the latter are also trained on, and will be left out of the metrics."
    return f"{line}\n{leaked.facts.get('val_warning') or leakage.describe(leaked.facts)}".rstrip()


def _summary_if_finished(record: AttemptRecord, schedule: Schedule, state: RunState) -> dict[str, Any] | None:
    summary = read_json(record.run.summary)
    says_so = summary.get("status") == Status.FINISHED and summary["step"] == state.step
    if not (says_so and state.is_finished(schedule.last_step) and record.run.weights.exists()):
        return None
    with suppress(OSError):  # the best checkpoint serves as well
        best.publish(record.run, state.best_step)
    return summary


def _make_loop(
    job: Job,
    record: AttemptRecord,
    learner: Learner,
    loader: Loader,
    dataset: Dataset,
    leaked: Leakage,
    state: RunState,
    hooks: Sequence[Any],
) -> Loop:
    config = learner.config
    metrics = None
    if job.world.is_root:
        record.run.write_config(replace(config, accept_changed_code=False))  # it was said of this start alone
        trust.allow(record.run, learner.card.model, config.loss, config.optimizer, config.transform)
        metrics = MetricsLog(record.attempt, state.step, state.metrics_bytes)
        job.cleanup.callback(metrics.close)
        metrics.text(state.step, "config", record.run.config.read_text())
    skipped = SkippedImages(job, state.skipped_rows, dataset, config.max_skipped_share)
    skipped.check_earlier()
    scorer = Scorer(job, config, learner.card, loader, config.val_batch_size or state.batch_size)
    validator = Validator(scorer, dataset.val_rows, skipped, leaked, dataset.val_split)
    checkpointer = Checkpointer(job, record.attempt, learner, dataset_facts(dataset), state.step)
    survivor = Survivor(learner, checkpointer, record.run, state)
    record.rescue_by(survivor)
    reporter = Reporter(job, learner, state, metrics, record.progress)
    return Loop(
        job=job,
        schedule=learner.schedule,
        state=state,
        learner=learner,
        validator=validator,
        checkpointer=checkpointer,
        survivor=survivor,
        reporter=reporter,
        skipped=skipped,
        voter=Voter(job.world, job.signals, job.options, record.run.stop_file),
        hooks=job.world.on_each(lambda: Hooks(hooks, job, state, learner, reporter), "hooks"),
        chance=ChanceWatch(job, learner.schedule, state, learner.tally, len(dataset.classes)),
    )


def _batches(
    job: Job, record: AttemptRecord, schedule: Schedule, dataset: Dataset, loader: Loader, first: int
) -> Generator[Batch, None, None]:
    config = schedule.config
    steps = range(first, schedule.last_step)
    labels = dataset.train_labels if config.balanced_sampling and len(dataset.train_labels) else None  # noise has none
    plan = StepPlan(dataset.train_rows, schedule.global_batch_size, config.seed, config.repeats, labels)
    slices = (plan.slice(step, job.world.rank, job.world.size, schedule.image_size(step)) for step in steps)
    batches = copied_ahead(loader.batches(slices), job.topology.device)
    yield from profiled(batches, job, record.run.path / "profile", len(steps)) if config.profile else batches


def _conclude(
    job: Job, tracker: TrackerProcess, record: AttemptRecord, loop: Loop, stop_reason: StopReason | None
) -> dict[str, Any]:
    state = loop.state
    run = record.run
    agreement = loop.checkpointer.agreement
    if stop_reason:
        remove = f"Remove {run.stop_file}, and run" if stop_reason is StopReason.STOP_FILE else "Run"
        message = f"Stopped by {STOPPED_BY[stop_reason]} and saved at step {state.step}. "
        message += f"{remove} the same command with --run-dir {shlex.quote(str(run.path))} to go on."
        if stop_reason is StopReason.TIME_LIMIT:
            Note.OUT_OF_TIME.leave(state.step)
    else:
        top1 = state.validation["val_top1"]
        message = f"Finished at step {state.step}: top-1 {top1:.2f}% on {record.facts['dataset']}{_counts(state)}."
        if leakage.INFLATED_TOP1 in state.validation:
            message = f"{message} {leakage.describe(state.validation)}"
        message = f"{message} {state.validation.get('val_warning', '')}".rstrip()
    message = f"{message} {state.at_chance or ''}".rstrip()
    reason = stop_reason or state.ended_by or ("max_steps" if state.step < loop.schedule.total_steps else "completed")
    status = Status.STOPPED if stop_reason else Status.FINISHED
    summary = record.summarise(status, reason, message, **agreement.summary_fields())
    Note.EXIT_CODE.leave(EXIT_STOPPED if stop_reason else EXIT_FINISHED)  # before any rank can leave
    job.console.say(message)
    job.console.say(agreement.describe(job.world.size))
    job.console.say(best.describe(state, loop.schedule.config, run))
    job.console.say(f"Model: {run.weights}\nPlots: tensorboard --logdir {shlex.quote(str(run.tensorboard))}")
    tracker.finish(record.attempt, status, job.console.say)
    return summary


def _counts(state: RunState) -> str:
    skipped = state.validation.get("val_skipped")
    scored = "test images scored" if state.validation.get("val_split") == "test" else "scored"
    return f" ({state.validation['val_samples']:,} {scored}{f', {skipped:,} unreadable' if skipped else ''})"
