"""A data set as packed arrays in one file, memory-mapped so that a node's processes share one copy."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.config.tasks import CLASSIFICATION
from hvdtrain.data import targets
from hvdtrain.data.formats import parquet_rows
from hvdtrain.data.formats.scanning import LOOSE_FILE, Entry
from hvdtrain.data.loading.decoding import MAX_IMAGE_BYTES, MissingImage, UnreadableImage, read_bytes
from hvdtrain.data.loading.open_archives import OpenArchives
from hvdtrain.data.splits import identities
from hvdtrain.data.targets import Label

FORMAT_VERSION = 1
DTYPES = {"U8": np.uint8, "I32": np.int32, "I64": np.int64, "U64": np.uint64, "F64": np.float64}
CHANGED = "it has changed since the data was indexed or packed"
Facts = dict[str, Any]
Arrays = dict[str, np.ndarray]


class Images:
    """Rows hold the training split, then validation, and then the test split, which `labels` and `pixels` leave off."""

    def __init__(self, facts: Facts, arrays: Arrays, with_test: bool = False) -> None:
        """With `with_test`, they include the test split too."""
        self.facts = facts
        self.arrays = arrays
        self.all_rows = range(len(arrays["labels"]))
        self.train_rows = range(facts["train_samples"])
        self.val_rows = range(len(self.train_rows), len(self.all_rows) - facts.get("test_samples", 0))
        self.test_rows = self.all_rows[self.val_rows.stop :]
        used = len(self.all_rows) if with_test else self.val_rows.stop
        self.task: str = facts.get("task", CLASSIFICATION)
        self.labels = arrays["labels"][:used]
        self.targets = arrays.get("targets", targets.NONE)[:used]
        self.extra_columns = arrays.get("extra_columns", targets.NONE)[:used]
        self.label_width = 1 + self.targets.shape[1] + self.extra_columns.shape[1]
        self.classes: list[str] = facts["classes"]
        self.pixels = arrays["pixels"][:used] if "pixels" in arrays else None
        self.channels = 3 if self.pixels is None else self.pixels.shape[3]
        self.reads_files = self.pixels is None
        self.ready_shape: tuple[int, ...] | None = None
        self.archives = OpenArchives()
        self._parquet_rows = arrays.get(parquet_rows.TABLE)
        self._parquet = parquet_rows.RowReader(self.archives)

    def entry(self, row: int) -> Entry:
        ends = self.arrays["name_ends"]
        start = ends[row - 1] if row else 0
        name = os.fsdecode(self.arrays["names"][start : ends[row]].tobytes())
        container = self.facts["containers"][self.arrays["containers"][row]]
        label = self.classes[self.arrays["labels"][row]]
        return Entry(label, name, container, int(self.arrays["offsets"][row]), int(self.arrays["sizes"][row]))

    def label(self, row: int) -> Label:
        label = int(self.arrays["labels"][row])
        if self.label_width == 1:
            return label
        tables = (self.arrays[name] for name in ("targets", "extra_columns") if name in self.arrays)
        return np.concatenate([[label], *(targets.as_floats(table[row]) for table in tables)])

    def name(self, row: int) -> str:
        if self.pixels is not None:
            return f"image {row}"
        entry = self.entry(row)
        return os.path.join(entry.container, entry.name)

    def read(self, row: int, max_bytes: int = MAX_IMAGE_BYTES, copy: str | None = None) -> bytes:
        """From the file that holds the image, or from a copy of that file."""
        entry = self.entry(row)
        file = copy or entry.file
        if entry.offset == LOOSE_FILE:
            try:
                return read_bytes(file, max_bytes)
            except MissingImage:
                os.stat(entry.container or ".")  # if the whole folder has gone, this is no bad image
                raise
        if entry.size > max_bytes:
            raise UnreadableImage(f"over the limit of {max_bytes:,} bytes")
        if place := self.parquet_row(row):
            return self._parquet.read(file, place, entry.size)
        # A missing archive is no bad image, so its error goes up as it is.
        return self.archives.read(file, entry.offset, entry.size)

    def in_reading_order(self, rows: list[int]) -> list[int]:
        """As they are, unless some can be reached quickly only after those before them in their file."""
        if self._parquet_rows is None:
            return rows
        stored_column = parquet_rows.ParquetRow._fields.index("stored")
        if self._parquet_rows[:, stored_column].all():
            return rows
        return sorted(rows, key=self.arrays["offsets"].item)

    def parquet_row(self, row: int) -> parquet_rows.ParquetRow | None:
        if self._parquet_rows is None:
            return None
        return parquet_rows.ParquetRow(*self._parquet_rows[self.arrays["offsets"][row]].view(np.uint64).tolist())


class Index(Images):
    """`staged` is the folder of a node's own copies of the files."""

    def __init__(self, path: Path, staged: Path | None = None, with_test: bool = False) -> None:
        self.path = path
        self.staged = staged
        self._with_test = with_test
        super().__init__(*_mapped(path), with_test)
        self._content = self.arrays.get("content")

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.path, self.staged, self._with_test)

    @property
    def content(self) -> np.ndarray:
        """The identity of each image as it is stored."""
        return self.arrays["content"][: len(self.labels)]

    @property
    def identities(self) -> np.ndarray:
        """As `content`, except that the images of a pack have the identities of their originals."""
        return self.arrays.get("originals", self.arrays["content"])[: len(self.labels)]

    def load(self, row: int, max_bytes: int = MAX_IMAGE_BYTES) -> tuple[bytes | np.ndarray, Label]:
        label = self.label(row)
        if self.pixels is not None:
            return self.arrays["pixels"][row], label
        if self.staged:
            copy = staged_file(self.staged, int(self.arrays["versions"][row]))
            with suppress(OSError, ValueError, UnreadableImage):  # the copy has been purged or damaged
                if content := self._checked(row, self.read(row, max_bytes, copy)):
                    return content, label
        return self._checked(row, self.read(row, max_bytes)), label

    def _checked(self, row: int, content: bytes) -> bytes:
        if content and self._content is not None and identities.of_content(content) != self._content.item(row):
            raise UnreadableImage(CHANGED)
        return content


def staged_file(folder: Path, version: int) -> str:
    """A copy is named after the version of its source, so it is never that of an earlier one."""
    name = f"{version:016x}"
    return f"{folder}/{name[:2]}/{name}"


def serialise(facts: Facts, arrays: Arrays) -> list[memoryview]:
    """The buffers of a safetensors file, which share the arrays' memory.

    The library either copies the arrays, or needs the file's name first, and ours is a hash of these buffers.
    """
    arrays = arrays | {"facts": np.frombuffer(json.dumps(facts).encode(), np.uint8)}
    names = {np.dtype(kind): name for name, kind in DTYPES.items()}
    header = {}
    buffers = []
    end = 0
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].itemsize):  # so that each is aligned
        header[name] = {"dtype": names[array.dtype], "shape": array.shape, "data_offsets": [end, end + array.nbytes]}
        buffers.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        end += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return [memoryview(len(text).to_bytes(8, "little") + text), *buffers]


def _mapped(path: Path) -> tuple[Facts, Arrays]:
    mapped = np.memmap(path, np.uint8, "r").view(np.ndarray)
    start = 8 + int.from_bytes(mapped[:8].tobytes(), "little")
    arrays: Arrays = {}
    for name, layout in json.loads(mapped[8:start].tobytes()).items():
        first, end = layout["data_offsets"]
        arrays[name] = mapped[start + first : start + end].view(DTYPES[layout["dtype"]]).reshape(layout["shape"])
    return json.loads(arrays["facts"].tobytes()), arrays
