"""What a release chooses for the user: the defaults and the shipped recipes. A run keeps those that it began with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hvdtrain.config.loading import merged, resolve
from hvdtrain.config.schema import DEFAULTS, SETTINGS, Config, Layer

PRESETS_FILE = "presets.json"


@dataclass(frozen=True)
class Presets:
    defaults: Mapping[str, Any]
    recipes: Mapping[str, Mapping[str, Any]]

    @classmethod
    def behind(cls, config: Config, **defaults: Any) -> "Presets":
        """`defaults` are those that the run has in place of the release's."""
        recipes = {layer.recipe: layer.written for layer in config.origin.layers if layer.recipe}
        return cls(DEFAULTS | defaults, recipes)

    def replay(self, config: Config) -> dict[str, Any]:
        """The settings that the command behind `config` gives with these presets."""
        origin = config.origin
        return resolve(self.defaults, self.merge(origin.layers), origin.overrides) | set_in_python(config)

    def merge(self, layers: Sequence[Layer]) -> dict[str, Any]:
        return merged(self.recipes.get(layer.recipe, layer.written) for layer in layers)


def set_in_python(config: Config) -> dict[str, Any]:
    """By `Config(...)` or `dataclasses.replace`, and not by a file or a flag."""
    loaded = resolve(DEFAULTS, config.origin.written, config.origin.overrides)
    return {name: getattr(config, name) for name in SETTINGS if getattr(config, name) != loaded[name]}
