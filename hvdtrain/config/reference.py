"""Prints the reference page of the settings: python -m hvdtrain.config.reference > docs/reference/settings.md"""

import re
from collections.abc import Iterable
from dataclasses import Field
from typing import Any

from hvdtrain.config.flags import settings_by_group, shown_default, shown_flag, shown_values

INTRODUCTION = """\
# Settings

<!-- Do not edit this page. Run: python -m hvdtrain.config.reference > docs/reference/settings.md -->

Every setting is a flag of `hvdtrain train`, a key in a YAML config file, and an argument of `load_config`.
The flag `--global-batch-size 512` is the key `global_batch_size: 512`. Flags win over config files.

- **Values.** `N` is a whole number, `X` is any number, and `X,Y` is a list of numbers. Words in lower case are typed as
  they stand. A switch such as `--[no-]flip` is turned on by `--flip` and off by `--no-flip`.
- **Default.** This value applies unless your recipe sets another. `--dry-run` prints the values that a run would use.
- **Needs.** The setting has no effect without this. A new run refuses a setting of yours that would have no effect.
"""
HEADINGS = ("Flag", "Values", "Default", "Meaning", "Needs")
FLAG = re.compile(r"--[a-z][a-z0-9-]*")


def page() -> str:
    lines = [INTRODUCTION]
    for title, settings in settings_by_group().items():
        lines += [f"## {title}", "", _row(HEADINGS), _row("---" for _ in HEADINGS)]
        lines += [_row(_cells(setting)) for setting in settings]
        lines.append("")
    return "\n".join(lines)


def _cells(setting: Field[Any]) -> list[str]:
    default = shown_default(setting)
    # A need is worded for a refusal, so it may end with a remark on the run that was refused.
    needs = "; ".join(need.what.partition(", and this ")[0] for need in setting.metadata["needs"])
    return [
        f"`{shown_flag(setting)}`",
        _values(setting),
        f"`{default}`" if default else "",
        _with_flags_as_code(setting.metadata["help"]),
        _with_flags_as_code(needs),
    ]


def _values(setting: Field[Any]) -> str:
    values = ", ".join(f"`{value}`" for value in shown_values(setting))
    if not setting.metadata["within"]:
        return values
    low, high = setting.metadata["within"]
    return f"{values} (at least {low})" if high is None else f"{values} ({low} to {high})"


def _with_flags_as_code(text: str) -> str:
    return FLAG.sub(r"`\g<0>`", text)


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print(page(), end="")
