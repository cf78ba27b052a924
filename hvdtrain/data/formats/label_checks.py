"""Asks about labels that are not what they seem."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from hvdtrain.data.formats.reading import Request
from hvdtrain.data.formats.scanning import Scanner

WORD = re.compile(r"(?:[^\s,;|\[\]'\"]|,(?=000))+")  # 1,000 is one
FRACTION = re.compile(r"[-+]?\d*[.,](?!000$)\d+(e[-+]?\d+)?|[-+]?\d+e-\d+")
NO_LABEL = re.compile(r"|na|n/a|#n/a|nan|null|-1(\.0)?|\?|unlabell?ed|#[a-z/0]+[!?]", re.IGNORECASE)
STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014", "''\"\"---")
AS_THEY_ARE = "If each distinct label is a class, pass --literal-labels."


def missing(labels: Collection[str]) -> set[str]:
    """The cells that stand for a missing label. Labels of just -1 and 1 are classes."""
    if set(labels) <= {"-1", "1"}:
        return set()
    words = {label for label in labels if not _is_number(label)}
    stray_words = words if 2 * len(words) < len(labels) else set()
    return stray_words | set(filter(NO_LABEL.fullmatch, labels))


def check_typed(scanner: Scanner, request: Request, labels: Collection[str], source: Path) -> None:
    """Labels that somebody typed may spell one class in two ways, hold numbers or several classes, or mean none."""
    if request.literal_labels:
        return
    if absent := missing(labels):
        scanner.ask(
            f"{source} has {_some(absent)} among its labels, which looks like no label. "
            f"Leave those images out with --drop-unlabelled. {AS_THEY_ARE}"
        )
    labels = set(labels) - absent
    _ask_about_spellings(scanner, labels, source)
    if not all(map(_is_number, labels)):
        if several := _combinations(labels):
            scanner.ask(
                f"{source} gives several labels for one image, such as {_some(several)}. "
                f"To learn all of them, pass --task multilabel. {AS_THEY_ARE}"
            )
    elif fractions := list(filter(FRACTION.fullmatch, labels)):
        scanner.ask(
            f"The labels in {source} are numbers and not classes, such as {_some(fractions)}. To predict them, pass "
            f"--task regression. Or name a column of classes with --label-column. {AS_THEY_ARE}"
        )


def check_tags(scanner: Scanner, request: Request, tags: Collection[str], source: Path) -> None:
    if request.literal_labels:
        return
    _ask_about_spellings(scanner, tags, source)
    if unsplit := [tag for tag in tags if re.search(r"[|;\[\]{}]", tag) or set(tag.split(",")) <= set(tags) - {tag}]:
        scanner.ask(
            f"{source} has the tag {_some(unsplit)}, which looks like several. Use one separator throughout. "
            "If each is one tag, pass --literal-labels."
        )
    if all(map(_is_number, tags)) and (fractions := list(filter(FRACTION.fullmatch, tags))):
        scanner.ask(f"The labels in {source} are numbers, such as {_some(fractions)}. Pass --task regression.")


def _ask_about_spellings(scanner: Scanner, labels: Collection[str], source: Path) -> None:
    if spellings := _spellings_of_one_label(labels):
        scanner.ask(
            f"{source} has labels that differ only in case, spaces, width, leading zeros, encoding or marks that "
            f"look alike: {', '.join(map(ascii, spellings[:4]))}. Spell each class one way. {AS_THEY_ARE}"
        )


def check_folder_names(scanner: Scanner, request: Request, labels: Collection[str], source: Path) -> None:
    """Folders that differ in case are common for letters. Those that differ in nothing that shows are not."""
    by_look: dict[str, str] = {}
    for label in [] if request.literal_labels else sorted(labels):
        if (other := by_look.setdefault(_as_it_looks(label), label)) != label:
            scanner.ask(f"{source} has the classes {other!a} and {label!a}, which look alike. Join them. {AS_THEY_ARE}")
            return


def _is_number(label: str) -> bool:
    return label.lstrip("-+").isdecimal() or bool(FRACTION.fullmatch(label))


def _combinations(labels: Collection[str]) -> list[str]:
    """Those that are made of other labels, or of fewer words than there are labels."""
    words = {label: WORD.findall(label) for label in labels}
    alone = {each[0] for each in words.values() if len(each) == 1}
    several = [label for label, each in words.items() if len(each) > 1]
    if len({word for each in words.values() for word in each}) < len(labels):
        return several
    return [label for label in several if alone.issuperset(words[label])]


def _spellings_of_one_label(labels: Iterable[str]) -> list[str]:
    spellings: dict[str, list[str]] = {}
    for label in sorted(labels):
        spellings.setdefault(_as_it_looks(label).casefold().lstrip("0"), []).append(label)
    return next((each for each in spellings.values() if len(each) > 1), [])


def _as_it_looks(label: str) -> str:
    with suppress(UnicodeError):  # UTF-8 that was taken for Windows-1252
        label = label.encode("windows-1252").decode()
    plain = unicodedata.normalize("NFKC", label).translate(STRAIGHT)
    return " ".join("".join(each for each in plain if unicodedata.category(each) != "Cf").split())


def _some(labels: Iterable[str]) -> str:
    return ", ".join(map(repr, sorted(labels)[:4]))
