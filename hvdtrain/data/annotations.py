"""What an index holds for each image besides its class: targets, further columns and groups."""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from hvdtrain.data import targets
from hvdtrain.data.formats.columns import Split
from hvdtrain.data.formats.numbers import read_numbers
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.formats.scanning import Scanner
from hvdtrain.data.index import Arrays, Facts, Images
from hvdtrain.data.splits import identities
from hvdtrain.errors import UserError

NO_GROUP = -1
FEWEST_GROUPS = 3  # a column with fewer values says yes or no


def collect(scanner: Scanner, request: Request, splits: dict[str, Split]) -> tuple[Facts, Arrays]:
    likely = {} if "train" not in splits or request.group_column else _likely_groups(request, splits["train"])
    arrays = _targets(splits) | _extra_columns(request, splits) | _groups(request, splits)
    for heading in likely:
        scanner.notices += _shared_with_training(heading, splits)
    if likely:
        arrays["likely_groups"] = np.stack(list(likely.values()))
    return {"task": request.task, "extra_columns": request.extra_headings, "likely_groups": list(likely)}, arrays


def _targets(splits: dict[str, Split]) -> Arrays:
    tables = [(split, table) for split in splits.values() if (table := split.samples.targets) is not None]
    if not tables:
        return {}
    return {"targets": targets.joined([split.of_rows(split.samples.labels, table) for split, table in tables])}


def _extra_columns(request: Request, splits: dict[str, Split]) -> Arrays:
    def values_of(split: Split, heading: str) -> np.ndarray:
        if not (column := split.samples.columns.get(heading)):
            return np.full(len(split.rows), np.nan)
        subject = f"The column {heading!r} of {split.samples.place} has the value"
        return split.of_rows(column, read_numbers(column.cells, subject, "--extra-columns takes only numbers."))

    if not request.extra_headings:
        return {}
    tables = [np.stack([values_of(split, each) for each in request.extra_headings], 1) for split in splits.values()]
    return {"extra_columns": np.concatenate(tables)}


def _groups(request: Request, splits: dict[str, Split]) -> Arrays:
    """Each row's group, as a number that is taken from its name. A split that names none has zeros."""
    if request.group_column and not request.group_heading:
        return {}
    numbers = []
    names: dict[str, None] = {}
    first_split_of: dict[str, str] = {}
    for name, split in splits.items():
        if (groups := split.samples.groups) is None:
            numbers.append(np.zeros(len(split.rows), identities.DTYPE))
            continue
        for group in sorted(groups.present(split.rows) - {""}) if name != "test" else ():
            if first_split_of.setdefault(group, name) != name:
                raise UserError(
                    f"The {request.group_heading or 'group'} {group!r} has images in both training and validation. "
                    "Keep each on one side, or pass --group-column none."
                )
        names |= dict.fromkeys(groups.cells)
        numbers.append(split.of_rows(groups, np.array(list(map(identities.of_group, groups.cells)), identities.DTYPE)))
    if not names:
        return {}
    return {"groups": np.concatenate(numbers), "group_names": np.frombuffer(json.dumps(list(names)).encode(), np.uint8)}


def _likely_groups(request: Request, train: Split) -> dict[str, np.ndarray]:
    """By heading, for each training row, a number that is the same within a group."""
    found = {}
    for heading, column in train.samples.columns.items():
        present = column.present(train.rows) - {""}
        if heading not in request.extra_headings and FEWEST_GROUPS <= len(present) < len(train.rows):
            numbers = np.array([number if cell else NO_GROUP for number, cell in enumerate(column.cells)], np.int32)
            found[heading] = train.of_rows(column, numbers)
    return found


def _shared_with_training(heading: str, splits: dict[str, Split]) -> Iterator[str]:
    """Only warns, because the user has given these splits, and they may be published ones."""
    train = splits["train"]
    trained = train.samples.columns[heading].present(train.rows) - {""}
    for name, split in splits.items():
        column = split.samples.columns.get(heading)
        if name != "train" and column and (shared := int(column.is_among(trained)[split.rows].sum())):
            yield (
                f"WARNING: The column {heading!r} looks like a group, and {shared:,} of the {len(split.rows):,} images "
                "of another split are in the same group as a training image. If it is a group, this leakage makes "
                "their metrics too good."
            )


class Annotator:
    """Gives an image's annotations in JSON's types, for a pack. A missing value is None."""

    def __init__(self, images: Images) -> None:
        self._images = images
        self._headings = images.facts["extra_columns"]
        names = json.loads(images.arrays["group_names"].tobytes()) if "groups" in images.arrays else []
        self._group_names = {identities.of_group(name): name for name in names}

    @property
    def kinds(self) -> dict[str, Any]:
        """Empty where an image has only its class."""
        kinds = {
            "targets": bool(self._images.targets.size),
            "columns": self._headings,
            "groups": bool(self._group_names),
        }
        return {"task": self._images.task} | kinds if any(kinds.values()) else {}

    def of_row(self, row: int) -> dict[str, Any]:
        images = self._images
        found: dict[str, Any] = {}
        if images.targets.size:
            found["targets"] = _plain(targets.as_floats(images.targets[row]))
        if self._headings:
            found["columns"] = dict(zip(self._headings, _plain(images.extra_columns[row]), strict=True))
        if self._group_names:
            found["group"] = self._group_names.get(images.arrays["groups"].item(row), "")
        return found


def _plain(values: np.ndarray) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]
