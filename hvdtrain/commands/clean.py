"""Deletes the checkpoints of finished runs, to free disk space. Their weights, metrics and logs are kept."""

import os
import shutil
import sys
from collections.abc import Sequence

from hvdtrain.commands.arguments import Parser, path
from hvdtrain.commands.tables import aligned
from hvdtrain.errors import EXIT_BAD_INPUT, UserError
from hvdtrain.runs import cleaning, standing
from hvdtrain.runs.cleaning import Cleaning
from hvdtrain.runs.finding import find_runs, runs_under
from hvdtrain.runtime.console import format_bytes
from hvdtrain.runtime.options import runs_folder
from hvdtrain.runtime.supervision.stopping import StopSignals, say_error
from hvdtrain.runtime.text import show

EPILOG = "You cannot extend a run without checkpoints, or branch from it. You can still give it to --pretrained."


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    parser = Parser("clean", __doc__, EPILOG)
    parser.add_argument(
        "paths", metavar="PATH", nargs="+", type=path, help="run folders, or folders to search for runs"
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--yes", action="store_true", help="delete the checkpoints without asking")
    choice.add_argument("--dry-run", action="store_true", help="show what would be deleted, and delete nothing")
    parser.add_argument("--all", action="store_true", help="also delete the checkpoints that --keep-every-epochs kept")
    options = parser.parse(arguments)
    runs = find_runs(options.paths)
    queue = standing.queue_of(runs)
    needed = cleaning.awaited_parents(runs_under([*options.paths, runs_folder()]))
    plans = [cleaning.plan(run, queue, needed, options.all) for run in runs]
    leftovers = cleaning.stale_job_folders(options.paths)
    print(_as_table(plans), end="")
    for folder in leftovers:
        show(f"{folder} would also be removed, because its Slurm job has ended.")
    plans = [each for each in plans if each.files]
    if not (plans or leftovers):
        show("There is nothing to remove.")
        return 0
    if options.dry_run or not (options.yes or _is_confirmed(plans)):
        show(f"Nothing was removed. To free {_freed(plans)}, run this with --yes.")
        return 0
    done = [each for each in plans if _carried_out(each)]
    for folder in leftovers:
        shutil.rmtree(folder, ignore_errors=True)
    show(f"Freed {_freed(done)}.")
    return 0 if done == plans else EXIT_BAD_INPUT


def _as_table(plans: list[Cleaning]) -> str:
    shared = os.path.commonpath([each.run.path.parent for each in plans])
    rows = [
        {
            "run": os.path.relpath(each.run.path, shared),
            "checkpoints to remove": str(len(each.files)),
            "size": format_bytes(each.freed_bytes),
            "": each.remark,
        }
        for each in plans
    ]
    return aligned(rows)


def _freed(plans: list[Cleaning]) -> str:
    return format_bytes(sum(each.freed_bytes for each in plans))


def _is_confirmed(plans: list[Cleaning]) -> bool:
    if not sys.stdin.isatty():
        return False
    try:
        return input(f"Remove them, and free {_freed(plans)}? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False


def _carried_out(plan: Cleaning) -> bool:
    try:
        cleaning.carry_out(plan)
    except UserError as error:
        say_error(str(error))
        return False
    return True
