"""A data set of image files: reads each split from its place, and makes sure that their classes fit together."""

import os
from pathlib import Path

from hvdtrain.data.formats import archives, flat_labels, labels, tables, trees
from hvdtrain.data.formats.entries import Entries, labels_of
from hvdtrain.data.formats.places import Places
from hvdtrain.data.formats.reading import Images, Reading, Request
from hvdtrain.data.formats.scanning import LOOSE_FILE, Scanner
from hvdtrain.data.formats.tables import Table
from hvdtrain.errors import UserError, did_you_mean

TEST_SPLIT = "in the test split"


def read(scanner: Scanner, request: Request) -> Reading:
    """The classes are the training split's."""
    places = Places(scanner, request)
    places.find()
    splits: dict[str, Images] = {}
    layout: dict[str, str] = {}
    classes: list[str] = []
    if paths := places.splits.get("train"):
        splits, layout["training"] = _read(scanner, request, paths, "train")
        classes = _training_classes(splits["train"], paths[0], request)
        if _is_table(paths[0]) and "test" in splits and "val" not in splits:
            splits["val"] = splits.pop("test")
            if "val" not in places.splits:
                scanner.use_test_split(f"the test rows of {paths[0].name}")
        _leave_out(scanner, splits.pop("test", []), paths[0], TEST_SPLIT)
        if "val" in places.splits:
            _leave_out(scanner, splits.pop("val", []), paths[0], "replaced by another validation split")
    for path in places.splits.get("test", []):
        scanner.pass_over(path, TEST_SPLIT)
    if "val" in places.splits:
        splits["val"], layout["validation"] = _validation(scanner, request, places, classes)
        if not request.val_dir and archives.is_packed_from_test_split(places.splits["val"][0]):
            scanner.use_test_split("the test split, which the pack's val shards hold")
    elif "val" not in splits and "test" in places.splits and (tested := _test(scanner, request, places, classes)):
        splits["val"], layout["validation"] = tested
    if "val" not in splits:
        places.refuse_missed_validation(classes)
    asks_for_table = request.path_column or request.image_root or request.label_column not in (None, *labels.FROM_PATH)
    if (asks_for_table or request.names_split_column) and not scanner.found["rows"]:
        raise UserError(
            f"A column or --image-root is given, but no table that lists images was found in {request.root}. "
            f"Name it with --train-dir. Without a table, --label-column may be {', '.join(labels.FROM_PATH)}."
        )
    present = labels_of(splits.get("val", []))
    classes = classes or labels.sort_classes(present)
    _check_validation(scanner, present, classes)
    return Reading("; ".join(f"{split} from {place}" for split, place in layout.items()), splits, classes)


def _training_classes(entries: Images, place: Path, request: Request) -> list[str]:
    if "" in (names := labels_of(entries)):
        first = next(entry for entry in entries if not entry.label)
        raise UserError(
            f"{os.path.join(first.container, first.name)} has no class. Put the training images in one folder for each "
            "class; or name a table of paths and labels with --train-dir; or give --label-column file-name."
        )
    if len(names) < 2 and not request.classes:
        unread = [path for path in sorted(place.glob("*")) if _is_table(path)]
        fix = f"; or, if {unread[0].name} is to label the images, give it as --train-dir" if unread else ""
        fix = "Give --label-column" if _is_table(place) else f"Name the folder that holds all classes{fix}"
        raise UserError(f"{place} has only the class {min(names)}. {fix}.")
    return labels.sort_classes(names)


def _check_validation(scanner: Scanner, present: set[str], classes: list[str]) -> None:
    if unknown := sorted(present - set(classes)):
        raise UserError(
            f"Validation has {len(unknown)} classes that training lacks: {', '.join(unknown[:5])}."
            f"{did_you_mean(unknown[0], classes)} Rename or remove them, or add them to the training split."
        )
    if present and (absent := [name for name in classes if name not in present]):
        scanner.notices.append(f"Validation has no images of {len(absent)} classes: {', '.join(absent[:5])}.")


