"""Chooses the folder of a run."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

from hvdtrain.config import Config
from hvdtrain.config.loading import FROM_ENVIRONMENT, read_file
from hvdtrain.config.schema import RECIPE, SETTINGS
from hvdtrain.config.values import as_written
from hvdtrain.errors import Status, UserError
from hvdtrain.files import read_json
from hvdtrain.migrations.settings import read_presets, upgrade_settings
from hvdtrain.runs import folds
from hvdtrain.runtime.folder.lease import read_lease
from hvdtrain.runtime.folder.restarts import RUN_VARIABLE
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.options import runs_folder
from hvdtrain.runtime.ranks.launcher import slurm_owner
from hvdtrain.runtime.supervision.batch_script import Note, is_restart

# The settings that tell two commands of one Slurm job apart.
IDENTIFYING_SETTINGS = [
    name
    for name, setting in SETTINGS.items()
    if name == "from_run" or (setting.metadata["group"] != "run" and name not in ("stage_dir", *FROM_ENVIRONMENT))
]


def known_run(config: Config, name: str) -> RunFolder | None:
    """That of --run-dir or of a restart; or under Slurm, one that is the same for every requeue of one command."""
    if config.run_dir:
        return RunFolder(config.run_dir)
    if restarted := os.environ.get(RUN_VARIABLE):
        return RunFolder(folds.folder_of(Path(restarted)) if folds.numbers(config) else Path(restarted))
    job = os.environ.get("SLURM_JOB_ID")
    if not job:
        noted = Note.RUN_OF_COMMAND.read(_identity(config)) if is_restart() else None
        return RunFolder(Path(noted)) if noted else None
    runs = runs_folder()
    prefix = f"{name}-job{job}-"
    of_this_job = [run for run in runs_of_this_job() if run.path.name.startswith(prefix)]
    if begun := _find_begun(config, of_this_job):
        return RunFolder(begun)
    return RunFolder(runs / (prefix + _identity(config)[:6]))


def note_for_restart(config: Config, run: RunFolder) -> None:
    """A script may train several runs, and after a restart each finds its folder by its settings."""
    Note.RUN_OF_COMMAND.leave(run.path, suffix=_identity(config))


def _identity(config: Config) -> str:
    return hashlib.sha256(repr([getattr(config, name) for name in IDENTIFYING_SETTINGS]).encode()).hexdigest()


def runs_of_this_job() -> list[RunFolder]:
    """Those in their default folders."""
    return [RunFolder(path) for path in runs_folder().glob(f"*-job{os.environ.get('SLURM_JOB_ID')}-*")]


def new_run(name: str) -> RunFolder:
    runs = runs_folder()
    try:
        runs.mkdir(exist_ok=True)
        return RunFolder(_make_new(runs, f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"))
    except OSError as error:
        raise UserError(f"Cannot make {runs}: {error.strerror}. Choose a --run-dir.") from None


def _find_begun(config: Config, runs: list[RunFolder]) -> Path | None:
    """Goes by what the folders hold, since another release or node would give the command another hash."""
    candidates = []
    for run in runs:
        if not run.config.exists():
            continue
        then = upgrade_settings(read_file(run.config))
        replayed = read_presets(run).replay(config)
        inexact = {name for name in IDENTIFYING_SETTINGS if as_written(then[name]) != as_written(replayed[name])}
        changed = {name for name in inexact if as_written(then[name]) != as_written(getattr(config, name))}
        # A requeue may bring other paths and hardware. Within one attempt of the job, they mean another command.
        if not changed or (changed.isdisjoint(RECIPE) and _awaits_requeue(run)):
            candidates.append((len(changed), len(inexact), read_lease(run.attempt(1)).get("renewed", 0), run.path))
    return min(candidates)[-1] if candidates else None


def _awaits_requeue(run: RunFolder) -> bool:
    """Whether an earlier start of this job had the run last, or an earlier retry left it unfinished."""
    last = read_lease(run.latest_attempt()).get("slurm", "")
    ours = slurm_owner()
    if last.rpartition(".")[0] != ours.rpartition(".")[0]:
        return True
    return last != ours and read_json(run.summary).get("status") != Status.FINISHED


def _make_new(runs: Path, stem: str) -> Path:
    for number in range(1, 10_000):
        folder = runs / (stem if number == 1 else f"{stem}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
