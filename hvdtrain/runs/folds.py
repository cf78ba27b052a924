"""A command with --folds and no --fold stands for a run for each fold: fold-1, fold-2 and so on in one folder.

That folder is no run. It keeps the command as a run does, so that its name alone goes on with all the folds.
"""

import os
from dataclasses import replace
from pathlib import Path

from hvdtrain.config import Config
from hvdtrain.config.schema import Layer
from hvdtrain.errors import UserError
from hvdtrain.models import trust
from hvdtrain.runs.command import Command
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.text import shell_word

PREFIX = "fold-"


def numbers(config: Config) -> range:
    """The folds that the settings ask for in turn. It is empty where they describe one run."""
    return range(0) if config.fold or not config.folds else range(1, config.folds + 1)


def one(command: Command, fold: int) -> Command:
    flags: dict[str, object] = {"fold": fold}
    if folder := command.config.run_dir:
        flags["run_dir"] = folder / f"{PREFIX}{fold}"
    return replace(command.with_flags(Layer(flags)), key="", of_all_folds=command)


def first(command: Command) -> Command:
    """For a preview, which shows one run."""
    return one(command, 1) if numbers(command.config) else command


def runs_in(folder: Path) -> list[RunFolder]:
    """It is empty for a run, whatever lies in it."""
    if _has_begun(RunFolder(folder)):
        return []
    return [RunFolder(path) for path in sorted(folder.glob(f"{PREFIX}*")) if _is_fold(path)]


def folder_of(run: Path) -> Path:
    """The folder of all the folds, if this run is one of them; or else the run's own."""
    return run.parent if _is_fold(run) else run


def allow_components(folder: RunFolder, command: Command) -> None:
    """The user has named them, and need not do so again to go on."""
    if not folder.origin.exists():
        folder.logs.mkdir(parents=True, exist_ok=True)
        trust.record_start(folder)
    trust.allow(folder, *command.factories)


def refuse_single_run(config: Config) -> None:
    if config.run_dir and _has_begun(RunFolder(config.run_dir)):
        around = folder_of(config.run_dir)
        other = "choose another --run-dir" if around == config.run_dir else f"pass --run-dir {shell_word(around)}"
        raise UserError(
            f"{config.run_dir} holds one run, and --folds without --fold makes a folder of {config.folds} runs. "
            f"To go on with that run, give its --run-dir alone. For all the folds, {other}"
        )


def refuse_array(config: Config) -> None:
    """Only slurm/sweep.sh is known to give each task a folder of its own, which it names after the task."""
    task = os.environ.get("SLURM_ARRAY_TASK_ID")
    if task and not (config.run_dir and config.run_dir.name == task):
        raise UserError(
            f"Each task of this Slurm array would train all {config.folds} folds. For a task for each fold, run "
            f"`hvdtrain submit -- FLAGS` without --array. In a script of your own, pass --fold $SLURM_ARRAY_TASK_ID "
            f"--run-dir runs/NAME/{PREFIX}$SLURM_ARRAY_TASK_ID"
        )


def _has_begun(run: RunFolder) -> bool:
    return os.path.exists(run.attempt(1).folder) or os.path.exists(run.weights)


def _is_fold(folder: Path) -> bool:
    return folder.name.startswith(PREFIX) and folder.name.removeprefix(PREFIX).isdecimal()
