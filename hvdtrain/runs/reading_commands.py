"""From the words of `hvdtrain train` to a Command. The settings come from the first of these that applies:

1. what `hvdtrain submit` has frozen, if --config names that;
2. what an earlier attempt of the same job ran, after a restart or a requeue;
3. the files that --config names, and the flags;
4. the run that --run-dir or --from names.

Every rank reads its command before they connect, so nothing here imports torch.
"""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hvdtrain import shared_files
from hvdtrain.components.frozen_modules import Modules
from hvdtrain.config.flags import names_a_model, parse_flags
from hvdtrain.config.loading import find, layers_of, parse, read_file, shipped_configs
from hvdtrain.config.schema import COMPONENTS, RECIPE, Layer
from hvdtrain.config.values import as_written
from hvdtrain.errors import UserError, missing_path, unwritable_run_dir
from hvdtrain.migrations.settings import completed_layer, upgrade_settings
from hvdtrain.models import trust
from hvdtrain.runs import command as commands
from hvdtrain.runs import folds, slurm_jobs
from hvdtrain.runs.command import OF_ONE_ATTEMPT, Command
from hvdtrain.runs.naming import runs_of_this_job
from hvdtrain.runtime.folder.lease import read_lease
from hvdtrain.runtime.folder.restarts import RUN_VARIABLE
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.supervision.batch_script import Note
from hvdtrain.runtime.text import shell_word

# A branch has a folder and an end of its own, and takes the micro-batches of its checkpoint.
NOT_INHERITED = ("run_dir", "from_run", "max_steps", "micro_batch_size", *OF_ONE_ATTEMPT)


def read_command(arguments: Sequence[str]) -> Command:
    """Where the modules are frozen ones, imports give those from now on."""
    names, flags = parse_flags(arguments)
    key = _key(names, flags)
    requeued = _begun_by_this_job(key, flags)
    if names and Path(names[-1]).name == commands.FILE:
        command = _submitted(Path(names[-1]).absolute().parent, flags)
    elif requeued:
        command = _as_first_started(requeued, flags)
    elif names:
        files = [find(name) for name in names]
        command = Command(files[-1].stem, (*map(completed_layer, layers_of(files)), *_length_of_branch(flags)), flags)
    else:
        command = _without_files(flags)
    modules = command.modules.with_those_of(command.factories)
    job = os.environ.get("SLURM_JOB_ID", "")
    return replace(command, modules=modules, key=key, job=job, requeued_run=requeued.path if requeued else None)


def freeze(run: RunFolder, command: Command) -> None:
    """For the later attempts of this job, and for whoever names the run."""
    modules = command.modules.with_those_of(command.factories)  # importing them may have extended sys.path
    stored = replace(command.without_flags(*OF_ONE_ATTEMPT), modules=modules)
    if command.has_credentials:
        stored = replace(stored, key="")  # so a later attempt reads them where the first did
    try:
        stored.save(run.frozen)
        if folds.numbers(command.config):
            folds.allow_components(run, command)
    except OSError as error:
        raise unwritable_run_dir(run.frozen, error) from None
    trust.allow_copies(modules)
    Note.RUN_OF_COMMAND.leave(run.path, suffix=command.key)
    if command.of_all_folds:  # only now, so that a command that is refused does not replace the folder's
        freeze(RunFolder(run.path.parent), command.of_all_folds)


def parent_of(source: Path) -> RunFolder:
    """The run that --from names, or names a checkpoint of."""
    if not source.exists():
        raise missing_path("--from", source)
    run = RunFolder.holding(source)
    if not run or not (source.is_dir() or source.parent == run.checkpoints):
        raise UserError(
            f"--from {source} is neither a run folder nor a file in a run's checkpoints/. "
            "To start from weights alone, use --pretrained."
        )
    return run


def _key(names: list[str], flags: Layer) -> str:
    """Without paths and hardware, which a script may choose anew for each attempt."""
    identifying = {name: as_written(value) for name, value in flags.written.items() if name in (*RECIPE, "from_run")}
    return hashlib.sha256(os.fsencode(repr((names, identifying)))).hexdigest()[:16]


def _submitted(folder: Path, flags: Layer) -> Command:
    """The user has named this file, and so trusts it."""
    return _with_frozen_modules(Command.load(folder).with_flags(flags), folder, Modules.load(folder))


def _begun_by_this_job(key: str, flags: Layer) -> RunFolder | None:
    """Of several, the first: a script runs its commands in the same order in every attempt."""
    job = os.environ.get("SLURM_JOB_ID", "")
    restarted = os.environ.get(RUN_VARIABLE)
    if not restarted and not _requeues():
        return None
    if given := flags.written.get("run_dir") or restarted:
        runs = [RunFolder(Path(given))]
        if given == restarted and (around := folds.folder_of(Path(given))) != Path(given):
            runs.append(RunFolder(around))
    else:
        noted = Note.RUN_OF_COMMAND.read(key)
        runs = [*runs_of_this_job(), *([RunFolder(Path(noted))] if noted else [])]
    candidates = []
    for run in runs:
        if not shared_files.exists(run.frozen / commands.FILE):
            continue
        stored = Command.load(run.frozen)
        trained = [run, *folds.runs_in(run.path)]
        is_restarted = any(str(each.path) == restarted for each in trained)
        is_due = is_restarted or (stored.job == job and all(map(_was_last_run_before_requeue, trained)))
        if stored.key == key and is_due:
            other_flags = sum(stored.flags.written.get(name) != value for name, value in flags.written.items())
            candidates.append((other_flags, read_lease(run.attempt(1)).get("renewed", 0), run.path))
    return RunFolder(min(candidates)[-1]) if candidates else None


