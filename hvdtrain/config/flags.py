"""The settings as command-line flags, and their help."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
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
PLACEHOLDERS = {int: "N", float: "X", str: "TEXT", Path: "PATH", Bytes: "SIZE", tuple[float, ...]: "X,Y"}
PLACEHOLDERS |= {ComponentName: "NAME", Options: "KEY=VALUE ...", Shape: "H,W"}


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
            raise UserError(f"{spelt} needs a value. If a shell variable was to give it, that variable is empty.")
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


def settings_help() -> str:
    shipped = ", ".join(path.name for path in shipped_configs())
    meaning = f"a YAML file of the settings below, or one of: {shipped}. Later files win, and flags win over all."
    lines = [_help_line("--config FILE", meaning)]
    for group, settings in groupby(SETTINGS.values(), lambda setting: setting.metadata["group"]):
        lines.append(f"\n{group}:")
        for setting in settings:
            words = [PLACEHOLDERS[kind] for kind in alternatives(setting.type) if kind in PLACEHOLDERS]
            usage = f"{flag(setting.name)} {'|'.join(words + choices(setting.type))}"
            if setting.type is bool:
                usage = f"--[no-]{flag(setting.name)[2:]}"
            default = "" if setting.default in (None, (), {}) else f" [{str(setting.default).lower()}]"
            lines.append(_help_line(usage, setting.metadata["help"] + default))
    return "\n".join(lines)


def _help_line(usage: str, text: str) -> str:
    indent = " " * 32
    body = textwrap.fill(text, 110, initial_indent=indent, subsequent_indent=indent)
    if len(usage) > 29:
        return f"  {usage}\n{body}"
    return f"  {usage:30}{body.lstrip()}"
