"""Turns label cells into vectors of targets, by the same rules for every format.

A cell is one number, several tags, or a list. A format that has several label columns gives their cells as a list.
"""

import json
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from hvdtrain.config.tasks import CLASSIFICATION, MULTILABEL, REGRESSION
from hvdtrain.data import targets
from hvdtrain.data.formats import label_checks
from hvdtrain.data.formats.columns import Column, Samples
from hvdtrain.data.formats.labels import composed, from_value, sort_classes
from hvdtrain.data.formats.numbers import is_missing, read_numbers
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.formats.scanning import Scanner
from hvdtrain.errors import UserError, did_you_mean

TAG_SEPARATORS = "|;,"  # the first that any cell holds is the one
QUOTED = re.compile("'([^']*)'|\"([^\"]*)\"")
BINARY = re.compile(r"(-?1|0)([.,]0*)?|0?[.,]\d+|true|false|yes|no", re.IGNORECASE)
ONLY_TARGET = "target"


def are_wanted(request: Request, samples: Samples) -> bool:
    return request.task != CLASSIFICATION or samples.has_lists


def read(scanner: Scanner, request: Request, parts: list[Samples]) -> list[Samples]:
    """Each part gets its targets, their names as its classes, and main labels in place of its cells."""
    items = [_items(part) for part in parts]
    if request.task == MULTILABEL and not all(map(_is_by_position, parts, items)):
        names, tables = _read_tags(scanner, request, parts, items)
    else:
        names, tables = _read_by_position(request, parts, items)
    positives = targets.count_positives(tables[0], parts[0].labels.numbers)
    parts = [_with_targets(request, *pair, names, positives) for pair in zip(parts, tables, strict=True)]
    is_one_hot = request.task == CLASSIFICATION and all(table.dtype == np.uint8 for table in tables)
    return [replace(part, targets=None) for part in parts] if is_one_hot else parts


def _with_targets(
    request: Request, part: Samples, table: np.ndarray, names: list[str], positives: np.ndarray
) -> Samples:
    main = targets.main_labels(request.task, table, positives).tolist()
    lacks_all = np.concatenate([np.isnan(chunk).all(1) for chunk in targets.in_chunks(table)]).tolist()
    cells = ["" if lacks else names[label] for label, lacks in zip(main, lacks_all, strict=True)]
    return replace(part, labels=Column(cells, part.labels.numbers), classes=names, targets=table)


def _items(part: Samples) -> list[list[str] | str]:
    return [_listed(cell) if cell[:1] + cell[-1:] in ("[]", "()") else cell for cell in part.labels.cells]


def _listed(cell: str) -> list[str]:
    """As JSON, Python and NumPy write a list."""
    with suppress(ValueError, RecursionError):
        return [item if isinstance(item, str) else from_value(item) for item in json.loads(cell)]
    inside = cell[1:-1]
    if quoted := QUOTED.findall(inside):
        return [single or double for single, double in quoted]
    return [item.strip() for item in inside.split("," if "," in inside else None) if item.strip()]


def _is_by_position(part: Samples, items: list[list[str] | str]) -> bool:
    """Whether each label has its place, which says 0 or 1. If not, the cells name the labels that are present."""
    if len(part.label_names) > 1:
        return True
    rows = [each if isinstance(each, list) else [each] for each in items if each != ""]
    values = {value for row in rows for value in row}
    is_even = len({len(row) for row in rows}) <= 1
    return is_even and all(BINARY.fullmatch(value) or is_missing(value) for value in values)


def _read_by_position(
    request: Request, parts: list[Samples], items: list[list[list[str] | str]]
) -> tuple[list[str], list[np.ndarray]]:
    names = list(request.classes)
    tables = {}
    for number, (part, of_part) in enumerate(zip(parts, items, strict=True)):
        if are_wanted(request, part):
            values = _values(request, part, of_part)
            own = _names(part, values.shape[1])
            names = names or own
            tables[number] = _in_order(part, values, own, names)
    if request.task == MULTILABEL:
        _read_minus_one(request, list(tables.values()))
    ordered = [tables[at] if at in tables else _one_hot(part, names) for at, part in enumerate(parts)]
    checked = [targets.checked(request.task, table, part.place) for part, table in zip(parts, ordered, strict=True)]
    return names, checked if request.task == REGRESSION else list(map(targets.compact, checked))


