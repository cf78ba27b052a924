"""What a label can be taken from, how classes are ordered, and the labels that are not what they seem."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from hvdtrain.data.formats.reading import split_of
from hvdtrain.data.formats.scanning import Scanner, is_image
from hvdtrain.errors import UserError

FROM_PATH = ("top-folder", "folder", "file-name")  # what --label-column may say besides a column
WORD = re.compile(r"(?:[^\s,;|\[\]'\"]|,(?=000))+")  # 1,000 is one
NO_LABEL = {"na", "n/a", "#n/a", "nan", "null", "-1"}


def from_path(folders: Sequence[str], name: str, part: str) -> str:
    """`folders` lead from the split to the image."""
    if part == "file-name":
        return composed(re.sub(r"[-_. ]*\d+$", "", os.path.splitext(name)[0] if is_image(name) else name))
    return composed("/".join(folders[:1] if part == "top-folder" else folders))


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
    if not all(label.isdecimal() for label in labels) or all(name.isdecimal() for name in classes):
        return {}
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


def check_typed(scanner: Scanner, labels: Collection[str], source: Path) -> None:
    """Labels that somebody typed may spell one class in two ways, hold several classes, or mean none."""
    spellings: dict[str, list[str]] = {}
    for label in labels:
        plain = unicodedata.normalize("NFKC", label).casefold()
        spellings.setdefault(" ".join(plain.split()).lstrip("0"), []).append(label)
    if twins := next((each for each in spellings.values() if len(each) > 1), None):
        raise UserError(
            f"{source} has labels that differ only in case, spaces, width or leading zeros: {_some(twins)}. "
            "Spell each class one way."
        )
    words = {label: WORD.findall(label) for label in labels}
    alone = {each[0] for each in words.values() if len(each) == 1}
    several = [label for label, each in words.items() if len(each) > 1]
    joined = [label for label in several if alone.issuperset(words[label])]
    fix = "Each image must have one class; if these are single classes, join their words with _."
    if len(joined) * 5 >= len(labels) > 0:
        raise UserError(f"{source} gives several labels for one image, such as {_some(joined)}. {fix}")
    if joined or len({word for each in words.values() for word in each}) < len(labels):
        scanner.notices.append(
            f"WARNING: {source.name} may give several labels at once: {_some(joined or several)}. {fix}"
        )
    odd = [label for label in labels if label.lower() in NO_LABEL]
    no_numbers = [label for label in labels if not label.isdecimal()]
    if 0 < 2 * len(no_numbers) < len(labels):
        odd = no_numbers
    if odd:
        scanner.notices.append(f"WARNING: {_some(odd)} in {source.name} is taken for a class. If not one, mend it.")


def _some(labels: Iterable[str]) -> str:
    return ", ".join(map(repr, sorted(labels)[:4]))
