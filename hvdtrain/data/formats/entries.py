"""Millions of entries in little more memory than their names."""

import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, islice

import numpy as np

from hvdtrain.data.formats.scanning import LOOSE_FILE, Entry
from hvdtrain.errors import UserError

CHUNK = 4096  # entries are converted so many at a time, which is far quicker than one by one
ENCODING = sys.getfilesystemencoding(), "surrogateescape"
SORTED_BYTES = 255  # no file system has longer names


class Numbering(dict[str, int]):
    """Numbers each name when it is first asked for."""

    def __init__(self) -> None:
        self.names: list[str] = []

    def __missing__(self, name: str) -> int:
        self[name] = len(self.names)
        self.names.append(name)
        return self[name]


class Entries:
    """A list of Entry, kept as columns."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.label_numbers = Numbering()
        self.container_numbers = Numbering()
        self.labels = array("i")
        self.containers = array("i")
        self.names = bytearray()
        self.name_ends = array("q")
        self.offsets = array("b")  # a byte is enough for loose files
        self.sizes = array("b")
        self.extend(entries)

    def extend(self, entries: Iterable[Entry]) -> None:
        entries = iter(entries)
        while chunk := list(islice(entries, CHUNK)):
            labels, names, containers, offsets, sizes = zip(*chunk, strict=True)
            self._add(labels, _encoded(names), containers, offsets, sizes)

    def add_files(self, labels: Iterable[str], names: Sequence[str], folder: str) -> None:
        count = len(names)
        self._add(labels, _encoded(names), [folder] * count, [LOOSE_FILE] * count, [0] * count)

    def add_from(self, other: "Entries", rows: np.ndarray, on_progress: Callable[[int], object] = int) -> None:
        for chunk in _chunks(rows):
            on_progress(0)
            labels, containers, offsets, sizes = other._columns(chunk)
            self._add(labels, other._encoded_names(chunk), containers, offsets, sizes)

    def _add(
        self,
        labels: Iterable[str],
        names: list[bytes],
        containers: Iterable[str],
        offsets: Sequence[int],
        sizes: Sequence[int],
    ) -> None:
        self.name_ends.extend(islice(accumulate(map(len, names), initial=len(self.names)), 1, None))
        self.names += b"".join(names)
        self.labels.extend(map(self.label_numbers.__getitem__, labels))
        self.containers.extend(map(self.container_numbers.__getitem__, containers))
        self.offsets = _extended(self.offsets, offsets)
        self.sizes = _extended(self.sizes, sizes)

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Entry]:
        return self.at(np.arange(len(self), dtype=np.int32))

    def at(self, rows: np.ndarray) -> Iterator[Entry]:
        for chunk in _chunks(rows):
            labels, *places = self._columns(chunk)
            yield from map(Entry._make, zip(labels, self.names_at(chunk), *places, strict=True))

    def names_at(self, rows: np.ndarray) -> Iterator[str]:
        for chunk in _chunks(rows):
            yield from [name.decode(*ENCODING) for name in self._encoded_names(chunk)]

    def place_of(self, row: int) -> tuple[str, str]:
        """Its container and its name."""
        start = self.name_ends[row - 1] if row else 0
        name = self.names[start : self.name_ends[row]].decode(*ENCODING)
        return self.container_numbers.names[self.containers[row]], name

    def file_names(self, count: int) -> Iterator[bytes]:
        """Parts of one text: the first names without their folders, with slashes between."""
        for number, chunk in enumerate(_chunks(np.arange(count, dtype=np.int32))):
            yield b"/" * (number > 0) + b"/".join(self._file_names(chunk))

    def _columns(self, rows: np.ndarray) -> tuple[Iterable[str], Iterable[str], list[int], list[int]]:
        """Labels, containers, offsets and sizes."""
        labels, containers, offsets, sizes = (
            np.asarray(column)[rows].tolist() for column in (self.labels, self.containers, self.offsets, self.sizes)
        )
        labels = map(self.label_numbers.names.__getitem__, labels)
        return labels, map(self.container_numbers.names.__getitem__, containers), offsets, sizes

    def _encoded_names(self, rows: np.ndarray) -> list[bytes]:
        ends = np.asarray(self.name_ends)
        starts = np.where(rows > 0, ends[rows - 1], 0)
        with memoryview(self.names) as names:
            return [names[start:end].tobytes() for start, end in zip(starts.tolist(), ends[rows].tolist(), strict=True)]

    def _file_names(self, rows: np.ndarray) -> list[bytes]:
        return [name.rpartition(b"/")[2] for name in self._encoded_names(rows)]

    def arrays(self) -> dict[str, np.ndarray]:
        """As an index holds them."""
        return {
            "labels": np.asarray(self.labels),
            "names": np.frombuffer(self.names, np.uint8),
            "name_ends": np.asarray(self.name_ends),
            "containers": np.asarray(self.containers),
            "offsets": np.asarray(self.offsets, np.int64),
            "sizes": np.minimum(self.sizes, 2**31 - 1, dtype=np.int64).astype(np.int32),
        }

    def rows_by_container(self) -> dict[str, np.ndarray]:
        return _groups(self.containers, self.container_numbers)

    def in_order(self, rows: np.ndarray, classes: np.ndarray) -> Iterator[np.ndarray]:
        """Each class's rows by file name and container, so that every layout of the same images gives one order.

        `classes` has the class number of each of `rows`.
        """
        ranks = np.argsort(np.argsort(np.array(self.container_numbers.names, object))).astype(np.int32)
        by_class = rows[np.argsort(classes, kind="stable")]
        for own in filter(len, np.split(by_class, np.cumsum(np.bincount(classes)))):
            keys = np.concatenate([self._sort_keys(chunk) for chunk in _chunks(own)])
            order = np.lexsort((ranks[np.asarray(self.containers)[own]], keys))
            del keys
            yield own[order]

    def _sort_keys(self, rows: np.ndarray) -> np.ndarray:
        names = self._file_names(rows)
        if not b"".join(names).isascii():  # by code point, whatever the locale
            names = [name.decode(*ENCODING).encode("utf-8", "surrogatepass") for name in names]
        return np.array(names, f"S{min(SORTED_BYTES, max(map(len, names)))}")


def _encoded(names: Iterable[str]) -> list[bytes]:
    try:
        return [name.encode(*ENCODING) for name in names]
    except UnicodeEncodeError as error:
        raise UserError(f"No file can be named {error.object} in this locale. Set PYTHONUTF8=1.") from None


def _extended(column: "array[int]", values: Sequence[int]) -> "array[int]":
    if column.itemsize == 1 and max(values) > 127:
        column = array("q", column)
    column.extend(values)
    return column


def _chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + CHUNK] for start in range(0, len(rows), CHUNK))


def _groups(column: "array[int]", numbering: Numbering) -> dict[str, np.ndarray]:
    """The rows of each name that has any."""
    numbers = np.asarray(column)
    rows = np.argsort(numbers, kind="stable").astype(np.int32)
    starts = np.searchsorted(numbers[rows], np.arange(1, len(numbering), dtype=np.int32))
    return {name: group for name, group in zip(numbering.names, np.split(rows, starts), strict=False) if len(group)}
