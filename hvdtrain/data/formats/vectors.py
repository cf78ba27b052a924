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
from hvdtrain.data.formats import headings, label_checks
from hvdtrain.data.formats.columns import Column, Samples, Split
from hvdtrain.data.formats.labels import composed, from_value, sort_classes
from hvdtrain.data.formats.numbers import is_missing, read_numbers
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.formats.scanning import Scanner
from hvdtrain.errors import UserError, did_you_mean

TAG_SEPARATORS = "|;,"  # the first that any cell holds is the one
QUOTED = re.compile("'([^']*)'|\"([^\"]*)\"")
BINARY = re.compile(r"(-?1|0)([.,]0*)?|0?[.,]\d+|true|false|yes|no", re.IGNORECASE)
LIST = re.compile(r"\[.*\]|\{.*\}|\(\)|\(.*,.*\)(?<!\d\))|\(.*, .*\)", re.DOTALL)  # in a spreadsheet, (1,5) is negative
NUMPY_SCALAR = re.compile(r"np\.\w+\(([^)]*)\)")
ONLY_TARGET = "target"
UNNAMED = re.compile(rf"{ONLY_TARGET}|column \d+")

Item = list[str] | str  # a label cell: the values that it lists, or else its text


def are_wanted(request: Request, samples: Samples) -> bool:
    return request.task != CLASSIFICATION or samples.has_lists


def read(scanner: Scanner, request: Request, splits: dict[str, Split]) -> dict[str, Split]:
    """Each split gets its targets, their names as its classes, and main labels in place of its cells.

    The first split alone decides the names, and which labels are rare.
    """
    parts = [split.with_only_its_cells() for split in splits.values()]
    items = [_items(request, part) for part in parts]
    if request.task == MULTILABEL and not all(map(_is_by_position, parts, items)):
        names, tables = _read_tags(scanner, request, parts, items)
    else:
        names, tables = _read_by_position(scanner, request, parts, items)
    first_cells = parts[0].labels.numbers[next(iter(splits.values())).rows]
    positives = targets.count_positives(tables[0], first_cells)
    if request.task == MULTILABEL and not request.classes:
        known = targets.count_known(tables[0], first_cells)
        _ask_about_negatives(scanner, parts[0], names, known, positives, len(first_cells))
    parts = [_with_targets(request, part, table, names, positives) for part, table in zip(parts, tables, strict=True)]
    if request.task == CLASSIFICATION and all(table.dtype == np.uint8 for table in tables):  # one-hot rows
        parts = [replace(part, targets=None) for part in parts]
    return {name: Split(part, split.rows) for part, (name, split) in zip(parts, splits.items(), strict=True)}


def _ask_about_negatives(
    scanner: Scanner, part: Samples, names: list[str], known: np.ndarray, positives: np.ndarray, images: int
) -> None:
    if len(only_ticked := np.flatnonzero((positives > 0) & (known == positives) & (known < images))):
        scanner.ask(
            f"In {part.place}, the label {names[only_ticked[0]]!r} is either 1 or empty. An empty cell is a missing "
            "label, so nothing could be learnt. If it means that the label is absent, pass --empty-means-absent. "
            "Or name the other labels with --label-column."
        )


def _with_targets(
    request: Request, part: Samples, table: np.ndarray, names: list[str], positives: np.ndarray
) -> Samples:
    main = targets.main_labels(request.task, table, positives).tolist()
    lacks_all = np.concatenate([np.isnan(chunk).all(1) for chunk in targets.in_chunks(table)]).tolist()
    cells = ["" if lacks else names[label] for label, lacks in zip(main, lacks_all, strict=True)]
    return replace(part, labels=Column(cells, part.labels.numbers), classes=names, targets=table)


def _items(request: Request, part: Samples) -> list[Item]:
    items = [_listed(cell) if LIST.fullmatch(cell) else cell for cell in part.labels.cells]
    if not request.empty_means_absent or request.task != MULTILABEL:
        return items
    if _is_by_position(part, items):
        return [[item or "0" for item in each] if isinstance(each, list) else each or "0" for each in items]
    return [each or [] for each in items]


def _listed(cell: str) -> list[str]:
    """As JSON, Python and NumPy write a list or a set."""
    if cell.startswith("["):
        with suppress(ValueError, RecursionError):
            return list(map(from_value, json.loads(cell)))
    inside = NUMPY_SCALAR.sub(r"\1", cell[1:-1])
    if quoted := QUOTED.findall(inside):
        return [single or double for single, double in quoted]
    return [item.strip() for item in inside.split("," if "," in inside else None) if item.strip()]


