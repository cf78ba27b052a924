"""Puts a run together, in the order that lets a mistake cost least, and says how it ended."""

import shlex
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

from hvdtrain.cluster import checks
from hvdtrain.cluster.supervision.batch_script import Note
from hvdtrain.cluster.supervision.pulse import Phase
from hvdtrain.config import Config
from hvdtrain.config.presets import Presets
from hvdtrain.data.loader import Batch, Loader
from hvdtrain.data.plan import StepPlan
from hvdtrain.data.sources import Dataset
from hvdtrain.errors import EXIT_FINISHED, EXIT_STOPPED, JobError, Status
from hvdtrain.evaluation.scoring import Scorer
from hvdtrain.evaluation.validation import Validator
from hvdtrain.files import read_json
from hvdtrain.job import datasets, devices, unseen
from hvdtrain.job.attempt_record import AttemptRecord
from hvdtrain.job.lifecycle import Job
from hvdtrain.job.unreadable import SkippedImages
from hvdtrain.job.votes import Ballot, StopReason
from hvdtrain.models import building, trust
from hvdtrain.models.card import Card
from hvdtrain.runs import checkpoints
from hvdtrain.runs.checkpoints import Checkpoint
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.metrics import Metrics
from hvdtrain.runs.tracking.beside import LAST_SECONDS
from hvdtrain.training import best, own_code
from hvdtrain.training.chance import ChanceWatch
from hvdtrain.training.checkpointer import Checkpointer
from hvdtrain.training.hooks import Hooks, check_hooks
from hvdtrain.training.learner import Learner
from hvdtrain.training.learner_setup import make_learner
from hvdtrain.training.loop import Loop
from hvdtrain.training.profiling import profiled
from hvdtrain.training.reporter import Reporter
from hvdtrain.training.resume import check_same_data, continued_config, dataset_facts
from hvdtrain.training.schedule import Schedule
from hvdtrain.training.state import RunState
from hvdtrain.training.supplied import Supplied
from hvdtrain.training.survivor import Survivor

STOPPED_BY = {
    StopReason.STOP_FILE: "the stop file",
    StopReason.TIME_LIMIT: "the time limit",
    StopReason.SIGNAL: "a signal",
}


def train(job: Job, config: Config, name: str, supplied: Supplied) -> dict[str, Any]:
    """Returns the summary, on every rank."""
    world, say = job.world, job.console.say
    problems = list(checks.problems(config, job.launch, job.topology, job.network))
    checks.announce(checks.merge(world, job.topology, problems, "checks"), say)
    if supplied.train_data is None:
        world.on_root(lambda: datasets.check_paths(config), "paths")
    if (model := config.model) and supplied.model is None:
        world.on_each(lambda: building.factory(model, 1, 1), "model.name")
    config = supplied.named_in(config)
    world.on_each(lambda: (supplied.parts(config), check_hooks(supplied.hooks)), "parts")
    best.check_figure(config, has_hooks=bool(supplied.hooks))
    world.on_root(job.tracker.check, "tracker")
    record = AttemptRecord(job, config, name)
    checkpoint = _load_checkpoint(job, record.run)
    if checkpoint:
        stored, named = checkpoint["card"]["model"], building.chosen_name(config, supplied.model)
        named = named if named in (stored, building.OWN_MODEL) else None  # it is the stored one that gets built
        world.on_root(lambda: trust.check_model_name(stored, named, record.run.path, record.run), "trust")
        presets = world.on_root(lambda: Presets.read(record.run.presets), "presets")
        asked, config = config, continued_config(config, presets, checkpoint, record.run.path, say)
        world.on_root(lambda: trust.check_kept_parts(asked, config, record.run), "trust.parts")
    else:
        world.on_root(lambda: record.run.write_presets(config), "presets")
        world.on_root(lambda: trust.record_start(record.run), "origin")
    dataset = datasets.open_dataset(job, config, supplied.train_data, supplied.val_data)
    if dataset.question and not checkpoint:
        raise JobError(dataset.question)
    dataset = unseen.for_training(dataset, config, Card(**checkpoint["card"]) if checkpoint else None)
    schedule = Schedule(config, len(dataset.train_rows))
    record.facts |= dataset_facts(dataset)
    record.facts.update(global_batch_size=schedule.global_batch_size, last_step=schedule.last_step)
    record.facts["best_by"] = best.Criterion.of(config.best_by).figure
    state = RunState(**checkpoint["state"]) if checkpoint else RunState()
    check_own_code = partial(_check_own_code, job, record, config, supplied, state)
    if checkpoint:
        doubts = check_own_code(Card(**checkpoint["card"]))
        check_same_data(dataset, checkpoint, record.run.path)
        if summary := world.on_root(lambda: _summary_if_finished(record, schedule, state), "finished"):
            is_paused = state.step < schedule.total_steps and not state.ended_by
            more = "Raise or drop --max-steps" if is_paused else "Choose a new --run-dir"
            say(f"This run is already finished, at step {state.step}. {more} to train more.")
            warnings = " ".join(dict.fromkeys([summary.get("val_warning", ""), *doubts])).strip()
            return summary | ({"val_warning": warnings} if doubts else {})
    say(job.topology.table())
    held_out = ", held out" if dataset.holds_out else ""
    counts = f"{len(dataset.train_rows):,} images to train on, {len(dataset.val_rows):,} to validate on{held_out}"
    say(f"Data: {dataset.name}, {len(dataset.classes)} classes; {counts}.")
    say("\n".join(schedule.describe(world.size)))

    with job.pulse.doing("building the model"):
        learner, loader = make_learner(job, schedule, dataset, state, checkpoint, supplied)
    if not checkpoint:  # pretrained weights may have named the model, so a new run knows it only now
        doubts = check_own_code(learner.card)
    del checkpoint
    record.facts["model"] = learner.card.model
    if (side := learner.config.image_size) != config.image_size:  # the weights chose it, so it is the run's default
        world.on_root(lambda: record.run.write_presets(config, image_size=side), "presets.size")
    say(f"Resuming {record.run.path} from step {state.step}." if state.step else f"The run is in {record.run.path}")
    record.begin_training(lambda: state.summary_fields(record.run), state.step)
    loop = _make_loop(job, record, learner, loader, dataset, state, supplied.hooks)
    loop.validator.doubts = doubts
    job.tracker.follow(record.attempt)
    batches = _batches(job, record, learner.schedule, dataset, loader, state.step)
    with job.pulse.doing(Phase.TRAINING), closing(batches):
        stop_reason = loop.run(batches)
    job.console.close_bar()
    with job.watchdog.allowing(LAST_SECONDS):
        return world.on_root(lambda: _conclude(job, record, loop, stop_reason), "summary")


