"""Checks a run or a sweep here, freezes its settings and your modules in its folder, and submits it to Slurm."""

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
from hvdtrain.runs import naming, provenance, standing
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
EPILOG = "FLAGS are those of `hvdtrain train` and `hvdtrain launch`. With --run-dir RUN alone, that run goes on."


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    options, for_sbatch, flags = _parse(arguments)
    script = _script(options)
    if not (options.dry_run or shutil.which("sbatch")):
        raise UserError("sbatch is not on PATH. Run this on a login node; without Slurm, use `hvdtrain launch`.")
    if options.sweep:
        _submit_sweep(options, [*for_sbatch, str(script)], flags)
    else:
        _submit_run(options, for_sbatch, script, flags)
    return 0


def _parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str], list[str]]:
    """Our options, those of sbatch, and the flags."""
    parser = Parser("submit", __doc__, EPILOG)
    parser.usage = USAGE
    parser.add_argument("--sweep", metavar="FILE", type=path, help="a run for each line, which adds its flags to FLAGS")
    parser.add_argument("--at-once", metavar="N", type=positive, help="run at most so many of a sweep at a time")
    parser.add_argument("--script", type=path, help="default: slurm/train.sh or slurm/sweep.sh, yours or the shipped")
    parser.add_argument("--skip-path-check", action="store_true", help="for data or a --from that is not here yet")
    parser.add_argument("--dry-run", action="store_true", help="check, print the sbatch line, and write nothing")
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
        raise UserError("Leave out --array: --sweep FILE makes the array, and --at-once N limits it.")
    if scripts := [word for word in for_sbatch if word.endswith(".sh") and not word.startswith("-")]:
        raise UserError(f"Name a script with --script {shell_word(scripts[0])}")
    if options.at_once and not options.sweep:
        raise UserError("--at-once would do nothing without --sweep. Leave it out.")
    return options, for_sbatch, flags


def _script(options: argparse.Namespace) -> Path:
    if options.script and not options.script.is_file():
        raise missing_path("--script", options.script)
    own = Path("slurm", "sweep.sh" if options.sweep else "train.sh").absolute()
    return options.script or (own if own.is_file() else shipped_dir("slurm") / own.name)


def _submit_run(options: argparse.Namespace, for_sbatch: list[str], script: Path, flags: list[str]) -> None:
    from hvdtrain.commands.submission import prepare

    order = prepare(flags, checks_paths=not options.skip_path_check)
    if order.run:
        order = order.compared_with_run(standing.queue_of([order.run]))
    if order.obstacle:
        raise UserError(f"{order.obstacle} Nothing was submitted.")
    allocation = Allocation(for_sbatch, str(script), order.launch_flags)
    if order.run and is_run(order.run.path) and not (for_sbatch or options.script or order.launch_flags):
        allocation = _as_last_time(order.run, allocation)
        order = replace(order, launch_flags=allocation.launch_flags)
    sbatch = [*allocation.options, allocation.script]
    with ExitStack() as undo:
        if not order.run:
            name = order.command.name
            order = order.placed_in(runs_folder() / f"{name}-DATE" if options.dry_run else naming.new_run(name).path)
        assert order.run
        _tell(order)
        words = [*_log_option(order.run.logs, "slurm-%j.out"), *sbatch, *order.words, "--run-dir", str(order.run.path)]
        if options.dry_run:
            show(shell_line(["sbatch", *words]))
            return
        order.freeze(undo)
        job = _sbatch(words)
        undo.pop_all()
    _record(order, job)
    allocation.remember(order.run)
    show(f"Submitted Slurm job {job}. To watch it: hvdtrain status {shell_word(order.run.path)}")


