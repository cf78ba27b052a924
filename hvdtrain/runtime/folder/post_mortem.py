"""Finds out, from outside, why an attempt failed, and reports for ranks that could not."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from hvdtrain import shared_files
from hvdtrain.errors import FailureReason, Status
from hvdtrain.files import read_json, write_json
from hvdtrain.runtime.folder import cost
from hvdtrain.runtime.folder.lease import read_lease
from hvdtrain.runtime.folder.run_folder import Attempt, RunFolder
from hvdtrain.runtime.supervision import blame
from hvdtrain.runtime.supervision.batch_script import Note
from hvdtrain.runtime.supervision.blame import Failure
from hvdtrain.runtime.supervision.stopping import say_error
from hvdtrain.runtime.supervision.watchdog import FAILURE_FILE


def noted_attempt() -> Attempt | None:
    """That of the ranks that were started last, if they came as far as taking the run."""
    noted = Note.ATTEMPT.read()
    if not noted:
        return None
    folder = Path(noted)
    number = int(folder.name.rpartition("-")[2])
    return RunFolder(folder.parents[1]).attempt(number)


def cause_of_death(attempt: Attempt) -> Failure:
    """For a job that ended before any rank could report."""
    hosts = shared_files.read_json(attempt.folder / "ranks.json").get("hosts", [])
    message = "The job was killed before it could report: by its launcher, Slurm, the kernel, or a node going down."
    return blame.crashed(attempt.folder, hosts) or Failure(message, FailureReason.KILLED)


def settle() -> Failure:
    """For whoever saw the ranks fail. It leaves the attempt marked as ended, so that nobody waits for its lease."""
    attempt = noted_attempt()
    if not attempt:
        return Failure("The ranks ended before they had taken the run folder.", FailureReason.START_UP)
    reported = _reported(attempt)
    failure = reported or cause_of_death(attempt)
    if not attempt.summary():
        if not reported and Note.EXIT_CODE.read() is None:
            say_error(failure.message)
        known = read_json(attempt.run.summary) or {"step": read_lease(attempt).get("step")}
        with suppress(OSError):
            attempt.write_summary(known | failure.summary_fields() | cost.of_run(attempt.run))
    if not shared_files.exists(attempt.folder / FAILURE_FILE):
        with suppress(OSError):
            write_json(attempt.folder / FAILURE_FILE, asdict(failure), durable=False)
    return failure


def _reported(attempt: Attempt) -> Failure | None:
    summary = attempt.summary()
    if summary.get("status") == Status.FAILED:
        report = summary["error"] | {"reason": summary["stop_reason"]}
    else:
        report = shared_files.read_json(attempt.folder / FAILURE_FILE)
    return Failure.from_report(report) if report else None
