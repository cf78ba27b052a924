"""Reads a split whose classes are told by where its images lie: in folders, or in the folders and members of tars."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from hvdtrain.data.formats import archives, folder_evidence, labels, pack_annotations
from hvdtrain.data.formats.accounting import ask_about_gap
from hvdtrain.data.formats.columns import Column, Samples
from hvdtrain.data.formats.entries import Entries
from hvdtrain.data.formats.reading import Request, split_of, splits_in
from hvdtrain.data.formats.scanning import Entry, Scanner, is_image
from hvdtrain.errors import UserError

STRAY_IMAGES_ALLOWED = 3


def read_folder(scanner: Scanner, request: Request, folder: Path, role: str) -> Samples:
    folders, files = scanner.listing(folder)
    folders = [inner for inner in folders if inner != request.val_dir]
    loose = list(filter(is_image, files))
    if len(folders) == 1 and not loose and split_of(folders[0].name) == split_of(folder.name) != "":
        return read_folder(scanner, request, folders[0], role)  # train/train/, as unzipping leaves it
    entries = Entries()
    below = list[tuple[str, ...]]()
    masks = list[Path]()

    def add(place: Path, names: list[str]) -> None:
        parts = place.relative_to(folder).parts
        below.append(parts)
        if parts and (mask := folder_evidence.first_mask(parts, names)):
            masks.append(place / mask)
        entries.add_files(_labels(parts, names, request), names, str(place))

    for inner in folders:
        if not os.access(inner, os.R_OK | os.X_OK):
            ask_about_gap(scanner, request, f"You may not list {inner}, where a class would be. Check its permissions")
            continue
        for place, names in scanner.image_folders(inner):
            add(place, names)
    if not entries and not loose:
        if tars := [folder / name for name in files if name.endswith(".tar")]:
            return read_tars(scanner, request, tars, role)
        if packed := [name for name in files if name.endswith(archives.COMPRESSED_SUFFIXES)]:
            raise archives.compressed_error(folder / packed[0])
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
    if role != "test":
        folder_evidence.ask_about_masks(scanner, request, masks)
    folder_evidence.check(scanner, request, folder, below, role)
    return Samples.of_entries(folder, role, entries, "files", is_typed=False)


def read_tars(scanner: Scanner, request: Request, paths: list[Path], role: str) -> Samples:
    classes, shards = archives.packed(scanner, paths[0].parent)
    if classes and len({path.name.partition("-")[0] for path in paths}) > 1:  # a packed folder named as one split
        paths = [path for path in paths if path.name.startswith(role)]
    paths = [path for path in paths if not classes or len(paths) == 1 or path.name in shards]
    if mixed := folder_evidence.both_splits([path.name for path in paths]):
        raise UserError(f"{mixed} would be read as one split. Put each split's shards in a folder: train/ and val/.")
    _check_shards(scanner, request, paths)
    entries = [entry for path in paths for entry in archives.read(scanner, path, classes)]
    if classes and len({entry.name for entry in entries}) < len(entries):
        raise UserError(f"{paths[0].parent} holds some images twice: its shards come from two packs. Pack it again.")

    def as_samples(labelled: Iterable[Entry], is_typed: bool = False) -> Samples:
        return Samples.of_entries(paths[0], role, Entries(labelled), "members", is_typed)

    if any(entry.label for entry in entries):
        composed = (entry._replace(label=labels.composed(entry.label)) for entry in entries)
        return pack_annotations.attach(request, as_samples(composed, is_typed=not classes), paths, entries)
    folders = {name: tuple(name.split("/")) for name in {entry.name.rpartition("/")[0] for entry in entries}}
    if len(folders) > 1:
        return _tarred_folders(scanner, request, entries, folders, role)
    if len(paths) > 1 and not any(re.search(r"[-_.]\d+$|^\d+$", path.stem) for path in paths):  # a tar for each class
        return as_samples(_labelled(entry, (Path(entry.container).stem,), request) for entry in entries)
    return as_samples(_labelled(entry, (), request) for entry in entries)


def _tarred_folders(
    scanner: Scanner, request: Request, entries: list[Entry], folders: dict[str, tuple[str, ...]], role: str
) -> Samples:
    """Class folders, perhaps below train/, val/ and test/."""
    place = Path(entries[0].container)
    shared = len(os.path.commonprefix(list(folders.values())))  # noqa: RUF071 (of lists of parts)
    below = {name: parts[shared:] if name else () for name, parts in folders.items()}
    split_at = dict.fromkeys(below, role)
    if all(parts and split_of(parts[0]) for parts in below.values()) and max(map(len, below.values())) > 1:
        split_at = {name: split_of(parts[0]) for name, parts in below.items()}
        below = {name: parts[1:] for name, parts in below.items()}
    folder_evidence.check(scanner, request, place, set(below.values()), role)
    kept = []
    splits = []
    for entry in entries:
        folder = entry.name.rpartition("/")[0]
        kept.append(_labelled(entry, below[folder], request))
        splits.append(split_at[folder])
    samples = Samples.of_entries(place, role, Entries(kept), "members", is_typed=False)
    return replace(samples, splits=Column.of(splits))


def _labelled(entry: Entry, folders: tuple[str, ...], request: Request) -> Entry:
    return Entry(_labels(folders, [entry.name.rpartition("/")[2]], request)[0], *entry[1:])


def _labels(folders: tuple[str, ...], names: list[str], request: Request) -> list[str]:
    """Of images that lie in one folder."""
    part = request.label_column if request.label_column in labels.FROM_PATH else "top-folder"
    if part == "file-name":
        return [labels.from_path(folders, name, part) for name in names]
    return [labels.from_path(folders, "", part)] * len(names)


def _check_shards(scanner: Scanner, request: Request, paths: Iterable[Path]) -> None:
    series: dict[tuple[str, str], list[int]] = {}
    for match in filter(None, (re.fullmatch(r"(.*?)(\d+)(?:-of-(\d+))?", path.stem) for path in paths)):
        series.setdefault((match[1], match[3]), []).append(int(match[2]))
    for (prefix, total), numbers in series.items():
        if total and 1 < len(numbers) < int(total):
            gap = f"Only {len(numbers)} of the {int(total)} shards {prefix}*-of-{total}.tar are there"
            ask_about_gap(scanner, request, f"{gap}. Copy the rest")
        elif splits_in(prefix) and (gaps := max(numbers) - min(numbers) + 1 - len(numbers)) > 0:
            ask_about_gap(scanner, request, f"The numbers of the shards {prefix}*.tar skip {gaps}. Copy the rest")
