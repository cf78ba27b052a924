"""Recognises how a data set of image files is laid out, and lists each split's images with their class names."""

import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from hvdtrain.data.formats import archives, flat_labels, tables
from hvdtrain.data.formats.scanning import Entry, Scanner, is_image
from hvdtrain.errors import UserError, did_you_mean

SPLIT_WORDS = {"train": "train|training", "val": "val|valid|validation", "test": "test|testing"}
SPLIT_NAMES = {
    split: re.compile(
        rf"(?!.*bbox)(.*[-_.])?({words})(([-_.]?(shard|part))?[-_.]?\d+(-of-\d+)?|[-_ ]?(set|images|data))?",
        re.IGNORECASE,
    )
    for split, words in SPLIT_WORDS.items()
}
KAGGLE_TREE = ("ILSVRC", "Data", "CLS-LOC")
STRAY_IMAGES_ALLOWED = 3


@dataclass(frozen=True)
class Request:
    """Where the user said that the data is. With `classes`, a model's own, no training split is needed."""

    data_dir: Path | None = None
    train_dir: Path | None = None
    val_dir: Path | None = None
    val_labels: Path | None = None
    classes: tuple[str, ...] = field(default=())


def read(scanner: Scanner, request: Request) -> tuple[list[str], dict[str, list[Entry]]]:
    """The class names, from the training split, and each split's images."""
    places = _find_splits(scanner, request.data_dir) if request.data_dir else {}
    places |= {split: [path] for split, path in (("train", request.train_dir), ("val", request.val_dir)) if path}
    splits: dict[str, list[Entry]] = {"train": [], "val": []}
    if "train" in places:
        splits |= _read(scanner, places["train"], "train")
    if unlabelled := next((entry for entry in splits["train"] if not entry.label), None):
        raise UserError(
            f"{os.path.join(unlabelled.container, unlabelled.name)} has no class. Put the training images in one "
            "folder for each class, or name a CSV of paths and labels."
        )
    classes = sort_classes({entry.label for entry in splits["train"]})
    if "train" in places and len(classes) < 2 and not request.classes:
        raise UserError(
            f"{places['train'][0]} has only the class {classes[0]}. Name the folder that holds all classes."
        )
    if mixed := _both_splits(classes):
        raise UserError(
            f"The classes of {places['train'][0]} would be {mixed}, which look like splits. Name their parent with "
            "--data-dir, or each with --train-dir and --val-dir, or name a CSV of paths and labels."
        )
    if "val" in places:
        splits["val"] = _validation(scanner, places["val"], request, classes or list(request.classes))
    elif "test" in places:
        tested = _read(scanner, places["test"], "val")["val"]
        if {entry.label for entry in tested} <= set(classes):  # a competition's test split has no labels
            splits["val"] = tested
            scanner.notices.append(f"There is no validation split, so {places['test'][0]} serves as one.")
    present = {entry.label for entry in splits["val"]}
    classes = classes or sort_classes(present)
    if unknown := sorted(present - set(classes)):
        raise UserError(
            f"Validation has {len(unknown)} classes that training lacks: {', '.join(unknown[:5])}."
            f"{did_you_mean(unknown[0], classes)} Rename or remove them, or add them to the training split."
        )
    if present and (absent := [name for name in classes if name not in present]):
        scanner.notices.append(f"Validation has no images of {len(absent)} classes: {', '.join(absent[:5])}.")
    return classes, splits


def sort_classes(names: set[str]) -> list[str]:
    """By name, as torchvision does; but numbers by value, so that a numbered label keeps its number."""
    numbered = all(name.isdecimal() for name in names)
    return sorted(names, key=lambda name: (int(name) if numbered else 0, name))


def _both_splits(names: Iterable[str]) -> str:
    """Two names that differ only in that one says train and the other val or test, unless most names do neither."""
    word = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_WORDS.values())})(?![a-z])", re.IGNORECASE)
    names = list(names)
    marked = {name: _split_of(found[0]) for name in names if (found := word.search(name))}
    train = {word.sub("", name): name for name, split in marked.items() if split == "train"}
    twins = [
        (train[rest], name)
        for name, split in marked.items()
        if split != "train" and (rest := word.sub("", name)) in train
    ]
    return " and ".join(twins[0]) if twins and 2 * len(marked) >= len(names) else ""


