"""One run of `hvdtrain submit`: checked on the login node, and then frozen in its folder."""

import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from hvdtrain.commands import launch
from hvdtrain.commands.arguments import Parser, positive
from hvdtrain.config import Config
from hvdtrain.config.loading import read_file
from hvdtrain.errors import Status, UserError, unwritable_run_dir
from hvdtrain.migrations.settings import read_presets
from hvdtrain.models import pretrained, trust
from hvdtrain.models.card import read_weights
from hvdtrain.runs import command as commands
from hvdtrain.runs import folds, standing
from hvdtrain.runs.command import Command
from hvdtrain.runs.finding import is_run
from hvdtrain.runs.reading_commands import parent_of, read_command
from hvdtrain.runs.standing import HAS_A_JOB, Queue, State
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.state.checkpoints import none_is_good
from hvdtrain.runtime.text import shell_word
from hvdtrain.training.resolve import Alone, check_request
from hvdtrain.training.same_recipe import BegunRun, for_branch, for_resume
from hvdtrain.training.supplied import Supplied


@dataclass(frozen=True)
class Submission:
    command: Command
    launch_flags: list[str]
    run: RunFolder | None  # None for a new run whose folder has no name yet
    trains_on: bool = True  # the command asks for more steps than the run had, so even a finished run goes on
    attempts: int = 0  # of the run so far
    obstacle: str = ""  # why it needs no job

    @property
    def words(self) -> list[str]:
        """For the batch script, besides --run-dir."""
        assert self.run
        return ["--config", str(self.run.submitted / commands.FILE), *self.launch_flags]

    def placed_in(self, folder: Path) -> "Submission":
        """`folder` is that of the whole command. A fold gets a subfolder in it."""
        own = f"{folds.PREFIX}{self.command.config.fold}" if self.command.of_all_folds else ""
        return replace(self, run=RunFolder(folder / own))

    def compared_with_run(self, queue: Queue) -> "Submission":
        assert self.run
        if not is_run(self.run.path):
            return self
        found = standing.inspect(self.run, queue)
        obstacle = ""
        if found["status"] in HAS_A_JOB and found["status"] != State.SUBMITTED:
            job = f", as Slurm job {found['slurm_job']}" if found["slurm_job"] else ""
            obstacle = f"{self.run.path} is already {found['status']}{job}."
        elif found["status"] == Status.FINISHED and not self.trains_on:
            obstacle = f"{self.run.path} is already finished."
        elif self.run.stop_file.exists():
            obstacle = (
                f"{self.run.path} would stop at once. To go on with it, first: rm {shell_word(self.run.stop_file)}."
            )
        return replace(self, attempts=self.run.latest_attempt().number, obstacle=obstacle)

    def freeze(self, undo: ExitStack) -> None:
        """Adds callbacks to `undo` that remove whatever this has created."""
        assert self.run
        if self.command.of_all_folds:
            _freeze(RunFolder(self.run.path.parent), self.command.of_all_folds, undo)
        _freeze(self.run, self.command, undo)


def _freeze(run: RunFolder, command: Command, undo: ExitStack) -> None:
    for folder in (run.path.parent, run.path, run.logs):
        if not folder.exists() or (folder == run.path and not os.listdir(folder)):
            undo.callback(_remove_if_empty, folder)
    if not run.submitted.exists():
        undo.callback(shutil.rmtree, run.submitted, ignore_errors=True)
    modules = command.modules.with_those_of(command.factories)
    try:
        run.logs.mkdir(parents=True, exist_ok=True)
        replace(command, modules=modules, key="", job="").save(run.submitted)
        if folds.numbers(command.config):
            if not run.origin.exists():
                undo.callback(run.origin.unlink, missing_ok=True)
            folds.allow_components(run, command)
    except OSError as error:
        raise unwritable_run_dir(run.path, error) from None
    trust.allow_copies(modules)


def prepare(flags: Sequence[str], checks_paths: bool) -> list[Submission]:
    """The run that these flags ask for, or one for each fold."""
    launch_flags, train_flags = _without_launch_flags(flags)
    command = read_command(train_flags)
    each_fold = [folds.one(command, fold) for fold in folds.numbers(command.config)]
    if each_fold:
        folds.refuse_single_run(command.config)
    return [_checked(each, launch_flags, checks_paths) for each in each_fold or [command]]


def _checked(command: Command, launch_flags: list[str], checks_paths: bool) -> Submission:
    """All the checks that need neither the data's content nor the job's hardware."""
    config = command.config
    run = RunFolder(config.run_dir) if config.run_dir else None

    check_request(Alone(), config, Supplied(), run, checks_paths=checks_paths)
    is_new = not (run and run.weights.exists())
    if checks_paths and config.pretrained and is_new and not config.from_run:
        pretrained.check_name(config.pretrained)
    if command.has_credentials:
        raise UserError(
            "A setting holds a password or a token, and a job's settings are stored in its folder. Give it in an "
            "environment variable, such as HVDTRAIN_MNIST_MIRROR."
        )
    if run and run.weights.exists() and run.config.exists():
        return Submission(command, launch_flags, run, _check_resume(config, run))
    if config.from_run and checks_paths:
        for_branch(config, _begun(parent_of(config.from_run)))  # it refuses settings that a branch cannot change
    return Submission(command, launch_flags, run)


def _without_launch_flags(flags: Sequence[str]) -> tuple[list[str], list[str]]:
    """Those for the script and for `hvdtrain launch`, and the rest."""
    parser = Parser("submit", None)
    parser.add_argument("--min-nodes", type=positive)
    of_script, others = parser.parse_known_args(flags)
    of_launch, rest = launch.parse(others)
    if of_launch.hosts:
        raise UserError("Slurm chooses the hosts. Leave out --hosts, or give --nodelist before the --.")
    values = {"--min-nodes": of_script.min_nodes, "--launcher": of_launch.launcher}
    values |= {"--ranks": of_launch.ranks, "--mpi": of_launch.mpi}
    return [f"{flag}={value}" for flag, value in values.items() if value], rest


def _check_resume(config: Config, run: RunFolder) -> bool:
    """Says whether the command goes further than the run's last one did."""
    then = read_file(run.config)
    resumed = for_resume(config, _begun(run), tell=lambda text: None)
    goes_further = resumed.epochs > then["epochs"] or (resumed.max_steps or 0) != (then["max_steps"] or 0)
    if goes_further and not run.saved_steps():
        raise none_is_good(run)
    return bool(goes_further)


def _begun(run: RunFolder) -> BegunRun:
    settings = read_file(run.config)
    card = read_weights(run.weights)[1] if run.weights.exists() else None
    model = card.model if card else settings["model"] or ""
    return BegunRun(run.path, settings, model, read_presets(run))


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
