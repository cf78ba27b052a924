"""The images that `predict` is pointed at, in the order given. Unlike a data set's, they need no labels or splits."""

import os
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from hvdtrain.config.tasks import CLASSIFICATION
from hvdtrain.data import index, index_cache
from hvdtrain.data.formats import archives, tables
from hvdtrain.data.formats.entries import Entries
from hvdtrain.data.formats.joining import Joins
from hvdtrain.data.formats.reading import NO_GROUPS, NO_SPLIT_COLUMN, Request, splits_in
from hvdtrain.data.formats.scanning import Entry, Scanner
from hvdtrain.errors import UserError

DATA_SET_SUFFIXES = (".parquet", ".npz")


def list_images(scanner: Scanner, places: list[Path], request: Request) -> list[Entries | Path]:
    """A path in the result is a data set that keeps its images in files of its own kind.

    `request` has the model's classes, and what the user said of tables.
    """
    entries = Entries()
    classes = set(request.classes)
    listed: list[Entries | Path] = [entries]
    for path in places:
        before = len(entries)
        entries.extend(_labelled_by_folder(entry, classes) for entry in _entries(scanner, path, request))
        if len(entries) > before:
            continue
        if path.suffix not in DATA_SET_SUFFIXES and not (path.is_dir() and any(scanner.listing(path))):
            raise UserError(f"There are no images in {path}.")
        entries = Entries()
        listed += [path.absolute(), entries]
    return [each for each in listed if each]


def store(entries: Entries) -> Path:
    """As an index, which the ranks and their loaders map. It is for one use."""
    facts = {"classes": entries.label_numbers.names, "train_samples": 0, "containers": entries.container_numbers.names}
    return index_cache.store(f"listed-{secrets.token_hex(8)}.index", *index.serialise(facts, entries.arrays()))


def _entries(scanner: Scanner, path: Path, request: Request) -> Iterable[Entry]:
    if path.is_dir():
        return _in_folder(scanner, path)
    if path.suffix == ".tar":
        return archives.read(scanner, path, archives.packed(scanner, path.parent)[0])
    if path.suffix in DATA_SET_SUFFIXES:
        return []
    if path.suffix.lower() in tables.SUFFIXES and (table := _table(scanner, path, request)).lists_images:
        return _in_table(table, request)
    return [Entry("", path.name, os.path.dirname(path))]


def _labelled_by_folder(entry: Entry, classes: set[str]) -> Entry:
    folder = os.path.basename(os.path.dirname(entry.name) or entry.container)
    return entry._replace(label=folder) if not entry.label and folder in classes else entry


def _in_folder(scanner: Scanner, folder: Path) -> Iterator[Entry]:
    """Its image files at any depth; or else the images in its tars."""
    images = scanner.images_below(folder, "")
    if first := next(images, None):
        yield first
        yield from images
        return
    classes, _ = archives.packed(scanner, folder)
    for name in scanner.listing(folder)[1]:
        if name.endswith(".tar"):
            yield from archives.read(scanner, folder / name, classes)


def _table(scanner: Scanner, path: Path, request: Request) -> tables.Table:
    request = replace(request, split_column=NO_SPLIT_COLUMN, group_column=NO_GROUPS, drop_unlabelled=True)
    return tables.Table(scanner, path.absolute(), request, Joins(scanner, request).for_table(path.absolute()))


def _in_table(table: tables.Table, request: Request) -> Iterator[Entry]:
    """Every row, so that the results line up with the table. A missing file is an unreadable image."""
    if not table.shape.joins:
        raise UserError(f"The images that {table.path} lists are not found. Name their folder with --image-root.")
    classes = set(request.classes)
    if request.task != CLASSIFICATION or not (table.label or request.label_column):
        table.label = tables.Field("", lambda cells: "")
    split = next(iter(splits_in(table.path.stem)), "test")
    for row in table.rows():
        is_there = bool(table.join.find(row.path, split))
        folder, name = table.image_of(row, split) if is_there else os.path.split(table.path.parent / row.path)
        yield Entry(row.label if row.label in classes or not table.label_is_guessed else "", name, folder)
