"""A data set of image files: reads each split from its place."""

import os
from collections.abc import Iterator
from pathlib import Path

from hvdtrain.data.formats import archives, flat_labels, labels, trees, vectors
from hvdtrain.data.formats.assembling import UNLABELLED_TEST_SPLIT
from hvdtrain.data.formats.columns import Reading, Samples
from hvdtrain.data.formats.entries import Entries
from hvdtrain.data.formats.joining import Joins
from hvdtrain.data.formats.places import UNREAD_DATA, Places
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.formats.scanning import Scanner, is_image
from hvdtrain.data.formats.tables import is_table
from hvdtrain.errors import UserError

TITLES = {"train": "training", "val": "validation", "test": "test"}
SHOWN_FILES = 5


def read(scanner: Scanner, request: Request) -> Reading:
    places = Places(scanner, request, Joins(scanner, request))
    places.find()
    read: dict[str, tuple[Samples, str]] = {}
    classes: list[str] = []
    if "train" in places.splits:
        read["train"] = _read(places, "train")
        train = read["train"][0]
        _refuse_unlabelled(scanner, request, train)
        classes = labels.sort_classes(train.labels.present(train.rows_in("train")))
        if not train.is_typed:
            _ask_about_unread_labels(scanner, request, places.unread)
    if "val" in places.splits:
        read["val"] = _validation(places, classes)
        if not request.val_dir and archives.is_packed_from_test_split(places.splits["val"][0]):
            scanner.validates_on_test = True
    if "test" in places.splits:
        is_needed = not any(len(samples.rows_in("val")) for samples, _ in read.values())
        try:
            read |= _test(places, classes)
        except UserError:
            if is_needed:
                raise
    parts = [samples for samples, _ in read.values()]
    if not any(_could_validate(request, samples, classes) for samples in parts):
        places.refuse_missed_validation(set(classes))
        if "train" in read and is_table(table := places.splits["train"][0]):
            places.table(table).ask_about_splits_in_paths()
    asks_for_table = request.path_column or request.image_root or request.label_column not in (None, *labels.FROM_PATH)
    if (asks_for_table or request.names_split_column or request.split_values) and not scanner.found["rows"]:
        raise UserError(
            f"A column or --image-root is given, but no table that lists images was found in {request.root}. "
            f"Name it with --train-dir. Without a table, --label-column may be {', '.join(labels.FROM_PATH)}."
        )
    return Reading("; ".join(f"{TITLES[role]} from {layout}" for role, (_, layout) in read.items()), parts)


def _read(places: Places, role: str) -> tuple[Samples, str]:
    """Returns the samples of one split, and a description of their layout."""
    scanner = places.scanner
    paths = places.splits[role]
    path = paths[0]
    if is_table(path):
        table = places.table(path)
        samples = table.read(role)
        layout = table.describe()
    elif path.is_dir():
        samples = trees.read_folder(scanner, places.request, path, role)
        layout = f"the {'images' if samples.unit == 'files' else 'tars'} in {path.name}/"
    else:
        samples = trees.read_tars(scanner, places.request, paths, role)
        layout = f"{len(paths)} tars, {path.name} to {paths[-1].name}" if len(paths) > 1 else f"the tar {path.name}"
    if not len(samples.images):
        held = ", ".join(scanner.listing(path)[1][:SHOWN_FILES] if path.is_dir() else [])
        raise UserError(
            f"Found no images in {path}{held and f', only {held}'}.{_name_unread_files(scanner, path)} "
            "docs/reference/data.md lists the layouts."
        )
    return samples, layout


def _refuse_unlabelled(scanner: Scanner, request: Request, train: Samples) -> None:
    present = train.labels.present()
    if "" in present and train.unit != "rows" and not (train.is_typed and request.drop_unlabelled):
        assert isinstance(train.images, Entries)
        first = next(entry for entry in train.images if not entry.label)
        raise UserError(
            f"{os.path.join(first.container, first.name)} has no class. Put the training images in one folder for each "
            "class; or name a table of paths and labels with --train-dir; or give --label-column file-name."
            f"{_name_unread_files(scanner, request.root)}"
        )
    if len(present) == 1 and train.unit == "files" and not request.classes:
        (only_class,) = present
        advice = _ways_to_more_classes(scanner, train.place, only_class) + _name_unread_files(scanner, request.root)
        raise UserError(f"{train.place} has only the class {only_class}. {advice}")


