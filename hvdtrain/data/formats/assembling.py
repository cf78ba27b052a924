"""Makes splits and classes of the samples that a format has read, by the same rules for every format."""

from dataclasses import dataclass

import numpy as np

from hvdtrain.config.tasks import CLASSIFICATION
from hvdtrain.data.formats import label_checks, vectors
from hvdtrain.data.formats.columns import Samples, Split
from hvdtrain.data.formats.labels import sort_classes
from hvdtrain.data.formats.reading import SPLITS, Request
from hvdtrain.data.formats.scanning import Scanner
from hvdtrain.errors import UserError, did_you_mean

IN_TEST_SPLIT = "in the test split"
UNLABELLED_TEST_SPLIT = "in a test split without labels"


@dataclass(frozen=True)
class Assembled:
    classes: list[str]
    splits: dict[str, Split]  # in the order of SPLITS. A test split that stands in for validation is `val`


def assemble(scanner: Scanner, request: Request, parts: list[Samples]) -> Assembled:
    """The classes are the training split's."""
    splits = _choose_rows(scanner, request, parts)
    if any(vectors.are_wanted(request, split.samples) for name, split in splits.items() if name != "test"):
        splits = _with_vectors(scanner, request, splits)
    splits = {name: _labelled(scanner, request, split) for name, split in splits.items()}
    test = splits.pop("test", None)
    if not splits or not all(len(split.rows) for split in splits.values()):
        raise UserError(f"A split of {request.root} has no labelled images. Name another, or another --label-column.")
    first = next(iter(splits.values()))
    classes = list(first.samples.classes) or sort_classes(first.labels)
    _check_labels(scanner, request, first, classes)
    if "train" in splits and len(classes) < 2 and not request.classes and request.task == CLASSIFICATION:
        fix = "Give --label-column" if first.samples.is_typed else "Name the folder that holds all classes"
        raise UserError(f"{first.samples.place} has only the class {classes[0]}. {fix}.")
    if test and _is_usable_test(scanner, test, first, classes):
        if "val" in splits:
            _leave_out(scanner, test, IN_TEST_SPLIT)
            splits["test"] = test
        else:
            scanner.validates_on_test = True
            splits["val"] = test
    if "val" in splits:
        _check_validation(scanner, splits["val"], first, classes)
    if request.group_heading and first.samples.groups is None:
        raise UserError(f"--group-column names a column of a table or of Parquet, but {first.samples.place} has none.")
    if "train" in splits and (absent := [each for each in request.extra_headings if each not in first.samples.columns]):
        raise UserError(f"--extra-columns names {absent[0]!r}, but {first.samples.place} has no such column.")
    return Assembled(classes, splits)


def _choose_rows(scanner: Scanner, request: Request, parts: list[Samples]) -> dict[str, Split]:
    """A place that stands for a split comes before the rows of the training table that say they are in it."""
    by_role = {samples.role: samples for samples in parts}
    chosen = {}
    for role, samples in by_role.items():
        own = {name: Split(samples, rows) for name in SPLITS if len(rows := samples.rows_in(name))}
        takes_test = "val" not in own or (request.val_is_test and "test" in own)
        wanted = "test" if role == "val" and takes_test else role
        if wanted in own:
            chosen[role] = own.pop(wanted)
        elif role != "test":
            raise UserError(f"Found no images for the {role} split in {samples.place}. Check its --split-column.")
        for name, split in own.items():
            if role == "train" and name not in by_role:
                chosen[name] = split
            else:
                _leave_out(scanner, split, f"in the {name} split, which is not taken from there")
    return {name: chosen[name] for name in SPLITS if name in chosen}


def _with_vectors(scanner: Scanner, request: Request, splits: dict[str, Split]) -> dict[str, Split]:
    """A competition's test split may hold anything."""
    try:
        return vectors.read(scanner, request, splits)
    except UserError as error:
        if "test" not in splits:
            raise
        reason = f"in a test split whose labels cannot be used: {error}"
    others = vectors.read(scanner, request, {name: split for name, split in splits.items() if name != "test"})
    _leave_out(scanner, splits["test"], reason, warn=True)
    return others


def _labelled(scanner: Scanner, request: Request, split: Split) -> Split:
    """An empty label gets here only from a format in which it means none, or where the user has said so."""
    samples = split.samples
    drops = request.drop_unlabelled and samples.is_typed and not samples.classes
    no_labels = label_checks.missing(samples.labels.cells) | {""} if drops else {""}
    lacks_label = samples.labels.is_among(no_labels)[split.rows]
    if lacks_label.any():
        is_unexpected = not lacks_label.all() and not request.drop_unlabelled
        _leave_out(scanner, Split(samples, split.rows[lacks_label]), "without a label", warn=is_unexpected)
    return Split(samples, split.rows[~lacks_label])


def _check_labels(scanner: Scanner, request: Request, split: Split, classes: list[str]) -> None:
    samples = split.samples
    if not samples.classes:
        check = label_checks.check_typed if samples.is_typed else label_checks.check_folder_names
        check(scanner, request, classes, samples.place)


def _is_usable_test(scanner: Scanner, test: Split, train: Split, classes: list[str]) -> bool:
    """The test split of a competition has no labels, or one placeholder for all images."""
    present = test.labels
    unknown = present - set(classes)
    has_one_vector = test.samples.targets is not None and len(test.rows) > 1 and len(test.samples.labels.cells) == 1
    if (unknown and len(present) == 1) or has_one_vector:
        _leave_out(scanner, test, UNLABELLED_TEST_SPLIT)
    elif unknown:
        _leave_out(scanner, test, f"in a test split with other classes, such as {min(unknown)}", warn=True)
    elif present and _image_shape(test) != _image_shape(train):
        _leave_out(scanner, test, "in a test split with another size of images", warn=True)
    else:
        return bool(present)
    return False


def _check_validation(scanner: Scanner, val: Split, train: Split, classes: list[str]) -> None:
    present = val.labels
    if unknown := sorted(present - set(classes)):
        raise UserError(
            f"Validation has {len(unknown)} classes that training lacks: {', '.join(unknown[:5])}."
            f"{did_you_mean(unknown[0], classes)} Rename or remove them, or add them to the training split."
        )
    if _image_shape(val) != _image_shape(train):
        raise UserError(f"The images in {val.samples.place} have another size than those for training. Use one size.")
    has_classes = val.samples.targets is None
    if has_classes and val is not train and (absent := [name for name in classes if name not in present]):
        scanner.notices.append(f"Validation has no images of {len(absent)} classes: {', '.join(absent[:5])}.")


def _image_shape(split: Split) -> tuple[int, ...]:
    images = split.samples.images
    return images.shape[1:] if isinstance(images, np.ndarray) else ()


def _leave_out(scanner: Scanner, split: Split, reason: str, warn: bool = False) -> None:
    """Files are counted later, under the reason that their place has."""
    samples = split.samples
    if samples.role == "test":
        scanner.pass_over(samples.place, reason, warn)
    if samples.unit != "files":
        scanner.leave_out(samples.unit, reason, str(samples.place), len(split.rows), warn)
