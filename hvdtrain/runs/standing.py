"""How a run stands: from its summary, its lease, and what Slurm says of its jobs. It only reads."""

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from hvdtrain.config.tasks import CLASSIFICATION
from hvdtrain.errors import FailureReason, Status, UserError
from hvdtrain.files import read_json
from hvdtrain.runs import slurm_jobs, time_spent
from hvdtrain.runs.slurm_jobs import JobRecord, JobState
from hvdtrain.runtime.folder import cost
from hvdtrain.runtime.folder.lease import is_alive, read_lease
from hvdtrain.runtime.folder.post_mortem import cause_of_death
from hvdtrain.runtime.folder.run_folder import Attempt, RunFolder
from hvdtrain.tasks.names import main_metric_in

PAUSED = "max_steps"  # the stop_reason of a run that has finished its command, but not its schedule
DAMAGE = (OSError, TypeError, AttributeError, KeyError, ValueError)  # from another program's files, under our names
Queue = Mapping[str, JobState]


class State(StrEnum):
    """The states of a run besides those that a summary can record."""

    SUBMITTED = "submitted"  # and Slurm does not answer here
    WAITING = "waiting"
    ALLOCATED = "allocated"  # its job runs, and its ranks do not: they are starting, or have just ended
    RUNNING = "running"
    DEAD = "dead"


HAS_A_JOB = (State.SUBMITTED, State.WAITING, State.ALLOCATED, State.RUNNING)


class Verdict(NamedTuple):
    state: str
    stop_reason: str | None
    message: str | None


def queue_of(runs: Iterable[RunFolder]) -> Queue:
    """One question to Slurm for all these runs."""
    jobs: dict[str, None] = {}
    for run in runs:
        with suppress(*DAMAGE):
            is_finished = read_json(run.summary).get("status") == Status.FINISHED
            records = slurm_jobs.records_of(run)
            jobs |= dict.fromkeys(each.job for each in records if not (is_finished and each.has_begun))
    return slurm_jobs.ask_slurm(jobs)


def inspect(run: RunFolder, queue: Queue, may_wait: bool = False) -> dict[str, Any]:
    """As `hvdtrain status --json` gives it. If it `may_wait`, it is right even where the hosts' clocks differ."""
    attempt = run.latest_attempt()
    summary = read_json(run.summary)
    job = _present_job(run, attempt, queue)
    if not (attempt.number or summary or job):
        raise UserError(f"{run.path} holds no run. Name the folder that has config.yaml and checkpoints/ in it.")
    slurm = queue.get(job.job) if job else None
    lease = read_lease(attempt)
    is_jobs_attempt = job and job.has_begun and job.attempt == attempt.number
    has_lost_job = is_jobs_attempt and slurm and (slurm.is_waiting or slurm.has_ended)
    alive = not has_lost_job and is_alive(attempt, may_wait)
    verdict = _last_stop(attempt, summary, alive)
    if job and not alive:
        verdict = _with_job(verdict, job, slurm)
    trained = _lease_of_last_training(attempt)
    progress = summary | trained if alive or not summary.get("step") else trained | summary
    main = main_metric_in(progress)
    saved = run.saved_steps()
    fractions = time_spent.fractions_of(trained.get("seconds_by_phase", {}))
    advice = time_spent.advise(
        fractions, is_synthetic=trained.get("is_synthetic", False), is_own_loop=trained.get("is_own_loop", False)
    )
    return {
        "run_dir": str(run.path),
        "status": verdict.state,
        "phase": lease.get("phase") if alive else None,
        "step": progress.get("step"),
        "last_step": progress.get("last_step"),
        "seconds_left": lease.get("seconds_left") if alive else None,
        "images_per_second": progress.get("images_per_second"),
        "train_loss": trained.get("train_loss"),
        "time_fractions": fractions,
        "advice": advice or None,
        "host": lease.get("host"),
        "slurm_job": job and job.job,
        "slurm_state": slurm and slurm.name,
        "slurm_reason": slurm.reason if slurm and slurm.is_waiting else None,
        "slurm_time_left": slurm.time_left if slurm and alive else None,
        "slurm_log": job and job.log,
        "seconds_since_sign_of_life": round(time.time() - lease.get("renewed", time.time())),
        "checkpoint": run.checkpoint(saved[-1]).name if saved else None,
        "task": progress.get("task") or CLASSIFICATION,
        main.name: progress.get(main.name),
        main.name_of_best: progress.get(main.name_of_best),
        "val_warning": progress.get("val_warning"),
        "stop_reason": verdict.stop_reason,
        "last_stop": verdict.message,
        **cost.of_run(run, is_running=alive),
    }


def is_complete(standing: Mapping[str, Any]) -> bool:
    """Whether nothing is left to train. `standing` may also be a run's summary."""
    return standing.get("status") == Status.FINISHED and standing.get("stop_reason") != PAUSED


def bytes_of(files: Iterable[Path]) -> int:
    """A file with two names counts once."""
    sizes = {}
    for file in files:
        with suppress(OSError):
            status = os.lstat(file)
            sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def _present_job(run: RunFolder, attempt: Attempt, queue: Queue) -> JobRecord | None:
    """One that Slurm still has; or else the last, unless the run has gone on without Slurm since."""
    records = slurm_jobs.records_of(run)
    latest = [each for each in records if each.attempt == attempt.number]
    queued = [each for each in records if each.job in queue and not queue[each.job].has_ended]
    holding = [each for each in queued if each.has_begun and each in latest]
    return next(reversed(holding or queued or latest), None)


def _last_stop(attempt: Attempt, summary: Mapping[str, Any], alive: bool) -> Verdict:
    """By the run folder alone."""
    if alive:
        earlier = summary or read_json(attempt.earlier_summary)
        return Verdict(State.RUNNING, earlier.get("stop_reason"), earlier.get("message"))
    if attempt.number and not read_lease(attempt).get("ended") and not attempt.summary():
        return Verdict(State.DEAD, FailureReason.KILLED, cause_of_death(attempt).message)
    return Verdict(summary.get("status", Status.FAILED), summary.get("stop_reason"), summary.get("message"))


def _with_job(verdict: Verdict, job: JobRecord, slurm: JobState | None) -> Verdict:
    is_finished = verdict.state == Status.FINISHED
    if is_finished and (job.has_begun or job.refusal):
        return verdict
    if slurm and slurm.is_waiting:
        return verdict._replace(state=State.WAITING)
    if job.refusal:
        return Verdict(Status.FAILED, FailureReason.BAD_INPUT, job.refusal)
    if slurm and not slurm.has_ended:
        return verdict._replace(state=State.ALLOCATED)
    if not (job.has_begun or slurm):
        return verdict._replace(state=State.SUBMITTED)
    if job.has_begun or is_finished:
        return verdict
    return Verdict(Status.FAILED, FailureReason.START_UP, f"Slurm job {job.job} ended before it began to train.")


def _lease_of_last_training(latest: Attempt) -> dict[str, Any]:
    leases = (read_lease(latest.run.attempt(number)) for number in range(latest.number, 0, -1))
    return next((lease for lease in leases if "step" in lease), {})
