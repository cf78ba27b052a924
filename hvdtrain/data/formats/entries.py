"""Millions of entries in little more memory than their names."""

import os
from array import array
from collections.abc import Iterable, Iterator

import numpy as np

from hvdtrain.data.formats.scanning import Entry

SORTED_BYTES = 255  # no file system has longer names


class Numbering(dict[str, int]):
    """Numbers each name when it is first asked for."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names = list(names)
        super().__init__((name, number) for number, name in enumerate(self.names))

    def __missing__(self, name: str) -> int:
        self[name] = len(self.names)
        self.names.append(name)
        return self[name]


class Entries:
    """A list of Entry, kept as columns."""

    def __init__(self, entries: Iterable[Entry] = (), classes: Iterable[str] = ()) -> None:
        self.label_numbers, self.container_numbers = Numbering(classes), Numbering()
        self.labels, self.containers, self.sizes = array("i"), array("i"), array("i")
        self.names, self.name_ends, self.offsets = bytearray(), array("q"), array("q")
        for entry in entries:
            self.append(entry)

    def append(self, entry: Entry) -> None:
        label, name, container, offset, size = entry
        self.labels.append(self.label_numbers[label])
        self.names += name.encode() if name.isascii() else os.fsencode(name)
        self.name_ends.append(len(self.names))
        self.containers.append(self.container_numbers[container])
        self.offsets.append(offset)
        self.sizes.append(min(size, 2**31 - 1))

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Entry]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, row: int) -> Entry:
        label = self.label_numbers.names[self.labels[row]]
        container = self.container_numbers.names[self.containers[row]]
        return Entry(label, self.name(row), container, self.offsets[row], self.sizes[row])

    def raw_name(self, row: int) -> bytes:
        return bytes(self.names[self.name_ends[row - 1] if row else 0 : self.name_ends[row]])

    def name(self, row: int) -> str:
        return name.decode() if (name := self.raw_name(row)).isascii() else os.fsdecode(name)

    def rows_by_container(self) -> dict[str, memoryview]:
        return _groups(self.containers, self.container_numbers)

    def in_order(self, classes: list[str]) -> Iterator[Entry]:
        """By class, file name and container, so that every layout of the same images gives the same rows."""
        ranks = np.argsort(np.argsort(np.array(self.container_numbers.names, object))).astype(np.int32)
        by_label = _groups(self.labels, self.label_numbers)
        for rows in (by_label[label] for label in classes if label in by_label):
            width = min(SORTED_BYTES, max((len(self._sort_key(row)) for row in rows), default=1))
            keys = np.fromiter(map(self._sort_key, rows), f"S{width}", len(rows))
            order = np.lexsort((ranks[np.asarray(self.containers)[np.asarray(rows)]], keys))
            yield from (self[rows[place]] for place in order.data)

    def _sort_key(self, row: int) -> bytes:
        return self.name(row).rpartition("/")[2].encode(errors="surrogatepass")


def labels_of(entries: Iterable[Entry]) -> set[str]:
    return set(entries.label_numbers) if isinstance(entries, Entries) else {entry.label for entry in entries}


def _groups(column: "array[int]", numbering: Numbering) -> dict[str, memoryview]:
    numbers = np.asarray(column)
    ends = np.cumsum(np.bincount(numbers, minlength=len(numbering)))
    rows = np.split(np.argsort(numbers, kind="stable").astype(np.int32), ends[:-1])
    return {name: rows[number].data for name, number in numbering.items()}
