"""Where each image of a Parquet file lies, and how it is read from there."""

import mmap
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hvdtrain.data.formats.parquet_pages import Locator, Place
from hvdtrain.data.loading.open_archives import OpenArchives
from hvdtrain.data.splits import identities

TABLE = "parquet_rows"  # its name in the index. An entry's offset is a row of it
BATCH_BYTES = 2**24


class ParquetRow(NamedTuple):
    offset: int  # a Place, if one was found
    stored: int
    unpacked: int
    skip: int
    column: int
    group: int
    place_in_group: int
    identity: int


def open_file(path: str) -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)


def survey(file: Any, path: Path, column_name: str) -> Iterator[tuple[ParquetRow, int, int]]:
    """Each row, with the size of its image and that of its row group."""
    column = [each.path for each in file.schema].index(column_name)
    for group in range(file.num_row_groups):
        chunk = file.metadata.row_group(group).column(column)
        start = chunk.dictionary_page_offset or chunk.data_page_offset
        with path.open("rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            locator = Locator(mapped, start, start + chunk.total_compressed_size, chunk.compression)
            for number, value in enumerate(value for batch in _batches(file, group, column) for value in batch):
                row = ParquetRow(*locator.place_of(value), column, group, number, identities.of_content(value))
                yield row, len(value), chunk.total_uncompressed_size


class RowReader:
    """Safe on any number of threads. A row without a place costs its group up to there, so ask for those in order."""

    def __init__(self, archives: OpenArchives) -> None:
        self._archives = archives
        self._lock = threading.Lock()
        self._group: tuple[str, int] | None = None
        self._rest: Iterator[list[bytes]] = iter(())
        self._recent: deque[tuple[int, list[bytes]]] = deque(maxlen=2)  # batches, after the place of their first row

    def read(self, path: str, row: ParquetRow, size: int) -> bytes:
        if row.stored:
            return Place(*row[:4]).value(self._archives.read(path, row.offset, row.stored), size)
        with self._lock:
            if self._group != (path, row.group) or row.place_in_group < self._recent[0][0]:
                self._group = (path, row.group)
                self._rest = _batches(open_file(path), row.group, row.column)
                self._recent.extend([(0, []), (0, [])])
            while (end := self._recent[-1][0] + len(self._recent[-1][1])) <= row.place_in_group:
                self._recent.append((end, next(self._rest)))
            first, batch = self._recent[row.place_in_group >= self._recent[-1][0]]
            return batch[row.place_in_group - first]


def _batches(file: Any, group: int, column: int) -> Iterator[list[bytes]]:
    facts = file.metadata.row_group(group)
    name = file.schema.column(column).path
    rows = max(1, BATCH_BYTES * facts.num_rows // max(1, facts.column(column).total_uncompressed_size))
    for batch in file.iter_batches(min(rows, 1024), [group], [name], use_threads=False):
        values = batch.column(0).flatten()[0] if name.endswith(".bytes") else batch.column(0)
        yield [value or b"" for value in values.to_pylist()]
