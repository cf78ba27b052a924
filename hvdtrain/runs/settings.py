"""The files in which a run keeps its settings: config.yaml, and presets.json."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from hvdtrain.components.factories import GIVEN_IN_PYTHON
from hvdtrain.config import Config
from hvdtrain.config.loading import FORMAT_VERSION, RUN_CONFIG_HEADING, is_written_by_run, read_file
from hvdtrain.config.presets import PRESETS_FILE, Presets
from hvdtrain.config.values import as_written
from hvdtrain.errors import UserError
from hvdtrain.files import before_writing, read_json, write_json, write_text
from hvdtrain.migrations.settings import missing_settings, upgrade_settings
from hvdtrain.runtime.folder.run_folder import FULL_CONFIG, RunFolder

USERS_CONFIG = "config.yaml.orig"
CHOSEN = ("image_size", "micro_batch_size")


def write_config(run: RunFolder, config: Config) -> None:
    path = run.config
    before_writing(path)
    if _names_run_dir(path):  # the same command must read the same file, or it would not come back here
        path = run.path / FULL_CONFIG
    elif path.exists() and not is_written_by_run(path):
        path.replace(run.path / USERS_CONFIG)
    settings = {"format_version": FORMAT_VERSION} | config.as_dict()
    del settings["run_dir"]
    write_text(path, RUN_CONFIG_HEADING + yaml.safe_dump(settings, sort_keys=False, default_flow_style=None))


def write_presets(run: RunFolder, asked: Config, resolved: Config) -> None:
    """What the first attempt has chosen, from the pretrained weights or the hardware, is the run's default."""
    chosen = {name: getattr(resolved, name) for name in CHOSEN if getattr(resolved, name) != getattr(asked, name)}
    write_json(run.path / PRESETS_FILE, {"format_version": FORMAT_VERSION} | asdict(Presets.behind(asked, **chosen)))


def read_settings(run: RunFolder) -> dict[str, Any]:
    """To show. config.yaml keeps the recipe's model even where Python gave another, since a requeue goes by it."""
    shown = {name: as_written(value) for name, value in read_file(run.config).items()}  # without credentials
    if missing := missing_settings(shown):
        raise UserError(f"{run.config} is damaged: it lacks {missing[0]}.")
    if read_json(run.summary).get("model") == GIVEN_IN_PYTHON:
        shown["model"] = GIVEN_IN_PYTHON
    return upgrade_settings(shown)


def _names_run_dir(config: Path) -> bool:
    with suppress(UserError):
        return bool(read_file(config).get("run_dir"))
    return False
