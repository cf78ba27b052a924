"""The Slurm jobs of a run: what its folder records of each, and what Slurm says of them."""

import os
import re
import subprocess
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from hvdtrain.config.flags import parse_flags
from hvdtrain.errors import EXIT_BAD_INPUT, UserError
from hvdtrain.files import atomic_write, read_json, to_json
from hvdtrain.runtime.folder.lease import is_alive, read_lease
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.ranks.launcher import detect

LOG_VARIABLE = "HVDTRAIN_JOB_LOG"  # set by slurm/job.sh
JOB_ID = re.compile(r"\d+(_\d+)?")
ANSWER_SECONDS = 10
WAITING_STATES = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
ENDED_STATES = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY"),
    *("BOOT_FAIL", "DEADLINE", "PREEMPTED", "REVOKED", "GONE"),
)


@dataclass(frozen=True)
class JobRecord:
    """logs/slurm-job-ID.json. slurm/sweep.sh writes one too, with only the first field."""

    job: str  # 21, or 21_5 for a task of an array
    log: str | None = None
    attempt: int = 0  # the run's latest when this was written
    has_begun: bool = False  # that attempt is this job's
    refusal: str | None = None

    def write(self, run: RunFolder, replace: bool = True) -> None:
        with suppress(OSError):  # the job matters more than its record
            run.logs.mkdir(parents=True, exist_ok=True)
            with atomic_write(run.logs / f"slurm-job-{self.job}.json", durable=False, replace=replace) as file:
                file.write(f"{to_json(asdict(self))}\n".encode())


@dataclass(frozen=True)
class JobState:
    name: str  # Slurm's word, or GONE for a job that it no longer lists
    reason: str = ""  # why it waits
    time_left: str = ""  # of its allocation

    @property
    def is_waiting(self) -> bool:
        return self.name in WAITING_STATES

    @property
    def has_ended(self) -> bool:
        return self.name in ENDED_STATES


def record_this_job(run: RunFolder, has_begun: bool, refusal: str | None = None) -> None:
    job = os.environ.get("SLURM_JOB_ID")
    if task := os.environ.get("SLURM_ARRAY_TASK_ID"):
        job = f"{os.environ.get('SLURM_ARRAY_JOB_ID')}_{task}"
    if job and JOB_ID.fullmatch(job):
        JobRecord(job, os.environ.get(LOG_VARIABLE), run.latest_attempt().number, has_begun, refusal).write(run)


@contextmanager
def recording_refusal(arguments: Sequence[str]) -> Iterator[None]:
    """Nobody watches a job, so its --run-dir gets the error, also where the other flags cannot be read."""
    try:
        yield
    except UserError as error:
        with suppress(UserError, OSError):
            run = named_run(arguments)
            is_ours_to_say = error.exit_code == EXIT_BAD_INPUT and detect().rank == 0
            if run and is_ours_to_say and not is_alive(run.latest_attempt(), may_wait=False):
                record_this_job(run, has_begun=False, refusal=str(error))
        raise


def records_of(run: RunFolder) -> list[JobRecord]:
    """The oldest first."""
    records = []
    for file in sorted(run.logs.glob("slurm-job-*.json"), key=os.path.getmtime):
        with suppress(TypeError):
            records.append(JobRecord(**read_json(file)))
    if not records:
        attempt = run.latest_attempt()
        job = read_lease(attempt).get("slurm", "").partition(".")[0]
        records.append(JobRecord(job, attempt=attempt.number, has_begun=True))
    return [record for record in records if JOB_ID.fullmatch(str(record.job))]


def ask_slurm(jobs: Collection[str]) -> dict[str, JobState]:
    """Empty where Slurm does not answer. sacct knows of the jobs that squeue has forgotten."""
    if not jobs:
        return {}
    # For a single job that it has forgotten, squeue fails. For one of several it does not, so name it twice.
    wanted = ",".join([*jobs, *jobs] if len(jobs) == 1 else jobs)
    queue = _rows("squeue", "--noheader", "--array", "--states=all", f"--jobs={wanted}", "--format=%i|%A|%T|%r|%L")
    if queue is None:
        return {}
    # A task of an array has two ids, such as 21_5 and 26.
    states = {job: JobState(*row[2:5]) for row in queue if len(row) > 2 for job in row[:2] if job in jobs}
    if forgotten := [job for job in jobs if job not in states]:
        past = _rows(
            "sacct",
            "--noheader",
            "--parsable2",
            "--allocations",
            f"--jobs={','.join(forgotten)}",
            "--format=JobID,State",
        )
        ended = {job: JobState(fields[0].partition(" ")[0]) for job, *fields in past or [] if fields}
        states |= {job: ended[job] if job in ended and ended[job].has_ended else JobState("GONE") for job in forgotten}
    return states


def _rows(*command: str) -> list[list[str]] | None:
    """The user's defaults for these programs could hide jobs."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SACCT_"))}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=ANSWER_SECONDS, env=variables, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return [line.split("|") for line in done.stdout.splitlines()]


def named_run(arguments: Sequence[str]) -> RunFolder | None:
    """That of --run-dir, whatever the other words are."""
    folder: Path | None = None
    for place, word in enumerate(arguments):
        if word.partition("=")[0] in ("--run-dir", "--run_dir"):
            _, flags = parse_flags(arguments[place : place + (1 if "=" in word else 2)])
            folder = flags.written["run_dir"]
    return RunFolder(folder) if folder else None
