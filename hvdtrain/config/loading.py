"""Builds a Config from YAML files and the values that override them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from hvdtrain.config import documents, foreign
from hvdtrain.config.options import Options
from hvdtrain.config.schema import COMPONENTS, DATA_PATHS, DEFAULTS, SETTINGS, Config, Layer, Origin, checked
from hvdtrain.config.values import BOOLEANS, expanded
from hvdtrain.credentials import without_credentials
from hvdtrain.errors import UserError, did_you_mean, missing_path
from hvdtrain.files import read_text, shipped_dir

FORMAT_VERSION = 1  # of the settings that a run stores
RUN_CONFIG_HEADING = "# Every setting of this run. Pass it to --config to run it again.\n"
MAX_CONFIG_BYTES = 256 * 1024
MAX_RUN_CONFIG_BYTES = 64 * 2**20  # a script may have given an option a long list, such as a weight for each class
MAX_EXTENDED_FILES = 50
FROM_ENVIRONMENT = ("offline", "interface", "mnist_mirror", "cifar10_mirror")
# By name, since any other file that lies in configs/ is the user's own.
SHIPPED_RECIPES = (
    "cifar10",
    "finetune",
    "mnist",
    "mnist-gossip",
    "resnet50",
    "resnet50-a1",
    "resnet50-a3",
    "resnet50-fast",
    "resnet50-ffcv",
    "resnet50-goyal",
    "resnet50-lars",
    "resnet50-mosaic",
    "resnet50-v2",
)


def load_config(file: str | os.PathLike[str] | None = None, /, **overrides: Any) -> Config:
    """`file` is a path or a shipped config's name. Overrides beat the environment, which beats the file."""
    return load([] if file is None else [find(file)], parse_keywords(overrides))


def parse_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return dict(parse(name, value, name) for name, value in keywords.items())


def load(files: Sequence[Path], overrides: Mapping[str, Any]) -> Config:
    """Later files win."""
    return combine(layers_of(files), overrides)


def layers_of(files: Sequence[Path]) -> list[Layer]:
    """Those files and all that they extend, in the order in which they apply."""
    lineages = [_lineage(file) for file in files]
    _refuse_two_recipes(lineages)
    applied: list[_File] = []
    for *bases, named in lineages:
        applied += [base for base in bases if base not in applied]  # again, it would undo the files between
        applied.append(named)
    return [file.layer for file in applied]


def with_bases(files: Sequence[Path]) -> list[Path]:
    """Those config files, and all that they extend."""
    return [each.path for file in files for each in _lineage(file)]


@dataclass(frozen=True)
class _File:
    path: Path  # with its links resolved
    name: str = field(compare=False)
    layer: Layer = field(compare=False)


def _refuse_two_recipes(lineages: list[list[_File]]) -> None:
    """A recipe is whole: merged with another, it would inherit whatever it leaves at the default."""
    recipes = []
    for lineage in lineages:
        recipe = next((file.path for file in lineage if file.name in SHIPPED_RECIPES), None)
        if recipe and recipe not in recipes:
            recipes.append(recipe)
    if len(recipes) > 1:
        raise UserError(f"The config files bring two whole recipes, {recipes[0]} and {recipes[1]}. Name only one.")


def _lineage(path: Path) -> list[_File]:
    """All that it extends, from the furthest, and then itself."""
    files: list[_File] = []
    while True:
        layer, base = _read(path)
        is_shipped = path.stem in SHIPPED_RECIPES and path.resolve() in map(Path.resolve, shipped_configs())
        file = _File(path.resolve(), path.stem, replace(layer, recipe=path.stem if is_shipped else ""))
        if file in files:
            circle = " extends ".join(str(each.path) for each in [*files[files.index(file) :], file])
            raise UserError(f"{circle}, which is a circle. Remove one; for a shipped recipe, leave off the .yaml.")
        files.append(file)
        if base is None:
            return files[::-1]
        if len(files) > MAX_EXTENDED_FILES:
            raise UserError(f"{files[0].path} extends a chain of over {MAX_EXTENDED_FILES} files. Merge some of them.")
        path = find(expanded(base), extended_by=path)


