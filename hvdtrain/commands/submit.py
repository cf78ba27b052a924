"""Checks a run or a sweep here, copies its settings and your modules into its folder, and submits it to Slurm."""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from hvdtrain.commands import sweep_files
from hvdtrain.commands.allocations import Allocation, recall
from hvdtrain.commands.arguments import Parser, path, positive
from hvdtrain.components.frozen_modules import FOLDER_VARIABLE
from hvdtrain.errors import UserError, missing_path, unwritable_run_dir
from hvdtrain.files import shipped_dir, write_text
from hvdtrain.runs import folds, naming, provenance, standing
from hvdtrain.runs.finding import is_run
from hvdtrain.runs.slurm_jobs import JobRecord, named_run
from hvdtrain.runs.twins import note_on_twin
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.options import runs_folder
from hvdtrain.runtime.supervision.stopping import StopSignals
from hvdtrain.runtime.text import shell_line, shell_word, show

if TYPE_CHECKING:  # it imports torch, which --help should not wait for
    from hvdtrain.commands.submission import Submission

USAGE = "hvdtrain submit [--sweep FILE] [options of sbatch] -- FLAGS"
EPILOG = (
    "FLAGS are those of `hvdtrain train` and `hvdtrain launch`. With --run-dir RUN alone, that run is resumed. "
    "--folds K without --fold submits a job array, with a task for each fold."
)
SHARED_LOGS = "logs"
SUBFOLDER = "--subfolder"  # in a line for slurm/sweep.sh, it names the run's folder in place of the task's number


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    options, for_sbatch, flags = _parse(arguments)
    if options.script and not options.script.is_file():
        raise missing_path("--script", options.script)
    if not (options.dry_run or shutil.which("sbatch")):
        raise UserError("sbatch is not on PATH. Run this on a login node; without Slurm, use `hvdtrain launch`.")
    from hvdtrain.commands.submission import prepare

    if options.sweep:
        folder, submissions = _prepare_sweep(options, flags)
        _submit_array(options, [*for_sbatch, str(_script(options, "sweep.sh"))], folder, submissions)
        return 0
    submissions = prepare(flags, checks_paths=not options.skip_path_check)
    if len(submissions) > 1:
        _submit_folds(options, for_sbatch, submissions)
    else:
        _submit_run(options, for_sbatch, submissions[0])
    return 0


def _parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str], list[str]]:
    """Our options, those of sbatch, and the flags."""
    parser = Parser("submit", __doc__, EPILOG)
    parser.usage = USAGE
    parser.add_argument(
        "--sweep",
        metavar="FILE",
        type=path,
        help="submit a run for each line of this file; the line's flags are added to FLAGS",
    )
    parser.add_argument(
        "--at-once", metavar="N", type=positive, help="run at most this many tasks of a job array at the same time"
    )
    parser.add_argument(
        "--script",
        type=path,
        help="the batch script [default: your slurm/train.sh or slurm/sweep.sh, or else the shipped one]",
    )
    parser.add_argument(
        "--skip-path-check",
        action="store_true",
        help="submit even if the data or the --from run does not exist here yet",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="check the run and print the sbatch command, but submit nothing"
    )
    words = list(arguments)
    divide = words.index("--") if "--" in words else len(words)
    options, for_sbatch = parser.parse_known_args(words[:divide])
    flags = words[divide + 1 :]
    if "--dry-run" in flags:
        flags.remove("--dry-run")
        options.dry_run = True
    if not (flags or options.sweep):
        raise UserError(f"Put -- between the options of sbatch and the flags of the run: {USAGE}")
    if any(re.match(r"-a|--array\b", word) for word in for_sbatch):
        raise UserError("Leave out --array: --sweep FILE or --folds K makes the array, and --at-once N limits it.")
    if scripts := [word for word in for_sbatch if word.endswith(".sh") and not word.startswith("-")]:
        raise UserError(f"Name a script with --script {shell_word(scripts[0])}")
    return options, for_sbatch, flags


def _script(options: argparse.Namespace, name: str) -> Path:
    own = Path("slurm", name).absolute()
    return options.script or (own if own.is_file() else shipped_dir("slurm") / name)


