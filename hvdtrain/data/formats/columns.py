"""What every format yields: samples, as a column of images and columns of text."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.data.formats.entries import Entries, Numbering
from hvdtrain.data.formats.labels import from_value
from hvdtrain.errors import UserError


class Column(NamedTuple):
    """Each distinct cell is held once, and a row has its number."""

    cells: list[str]
    numbers: np.ndarray

    @classmethod
    def of(cls, cells: Iterable[str]) -> "Column":
        numbering = Numbering()
        numbers = np.fromiter(map(numbering.__getitem__, cells), np.int32)
        return cls(numbering.names, numbers)

    def present(self, rows: np.ndarray | slice = slice(None)) -> set[str]:
        return {self.cells[number] for number in np.flatnonzero(np.bincount(self.numbers[rows])).tolist()}

    def is_among(self, cells: Collection[str]) -> np.ndarray:
        return np.array([cell in cells for cell in self.cells], bool)[self.numbers]


@dataclass(frozen=True)
class Samples:
    place: Path
    role: str  # the split that the place stands for: train, val or test
    images: Entries | np.ndarray  # or uint8 pixels: images x height x width x channels
    labels: Column  # an empty cell is no label
    splits: Column | None = None  # train, val or test. Without it, all are of the role
    groups: Column | None = None
    classes: Sequence[str] = ()  # where the format names them, in the model's order
    unit: str = "rows"  # in which they are counted: rows, members or files
    is_typed: bool = True  # the labels are cells, and not the names of folders
    label_names: Sequence[str] = ()  # the headings of the label columns
    has_lists: bool = False  # a label cell is a list in JSON, as it is for several columns
    columns: Mapping[str, Column] = field(default_factory=dict)  # --extra-columns, and those that look like groups
    targets: np.ndarray | None = None  # a vector for each of the labels' cells, once vectors.py has read them

    @classmethod
    def of_entries(cls, place: Path, role: str, entries: Entries, unit: str, is_typed: bool) -> "Samples":
        labels = Column(entries.label_numbers.names, np.asarray(entries.labels))
        return cls(place, role, entries, labels, unit=unit, is_typed=is_typed)

    def rows_in(self, split: str) -> np.ndarray:
        if self.splits is None:
            return np.arange(len(self.images) if split == self.role else 0, dtype=np.int32)
        return np.flatnonzero(self.splits.is_among([split])).astype(np.int32)

    def relabelled(self, names: Mapping[str, str]) -> "Samples":
        return replace(self, labels=Column([names.get(cell, cell) for cell in self.labels.cells], self.labels.numbers))


class Split(NamedTuple):
    samples: Samples
    rows: np.ndarray

    @property
    def labels(self) -> set[str]:
        return self.samples.labels.present(self.rows)

    def of_rows(self, column: Column, of_cells: np.ndarray) -> np.ndarray:
        return of_cells[column.numbers[self.rows]]

    def class_numbers(self, classes: list[str]) -> np.ndarray:
        numbers = {name: number for number, name in enumerate(classes)}
        column = self.samples.labels
        return self.of_rows(column, np.array([numbers.get(cell, -1) for cell in column.cells], np.int32))

    def with_only_its_cells(self) -> Samples:
        """The labels of other rows then mean nothing."""
        column = self.samples.labels
        used, own_numbers = np.unique(column.numbers[self.rows], return_inverse=True)
        numbers = np.zeros_like(column.numbers)
        numbers[self.rows] = own_numbers
        return replace(self.samples, labels=Column([column.cells[number] for number in used.tolist()], numbers))


@dataclass
class Reading:
    layout: str
    parts: list[Samples]  # at most one of each role
    name: str = ""  # by default the folder's
    arrays: dict[str, np.ndarray] = field(default_factory=dict)  # what else the index must keep to read the entries


def as_list(values: Iterable[Any]) -> str:
    """Several values as one label cell."""
    return json.dumps([from_value(value) for value in values])


def label_column(values: Iterable[Any], classes: Sequence[str], place: Path) -> Column:
    """Of an array or a typed column. Where the format names the classes, numbers count them."""
    column = Column.of(map(from_value, values))
    if not classes:
        return column
    named = {"": ""} | {name: name for name in classes} | {str(number): name for number, name in enumerate(classes)}
    if unknown := sorted(set(column.cells) - named.keys()):
        raise UserError(
            f"{place} has the label {unknown[0]:.50}, which is not a class: it names {len(classes)}, numbered from 0. "
            "Number the labels so, or choose another --label-column."
        )
    return Column([named[cell] for cell in column.cells], column.numbers)
