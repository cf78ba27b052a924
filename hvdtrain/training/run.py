"""A run from end to end: resolve, build, run, and say how it ended."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from hvdtrain.config import Config
from hvdtrain.config.schema import Layer
from hvdtrain.errors import Status
from hvdtrain.models.card import step_of
from hvdtrain.runs import folds, naming
from hvdtrain.runs.command import Command
from hvdtrain.runs.data_readers import data_readers
from hvdtrain.runtime import devices
from hvdtrain.runtime.cluster_checks import check_cluster
from hvdtrain.runtime.folder.attempt_record import AttemptRecord
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.state.survivor import Survivor
from hvdtrain.runtime.supervision.heartbeat import Phase
from hvdtrain.runtime.supervision.votes import StopReason
from hvdtrain.runtime.text import shell_word
from hvdtrain.tracking.process import LAST_SECONDS, TrackerProcess
from hvdtrain.training import branching, describing, messages
from hvdtrain.training.build import build
from hvdtrain.training.early_stopping import PATIENCE
from hvdtrain.training.loop import Loop
from hvdtrain.training.plan import Plan
from hvdtrain.training.resolve import check_request, resolve
from hvdtrain.training.same_data import dataset_facts
from hvdtrain.training.saving import write_best_weights
from hvdtrain.training.summary import describe_sizes, summary_keys
from hvdtrain.training.supplied import Supplied


def train(job: Job, tracker: TrackerProcess, asked: Command | Config, supplied: Supplied) -> dict[str, Any]:
    """Returns the summary, on every rank. A call from Python has no Command, so its script alone can repeat it."""
    world = job.world
    command = asked if isinstance(asked, Command) else None
    config = asked.config if isinstance(asked, Command) else asked
    name = command.name if command else "run"
    is_last = not (command and command.of_all_folds) or config.fold == config.folds
    check_cluster(job)
    known = world.on_root(lambda: naming.known_run(config, name), "run.known")
    request = check_request(world, config, supplied, known)
    run = request.run or world.on_root(lambda: naming.new_run(name), "run.new")
    record = AttemptRecord(job, run, summary_keys(config.task))
    if world.is_root and not command:
        naming.note_for_restart(config, run)
    world.on_root(lambda: describing.on_taking(job, run, command), "taken")
    devices.configure(job.options, config.precision, world, job.topology)

    plan = resolve(job, replace(request, run=run))
    if plan.finished_summary:
        world.on_root(partial(_leave_finished, job, plan, run), "finished.left")
        return plan.finished_summary
    if world.is_root:
        job.console.say(job.topology.table())
    job.console.say(messages.describe_plan(plan))

    with job.heartbeat.doing("building the model"):
        loop = build(job, plan, record.attempt, record.progress)
    _begin(job, record, command, request.config, plan, loop)
    del plan  # it holds the tensors that the run started from
    tracker.follow(record.attempt, job.console.say)

    with job.heartbeat.doing(Phase.TRAINING):
        stop_reason = loop.run()
    job.console.close_bar()
    with job.watchdog.allowing(LAST_SECONDS):
        return world.on_root(lambda: _conclude(job, tracker, record, loop, stop_reason, is_last), "summary")


def with_folder(job: Job, command: Command) -> Command:
    """A command for all folds, with a --run-dir that is named as a run's would be."""
    if command.config.run_dir:
        return command
    world = job.world
    check_request(world, folds.first(command).config, Supplied(), None)  # so that a mistake leaves no folder

    def choose() -> RunFolder:
        return naming.known_run(command.config, command.name) or naming.new_run(command.name)

    return command.with_flags(Layer({"run_dir": world.on_root(choose, "folds.folder").path}))


def _leave_finished(job: Job, plan: Plan, run: RunFolder) -> None:
    assert plan.checkpoint and plan.finished_summary
    best = plan.checkpoint["best"]
    if step_of(run.best_weights) != best["step"]:
        with suppress(OSError):  # the checkpoint has them too
            write_best_weights(run, best)
    job.console.say(messages.already_finished(plan.finished_summary, plan.schedule))


def _begin(job: Job, record: AttemptRecord, command: Command | None, asked: Config, plan: Plan, loop: Loop) -> None:
    """Writes what describes the run. From here on, a failure costs no finished step."""
    run = record.run
    state = loop.state
    schedule = plan.schedule
    backward = loop.trainer.backward
    facts = dataset_facts(plan.dataset) | {
        "model": plan.card.model,
        "task": plan.card.task,
        "global_batch_size": schedule.global_batch_size,
        "last_step": schedule.last_step,
        "code_changed_at": plan.code.changed_at,
        "parents": plan.parents,
    }

    def standing() -> dict[str, Any]:
        return facts | describe_sizes(backward.micro_batching.cut) | state.summary_fields()

    def describe() -> None:
        cut = backward.micro_batching.cut
        describing.record_attempt(job, record.attempt, command, plan, standing())
        describing.write_run(job, run, command, asked, plan, cut)

    job.world.on_root(describe, "described")
    if plan.branches_from:
        job.console.say(branching.describe(plan))
    is_resume = state.step and not plan.branches_from
    job.console.say(f"Resuming {run.path} from step {state.step}." if is_resume else f"The run is in {run.path}")
    record.begin_training(state.step, standing, Survivor(state, backward.sync, loop.saver.checkpointer))
    log = loop.reporter.log
    job.cleanup.callback(log.close)
    log.begin(state.step, readers=lambda: data_readers(schedule.config))  # TensorBoard gets sample images
    if job.world.is_root:
        log.text(state.step, "config", run.config.read_text())
    if plan.branches_from:  # from here on it needs nothing of its parent, which may go on or be cleaned
        loop.saver.save()
        loop.saver.wait()


def _conclude(
    job: Job, tracker: TrackerProcess, record: AttemptRecord, loop: Loop, stop_reason: StopReason | None, is_last: bool
) -> dict[str, Any]:
    say = job.console.say
    run = record.run
    step = loop.state.step
    agreement = loop.saver.checkpointer.agreement
    if stop_reason:
        status = Status.STOPPED
        message = messages.stopped(stop_reason, step, run, has_advanced=step > loop.state.first_step)
    else:
        status = Status.FINISHED
        message = messages.finished(loop.schedule.config, step, loop.batches.dataset.name, loop.validation.metrics)
    if loop.monitor.warning:
        message += f" {loop.monitor.warning}"
    by_schedule = "max_steps" if step < loop.schedule.total_steps else "completed"
    summary = record.summarise(
        status, stop_reason or loop.ended_by() or by_schedule, message, **agreement.summary_fields()
    )
    if stop_reason or is_last:  # or a job that is killed before its next fold would count as finished
        record.note_ending(stop_reason, step)
    say(message)
    say(agreement.describe(job.world.size))
    if loop.ended_by() == PATIENCE:
        say(loop.validation.early_stopping.describe())
    say(loop.validation.best.describe())
    say(f"Model: {run.weights}")
    say(f"Plots: tensorboard --logdir {shell_word(run.tensorboard)}")
    tracker.finish(record.attempt, status, say)
    return summary
