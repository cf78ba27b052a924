"""The options of a component: plain values by name, from a YAML mapping, from KEY=VALUE, or from Python."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any

import yaml

from hvdtrain.config import documents
from hvdtrain.credentials import without_credentials

MAX_OPTIONS = 100
NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
TYPED_TAGS = tuple(f"tag:yaml.org,2002:{kind}" for kind in ("int", "float", "bool", "null"))
PLAIN_VALUES = "a number, text, true, false, null or a list of those"


class Options(dict[str, Any]):
    """Hashable, as every value of a Config is."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))

    def __repr__(self) -> str:
        return repr(without_credentials(self))


def to_options(typed: Any) -> Options:
    """Raises ValueError with a message that follows the setting's name. It shows no value, which may be a token."""
    if isinstance(typed, yaml.MappingNode):
        _check_count(typed.value)
        pairs = [(key.value, _from_yaml(node)) for key, node in typed.value]
    elif isinstance(typed, Mapping):
        _check_count(typed)
        pairs = list(typed.items())
    elif typed in (None, "", "~", "null"):
        pairs = []
    elif isinstance(typed, str) and "=" in typed:
        key, _, text = typed.partition("=")
        pairs = [(key, _from_flag(key, text))]
    else:
        raise ValueError("must be KEY=VALUE, or in a file {KEY: VALUE, ...}.")
    options = Options()
    for key, value in pairs:
        name = key.strip().replace("-", "_") if isinstance(key, str) else ""
        if not name.isidentifier():
            raise ValueError(f"has the key {key!r:.80}, which cannot be the name of an argument.")
        if name in options:
            raise ValueError(f"sets {name} twice. Remove one.")
        if isinstance(value, list | tuple):
            options[name] = [_plain(name, item) for item in value]
        else:
            options[name] = _plain(name, value)
    return options


def _check_count(options: Any) -> None:
    if len(options) > MAX_OPTIONS:
        raise ValueError(f"holds {len(options):,} options, over the limit of {MAX_OPTIONS}.")


def _from_flag(key: str, text: str) -> Any:
    if re.fullmatch(f"{NUMBER}(, *{NUMBER})+", text):
        text = f"[{text}]"
    if not text.startswith(("[", "'", '"')):
        return _guess(text) if text else text
    try:
        return _from_yaml(documents.compose(text))
    except (yaml.YAMLError, RecursionError):
        raise ValueError(f"gives {key:.80} a value whose quotes or brackets do not close.") from None


def _from_yaml(node: yaml.Node | None, in_list: bool = False) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return node.value if node.style else _guess(node.value)
    if isinstance(node, yaml.SequenceNode) and not in_list:
        return [_from_yaml(item, in_list=True) for item in node.value]
    raise ValueError(f"is nested too deeply. Each value is {PLAIN_VALUES}.")


def _guess(text: str) -> Any:
    tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, text, (True, False))
    if tag not in TYPED_TAGS:
        return text
    return yaml.constructor.SafeConstructor().construct_object(yaml.ScalarNode(tag, text))


def _plain(name: str, value: Any) -> Any:
    """What a run's config.yaml and its checkpoints give back unchanged."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str):  # YAML takes 1e-4 and None for text, so it would not keep quotes around them
        if re.fullmatch(NUMBER, value) and _guess(value) == value:
            return _plain(name, float(value))
        return None if value == "None" else str(value)
    if value is None or type(value) in (bool, int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    raise ValueError(f"gives {name} a value that a run cannot store. Each option is {PLAIN_VALUES}.")