def _submit_run(options: argparse.Namespace, for_sbatch: list[str], submission: "Submission") -> None:
    if options.at_once:
        raise UserError("--at-once would do nothing without --sweep, or --folds without --fold. Leave it out.")
    script = _script(options, "train.sh")
    if submission.run:
        submission = submission.compared_with_run(standing.queue_of([submission.run]))
    if submission.obstacle:
        raise UserError(f"{submission.obstacle} Nothing was submitted.")
    allocation = Allocation(for_sbatch, str(script), submission.launch_flags)
    if submission.run and is_run(submission.run.path) and not (for_sbatch or options.script or submission.launch_flags):
        allocation = _as_last_time(submission.run, submission.run, allocation)
        submission = replace(submission, launch_flags=allocation.launch_flags)
    sbatch = [*allocation.options, allocation.script]
    with ExitStack() as undo:
        if not submission.run:
            submission = submission.placed_in(_new_folder(options, submission))
        assert submission.run
        _tell(submission)
        output = _log_option(submission.run.logs, "slurm-%j.out")
        words = [*output, *sbatch, *submission.words, "--run-dir", str(submission.run.path)]
        if options.dry_run:
            show(shell_line(["sbatch", *words]))
            return
        submission.freeze(undo)
        job = _sbatch(words)
        undo.pop_all()
    _record(submission, job)
    allocation.remember(submission.run)
    show(f"Submitted Slurm job {job}. To watch it: hvdtrain status {shell_word(submission.run.path)}")


def _submit_folds(options: argparse.Namespace, for_sbatch: list[str], submissions: list["Submission"]) -> None:
    first = submissions[0]
    allocation = Allocation(for_sbatch, str(_script(options, "sweep.sh")), first.launch_flags)
    _check_takes_subfolder(allocation.script)  # before a folder is made
    folder = first.run.path.parent if first.run else _new_folder(options, first)
    if first.run and is_run(first.run.path) and not (for_sbatch or options.script or first.launch_flags):
        allocation = _as_last_time(RunFolder(folder), first.run, allocation)
    submissions = [replace(each.placed_in(folder), launch_flags=allocation.launch_flags) for each in submissions]
    _submit_array(options, [*allocation.options, allocation.script], folder, submissions)
    if not options.dry_run:
        allocation.remember(RunFolder(folder))
        show(f"When they have finished: hvdtrain evaluate {shell_word(folder)}")


def _new_folder(options: argparse.Namespace, submission: "Submission") -> Path:
    name = submission.command.name
    return runs_folder() / f"{name}-DATE" if options.dry_run else naming.new_run(name).path


def _as_last_time(named: RunFolder, run: RunFolder, default: Allocation) -> Allocation:
    """For a run that is submitted again with no options, and would otherwise get one task and no GPU.

    `named` is that run, or the folder of the folds that it is one of.
    """
    if earlier := recall(named):
        words = [*earlier.options, earlier.script, *earlier.launch_flags]
        show(f"It gets the options of its last submission: {shell_line(words)}", file=sys.stderr)
        return earlier
    then = provenance.recorded(run)
    if (then.get("world_size") or 1) > 1 or then.get("device", "cpu") != "cpu":
        raise UserError(
            f"{run.path} last ran on several ranks or on a GPU, and its sbatch options are not known. "
            "Give them before the --, such as --nodes 1 --gpus-per-node 1."
        )
    return default


def _submit_array(
    options: argparse.Namespace, sbatch: list[str], folder: Path, submissions: list["Submission"]
) -> None:
    """`sbatch` ends with the script, and the runs lie under `folder`."""
    if not str(folder).isprintable():
        raise UserError(f"The name of {folder} has characters that a sweep file cannot hold. Choose another --run-dir.")
    runs = [submission.run for submission in submissions if submission.run]
    subfolders = [str(run.path.relative_to(folder)) for run in runs]
    lines = [submission.words for submission in submissions]
    if any(submission.command.of_all_folds for submission in submissions):
        _check_takes_subfolder(sbatch[-1])
        lines = [[f"{SUBFOLDER}={name}", *line] for name, line in zip(subfolders, lines, strict=True)]
    queue = standing.queue_of(runs)
    submissions = [submission.compared_with_run(queue) for submission in submissions]
    due = {task: submission for task, submission in enumerate(submissions, 1) if not submission.obstacle}
    for submission in submissions:
        _tell(submission)
    if not due:
        raise UserError(f"No run of {options.sweep or folder} is left to submit.")
    array = ",".join(_ranges(list(due))) + (f"%{options.at_once}" if options.at_once else "")
    listing = folder / f"submitted-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.txt"
    logs = _logs_pattern(subfolders)
    output = _log_option(folder, f"{logs}/slurm-%A_%a.out")
    words = [*output, f"--array={array}", *sbatch, str(listing), "--run-dir", str(folder)]
    if options.dry_run:
        show(shell_line(["sbatch", *words]))
        return
    with ExitStack() as undo:
        for submission in due.values():
            submission.freeze(undo)
        try:
            if logs == SHARED_LOGS and not (folder / logs).exists():  # Slurm makes no folder for its log
                (folder / logs).mkdir()
                undo.callback((folder / logs).rmdir)
            write_text(listing, "".join(f"{shlex.join(line)}\n" for line in lines))
        except OSError as error:
            raise unwritable_run_dir(folder, error) from None
        undo.callback(listing.unlink)
        job = _sbatch(words)
        undo.pop_all()
    for task, submission in due.items():
        _record(submission, f"{job}_{task}")
    watching = f"To watch them: hvdtrain status {shell_word(folder)}"
    show(f"Submitted Slurm job {job}, with {len(due)} of {len(submissions)} runs. {watching}")


