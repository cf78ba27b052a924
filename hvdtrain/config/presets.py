"""What a release chooses for the user: the defaults and the shipped recipes. A run keeps those that it began with."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdtrain.config.loading import merged, resolve
from hvdtrain.config.schema import DEFAULTS, SETTINGS, Config, checked
from hvdtrain.files import read_json

FIRST_RELEASE = Path(__file__).with_name("first_presets.json")  # its runs did not record theirs


@dataclass(frozen=True)
class Presets:
    defaults: Mapping[str, Any]
    recipes: Mapping[str, Mapping[str, Any]]
    merges_files: bool = True  # the first release read only the last --config

    @classmethod
    def behind(cls, config: Config, **defaults: Any) -> "Presets":
        """`defaults` are those that the run has in place of the release's."""
        recipes = {layer.recipe: layer.written for layer in config.origin.layers if layer.recipe}
        return cls(DEFAULTS | defaults, recipes)

    @classmethod
    def read(cls, path: Path) -> "Presets":
        stored = read_json(path) or read_json(FIRST_RELEASE)
        recipes = {name: _typed(settings) for name, settings in stored["recipes"].items()}
        return cls(stored_settings(stored["defaults"]), recipes, stored.get("merges_files", False))

    def replay(self, config: Config) -> dict[str, Any]:
        """The settings that the command behind `config` gives with these presets."""
        origin = config.origin
        loaded = resolve(DEFAULTS, origin.written, origin.overrides)
        set_in_python = {name: getattr(config, name) for name in SETTINGS if getattr(config, name) != loaded[name]}
        layers = origin.layers if self.merges_files else origin.layers[-1:]
        written = merged(self.recipes.get(layer.recipe, layer.written) for layer in layers)
        return resolve(self.defaults, written, origin.overrides) | set_in_python


def stored_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting of today, from what any release stored."""
    return {name: setting.metadata["before"] for name, setting in SETTINGS.items()} | _typed(stored)


def _typed(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {name: checked(SETTINGS[name], value) for name, value in stored.items() if name in SETTINGS}