def _find_splits(scanner: Scanner, root: Path) -> dict[str, list[Path]]:
    if not root.is_dir():
        return {"train": [root]}
    for start in range(len(KAGGLE_TREE)):
        if (inner := root.joinpath(*KAGGLE_TREE[start:])).is_dir():
            return _find_splits(scanner, inner)
    folders, files = scanner.listing(root)
    places = {split: _find_split(scanner, root, folders, files, name) for split, name in SPLIT_NAMES.items()}
    if places["train"]:
        return {split: paths for split, paths in places.items() if paths}
    listings = [root / name for name in files if name.lower().endswith((".csv", ".tsv"))]
    if len(listings) == 1 and _lists_images(listings[0], must_exist=len(folders) > 1):
        return {"train": listings}
    if len(folders) == 1 and not any(is_image(name) or name.endswith(".tar") for name in files):
        inner_folders, inner_files = scanner.listing(folders[0])
        if inner_folders or not any(map(is_image, inner_files)):  # the extra level that unzipping adds
            return _find_splits(scanner, folders[0])
    return {"train": [root]}


def _find_split(
    scanner: Scanner, root: Path, folders: list[Path], files: list[str], name: re.Pattern[str]
) -> list[Path]:
    named = [root / file for file in files if name.fullmatch(os.path.splitext(file)[0])]
    tars = [path for path in named if path.suffix == ".tar"]
    listings = [path for path in named if path.suffix.lower() in tables.SUFFIXES and _lists_images(path, True)]
    plain = []
    for folder in sorted((each for each in folders if name.fullmatch(each.name)), key=lambda each: len(each.name)):
        inner_folders, inner_files = scanner.listing(folder)
        if len(inner_folders) > 1 or any(file.endswith(".tar") for file in inner_files):
            return [folder]
        # A folder of images named "train" is a class, as in CIFAR-100.
        if inner_folders or (inner_files and name is not SPLIT_NAMES["train"]):
            plain.append(folder)
    return listings[:1] or tars or plain[:1]


def _lists_images(table: Path, must_exist: bool) -> bool:
    """Whether a table that nobody named is the data set, and not some other file that lies beside it."""
    try:
        first = tables.read(table)[0]
    except (UserError, IndexError):
        return not must_exist and table.suffix != ".txt"  # then reading it again says what is wrong
    return not must_exist or _base_folder(table, first.path) is not None


def _validation(scanner: Scanner, paths: list[Path], request: Request, classes: list[str]) -> list[Entry]:
    entries = _read(scanner, paths, "val")["val"]
    labels = {entry.label for entry in entries}
    wrapped = (
        len(labels) == 1 and bool(classes) and not labels <= set(classes) and paths[0].suffix not in tables.SUFFIXES
    )
    if request.val_labels or "" in labels or wrapped:
        return flat_labels.attach(scanner, entries, request.val_labels or flat_labels.find(scanner, paths[0]), classes)
    return entries


def _read(scanner: Scanner, paths: list[Path], split: str) -> dict[str, list[Entry]]:
    """The images of `split`; and those of the other one too, where a table or a tar holds both."""
    path = paths[0]
    if path.is_dir():
        splits = _read_folder(scanner, path, split)
    elif path.suffix.lower() in tables.SUFFIXES:
        splits = _read_table(scanner, path, split)
    else:
        splits = _read_tars(scanner, paths, split)
    if not splits.get(split):
        raise UserError(f"Found no images in {path}. It should hold class folders, tar files, IDX files or a CSV.")
    # macOS spells an accent as two characters, and other systems as one.
    return {
        name: [e if e.label.isascii() else e._replace(label=unicodedata.normalize("NFC", e.label)) for e in entries]
        for name, entries in splits.items()
    }


def _read_folder(scanner: Scanner, folder: Path, split: str) -> dict[str, list[Entry]]:
    folders, files = scanner.listing(folder)
    by_class = {inner.name: list(scanner.images_below(inner, inner.name)) for inner in folders}
    entries = [entry for found in by_class.values() for entry in found]
    loose = [Entry("", name, str(folder)) for name in files if is_image(name)]
    if not entries and not loose:
        if tars := [folder / name for name in files if name.endswith(".tar")]:
            return _read_tars(scanner, tars, split)
        if packed := [name for name in files if name.endswith(archives.COMPRESSED_SUFFIXES)]:
            raise UserError(f"{folder / packed[0]} is compressed, so it cannot be read in place. Unpack it first.")
    if entries and len(loose) > STRAY_IMAGES_ALLOWED:
        raise UserError(
            f"{folder} has class folders, and {len(loose)} images in none, such as {loose[0].name}. Move them."
        )
    if entries and loose:
        scanner.notices.append(f"Ignoring {', '.join(entry.name for entry in loose)} in {folder}: in no class folder.")
    if entries and (empty := [name for name, found in by_class.items() if not found]):
        scanner.notices.append(f"Ignoring {len(empty)} folders without images in {folder}: {', '.join(empty[:5])}.")
    return {split: entries or loose}