def _requeues() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT") or 0)


def _was_last_run_before_requeue(run: RunFolder) -> bool:
    owner = read_lease(run.latest_attempt()).get("slurm", "")
    return not owner.startswith(f"{os.environ.get('SLURM_JOB_ID')}.{_requeues()}.")


def _as_first_started(run: RunFolder, flags: Layer) -> Command:
    command = Command.load(run.frozen).with_flags(flags).with_flags(Layer({"run_dir": run.path}))
    edited = [layer.file for layer in command.layers if layer.file and _is_edited(layer)]
    command = replace(command, notes=tuple(map(_note_on_edit, edited)))
    return _with_frozen_modules(command, run.frozen, Modules.load(run.frozen))


def _is_edited(layer: Layer) -> bool:
    if layer.is_of_run or layer.recipe:
        return False
    with suppress(UserError):
        if layer.file and layer.file.is_file():
            today = read_file(layer.file)
            today.pop("run_dir", None)
            return today != layer.written
    return True


def _with_frozen_modules(command: Command, folder: Path, modules: Modules) -> Command:
    if modules.by_name:
        modules.use(folder)
    return replace(command, modules=modules, notes=(*command.notes, *map(_note_on_edit, modules.edited())))


def _note_on_edit(file: Path) -> str:
    return f"{file} has changed or gone. This run goes on with its own copy."


def _without_files(flags: Layer) -> Command:
    run_dir = flags.written.get("run_dir")
    source = flags.written.get("from_run")
    if names_a_model(flags.written) and not source:
        return Command("run", (), flags)
    run = RunFolder(run_dir) if run_dir else None
    begins_branch = source and not (run and (run.saved_steps() or run.weights.exists()))
    if run and not begins_branch and (command := _of_run(run, flags)):
        return command
    if source:
        return _of_branch(parent_of(source), flags)
    recipes = ", ".join(path.name for path in shipped_configs())
    no_run = f"{run_dir} holds no run to resume. " if run_dir else ""
    raise UserError(f"{no_run}Choose a recipe with --config: a YAML file, or one of {recipes}.")


def _of_run(run: RunFolder, flags: Layer) -> Command | None:
    """Its latest command; or else its config.yaml, which is all that a run from Python has."""
    if folders := list(filter(commands.is_saved_in, (run.frozen, run.submitted))):
        was_refused = any(record.refusal for record in slurm_jobs.records_of(run)[-1:])
        folder = folders[0] if was_refused else max(folders, key=lambda each: (each / commands.FILE).stat().st_mtime)
        return _trusted(Command.load(folder).with_flags(flags), run, folder, flags)
    if not os.path.isfile(run.config):
        return None
    settings = Layer(upgrade_settings(read_file(run.config)), is_of_run=True)
    return _trusted(Command("run", (settings,), flags), run, run.frozen, flags)


def _of_branch(parent: RunFolder, flags: Layer) -> Command:
    settings = upgrade_settings(read_file(parent.config))
    inherited = {name: value for name, value in settings.items() if name not in NOT_INHERITED}
    variable_paths = Command.load(parent.frozen).paths_with_variables() if commands.is_saved_in(parent.frozen) else {}
    inherited |= {name: parse(name, text, name)[1] for name, text in variable_paths.items() if name in inherited}
    layer = Layer(inherited, is_of_run=True, unexpanded=variable_paths)
    return _trusted(Command("branch", (layer, *_length_of_branch(flags)), flags), parent, parent.frozen, flags)


def _length_of_branch(flags: Layer) -> list[Layer]:
    """In a layer, its --epochs do not scale the warm-up, as the flag of a new run does."""
    if not (flags.written.get("from_run") and "epochs" in flags.written):
        return []
    return [Layer({"epochs": flags.written["epochs"], "schedule_epochs": None}, is_of_run=True)]


def _trusted(command: Command, run: RunFolder, folder: Path, flags: Layer) -> Command:
    """The user has named only the run, which somebody may have sent."""
    modules = Modules.load(folder)
    if not flags.written.get("accept_changed_code") and trust.may_import(modules):
        command = _with_frozen_modules(command, folder, modules)
    file = run.config if os.path.isfile(run.config) else folder / commands.FILE
    for kind, name in zip(COMPONENTS, command.factories, strict=True):
        if name and kind not in flags.written:
            trust.check_factory(name, kind, run.path, run, f"--config {shell_word(file)}")
    return command
