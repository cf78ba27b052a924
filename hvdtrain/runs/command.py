"""What a command asks for: its settings and the user's modules. A run keeps both, so that no later edit reaches it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hvdtrain.components.frozen_modules import Modules
from hvdtrain.config import Config
from hvdtrain.config.loading import FORMAT_VERSION, combine, overridden
from hvdtrain.config.schema import COMPONENTS, SETTINGS, Layer, checked
from hvdtrain.config.values import as_written
from hvdtrain.credentials import hide_credentials, without_credentials
from hvdtrain.errors import UserError
from hvdtrain.files import read_json, write_json

FILE = "command.json"
OF_ONE_ATTEMPT = ("accept_changed_code", "accept_changed_data")


@dataclass(frozen=True)
class Command:
    name: str  # the first part of the name of a new run's folder
    layers: tuple[Layer, ...]  # its config files
    flags: Layer
    modules: Modules = field(default_factory=Modules)
    key: str = ""  # the same whenever it is typed again, whatever its files hold by then
    job: str = ""  # the Slurm job that ran it
    notes: tuple[str, ...] = ()  # for the user, on where all this came from
    of_all_folds: "Command | None" = None  # the command that was typed, if this is one of its folds
    requeued_run: Path | None = None  # the run that this job began with the same words, before a requeue or a restart

    @cached_property
    def config(self) -> Config:
        return combine(self.layers, self.flags.written)

    @property
    def factories(self) -> list[str | None]:
        return [getattr(self.config, kind) for kind in COMPONENTS]

    @property
    def has_credentials(self) -> bool:
        """They are never stored, so a copy would not do what the command does."""
        return any(_is_secret(value) for layer in (*self.layers, self.flags) for value in layer.written.values())

    def paths_with_variables(self) -> dict[str, str]:
        """Of the settings that are in force, as they were typed."""
        layers = (*self.layers, self.flags)
        typed = ((name, text, layer.written[name]) for layer in layers for name, text in layer.unexpanded.items())
        return {name: text for name, text, value in typed if value == getattr(self.config, name)}

    def with_flags(self, later: Layer) -> "Command":
        unexpanded = {name: text for name, text in self.flags.unexpanded.items() if name not in later.written}
        written = overridden(dict(self.flags.written), later.written)
        return replace(self, flags=Layer(written, unexpanded=unexpanded | dict(later.unexpanded)))

    def without_flags(self, *names: str) -> "Command":
        written = {name: value for name, value in self.flags.written.items() if name not in names}
        return replace(self, flags=replace(self.flags, written=written))

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.modules.save(folder)
        stored = {
            "format_version": FORMAT_VERSION,
            "name": self.name,
            "files": [_as_stored(layer) for layer in self.layers],
            "flags": _as_stored(self.flags),
            "key": self.key,
            "job": self.job,
        }
        write_json(folder / FILE, stored)

    @classmethod
    def load(cls, folder: Path) -> "Command":
        """Without its modules, which are code, and need trust."""
        stored = read_json(folder / FILE)
        try:
            if stored["format_version"] > FORMAT_VERSION:
                raise UserError(f"{folder / FILE} was written by a newer hvdtrain. Upgrade to read it.")
            layers = tuple(map(_restored, stored["files"]))
            return cls(stored["name"], layers, _restored(stored["flags"]), key=stored["key"], job=stored["job"])
        except (KeyError, TypeError, ValueError, AttributeError):
            raise UserError(f"{folder / FILE} is missing or damaged. Give the run's first command again.") from None


def is_saved_in(folder: Path) -> bool:
    return os.path.isfile(folder / FILE)


def _as_stored(layer: Layer) -> dict[str, Any]:
    """A variable in a path stays one, since it may have another value on the next node."""
    settings = {name: layer.unexpanded.get(name, as_written(value)) for name, value in layer.written.items()}
    settings.pop("run_dir", None)  # the folder may move
    return {"settings": settings, "recipe": layer.recipe, "is_of_run": layer.is_of_run, "file": as_written(layer.file)}


def _restored(stored: Mapping[str, Any]) -> Layer:
    settings = stored["settings"]
    written = {name: checked(SETTINGS[name], value) for name, value in settings.items()}
    unexpanded = {name: text for name, text in settings.items() if isinstance(written[name], Path) and "$" in text}
    file = checked(SETTINGS["run_dir"], stored["file"])
    return Layer(written, stored["recipe"], stored["is_of_run"], file, unexpanded)


def _is_secret(value: object) -> bool:
    if isinstance(value, Mapping):
        return without_credentials(value) != dict(value)
    return isinstance(value, str) and hide_credentials(value) != value
