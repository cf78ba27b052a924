"""Decides which files of a run can be deleted without losing a result, and deletes them."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from hvdtrain.errors import Status, UserError
from hvdtrain.files import read_json
from hvdtrain.runs import command as commands
from hvdtrain.runs import slurm_jobs, standing
from hvdtrain.runs.command import Command
from hvdtrain.runs.standing import DAMAGE, Queue
from hvdtrain.runtime.folder.lease import Lease
from hvdtrain.runtime.folder.run_folder import RunFolder

JOB_FOLDER_PREFIX = ".job-"


@dataclass(frozen=True)
class Cleaning:
    run: RunFolder
    files: list[Path] = field(default_factory=list)  # those to delete
    freed_bytes: int = 0
    remark: str = ""


def plan(run: RunFolder, queue: Queue, needed: Collection[Path], includes_kept: bool) -> Cleaning:
    """`needed` are the runs that branches have yet to start from."""
    try:
        found = standing.inspect(run, queue)
    except (UserError, *DAMAGE):
        return Cleaning(run, remark="left alone: its files are damaged")
    if not standing.is_complete(found):
        state = "paused by --max-steps" if found["status"] == Status.FINISHED else found["status"]
        return Cleaning(run, remark=f"left alone: {state}")
    if run.path.resolve() in needed:
        return Cleaning(run, remark="left alone: a branch has yet to start from it")
    files = [*run.checkpoints.glob("step-*.pt.damaged"), *map(run.checkpoint, run.saved_steps())]
    kept = sorted(run.checkpoints.glob("epoch-*.pt"))
    if (files or kept) and (lacking := _lacking_weights(run)):
        return Cleaning(run, remark=f"left alone: {lacking.name} is missing or damaged, and a checkpoint has it")
    if includes_kept:
        return Cleaning(run, kept + files, standing.bytes_of(kept + files))
    freed_bytes = standing.bytes_of(kept + files) - standing.bytes_of(kept)  # a kept one may be a link to another
    return Cleaning(
        run, files, freed_bytes, f"{len(kept)} from --keep-every-epochs are kept; see --all" if kept else ""
    )


def carry_out(cleaning: Cleaning) -> None:
    """It holds the run's lease meanwhile, so that no job can go on with the run."""
    run = cleaning.run
    summary = read_json(run.summary)
    lease = Lease(run, tell=lambda text: None)
    try:
        has_gone_on = read_json(run.summary) != summary or summary.get("status") != Status.FINISHED
        if has_gone_on or any(run.checkpoint(step) not in cleaning.files for step in run.saved_steps()):
            raise UserError(f"{run.path} has gone on training in the meantime, so it was left alone.")
        for file in cleaning.files:  # the oldest first, so that whatever is left can be resumed
            file.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot remove {error.filename}: {error.strerror}.") from None
    finally:
        lease.release()


def awaited_parents(runs: Iterable[RunFolder]) -> set[Path]:
    """The runs that branches among these have not yet started from."""
    parents = set()
    for run in runs:
        for folder in (run.frozen, run.submitted):
            with suppress(UserError):
                if not (run.saved_steps() or run.weights.exists()) and commands.is_saved_in(folder):
                    source = Command.load(folder).config.from_run
                    if source and (parent := RunFolder.holding(source)):
                        parents.add(parent.path.resolve())
    return parents


def stale_job_folders(folders: Iterable[Path]) -> list[Path]:
    """What the Slurm scripts leave when they are killed, where Slurm says that the job has ended."""
    job_folders = [each for folder in folders for each in folder.glob(f"{JOB_FOLDER_PREFIX}[0-9]*")]
    found = {each.name.removeprefix(JOB_FOLDER_PREFIX): each for each in job_folders}
    states = slurm_jobs.ask_slurm([job for job in found if job.isdecimal()])
    return [found[job] for job, state in states.items() if state.has_ended]


def _lacking_weights(run: RunFolder) -> Path | None:
    """The file that does not hold the weights of the step that the summary names."""
    from hvdtrain.models.card import read_weights

    summary = read_json(run.summary)
    for file, step in ((run.weights, summary["step"]), (run.best_weights, summary.get("best_step"))):
        try:
            _, card, stored_step = read_weights(file)
        except Exception:  # safetensors has errors of its own
            return file
        if not card or stored_step != step:
            return file
    return None
