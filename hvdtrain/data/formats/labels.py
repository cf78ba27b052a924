"""What a label can be taken from, and how classes are named and ordered."""

import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from hvdtrain.data.formats.reading import Request, split_of
from hvdtrain.data.formats.scanning import Scanner, is_image
from hvdtrain.errors import UserError

FROM_PATH = ("top-folder", "folder", "file-name")  # what --label-column may say besides a column
WHOLE_WITH_ZEROS = re.compile(r"(\d+)[.,](0{1,2}|0{4,})")  # a spreadsheet writes 3 as 3.0, but 1,000 is a thousand
WITH_EXPONENT = re.compile(r"-?\d\.\d+e\+\d\d")  # as np.savetxt writes


def from_path(folders: Sequence[str], name: str, part: str) -> str:
    """`folders` lead from the split to the image."""
    if part == "file-name":
        return composed(re.sub(r"[-_. ]*\d+$", "", os.path.splitext(name)[0] if is_image(name) else name))
    return composed("/".join(folders[:1] if part == "top-folder" else folders))


def from_cell(cell: str, request: Request) -> str:
    if whole := WHOLE_WITH_ZEROS.fullmatch(cell):
        return whole[1]
    if WITH_EXPONENT.fullmatch(cell) and not request.literal_labels:
        return from_value(float(cell))
    return composed(cell)


def from_value(value: Any) -> str:
    """Of an array or a typed column. A number with a fraction keeps it."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)


def folders_in(path: str) -> list[str]:
    """Of a path in a table, without those before the class."""
    folders = [folder for folder in path.split("/")[:-1] if folder not in ("", ".", "..")]
    while len(folders) > 1 and (split_of(folders[0]) or folders[0] == "images"):
        del folders[0]
    return folders


def composed(name: str) -> str:
    """macOS spells an accent as two characters, and other systems as one."""
    return name if name.isascii() else unicodedata.normalize("NFC", name)


def sort_classes(names: Collection[str]) -> list[str]:
    """By name, as torchvision does; but numbers by value, so that a numbered label keeps its number."""
    numbered = all(name.isdecimal() for name in names)
    return sorted(names, key=lambda name: (int(name) if numbered else 0, name))


def names_of_numbers(scanner: Scanner, labels: Collection[str], classes: list[str], source: Path) -> dict[str, str]:
    """Numbers stand for the sorted class names, but only where they plainly count from 0. Empty for other labels."""
    if not all(label.isdecimal() for label in labels):
        return {}
    if all(name.isdecimal() for name in classes):  # a table's 7 is the folder 00007
        by_value = {int(name): name for name in classes}
        return {label: by_value.get(int(label), label) for label in labels if label not in classes}
    low = min(map(int, labels))
    high = max(map(int, labels))
    if low != 0 or high >= len(classes):
        raise UserError(
            f"{source} has labels from {low} to {high}, so which of the {len(classes)} classes "
            "each means is unclear. List class names instead; for ImageNet, give the whole devkit as --val-labels."
        )
    scanner.notices.append(
        f"The numbers in {source.name} are taken to count the classes in order: 0 is {classes[0]}, "
        f"{len(classes) - 1} is {classes[-1]}."
    )
    return {label: classes[int(label)] for label in labels}