def _load_checkpoint(job: Job, run: RunFolder) -> Checkpoint | None:
    """Rank 0 alone reads the file. Its bytes travel far quicker than its tensors would."""
    with job.pulse.doing("loading the checkpoint"):
        stored = job.world.on_root(lambda: checkpoints.read_latest(run, job.console.say), "checkpoint")
        return job.world.on_each(lambda: checkpoints.parse(stored, run), "checkpoint.parsed") if stored else None


def _check_own_code(
    job: Job, record: AttemptRecord, config: Config, supplied: Supplied, state: RunState, card: Card
) -> list[str]:
    def fingerprints() -> dict[str, str]:
        return own_code.record(own_code.survey(config, supplied, card), record.run.code)

    now = job.world.on_root(fingerprints, "own-code")
    state.own_code = now | state.own_code
    doubts = own_code.doubts(state.own_code, now)
    for doubt in doubts:
        job.console.say(doubt)
    return doubts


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
    state: RunState,
    hooks: Sequence[Any],
) -> Loop:
    config, metrics = learner.config, None
    if job.world.is_root:
        record.run.write_config(config)
        metrics = Metrics(record.attempt, state.step, state.metrics_bytes)
        job.cleanup.callback(metrics.close)
        metrics.text(state.step, "config", record.run.config.read_text())
    samples = len(dataset.train_rows) + len(dataset.val_rows)
    skipped = SkippedImages(job, state.skipped_rows, samples, config.max_skipped_share)
    val_batch_size = config.val_batch_size or state.batch_size
    validator = Validator(Scorer(job, config, learner.card, loader, val_batch_size), dataset.val_rows, skipped)
    validator.overlap = unseen.overlap(learner.card, dataset)
    if remark := unseen.remark(validator.overlap):
        job.console.say(remark)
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
        ballot=Ballot(job.world, job.signals, config, record.run.stop_file),
        hooks=job.world.on_each(lambda: Hooks(hooks, job, state, learner, reporter), "hooks"),
        chance=ChanceWatch(job, learner.schedule, state, learner.tally, len(dataset.classes)),
    )


def _batches(
    job: Job, record: AttemptRecord, schedule: Schedule, dataset: Dataset, loader: Loader, first: int
) -> Generator[Batch, None, None]:
    config, steps = schedule.config, range(first, schedule.last_step)
    labels = dataset.train_labels if config.balanced_sampling and len(dataset.train_labels) else None  # noise has none
    plan = StepPlan(dataset.train_rows, schedule.global_batch_size, config.seed, config.repeats, labels)
    slices = (plan.slice(step, job.world.rank, job.world.size, schedule.image_size(step)) for step in steps)
    batches = devices.copied_ahead(loader.batches(slices), job.topology.device)
    yield from profiled(batches, job, record.run.path / "profile", len(steps)) if config.profile else batches


def _conclude(job: Job, record: AttemptRecord, loop: Loop, stop_reason: StopReason | None) -> dict[str, Any]:
    state, run, agreement = loop.state, record.run, loop.checkpointer.agreement
    if stop_reason:
        remove = f"Remove {run.stop_file}, and run" if stop_reason is StopReason.STOP_FILE else "Run"
        message = f"Stopped by {STOPPED_BY[stop_reason]} and saved at step {state.step}. "
        message += f"{remove} the same command with --run-dir {shlex.quote(str(run.path))} to go on."
        if stop_reason is StopReason.TIME_LIMIT:
            Note.OUT_OF_TIME.leave(state.step)
    else:
        top1 = state.validation["val_top1"]
        message = f"Finished at step {state.step}: top-1 {top1:.2f}% on {record.facts['dataset']}{_counts(state)}."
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
    job.tracker.finish(record.attempt, status, job.console.say)
    return summary


def _counts(state: RunState) -> str:
    skipped = state.validation.get("val_skipped")
    return f" ({state.validation['val_samples']:,} scored{f', {skipped:,} unreadable' if skipped else ''})"