def _is_by_position(part: Samples, items: list[Item]) -> bool:
    """Whether each label has its place, which says 0 or 1. If not, the cells name the labels that are present."""
    if len(part.label_names) > 1:
        return True
    rows = [each if isinstance(each, list) else [each] for each in items if each != ""]
    values = {value for row in rows for value in row}
    is_even = len({len(row) for row in rows}) <= 1
    return is_even and all(BINARY.fullmatch(value) or is_missing(value) for value in values)


def _read_by_position(
    scanner: Scanner, request: Request, parts: list[Samples], items: list[list[Item]]
) -> tuple[list[str], list[np.ndarray]]:
    names = list(request.classes)
    tables = {}
    for number, (part, of_part) in enumerate(zip(parts, items, strict=True)):
        if are_wanted(request, part):
            values = _values(request, part, of_part)
            own = _names(part, values.shape[1])
            names = names or own
            tables[number] = _in_order(scanner, request, part, values, own, names)
    if request.task == MULTILABEL:
        _read_minus_one(request, list(tables.values()))
    ordered = [tables[at] if at in tables else _one_hot(part, names) for at, part in enumerate(parts)]
    checked = [targets.checked(request.task, table, part.place) for part, table in zip(parts, ordered, strict=True)]
    return names, checked if request.task == REGRESSION else list(map(targets.compact, checked))


def _values(request: Request, part: Samples, items: list[Item]) -> np.ndarray:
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
    """In data without any 0, -1 means absent, as in CelebA. Beside 0 it means uncertain, as in CheXpert."""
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


def _in_order(
    scanner: Scanner, request: Request, part: Samples, values: np.ndarray, own: list[str], names: list[str]
) -> np.ndarray:
    """Columns are matched by name. A label that a split lacks is missing there."""
    if len(set(own)) < len(own):
        raise UserError(f"{part.place} has two label columns of one name. Name each once.")
    is_only_one = len(own) == len(names) == 1
    if own == names or (is_only_one and (request.label_column or any(map(UNNAMED.fullmatch, own + names)))):
        return values
    own = [headings.spelt_as(name, names) for name in own]
    _check_known(part, own, names)
    if absent := [name for name in names if name not in own]:
        scanner.notices.append(
            f"WARNING: {part.place} lacks {len(absent):,} of the {len(names):,} label columns, such as {absent[0]!r}, "
            "so its metrics leave those out."
        )
    ordered = np.full((len(values), len(names)), math.nan)
    ordered[:, [names.index(name) for name in own]] = values
    return ordered


def _read_tags(
    scanner: Scanner, request: Request, parts: list[Samples], items: list[list[Item]]
) -> tuple[list[str], list[np.ndarray]]:
    if in_columns := [part for part in parts if len(part.label_names) > 1]:
        raise UserError(f"{in_columns[0].place} has a column for each label, but another split has not. Use one form.")
    texts = {each for of_part in items for each in of_part if isinstance(each, str) and not is_missing(each)}
    tags_of = _split(texts, request.classes)
    names = list(request.classes or parts[0].classes)
    tables = []
    for part, of_part in zip(parts, items, strict=True):
        tagged = [each if isinstance(each, list) else tags_of.get(each) for each in of_part]
        present = {composed(tag) for tags in tagged for tag in tags or () if tag}
        _refuse_values(part, tagged)
        label_checks.check_tags(scanner, request, present, part.place)
        if not (names := names or sort_classes(present)):
            raise UserError(f"No image in {part.place} has a label. Name another --label-column.")
        _check_known(part, present, names)
        tables.append(_multi_hot(tagged, names))
    return names, tables


def _refuse_values(part: Samples, tagged: list[list[str] | None]) -> None:
    """Nobody gives an image the same tag twice in rows that all have one length."""
    rows = [tags for tags in tagged if tags is not None]
    repeating = next((tags for tags in rows if len(set(tags)) < len(tags)), None)
    if repeating and len(set(map(len, rows))) == 1:
        raise UserError(
            f"{part.place} has the labels {', '.join(repeating):.60} for one image, which look like values and not "
            "like tags. Give each label a column of 0 and 1, or write a list of those, such as [1, 0, 1]."
        )


def _multi_hot(tagged: list[list[str] | None], names: list[str]) -> np.ndarray:
    positions = {name: position for position, name in enumerate(names)}
    table = np.zeros((len(tagged), len(names)), np.uint8)
    for row, tags in zip(table, tagged, strict=True):
        if tags is None:
            row[:] = targets.MISSING
        else:
            row[[positions[composed(tag)] for tag in tags if tag]] = 1
    return table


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