def combine(layers: Sequence[Layer], overrides: Mapping[str, Any]) -> Config:
    written = merged(layer.written for layer in layers)
    return Config(**resolve(DEFAULTS, written, overrides), loaded_from=Origin(written, overrides, tuple(layers)))


def merged(files: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for written in files:
        if "lr" in written and "global_batch_size" in written:  # a learning rate is meant for the batch beside it
            values["reference_batch_size"] = written["global_batch_size"]
        values = overridden(values, written)
    return values


def resolve(defaults: Mapping[str, Any], written: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    base = {**defaults, **written}
    values: dict[str, Any] = base | _from_environment()
    if "global_batch_size" in written:
        values["reference_batch_size"] = base["reference_batch_size"] or base["global_batch_size"]
    for name, setting in SETTINGS.items():
        leader = setting.metadata["follows"]
        if leader in overrides and base[name]:
            values[name] = scaled(base[name], _first(overrides[leader]) / _first(base[leader]))
    # Options in a file that names no component are for whichever one a flag names.
    unnamed = {
        component: overrides[component]
        for component in COMPONENTS
        if component in overrides and component not in written
    }
    return overridden(values | unnamed, overrides)


def overridden(values: dict[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Options add to the earlier ones, unless those were meant for another component."""
    result = _without_replaced_data(values, later) | dict(later)
    if {"ema_decay", "ema_half_life"} & set(later) and "ema_max_lag" not in later and "ema_max_lag" in values:
        result["ema_max_lag"] = None  # a recipe's limit must not overrule a decay that the user has chosen
    for component in COMPONENTS:
        if (name := f"{component}_options") in values:
            is_another = values.get(component) is not None and result[component] != values[component]
            result[name] = Options(({} if is_another else values[name]) | later.get(name, {}))
    return result


def _without_replaced_data(values: dict[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """A flag or a later file that says where the data is replaces the whole earlier answer."""
    replaced = []
    if {"data_dir", "train_dir"} & set(later):
        replaced += [*DATA_PATHS, "synthetic"]
    if later.get("val_dir"):
        replaced += ["val_holdout", "folds", "fold", "val_labels", "synthetic"]
    return values | {name: DEFAULTS[name] for name in replaced if name in values}


def _first(value: Any) -> float:
    """What follows a height and a width follows the height."""
    return value[0] if isinstance(value, tuple) else value


def scaled(value: Any, factor: float) -> Any:
    if isinstance(value, tuple):
        return tuple(item * factor for item in value)
    return max(1, round(value * factor)) if isinstance(value, int) else value * factor


def parse(key: str, typed: Any, spelt: str) -> tuple[str, Any]:
    """A setting's name and value from what was typed. `spelt` is how an error refers to it."""
    name = key.strip().lstrip("-").lower().replace("-", "_").replace(" ", "_")
    name = foreign.RENAMED.get(name, name)
    foreign.refuse_if_replaced(name, typed, f"{spelt} {typed}" if name == "sync" else spelt)
    if name not in SETTINGS:
        if key.startswith("-"):
            known = ["--config", *(flag(name) for name in SETTINGS)]
            known += [flag(f"no_{name}") for name, setting in SETTINGS.items() if setting.type is bool]
        else:
            known = [*SETTINGS, *(["extends"] if name != "extends" else [])]
        hint = did_you_mean(key, known)
        raise UserError(f"{spelt} is not a setting.{hint or ' `hvdtrain train --help` lists them.'}")
    try:
        return name, checked(SETTINGS[name], typed)
    except ValueError as error:
        raise UserError(f"{spelt} {error}") from None


def refuse_credentials(config: Config) -> None:
    """A run could not be repeated or evaluated from its files if it had an option that they must not hold."""
    for component in COMPONENTS:
        options = getattr(config, f"{component}_options")
        stored = without_credentials(options)
        if names := [name for name in options if name not in stored or stored[name] != options[name]]:
            raise UserError(
                f"The option {names[0]} of --{component}-options looks like a token or a password, and a run stores "
                "its options in files that people share. Leave it out, and read it from an environment variable in "
                "your code; the Hugging Face Hub reads HF_TOKEN by itself. "
                "If it is not a secret, give the option another name."
            )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def shipped_configs() -> list[Path]:
    return sorted(shipped_dir("configs").glob("*.yaml"))


def find(file: str | os.PathLike[str], extended_by: Path | None = None) -> Path:
    typed = Path(os.path.expanduser(file))
    path = extended_by.parent / typed if extended_by else typed
    if (path / "config.yaml").is_file():
        return path / "config.yaml"
    if path.exists() and not path.is_dir():
        return path
    if typed.parent not in (Path(), Path("configs")):
        raise missing_path(f"{extended_by}: its base" if extended_by else "--config", path)
    shipped = {config.name: config for config in shipped_configs()}
    name = path.name.removesuffix(".yaml").removesuffix(".yml") + ".yaml"
    if name not in shipped:
        hint = did_you_mean(name, [*shipped, *(nearby.name for nearby in path.parent.glob("*.y*ml"))])
        wanted = f"{path} for {extended_by} to extend" if extended_by else path
        raise UserError(f"There is no config {wanted}.{hint} Shipped configs: {', '.join(shipped)}.")
    return shipped[name]


def is_written_by_run(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():  # a pipe can be read only once
            with path.open("rb") as file:
                return file.read(len(RUN_CONFIG_HEADING)) == RUN_CONFIG_HEADING.encode()
    return False


def read_file(path: Path) -> dict[str, Any]:
    return dict(_read(path)[0].written)


def _read(path: Path) -> tuple[Layer, str | None]:
    """Its own settings, and what it extends.

    Scalars stay text until their setting converts them, so YAML's guesses (1e-4 as a string) play no part.
    """
    is_of_run = is_written_by_run(path)
    max_bytes = MAX_RUN_CONFIG_BYTES if is_of_run else MAX_CONFIG_BYTES
    try:
        document = documents.compose(read_text(path, max_bytes))
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "context_mark", None) or getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", "not YAML")
        raise UserError(f"{where}: {problem}. Write one unindented `key: value` a line.") from None
    if not isinstance(document, yaml.MappingNode):
        raise UserError(f"{path} holds no settings. Write one `key: value` a line, with a space after the colon.")
    values: dict[str, Any] = {}
    unexpanded: dict[str, str] = {}
    base = None
    for key, node in document.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        typed = _typed(key, node, where)
        if key.value == "format_version":
            if typed != str(FORMAT_VERSION):
                raise UserError(f"{where}: format {typed!s:.20} is that of a newer hvdtrain. Upgrade to read it.")
            continue
        if key.value.lower() == "extends":
            if base or not isinstance(node, yaml.ScalarNode) or not (base := node.value.strip()):
                raise UserError(f"{where}: a file extends one recipe or file. To merge more, repeat --config.")
            continue
        name, value = parse(key.value, typed, f"{where}: {key.value}")
        if values.setdefault(name, value) != value:
            raise UserError(f"{where}: {name} is set twice, to different values. Remove one.")
        if isinstance(value, Path) and "$" in typed:
            unexpanded[name] = typed
    return Layer(values, is_of_run=is_of_run, file=path.absolute(), unexpanded=unexpanded), base


def _typed(key: yaml.Node, node: yaml.Node, where: str) -> Any:
    if isinstance(node, yaml.MappingNode) and isinstance(key, yaml.ScalarNode) and key.value.endswith("options"):
        return node
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in [key, *items]):
        raise UserError(f"{where}: settings are not nested. Write one unindented `key: value` a line.")
    return [item.value for item in items] if isinstance(node, yaml.SequenceNode) else node.value


def _from_environment() -> dict[str, Any]:
    variables = {name: f"HVDTRAIN_{name.upper()}" for name in FROM_ENVIRONMENT}
    typed = {name: os.environ[variable] for name, variable in variables.items() if os.environ.get(variable)}
    if BOOLEANS.get(typed.get("offline", "").lower()) is False:
        del typed["offline"]  # the variable can only add the restriction
    return dict(parse(name, value, variables[name]) for name, value in typed.items())
