"""Folders are taken for classes unasked only where each holds its images in one place, and is named like a class."""

import re
from collections.abc import Collection
from pathlib import Path

from hvdtrain.data.formats import labels
from hvdtrain.data.formats.reading import SPLIT_WORD, Request, split_of, splits_in
from hvdtrain.data.formats.scanning import Scanner
from hvdtrain.errors import UserError

NO_CLASS = re.compile(r"(val|validation|test|testing)[-_]?\d*", re.IGNORECASE)  # train and valid may be classes
KIND_OF_FILE = re.compile(
    r"(jpe?g)?[-_]?(images|imgs?)|image|masks|labels|annotations?|gt|ground[-_]?truth|segmentations?\w*|rgb|depth|"
    r"inputs|targets|thumbnails",
    re.IGNORECASE,
)
PART_OF_A_WHOLE = re.compile(
    r"(.*[-_. ])?(images?|imgs?|part|batch|fold|shard|chunk|split|set)[-_. ]?\d+", re.IGNORECASE
)
MASK = r"(masks?|seg|segmentations?|gt|ground[-_]?truth|trimaps?)"
MASK_FOLDER = re.compile(MASK, re.IGNORECASE)
MASK_FILE = re.compile(rf"(.+)[-_. ]{MASK}([-_]\d)?\.\w+", re.IGNORECASE)
IF_CLASSES = "if they are the classes, give --label-column top-folder"


def check(scanner: Scanner, request: Request, place: Path, folders: Collection[tuple[str, ...]], role: str) -> None:
    """`folders` lead from the place to each folder that holds images."""
    if request.label_column in labels.FROM_PATH:
        return
    inside: dict[str, list[tuple[str, ...]]] = {}
    for parts in filter(None, folders):
        inside.setdefault(parts[0], []).append(parts[1:])
    _refuse_splits(place, inside)
    if len(inside) <= 1 or role == "test" or (role == "val" and not request.classes):  # training tells the classes
        return
    names = ", ".join(sorted(inside)[:4])
    if any(map(KIND_OF_FILE.fullmatch, inside)) or all(map(PART_OF_A_WHOLE.fullmatch, inside)):
        scanner.ask(
            f"The folders in {place} do not look like classes: {names}. Name a table of paths and labels with "
            f"--train-dir, or the folder that holds the class folders; or, {IF_CLASSES}."
        )
    elif nested := [name for name, inner in inside.items() if len(inner) > 1]:
        scanner.ask(
            f"{len(nested)} of the {len(inside)} folders in {place} hold images in several folders, as "
            f"{min(nested)} does. If the {len(folders):,} inner ones are the classes, give --label-column folder; "
            "if the outer ones are, --label-column top-folder."
        )


def first_mask(folders: tuple[str, ...], names: list[str]) -> str | None:
    """Of the images in one folder of a class: one that is named after another, or lies in a folder of masks."""
    if any(map(MASK_FOLDER.fullmatch, folders[1:])):
        return names[0]
    named_so = list(filter(None, map(MASK_FILE.fullmatch, names)))
    stems = {name.rpartition(".")[0] for name in names} if named_so else set()
    return next((match[0] for match in named_so if match[1] in stems), None)


def ask_about_masks(scanner: Scanner, request: Request, masks: list[Path]) -> None:
    if masks and request.label_column not in labels.FROM_PATH:
        scanner.ask(
            f"{masks[0]} looks like a mask of another image, but would be a sample of its class. Move the masks away, "
            "or name a table of the images with --train-dir; or, to use every image, give --label-column top-folder."
        )


def both_splits(names: Collection[str]) -> str:
    """A name that says train and its twin that says val or test, unless most names do neither."""
    marked = {name: splits[0] for name in sorted(names) if (splits := splits_in(name))}

    def rest(name: str) -> str:
        return "" if split_of(name) else SPLIT_WORD.sub("", name)

    train = {rest(name): name for name, split in marked.items() if split == "train"}
    twins = [(train[rest(name)], name) for name, split in marked.items() if split != "train" and rest(name) in train]
    return " and ".join(twins[0]) if twins and 2 * len(marked) >= len(names) else ""


def _refuse_splits(place: Path, inside: dict[str, list[tuple[str, ...]]]) -> None:
    if mixed := both_splits(inside):
        raise UserError(
            f"The classes of {place} would be {mixed}, which look like splits without class folders. Name each with "
            "--train-dir and --val-dir, as a folder or as a table of paths and labels; or, if the file names hold the "
            "class, as cat.1.jpg does, give --label-column file-name."
        )
    for name, inner in inside.items() if len(inside) > 1 else ():
        other_classes = {parts[0] for parts in inner if parts and parts[0] in inside} - {name}
        if NO_CLASS.fullmatch(name) or len(other_classes) > 1:
            raise UserError(
                f"{place / name} lies among the classes, but looks like a split. Give it as --val-dir, or move it; "
                "or, if it is a class, give --label-column top-folder."
            )
