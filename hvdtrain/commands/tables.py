"""Tables for a terminal."""

from hvdtrain.runtime.text import printable


def aligned(rows: list[dict[str, str]]) -> str:
    """With a heading for each name that any row has. Its lines end with a line break."""
    from tabulate import tabulate

    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, *([row.get(name, "-") for name in names] for row in rows)]
    cells = [list(map(printable, line)) for line in lines]
    return tabulate(cells, tablefmt="plain", disable_numparse=True) + "\n"