def _logs_pattern(subfolders: list[str]) -> str:
    """Slurm's log goes into each run's own folder only if the task's number names that."""
    for prefix in ("", folds.PREFIX):
        if all(name == f"{prefix}{task}" for task, name in enumerate(subfolders, 1)):
            return f"{prefix}%a/logs"
    return SHARED_LOGS


def _check_takes_subfolder(script: str) -> None:
    if SUBFOLDER.encode() not in Path(script).read_bytes():
        raise UserError(
            f"{script} does not handle {SUBFOLDER}, so it cannot give each fold its own folder. Move it away, run "
            "`hvdtrain init .`, and copy your changes into the new slurm/sweep.sh. Or give your script to sbatch "
            "yourself, for one job that trains the folds in turn."
        )


def _prepare_sweep(options: argparse.Namespace, shared: list[str]) -> tuple[Path, list["Submission"]]:
    """Every line is checked before any is submitted."""
    from hvdtrain.commands.submission import prepare

    folder = _run_dir_in(shared) or runs_folder() / sweep_files.name_of(options.sweep)
    submissions = []
    for task, own in enumerate(sweep_files.read_sweep(options.sweep), 1):
        try:
            if _run_dir_in(own):
                raise UserError("--run-dir is for the whole sweep. Give it after --, and not in a line.")
            submissions += prepare([*shared, *own, f"--run-dir={folder / str(task)}"], not options.skip_path_check)
        except UserError as error:
            raise UserError(f"Nothing was submitted. Run {task} of {options.sweep}: {error}", error.details) from None
    return folder, submissions


def _run_dir_in(flags: list[str]) -> Path | None:
    run = named_run(flags)
    return run.path if run else None


def _ranges(tasks: list[int]) -> Iterator[str]:
    for _, neighbours in groupby(enumerate(tasks), lambda pair: pair[1] - pair[0]):
        first, *others = (task for _, task in neighbours)
        yield f"{first}-{others[-1]}" if others else str(first)


def _log_option(folder: Path, pattern: str) -> list[str]:
    """It comes first, so that the user's own wins. Slurm fills in no pattern in a path with a backslash."""
    return [] if "\\" in str(folder) else [f"--output={str(folder).replace('%', '%%')}/{pattern}"]


def _tell(submission: "Submission") -> None:
    assert submission.run
    twin = "" if submission.run.config.exists() else note_on_twin(submission.run, submission.command.config)
    for note in filter(None, [*submission.command.notes, submission.obstacle or twin]):
        show(note, file=sys.stderr)


def _sbatch(words: list[str]) -> str:
    """Gives the job's id. The job gets the Python that has checked it."""
    variables = {"HVDTRAIN_PYTHON": sys.executable} | dict(os.environ)
    variables.pop(FOLDER_VARIABLE, None)
    done = subprocess.run(["sbatch", "--parsable", *words], stdout=subprocess.PIPE, text=True, env=variables)
    job = re.search(r"^(\d+)(;.*)?$", done.stdout, re.MULTILINE)
    if not job:
        raise UserError("sbatch did not create a job, so nothing was submitted. See its output above.")
    return job[1]


def _record(submission: "Submission", job: str) -> None:
    assert submission.run
    record = JobRecord(job, attempt=submission.attempts)
    record.write(submission.run, replace=False)  # a job that has begun has written a fuller record