def _ways_to_more_classes(scanner: Scanner, folder: Path, only_class: str) -> str:
    sentences = ["Name the folder that holds all classes."]
    inner = folder / only_class
    if inner.is_dir() and len(scanner.look(inner)[0]) > 1:
        sentences.append(f"If the folders in {inner} are the classes, name that folder.")
    if table := next(filter(is_table, _files_near(scanner, folder)), None):
        sentences.append(f"If {table} labels the images, give it as --train-dir, and their folder as --image-root.")
    return " ".join(sentences)


def _files_near(scanner: Scanner, root: Path) -> Iterator[Path]:
    """In the folder and one level down, apart from images."""
    if not root.is_dir():
        return
    readable = (inner for inner in scanner.look(root)[0] if os.access(inner, os.R_OK | os.X_OK))
    for folder in (root, *readable):
        yield from (folder / name for name in scanner.look(folder)[1] if not is_image(name))


def _name_unread_files(scanner: Scanner, root: Path) -> str:
    """A sentence that names the data files of an unsupported format."""
    names = [file.name for file in _files_near(scanner, root) if file.name.lower().endswith(UNREAD_DATA)]
    if not names:
        return ""
    return (
        f" These files are in a format that is not read: {', '.join(names[:SHOWN_FILES])}. "
        "Save labels as a CSV of paths and labels, and arrays of images as .npz."
    )


def _ask_about_unread_labels(scanner: Scanner, request: Request, unread: list[Path]) -> None:
    for path in unread:
        scanner.pass_over(path, "splits or labels in a format that is not read", warn=True)
    if unread and request.label_column not in labels.FROM_PATH:
        scanner.ask(
            f"{unread[0]} looks as if it held labels or splits, but its format is not read. Save it as a CSV of paths "
            "and labels; or, if the folders are the classes, give --label-column top-folder or folder."
        )


def _validation(places: Places, classes: list[str]) -> tuple[Samples, str]:
    scanner = places.scanner
    request = places.request
    place = places.splits["val"][0]
    samples, layout = _read(places, "val")
    present = samples.labels.present()
    known = classes or list(request.classes)
    is_wrapped = len(present) == 1 and bool(known) and not present <= set(known)  # as val/images/ is
    is_wrapped &= not samples.label_names  # as a pack of targets has
    if request.val_labels or (not is_table(place) and ("" in present or is_wrapped)):
        assert isinstance(samples.images, Entries)
        source = request.val_labels or flat_labels.find(scanner, place)
        entries = Entries(flat_labels.attach(scanner, request, list(samples.images), source))
        samples = Samples.of_entries(source, "val", entries, samples.unit, is_typed=True)
        return _named(places, samples, known), f"{place.name}, labelled by {source.name}"
    return _named(places, samples, classes) if is_table(place) else samples, layout


def _test(places: Places, classes: list[str]) -> dict[str, tuple[Samples, str]]:
    """The result is empty if the test split has no labels."""
    place = places.splits["test"][0]
    for path in places.splits["test"]:
        places.scanner.pass_over(path, UNLABELLED_TEST_SPLIT)
    if is_table(place) and not places.table(place).label:
        return {}
    samples, layout = _read(places, "test")
    if is_table(place) and samples.labels.present().isdisjoint(classes):
        samples = _named(places, samples, classes)
    return {} if samples.unit == "files" and samples.labels.present() == {""} else {"test": (samples, layout)}


def _could_validate(request: Request, samples: Samples, classes: list[str]) -> bool:
    tested = samples.labels.present(samples.rows_in("test"))
    can_be_scored = tested <= set(classes) or vectors.are_wanted(request, samples)
    return samples.role == "val" or bool(len(samples.rows_in("val"))) or bool(tested and can_be_scored)


def _named(places: Places, samples: Samples, classes: list[str]) -> Samples:
    """Turns a list's numbers into class names: as the training list does, or else by their order."""
    if vectors.are_wanted(places.request, samples):
        return samples
    present = samples.labels.present() - {""}
    names = places.class_of_label
    known = set(classes)
    if not all(names.get(label) in known for label in present):
        names = labels.names_of_numbers(places.scanner, present, classes, samples.place)
    return samples.relabelled(names)
