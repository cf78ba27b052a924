"""Refuses a run folder in which a new run would overwrite or delete another program's files."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hvdtrain.config import Config
from hvdtrain.config.loading import read_file
from hvdtrain.config.presets import PRESETS_FILE
from hvdtrain.config.schema import Layer
from hvdtrain.errors import UserError
from hvdtrain.files import PARTIAL_SUFFIX, read_json
from hvdtrain.migrations.settings import completed_settings
from hvdtrain.models import seen_images
from hvdtrain.runs import command, folds
from hvdtrain.runs.settings import USERS_CONFIG
from hvdtrain.runtime.folder.run_folder import FULL_CONFIG, RunFolder
from hvdtrain.runtime.state import checkpoints
from hvdtrain.runtime.text import shell_word

SLURM_LOG = re.compile(r"slurm.*|.*\.(out|err)")
OUR_PARTIAL_FILE = re.compile(rf".*\.[0-9a-f]{{8}}{re.escape(PARTIAL_SUFFIX)}")
NAMED_FILES = 5


def refuse_foreign_files(run: RunFolder, config: Config) -> None:
    if config.fold and folds.runs_in(run.path):
        own = run.path / f"{folds.PREFIX}{config.fold}"
        raise UserError(f"{run.path} holds a run for each fold. For this one alone, pass --run-dir {shell_word(own)}")
    # In this order, since a job that starts at the same moment claims the folder before it writes such a file.
    names = sorted(str(path.relative_to(run.path)) for path in _files_at_risk(run, config))
    if names and not _is_ours(run):
        more = f" and {len(names) - NAMED_FILES:,} more" if len(names) > NAMED_FILES else ""
        raise UserError(
            f"{run.path} is not a run of hvdtrain, but it holds {', '.join(names[:NAMED_FILES])}{more}, where a run "
            "writes its own files. Choose another --run-dir, or move those files."
        )


def own_files(run: RunFolder) -> list[Path]:
    """Those that a run writes beside its config.yaml."""
    files = [run.summary, run.metrics, run.weights, run.best_weights]
    return files + [run.path / name for name in (FULL_CONFIG, USERS_CONFIG, PRESETS_FILE, seen_images.FILE)]


def _files_at_risk(run: RunFolder, config: Config) -> list[Path]:
    files = own_files(run)
    if not _is_read_by_command(run.path / "config.yaml", config):
        files.append(run.path / "config.yaml")
    for folder in (run.checkpoints, run.tensorboard, run.logs, run.frozen, run.submitted, run.path / "profile"):
        files += [path for path in folder.glob("[!.]*") if not SLURM_LOG.fullmatch(path.name)]
    for folder in (run.path, run.checkpoints):
        files += [path for path in folder.glob(f".*{PARTIAL_SUFFIX}") if not OUR_PARTIAL_FILE.fullmatch(path.name)]
    return [path for path in files if os.path.lexists(path)]


def _is_read_by_command(file: Path, config: Config) -> bool:
    """The user's own config may lie in the run folder, and is kept."""
    with suppress(UserError):
        return file.is_file() and _is_among(read_file(file), config.origin.layers)
    return False


def _is_among(settings: dict[str, Any], layers: Iterable[Layer]) -> bool:
    return any(layer.written in (settings, completed_settings(settings)) for layer in layers)


def _is_ours(run: RunFolder) -> bool:
    """A run's first write is its attempt's folder. One that was copied without its logs still has the others."""
    if run.latest_attempt().folder.is_dir() or {"defaults", "recipes"} <= set(read_json(run.path / PRESETS_FILE)):
        return True
    if {"files", "flags"} <= set(read_json(run.submitted / command.FILE)):
        return True
    return any(map(checkpoints.is_intact, checkpoints.oldest_first(run)))