def _validation(scanner: Scanner, request: Request, places: Places, classes: list[str]) -> tuple[Images, str]:
    place = places.splits["val"][0]
    entries, layout = _read_validation(scanner, request, places.splits["val"])
    present = labels_of(entries)
    known = classes or list(request.classes)
    wrapped = len(present) == 1 and bool(known) and not present <= set(known) and not _is_table(place)
    if request.val_labels or "" in present or wrapped:
        source = request.val_labels or flat_labels.find(scanner, place)
        entries = flat_labels.attach(scanner, request, list(entries), source)
        layout = f"{place.name}, labelled by {source.name}"
        return _named(scanner, entries, known, places, source), layout
    return _named(scanner, entries, classes, places, place) if _is_table(place) else entries, layout


def _test(scanner: Scanner, request: Request, places: Places, classes: list[str]) -> tuple[Images, str] | None:
    """The test split serves for validation if it has labels, which a competition's has not."""
    place = places.splits["test"][0]
    scanner.pass_over(place, unlabelled := "in a test split without labels")
    if _is_table(place) and not Table(scanner, place, request).label:
        return None
    entries, layout = _read_validation(scanner, request, places.splits["test"])
    if _is_table(place) and labels_of(entries).isdisjoint(classes):
        entries = _named(scanner, entries, classes, places, place)
    if unknown := (present := labels_of(entries)) - set(classes):
        reason = unlabelled if len(present) == 1 else f"in a test split with other classes, such as {min(unknown)}"
        scanner.pass_over(place, reason, warn=len(present) > 1)
        _leave_out(scanner, entries, place, reason)
        return None
    del scanner.passed_over[place]
    scanner.use_test_split(f"the test split, {place}")
    return entries, layout


def _named(scanner: Scanner, entries: Images, classes: list[str], places: Places, source: Path) -> Images:
    """Turns a list's numbers into class names: as the training list does, or else by their order."""
    present = labels_of(entries)
    names = places.class_of_label
    if not all(names.get(label) in classes for label in present):
        names = labels.names_of_numbers(scanner, present, classes, source)
    return Entries(entry._replace(label=names[entry.label]) for entry in entries) if names else entries


def _read_validation(scanner: Scanner, request: Request, paths: list[Path]) -> tuple[Images, str]:
    splits, layout = _read(scanner, request, paths, "val")
    entries = splits.pop("val" if "val" in splits else "test")
    for others in splits.values():
        _leave_out(scanner, others, paths[0], "in another split than validation")
    return entries, layout


def _read(scanner: Scanner, request: Request, paths: list[Path], split: str) -> tuple[dict[str, Images], str]:
    """The images of `split`, and those of the others where a table or a tar holds several; and how they lie."""
    path = paths[0]
    splits = dict[str, Images]()
    if _is_table(path):
        table = Table(scanner, path, request)
        splits.update(table.read(split))
        layout = table.describe()
    elif path.is_dir():
        splits.update(trees.read_folder(scanner, request, path, split))
        tarred = any(map(_is_tarred, splits.values()))
        layout = f"the {'tars' if tarred else 'images'} in {path.name}/"
    else:
        splits.update(trees.read_tars(scanner, request, paths, split))
        layout = f"{len(paths)} tars, {path.name} to {paths[-1].name}" if len(paths) > 1 else f"the tar {path.name}"
    if not splits.get(split) and not (split == "val" and splits.get("test")):
        held = ", ".join(scanner.listing(path)[1][:5] if path.is_dir() else [])
        where = f"for the {split} split in {path}" if any(splits.values()) else f"in {path}"
        raise UserError(f"Found no images {where}{held and f', only {held}'}. docs/data.md lists the layouts.")
    return splits, layout


def _leave_out(scanner: Scanner, entries: Images, place: Path, reason: str) -> None:
    """Rows and members that were read, but are not wanted. Files are counted later."""
    if entries and (_is_table(place) or _is_tarred(entries)):
        scanner.leave_out("rows" if _is_table(place) else "members", reason, next(iter(entries)).name, len(entries))


def _is_tarred(entries: Images) -> bool:
    return bool(entries) and next(iter(entries)).offset != LOOSE_FILE


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in tables.SUFFIXES and not path.is_dir()
