"""Reads a split whose classes are told by where its images lie: in folders, or in the folders and members of tars."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from hvdtrain.data.formats import archives, labels
from hvdtrain.data.formats.entries import Entries
from hvdtrain.data.formats.reading import SPLIT_WORD, Images, Request, split_of, splits_in
from hvdtrain.data.formats.scanning import Entry, Scanner, is_image
from hvdtrain.errors import UserError

STRAY_IMAGES_ALLOWED = 3
NO_CLASS = re.compile(r"(val|validation|test|testing)[-_]?\d*", re.IGNORECASE)  # train and valid may be classes
Splits = dict[str, list[Entry]]


def read_folder(scanner: Scanner, request: Request, folder: Path, split: str) -> Mapping[str, Images]:
    folders, files = scanner.listing(folder)
    folders = [inner for inner in folders if inner != request.val_dir]
    loose = list(filter(is_image, files))
    if len(folders) == 1 and not loose and split_of(folders[0].name) == split_of(folder.name) != "":
        return read_folder(scanner, request, folders[0], split)  # train/train/, as unzipping leaves it
    entries = Entries()
    below = list[tuple[str, ...]]()

    def add(place: Path, names: list[str]) -> None:
        parts = place.relative_to(folder).parts
        below.append(parts)
        entries.add_files(_labels(parts, names, request), names, str(place))

    for inner in folders:
        for place, names in scanner.image_folders(inner):
            add(place, names)
    if not entries and not loose:
        if tars := [folder / name for name in files if name.endswith(".tar")]:
            return read_tars(scanner, request, tars, split)
        if packed := [name for name in files if name.endswith(archives.COMPRESSED_SUFFIXES)]:
            raise UserError(f"{folder / packed[0]} is compressed, so it cannot be read in place. Unpack it first.")
    if entries and len(loose) > STRAY_IMAGES_ALLOWED:
        raise UserError(f"{folder} has class folders, and {len(loose)} images in none, such as {loose[0]}. Move them.")
    if entries:
        for stray in loose:
            scanner.pass_over(folder / stray, "images in no class folder")
        empty = sorted({inner.name for inner in folders} - {parts[0] for parts in below})
        if empty:
            scanner.notices.append(f"Ignoring {len(empty)} folders without images in {folder}: {', '.join(empty[:5])}.")
    if loose and not entries:
        add(folder, loose)
    _check_classes(scanner, request, folder, below, split)
    return {split: entries}


def read_tars(scanner: Scanner, request: Request, paths: list[Path], split: str) -> Splits:
    classes, shards = archives.packed(scanner, paths[0].parent)
    if classes and len({path.name.partition("-")[0] for path in paths}) > 1:  # a packed folder named as one split
        paths = [path for path in paths if path.name.startswith(split)]
    paths = [path for path in paths if not classes or len(paths) == 1 or path.name in shards]
    if mixed := _both_splits([path.name for path in paths]):
        raise UserError(f"{mixed} would be read as one split. Put each split's shards in a folder: train/ and val/.")
    _check_shards(scanner, paths)
    entries = [entry for path in paths for entry in archives.read(scanner, path, classes)]
    if classes and len({entry.name for entry in entries}) < len(entries):
        raise UserError(f"{paths[0].parent} holds some images twice: its shards are of two packings. Pack it again.")
    if any(entry.label for entry in entries):
        return {split: [e if e.label.isascii() else e._replace(label=labels.composed(e.label)) for e in entries]}
    folders = {name: tuple(name.split("/")) for name in {entry.name.rpartition("/")[0] for entry in entries}}
    if len(folders) > 1:
        return _tarred_folders(scanner, request, entries, folders, split)
    if len(paths) > 1 and not any(re.search(r"[-_.]\d+$|^\d+$", path.stem) for path in paths):  # a tar for each class
        return {split: [_labelled(entry, (Path(entry.container).stem,), request) for entry in entries]}
    return {split: [_labelled(entry, (), request) for entry in entries]}


def _tarred_folders(
    scanner: Scanner, request: Request, entries: list[Entry], folders: dict[str, tuple[str, ...]], split: str
) -> Splits:
    """Class folders, perhaps below train/ and val/."""
    shared = len(os.path.commonprefix(list(folders.values())))  # noqa: RUF071 (of lists of parts)
    below = {name: parts[shared:] if name else () for name, parts in folders.items()}
    split_at = dict.fromkeys(below, split)
    if all(parts and split_of(parts[0]) for parts in below.values()) and max(map(len, below.values())) > 1:
        split_at = {name: split_of(parts[0]) for name, parts in below.items()}
        below = {name: parts[1:] for name, parts in below.items()}
    _check_classes(scanner, request, Path(entries[0].container), below.values(), split)
    splits: Splits = {}
    for entry in entries:
        folder = entry.name.rpartition("/")[0]
        splits.setdefault(split_at[folder], []).append(_labelled(entry, below[folder], request))
    return splits


def _labelled(entry: Entry, folders: tuple[str, ...], request: Request) -> Entry:
    return Entry(_labels(folders, [entry.name.rpartition("/")[2]], request)[0], *entry[1:])


def _labels(folders: tuple[str, ...], names: list[str], request: Request) -> list[str]:
    """Of images that lie in one folder."""
    part = request.label_column if request.label_column in labels.FROM_PATH else "top-folder"
    if part == "file-name":
        return [labels.from_path(folders, name, part) for name in names]
    return [labels.from_path(folders, "", part)] * len(names)


def _check_classes(
    scanner: Scanner, request: Request, place: Path, folders: Collection[tuple[str, ...]], split: str
) -> None:
    """The top folders are the classes, unless they look like something else."""
    if request.label_column in labels.FROM_PATH:
        return
    inside: dict[str, set[str]] = {}
    for parts in filter(None, folders):
        inside.setdefault(parts[0], set()).update(parts[1:2])
    if mixed := _both_splits(inside):
        raise UserError(
            f"The classes of {place} would be {mixed}, which look like splits without class folders. Name each with "
            "--train-dir and --val-dir, as a folder or as a table of paths and labels; or, if the file names hold the "
            "class, as cat.1.jpg does, give --label-column file-name."
        )
    if len(inside) <= 1:
        return
    for name, inner in inside.items():
        if NO_CLASS.fullmatch(name) or len(inner & {*inside} - {name}) > 1:
            raise UserError(
                f"{place / name} lies among the classes, but looks like a split. Give it as --val-dir, or move it; "
                "or, if it is a class, give --label-column top-folder."
            )
    groups = [name for name, inner in inside.items() if len(inner) > 1]
    if groups:
        warning = (
            f"{len(groups)} of the {len(inside)} folders taken as classes hold several folders, as "
            f"{place / min(groups)} does. If the {len(set(folders)):,} inner ones are the classes, give "
            "--label-column folder; if the outer ones are, --label-column top-folder."
        )
        scanner.notices.append(f"WARNING: {warning}")
        if split == "train" and all(len(parts) != 1 for parts in folders):  # no outer one holds an image itself
            scanner.question = warning


def _both_splits(names: Collection[str]) -> str:
    """A name that says train and its twin that says val or test, unless most names do neither."""
    marked = {name: splits[0] for name in sorted(names) if (splits := splits_in(name))}

    def rest(name: str) -> str:
        return "" if split_of(name) else SPLIT_WORD.sub("", name)

    train = {rest(name): name for name, split in marked.items() if split == "train"}
    twins = [(train[rest(name)], name) for name, split in marked.items() if split != "train" and rest(name) in train]
    return " and ".join(twins[0]) if twins and 2 * len(marked) >= len(names) else ""


def _check_shards(scanner: Scanner, paths: Iterable[Path]) -> None:
    series: dict[tuple[str, str], list[int]] = {}
    for match in filter(None, (re.fullmatch(r"(.*?)(\d+)(?:-of-(\d+))?", path.stem) for path in paths)):
        series.setdefault((match[1], match[3]), []).append(int(match[2]))
    for (prefix, total), numbers in series.items():
        if total and 1 < len(numbers) < int(total):
            raise UserError(
                f"Only {len(numbers)} of the {int(total)} shards {prefix}*-of-{total}.tar are there. Copy the rest; "
                "or, to use just these, rename them without -of-."
            )
        if splits_in(prefix) and (gaps := max(numbers) - min(numbers) + 1 - len(numbers)) > 0:
            scanner.notices.append(f"WARNING: the numbers of the shards {prefix}*.tar skip {gaps}. Are some missing?")