def _read_tars(scanner: Scanner, paths: list[Path], split: str) -> dict[str, list[Entry]]:
    classes = archives.packed_classes(scanner, paths[0].parent)
    if classes and len({path.name.partition("-")[0] for path in paths}) > 1:  # a packed folder named as one split
        paths = [path for path in paths if path.name.startswith(split)]
    if mixed := _both_splits(path.name for path in paths):
        raise UserError(f"{mixed} would be read as one split. Put each split's shards in a folder: train/ and val/.")
    entries = [entry for path in paths for entry in archives.read(scanner, path, classes)]
    if any(entry.label for entry in entries):
        return {split: entries}
    folders = {name: name.split("/") for name in {entry.name.rpartition("/")[0] for entry in entries}}
    if len(folders) > 1:  # tarred class folders, perhaps below train/ and val/
        shared = len(os.path.commonprefix(list(folders.values())))  # noqa: RUF071 (of lists of parts)
        below = [parts[shared:] for parts in folders.values()]
        two_splits = all(parts and _split_of(parts[0]) for parts in below) and any(len(parts) > 1 for parts in below)
        splits: dict[str, list[Entry]] = {}
        for entry in entries:
            parts = [*entry.name.split("/")[shared:-1], ""]
            name, label = (_split_of(parts[0]), parts[1]) if two_splits else (split, parts[0])
            splits.setdefault(name, []).append(entry._replace(label=label))
        return {name: found for name, found in splits.items() if name != "test"}
    if len(paths) > 1 and not any(re.search(r"[-_.]\d+$|^\d+$", path.stem) for path in paths):  # a tar for each class
        return {split: [entry._replace(label=Path(entry.container).stem) for entry in entries]}
    return {split: entries}


def _read_table(scanner: Scanner, table: Path, split: str) -> dict[str, list[Entry]]:
    scanner.remember(table)
    rows = tables.read(table)
    bases = [_base_folder(table, row.path) for row in rows[:20]]
    base = next(filter(None, bases), table.parent)
    listings: dict[str, dict[str, str]] = {}
    splits: dict[str, list[Entry]] = {}
    for row in rows:
        folder, name = os.path.split(os.path.normpath(os.path.join(base, row.path)))
        if folder not in listings:
            files = scanner.listing(Path(folder))[1] if os.path.isdir(folder) else []
            listings[folder] = {_spelling(file): file for file in files} | {file: file for file in files}
            listings[folder] |= {os.path.splitext(file)[0]: file for file in files if is_image(file)}
        if not (file := listings[folder].get(name) or listings[folder].get(_spelling(name))):
            raise UserError(f"{table}, line {row.line}: there is no image {os.path.join(folder, name)}. Mend the line.")
        if row.split and not _split_of(row.split):
            raise UserError(f"{table}, line {row.line}: the split is {row.split!r}. Write train, val or test.")
        splits.setdefault(_split_of(row.split) or split, []).append(Entry(row.label, file, folder))
    labels = {row.label for row in rows}
    if len({label.casefold() for label in labels}) < len(labels):
        twins = sorted(a for a in labels if any(a != b and a.casefold() == b.casefold() for b in labels))
        raise UserError(
            f"{table} has labels that differ only in case: {', '.join(twins[:6])}. Spell each class one way."
        )
    return {"val": splits.pop("test", [])} | splits


def _base_folder(table: Path, name: str) -> Path | None:
    """What a table's paths are relative to: its own folder, or a folder of images beside it."""
    for base in (table.parent, table.with_suffix(""), table.parent / "images"):
        if any(os.path.isfile(f"{base / name}{suffix}") for suffix in ("", ".jpg", ".jpeg", ".png", ".JPEG")):
            return base
    return None


def _split_of(word: str) -> str:
    return next((split for split, name in SPLIT_NAMES.items() if name.fullmatch(word)), "")


def _spelling(name: str) -> str:
    return unicodedata.normalize("NFC", name)
