"""Tables for a terminal, and the text of a setting in a table."""

from collections.abc import Mapping
from typing import Any

from hvdtrain.runtime.text import printable


def aligned(rows: list[dict[str, str]]) -> str:
    """With a heading for each name that any row has. Its lines end with a line break."""
    from tabulate import tabulate

    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, *([row.get(name, "-") for name in names] for row in rows)]
    cells = [list(map(printable, line)) for line in lines]
    return tabulate(cells, tablefmt="plain", disable_numparse=True) + "\n"


def as_typed(value: Any) -> str:
    """A setting's value, written as its flag takes it."""
    if isinstance(value, Mapping):
        return " ".join(f"{name}={as_typed(item)}" for name, item in value.items())
    if isinstance(value, tuple | list):
        return ",".join(map(as_typed, value))
    if isinstance(value, float):
        return f"{value:.10g}"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)
