"""A setting takes effect, or is refused. One that lacks something that it needs is idle."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from hvdtrain.config.loading import flag
from hvdtrain.config.needs import Need
from hvdtrain.config.presets import set_in_python
from hvdtrain.config.schema import DEFAULTS, SETTINGS, Config
from hvdtrain.errors import UserError

# These ask for no effect. So does 0, where the default is not None.
OFF: tuple[object, ...] = (None, (), {}, "auto", "default", "nothing")
Judges = Mapping[Need, Callable[[str], object]]  # whether a need is met for the setting of that name


@dataclass(frozen=True)
class Choices:
    """The settings of a new run, and who gave them."""

    config: Config
    objects: Collection[str] = ()  # the settings that objects from Python stand in for

    def refuse_idle(self, judges: Judges) -> None:
        """A need that neither the config nor a judge decides counts as met."""
        for name, need in self._needs():
            if self._is_insisted_on(name, need) and not self._is_met(name, need, judges):
                spelt = flag(name) if self._levels[name] == self._flags_level else f"{name} in the config file"
                raise UserError(f"{spelt} would do nothing in this run, so leave it out. It needs {need.what}.")

    def idle(self, judges: Judges) -> list[str]:
        """After `refuse_idle`, those of recipes, of runs' own configs, and of files that something later overrules."""
        return list(dict.fromkeys(name for name, need in self._needs() if not self._is_met(name, need, judges)))

    def _needs(self) -> Iterator[tuple[str, Need]]:
        for name, level in self._levels.items():
            value = getattr(self.config, name)
            is_only_listed = value == DEFAULTS[name] and level < self._flags_level  # as --dry-run lists every setting
            is_off = value in OFF or (value == 0 and DEFAULTS[name] is not None)
            if not (is_off or is_only_listed):
                yield from ((name, need) for need in SETTINGS[name].metadata["needs"])

    def _is_met(self, name: str, need: Need, judges: Judges) -> bool:
        if need.is_met:
            return bool(need.is_met(self.config))
        return need not in judges or bool(judges[need](name))

    def _is_insisted_on(self, name: str, need: Need) -> bool:
        level = self._levels[name]
        if level == self._flags_level:
            return True
        layer = self.config.origin.layers[level]
        is_overruled = any(self._levels.get(other, -1) > level or other in self.objects for other in need.decided_by)
        return not (layer.recipe or layer.is_of_run or is_overruled)

    @cached_property
    def _levels(self) -> dict[str, int]:
        """For each setting that was given, the number of the last file that has it. The flags come after the files."""
        origin = self.config.origin
        givers = [*(layer.written for layer in origin.layers), {**origin.overrides, **set_in_python(self.config)}]
        return {name: level for level, given in enumerate(givers) for name in given}

    @property
    def _flags_level(self) -> int:
        return len(self.config.origin.layers)