def _as_last_time(run: RunFolder, default: Allocation) -> Allocation:
    """For a run that is submitted again with no options, and would otherwise get one task and no GPU."""
    if earlier := recall(run):
        words = [*earlier.options, earlier.script, *earlier.launch_flags]
        show(f"It gets the options of its last submission: {shell_line(words)}", file=sys.stderr)
        return earlier
    then = provenance.recorded(run)
    if (then.get("world_size") or 1) > 1 or then.get("device", "cpu") != "cpu":
        raise UserError(
            f"{run.path} last ran on several ranks or on a GPU, and its options of sbatch are not known. "
            "Give them before the --, such as --nodes 1 --gpus-per-node 1."
        )
    return default


def _submit_sweep(options: argparse.Namespace, sbatch: list[str], flags: list[str]) -> None:
    folder, orders = _prepare_sweep(options, flags)
    due = {task: order for task, order in enumerate(orders, 1) if not order.obstacle}
    for order in orders:
        _tell(order)
    if not due:
        raise UserError(f"No run of {options.sweep} is left to submit.")
    array = ",".join(_ranges(list(due))) + (f"%{options.at_once}" if options.at_once else "")
    listing = folder / f"submitted-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.txt"
    output = _log_option(folder, "%a/logs/slurm-%A_%a.out")
    words = [*output, f"--array={array}", *sbatch, str(listing), "--run-dir", str(folder)]
    if options.dry_run:
        show(shell_line(["sbatch", *words]))
        return
    with ExitStack() as undo:
        for order in due.values():
            order.freeze(undo)
        try:
            write_text(listing, "".join(f"{shlex.join(order.words)}\n" for order in orders))
        except OSError as error:
            raise unwritable_run_dir(folder, error) from None
        undo.callback(listing.unlink)
        job = _sbatch(words)
        undo.pop_all()
    for task, order in due.items():
        _record(order, f"{job}_{task}")
    watching = f"To watch them: hvdtrain status {shell_word(folder)}"
    show(f"Submitted Slurm job {job}, with {len(due)} of {len(orders)} runs. {watching}")


def _prepare_sweep(options: argparse.Namespace, shared: list[str]) -> tuple[Path, list["Submission"]]:
    """Every line is checked before any is submitted."""
    from hvdtrain.commands.submission import prepare

    folder = _run_dir_in(shared) or runs_folder() / sweep_files.name_of(options.sweep)
    if not str(folder).isprintable():
        raise UserError(f"The name of {folder} cannot stand in a sweep file. Choose another --run-dir.")
    orders = []
    for task, own in enumerate(sweep_files.read_sweep(options.sweep), 1):
        try:
            if _run_dir_in(own):
                raise UserError("--run-dir is for the whole sweep. Give it after --, and not in a line.")
            orders.append(prepare([*shared, *own, f"--run-dir={folder / str(task)}"], not options.skip_path_check))
        except UserError as error:
            raise UserError(f"Nothing was submitted. Run {task} of {options.sweep}: {error}", error.details) from None
    queue = standing.queue_of(order.run for order in orders if order.run)
    return folder, [order.compared_with_run(queue) for order in orders]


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


def _tell(order: "Submission") -> None:
    assert order.run
    twin = "" if order.run.config.exists() else note_on_twin(order.run, order.command.config)
    for note in filter(None, [*order.command.notes, order.obstacle or twin]):
        show(note, file=sys.stderr)


def _sbatch(words: list[str]) -> str:
    """Gives the job's id. The job gets the Python that has checked it."""
    variables = {"HVDTRAIN_PYTHON": sys.executable} | dict(os.environ)
    variables.pop(FOLDER_VARIABLE, None)
    done = subprocess.run(["sbatch", "--parsable", *words], stdout=subprocess.PIPE, text=True, env=variables)
    job = re.search(r"^(\d+)(;.*)?$", done.stdout, re.MULTILINE)
    if not job:
        raise UserError("sbatch has made no job, so nothing was submitted. See its words above.")
    return job[1]


def _record(order: "Submission", job: str) -> None:
    assert order.run
    JobRecord(job, attempt=order.attempts).write(order.run, replace=False)  # a job that has begun knows more
