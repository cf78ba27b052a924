"""Finds an unfinished run that a new one would repeat."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from hvdtrain.config import Config
from hvdtrain.config.loading import read_file
from hvdtrain.config.schema import DATA_PATHS, DATA_READING, RECIPE
from hvdtrain.config.values import as_written
from hvdtrain.errors import UserError
from hvdtrain.files import read_json
from hvdtrain.migrations.settings import upgrade_settings
from hvdtrain.runs import command as commands
from hvdtrain.runs.command import Command
from hvdtrain.runs.standing import DAMAGE, is_complete
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.options import runs_folder
from hvdtrain.runtime.text import shell_word

IDENTIFYING_SETTINGS = (*RECIPE, *DATA_PATHS, *DATA_READING, "dataset", "synthetic", "from_run")
MOST_FOLDERS = 2000  # beside a run, so that a huge folder does not delay its start


def note_on_twin(run: RunFolder, config: Config) -> str:
    """It looks beside the run and in runs/. Empty where there is none."""
    own = [as_written(getattr(config, name)) for name in IDENTIFYING_SETTINGS]
    for other in _unfinished_in({run.path.parent, runs_folder()}):
        with suppress(UserError, *DAMAGE):
            if other.path.resolve() != run.path.resolve() and _identifying_settings(other) == own:
                folder = shell_word(other.path)
                return (
                    f"NOTE: {other.path} has the same settings and data, and has not finished. This is a new run. "
                    f"To see that one: hvdtrain status {folder}. To go on with it instead, pass --run-dir {folder}"
                )
    return ""


def _unfinished_in(folders: set[Path]) -> Iterator[RunFolder]:
    for folder in sorted(folders):
        for path in sorted(islice(folder.glob("[!.]*"), MOST_FOLDERS), reverse=True):
            if not is_complete(read_json(RunFolder(path).summary)):
                yield RunFolder(path)


def _identifying_settings(run: RunFolder) -> list[object]:
    """As they were asked for, where the run has kept that."""
    for folder in (run.frozen, run.submitted):
        if commands.is_saved_in(folder) and (folder == run.submitted or run.config.exists()):
            config = Command.load(folder).config
            return [as_written(getattr(config, name)) for name in IDENTIFYING_SETTINGS]
    if not run.saved_steps():
        return []
    settings = upgrade_settings(read_file(run.config))
    return [as_written(settings[name]) for name in IDENTIFYING_SETTINGS]
