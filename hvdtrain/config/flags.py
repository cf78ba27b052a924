"""The settings as command-line flags, and their help."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import Field
from itertools import groupby
from pathlib import Path
from typing import Any

from hvdtrain.config import foreign
from hvdtrain.config.loading import find, flag, parse, shipped_configs
from hvdtrain.config.options import Options
from hvdtrain.config.schema import SETTINGS, Layer
from hvdtrain.config.values import BOOLEANS, Bytes, ComponentName, Shape, alternatives, choices
from hvdtrain.errors import UserError
from hvdtrain.runtime.text import shell_word

EXPANDED_ON_THE_NODE = "stage_dir"  # only the node knows its own scratch folder
EMPTY_VARIABLE = "If you gave it a shell variable, that variable is empty."
PLACEHOLDERS: dict[Any, str] = {
    int: "N",
    float: "X",
    str: "TEXT",
    Path: "PATH",
    Bytes: "SIZE",
    tuple[float, ...]: "X,Y",
    ComponentName: "NAME",
    Options: "KEY=VALUE ...",
    Shape: "H,W",
}
GROUP_TITLES = {
    "data": "Data",
    "model": "Model",
    "images": "Images and augmentation",
    "recipe": "Optimisation",
    "hardware": "Hardware and speed",
    "run": "Run folder, checkpoints and logs",
}
COMMON_SETTINGS = (
    "data_dir",
    "task",
    "model",
    "pretrained",
    "image_size",
    "epochs",
    "lr",
    "global_batch_size",
    "batch_size",
    "run_dir",
    "dry_run",
)
HELP_WIDTH = 100
HELP_INDENT = 30


def names_a_model(overrides: Mapping[str, Any]) -> bool:
    """Such flags describe a whole run, without a file."""
    return "model" in overrides or "pretrained" in overrides


def read_flags(arguments: Sequence[str]) -> tuple[list[Path], dict[str, Any]]:
    """The files that --config names, and the settings that the other flags give."""
    names, flags = parse_flags(arguments)
    return [find(name) for name in names], dict(flags.written)


def parse_flags(arguments: Sequence[str]) -> tuple[list[str], Layer]:
    """The same, without looking for any file."""
    unexpanded: dict[str, str] = {}
    overrides: dict[str, Any] = {}
    files = []
    words = list(arguments)
    while words:
        word = words.pop(0)
        # A pasted command may have lost its two hyphens to a dash.
        spelt, has_value, value = re.sub("^[\u2013\u2014]", "--", word).partition("=")
        if not spelt.startswith("--"):
            hint = "--name value, with quotes around spaces"
            if word.endswith((".yaml", ".yml")):
                hint = f"--config {shell_word(word)}"
            if word.endswith(".py"):
                hint = f"`hvdtrain launch {shell_word(word)}`, or give it to sbatch after slurm/train.sh"
            if spelt in foreign.SHORT_FLAGS:
                hint = foreign.SHORT_FLAGS[spelt]
            raise UserError(f"Unexpected argument {word!r}. Write {hint}.")
        name = spelt[2:].replace("-", "_")
        if name in foreign.SWITCHES:
            overrides.update([foreign.SWITCHES[name]])
            continue
        if name not in SETTINGS and _is_switch(name.removeprefix("no_")) and not has_value:
            overrides[name.removeprefix("no_")] = False
            continue
        if not has_value:
            value = _take_value(name, words)
        if not value and name in (*SETTINGS, *foreign.RENAMED, "config"):
            advice = foreign.SWITCHES_ELSEWHERE.get(name, EMPTY_VARIABLE)
            raise UserError(f"{spelt} needs a value. {advice}")
        if name == "config":
            files.append(value)
        elif name in SETTINGS and SETTINGS[name].type is Options:
            for pair in [value, *_take_pairs(words)]:
                _, option = parse(spelt, pair, spelt)
                overrides[name] = Options(overrides.get(name, {}) | option)
        elif name != "local_rank":  # torch.distributed.launch adds it, and sets LOCAL_RANK too
            overrides.update([parse(spelt, _as_given(name, value), spelt)])
            if name == EXPANDED_ON_THE_NODE:
                unexpanded = {name: value} if "$" in value else {}
    return files, Layer(overrides, unexpanded=unexpanded)


def _take_value(name: str, words: list[str]) -> str:
    """The word after a flag, if that is its value. A switch without one is true."""
    if _is_switch(name):
        has_value = words and words[0].lower() in BOOLEANS
        return words.pop(0) if has_value else "true"
    has_value = words and not words[0].startswith("--")
    return words.pop(0) if has_value else ""


def _take_pairs(words: list[str]) -> Iterator[str]:
    while words and re.match(r"\w[\w-]*=", words[0]):
        yield words.pop(0)


def _as_given(name: str, value: str) -> str:
    """The shell has had its turn at variables."""
    name = foreign.RENAMED.get(name, name)
    is_path = name in SETTINGS and Path in alternatives(SETTINGS[name].type)
    return value.replace("$", "$$") if is_path and name != EXPANDED_ON_THE_NODE else value


def _is_switch(name: str) -> bool:
    return name in SETTINGS and SETTINGS[name].type is bool


def common_help() -> str:
    entries = [_setting_entry(SETTINGS[name]) for name in COMMON_SETTINGS]
    config = _entry("--config FILE", "The recipe: a shipped one, such as mnist, finetune or resnet50, or a YAML file.")
    return "\n".join(["The flags that most runs need (a recipe sets its own defaults):", config, *entries])


def settings_help() -> str:
    shipped = ", ".join(path.stem for path in shipped_configs())
    meaning = (
        "A YAML file of settings, with keys such as global_batch_size. If you give several files, the later ones win, "
        f"and flags win over all files. The shipped configs are: {shipped}."
    )
    lines = ["All flags, by group:", _entry("--config FILE", meaning)]
    for title, settings in settings_by_group().items():
        lines.append(f"\n{title}:")
        lines.extend(map(_setting_entry, settings))
    return "\n".join(lines)


def settings_by_group() -> dict[str, list[Field[Any]]]:
    groups = groupby(SETTINGS.values(), lambda setting: setting.metadata["group"])
    return {GROUP_TITLES[group]: list(settings) for group, settings in groups}


def shown_flag(setting: Field[Any]) -> str:
    spelt = flag(setting.name)
    return f"--[no-]{spelt[2:]}" if setting.type is bool else spelt


def shown_values(setting: Field[Any]) -> list[str]:
    placeholders = [PLACEHOLDERS[kind] for kind in alternatives(setting.type) if kind in PLACEHOLDERS]
    return placeholders + choices(setting.type)


def shown_default(setting: Field[Any]) -> str:
    """It is empty for a setting that is unset by default."""
    return "" if setting.default in (None, (), {}) else str(setting.default).lower()


def _setting_entry(setting: Field[Any]) -> str:
    usage = f"{shown_flag(setting)} {'|'.join(shown_values(setting))}"
    text = setting.metadata["help"]
    if default := shown_default(setting):
        text += f" [default: {default}]"
    return _entry(usage.rstrip(), text)


def _entry(usage: str, text: str) -> str:
    indent = " " * HELP_INDENT
    # A flag that is broken at a hyphen cannot be searched for or copied.
    body = textwrap.fill(text, HELP_WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
    heading = f"  {usage}  "
    if len(heading) > HELP_INDENT:
        return f"{heading.rstrip()}\n{body}"
    return heading.ljust(HELP_INDENT) + body.lstrip()
