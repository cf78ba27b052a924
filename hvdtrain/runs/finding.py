"""Finds the runs under a folder."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from hvdtrain.errors import UserError
from hvdtrain.runs import folds
from hvdtrain.runtime.folder.run_folder import RunFolder

MAX_DEPTH = 5  # of a run below the folder that was named
NOT_YET = "A job from sbatch makes its folder only when it starts; `hvdtrain submit` makes it at once."


def is_run(folder: Path) -> bool:
    """Also one that has only been submitted, or whose job was refused."""
    run = RunFolder(folder)
    if os.path.exists(run.attempt(1).folder):
        return True
    if any(run.logs.glob("slurm-job-*.json")):
        return not folds.runs_in(folder)  # a job that trains all folds may leave its record beside them
    return os.path.exists(run.summary) and os.path.exists(run.config)


def find_runs(paths: Sequence[Path]) -> list[RunFolder]:
    """As `runs_under`, for folders that the user has named. It refuses them if they hold no run."""
    for each in paths:
        if not each.is_dir():
            raise UserError(f"The folder {each} does not exist. Check the path. {NOT_YET}")
    if not (runs := runs_under(paths)):
        raise UserError(f"{', '.join(map(str, paths))} holds no run. Name a run, or a folder above it. {NOT_YET}")
    return runs


def runs_under(folders: Iterable[Path]) -> list[RunFolder]:
    """Each run once. Those of a sweep come in the order of their numbers."""
    found: dict[str, RunFolder] = {}
    for folder in folders:
        for path in _search(Path(os.path.normpath(folder)), MAX_DEPTH):
            found.setdefault(os.path.realpath(path), RunFolder(path))
    return list(found.values())


def _search(folder: Path, depth: int) -> Iterator[Path]:
    """It follows a link only to a run, or from the first folder, since others often lead to a data set."""
    own: tuple[Path, ...] = ()
    if is_run(folder):  # a branch may lie in it
        yield folder
        run = RunFolder(folder)
        own = (run.checkpoints, run.logs, run.tensorboard, run.code, run.evaluations, run.frozen, run.submitted)
    if not depth:
        return
    for inside in _folders_in(folder):
        if inside not in own:
            follows = depth == MAX_DEPTH or not inside.is_symlink()
            yield from _search(inside, depth - 1 if follows else 0)


def _folders_in(folder: Path) -> list[Path]:
    from natsort import natsorted

    names = []
    with suppress(OSError), os.scandir(folder) as entries:
        names = [entry.name for entry in entries if not entry.name.startswith(".") and entry.is_dir()]
    names.sort()  # natsort takes 01 and 1 as equal, and would leave them in the file system's order
    return [folder / name for name in natsorted(names)]