def _values(request: Request, part: Samples, items: list[list[str] | str]) -> np.ndarray:
    rows = [each if isinstance(each, list) else [each] for each in items]
    width = max(map(len, rows))
    if not width or any(len(row) != width for row in rows if row != [""]):
        raise _uneven(request, part)
    cells = Column.of(value for row in rows for value in (row if len(row) == width else [""] * width))
    fix = "Name columns of numbers with --label-column."
    if request.task == CLASSIFICATION:
        fix = "If an image may have several labels, pass --task multilabel."
    return read_numbers(cells.cells, f"{part.place} has the label", fix)[cells.numbers].reshape(-1, width)


def _read_minus_one(request: Request, tables: list[np.ndarray]) -> None:
    """Without any 0 it means absent, as in CelebA. Beside 0 it means uncertain, as in CheXpert."""
    has_zeros = any((table == 0).any() for table in tables)
    if request.drop_unlabelled or not has_zeros:
        for table in tables:
            table[table == -1] = math.nan if has_zeros else 0


def _one_hot(part: Samples, names: list[str]) -> np.ndarray:
    """A split may have plain classes where another has soft labels."""
    cells = part.labels.cells
    _check_known(part, set(cells) - {""}, names)
    return np.array([[float(cell == name) if cell else math.nan for name in names] for cell in cells])


def _names(part: Samples, width: int) -> list[str]:
    for names in (part.label_names, part.classes):
        if len(names) == width:
            return [composed(name) for name in names]
    return [ONLY_TARGET] if width == 1 else [str(number) for number in range(width)]


def _in_order(part: Samples, values: np.ndarray, own: list[str], names: list[str]) -> np.ndarray:
    """Columns are matched by name. A label that a split lacks is missing there."""
    if len(set(own)) < len(own):
        raise UserError(f"{part.place} has two label columns of one name. Name each once.")
    if own == names or len(own) == len(names) == 1:
        return values
    _check_known(part, own, names)
    ordered = np.full((len(values), len(names)), math.nan)
    ordered[:, [names.index(name) for name in own]] = values
    return ordered


def _read_tags(
    scanner: Scanner, request: Request, parts: list[Samples], items: list[list[list[str] | str]]
) -> tuple[list[str], list[np.ndarray]]:
    if in_columns := [part for part in parts if len(part.label_names) > 1]:
        raise UserError(f"{in_columns[0].place} has a column for each label, but another split has not. Use one form.")
    texts = {each for of_part in items for each in of_part if isinstance(each, str) and not is_missing(each)}
    tags_of = _split(texts, request.classes)
    tagged = [[each if isinstance(each, list) else tags_of.get(each) for each in of_part] for of_part in items]
    present = {composed(tag) for of_part in tagged for tags in of_part for tag in tags or ()}
    if not present:
        raise UserError(f"No image in {parts[0].place} has a label. Name another --label-column.")
    label_checks.check_tags(scanner, request, present, parts[0].place)
    names = list(request.classes or parts[0].classes) or sort_classes(present)
    _check_known(parts[0], present, names)
    positions = {name: position for position, name in enumerate(names)}
    tables = [np.zeros((len(of_part), len(names)), np.uint8) for of_part in tagged]
    for table, of_part in zip(tables, tagged, strict=True):
        for row, tags in zip(table, of_part, strict=True):
            if tags is None:
                row[:] = targets.MISSING
            else:
                row[[positions[composed(tag)] for tag in tags]] = 1
    return names, tables


def _split(cells: set[str], known: Sequence[str]) -> dict[str, list[str]]:
    """A space separates tags only where nothing else does. A tag that the model knows stays whole."""
    separator = next((each for each in TAG_SEPARATORS if any(each in cell for cell in cells)), None)
    split = {cell: [tag.strip() for tag in cell.split(separator) if tag.strip()] for cell in cells}
    return split | {cell: [cell] for cell in cells.intersection(known)}


def _check_known(part: Samples, own: Iterable[str], names: list[str]) -> None:
    if unknown := sorted(set(own) - set(names)):
        raise UserError(
            f"{part.place} has the label {unknown[0]!r:.50}, which training lacks.{did_you_mean(unknown[0], names)} "
            f"The labels begin: {', '.join(names[:5])}. Name them alike, or give --label-column."
        )


def _uneven(request: Request, part: Samples) -> UserError:
    fix = "Give each image the same number of targets."
    if request.task == CLASSIFICATION:
        fix = "If an image may have any number of labels, pass --task multilabel."
    return UserError(f"{part.place} gives several labels for one image, in lists of different lengths. {fix}")
