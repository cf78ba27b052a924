"""Turns what a user typed into the type that a setting declares."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NewType, Union, get_args, get_origin

from hvdtrain.config.options import Options, to_options
from hvdtrain.credentials import hide_credentials, without_credentials
from hvdtrain.errors import did_you_mean

Bytes = NewType("Bytes", int)
Shape = tuple[int, int]  # height and width
ComponentName = Annotated[str, "a shipped name, in any case, or package.module:factory"]

BOOLEANS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
NOTHING = {"", "~", "null", "none"}
NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    ComponentName: "a name",
    Path: "a path",
    Shape: "a height and a width, such as 96,256",
    Bytes: "a size with a unit, such as 2GiB",
}


def alternatives(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def choices(kind: Any) -> list[str]:
    return [word for option in alternatives(kind) if get_origin(option) is Literal for word in get_args(option)]


def convert(value: Any, kind: Any) -> Any:
    """Raises ValueError with a message that follows the setting's name."""
    if kind is Options:
        return to_options(value)
    if NoneType in alternatives(kind) and _means_unset(value, kind):
        return None
    for option in alternatives(kind):
        with suppress(ValueError, KeyError, OverflowError):
            return _convert_one(value, option)
    wanted = [NAMES[option] for option in alternatives(kind) if option in NAMES] + choices(kind)
    hint = did_you_mean(str(value), choices(kind))
    if re.fullmatch(r"\d+,\d+", str(value)) and Shape not in alternatives(kind):
        hint = " Write decimals with a point, and thousands without a separator."
    raise ValueError(f"must be {' or '.join(wanted) or 'a list of numbers'}, not {value!r}.{hint}")


def as_written(value: Any) -> Any:
    """What `convert` turns back into `value`, in the types that YAML has. Credentials are never written."""
    if isinstance(value, Path):
        return str(value).replace("$", "$$")
    if isinstance(value, Options):
        return without_credentials(value)
    if isinstance(value, str):
        return hide_credentials(value)
    return list(value) if isinstance(value, tuple) else value


def width_for(height: int, aspect: float) -> int:
    return max(1, round(height * aspect))


def expanded(path: str) -> str:
    """In text, $NAME is a variable and $$ is a dollar sign."""
    return "$".join(map(os.path.expandvars, path.split("$$")))


def _means_unset(value: Any, kind: Any) -> bool:
    """Where `none` is one of a setting's choices, only the other words, such as `null`, leave it unset."""
    word = str(value).strip().lower()
    return value is None or (word in NOTHING and word not in choices(kind))


def _convert_one(value: Any, kind: Any) -> Any:
    if kind == Shape:
        sides = value if isinstance(value, list | tuple) else re.findall(r"[^\s,x\u00d7\[\]()]+", str(value))
        height, width = (_convert_one(side, int) for side in sides)
        return height if height == width else (height, width)
    if get_origin(kind) is tuple:
        items = value if isinstance(value, list | tuple) else re.findall(r"[^\s,\[\]()]+", str(value))
        return tuple(_convert_one(item, float) for item in items)
    text = str(value).strip()
    if value is None or isinstance(value, list | tuple | dict) or not text:
        raise ValueError
    if get_origin(kind) is Literal:
        return {word: word for word in get_args(kind)}[text.lower()]
    if kind is bool:
        return BOOLEANS[text.lower()]
    if kind in (int, float):
        number = float(text)
        if not math.isfinite(number) or (kind is int and not number.is_integer()):
            raise ValueError
        return kind(number)
    if kind is Bytes:
        return _bytes(text)
    if kind is Path:
        literal = text if isinstance(value, Path) else expanded(text)
        return Path(os.path.expanduser(literal)).absolute()
    if kind is str:
        return text
    if kind == ComponentName:
        return text if ":" in text else text.lower()
    raise ValueError


def _bytes(text: str) -> int:
    """2GiB and Slurm's 2G are binary; 2GB is decimal. A small bare number is surely missing its unit."""
    if text.isdigit() and int(text) >= 2**20:
        return int(text)
    match = re.fullmatch(r"([\d.]+) *([kmgt])(ib?|b|)", text.lower())
    if not match:
        raise ValueError
    number, prefix, suffix = match.groups()
    base = 1000 if suffix == "b" else 1024
    power = "kmgt".index(prefix) + 1
    return int(float(number) * base**power)
