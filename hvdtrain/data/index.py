"""A data set as packed arrays in one cached file, memory-mapped so that a node's processes share one copy."""

import hashlib
import json
import os
import time
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, cast

import numpy as np

from hvdtrain.data.downloads import mnist
from hvdtrain.data.formats import archives, parquet_rows
from hvdtrain.data.formats.accounting import count_files
from hvdtrain.data.formats.entries import Entries, labels_of
from hvdtrain.data.formats.labels import sort_classes
from hvdtrain.data.formats.reading import Images, Pixels, Request, split_of
from hvdtrain.data.formats.recognition import recognise
from hvdtrain.data.formats.scanning import LOOSE_FILE, Entry, Scanner, stamp
from hvdtrain.data.loading.decoding import MAX_IMAGE_BYTES, MissingImage, UnreadableImage, read_bytes
from hvdtrain.data.loading.open_archives import OpenArchives
from hvdtrain.data.splits import identities
from hvdtrain.errors import UserError
from hvdtrain.files import atomic_write, private_cache_dir

FORMAT_VERSION = 1
READING_VERSION = 4  # raise it when the same files would be read otherwise, so that they are read again
KEPT_VERSIONS = 3
KEPT_SECONDS = 30 * 86400  # since a job last opened it: one that is running has it mapped
DTYPES = {"U8": np.uint8, "I32": np.int32, "I64": np.int64}
Facts = dict[str, Any]
Arrays = dict[str, np.ndarray]


class Index:
    """Rows hold the training split and then validation. `staged` names a node's local copy of the containers."""

    def __init__(self, path: Path, staged: Path | None = None) -> None:
        self.path = path
        self.staged = staged
        mapped = np.memmap(path, np.uint8, "r").view(np.ndarray)
        start = 8 + int.from_bytes(mapped[:8].tobytes(), "little")
        header = json.loads(mapped[8:start].tobytes())
        self.arrays: Arrays = {}
        for name, layout in header.items():
            first, end = layout["data_offsets"]
            content = mapped[start + first : start + end]
            self.arrays[name] = content.view(DTYPES[layout["dtype"]]).reshape(layout["shape"])
        self.facts: dict[str, Any] = json.loads(self.arrays["facts"].tobytes())
        self.labels = self.arrays["labels"]
        self.pixels = self.arrays.get("pixels")
        self.channels = 3 if self.pixels is None else self.pixels.shape[3]
        self.classes: list[str] = self.facts["classes"]
        self.question: str = self.facts.get("question", "")  # the user must answer it before a new run or pack
        self.train_rows = range(self.facts["train_samples"])
        self.val_rows = range(len(self.train_rows), len(self.labels))
        self.reads_files = self.pixels is None
        self._archives = OpenArchives()
        self._parquet_rows = self.arrays.get(parquet_rows.TABLE)
        self._parquet = parquet_rows.RowReader(self._archives)
        self.ready_shape: tuple[int, ...] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.path, self.staged)

    def is_stale(self) -> bool:
        return any(stamp(path) != then for path, then in self.facts["stamps"].items())

    def entry(self, row: int, staged: Path | None = None) -> Entry:
        ends = self.arrays["name_ends"]
        start = ends[row - 1] if row else 0
        name = os.fsdecode(self.arrays["names"][start : ends[row]].tobytes())
        number = int(self.arrays["containers"][row])
        container = str(staged / str(number)) if staged else self.facts["containers"][number]
        label = self.classes[self.labels[row]]
        offset = int(self.arrays["offsets"][row])
        size = int(self.arrays["sizes"][row])
        return Entry(label, name, container, offset, size)

    def name(self, row: int) -> str:
        if self.pixels is not None:
            return f"image {row}"
        return os.path.join(self.facts["containers"][self.arrays["containers"][row]], self.entry(row).name)

    def load(self, row: int, max_bytes: int = MAX_IMAGE_BYTES) -> tuple[bytes | np.ndarray, int]:
        if self.pixels is not None:
            return self.pixels[row], int(self.labels[row])
        if self.staged:
            with suppress(FileNotFoundError, MissingImage):  # a cleaner has purged the copy
                return self._read(row, self.entry(row, self.staged), max_bytes), int(self.labels[row])
        return self._read(row, self.entry(row), max_bytes), int(self.labels[row])

    def _read(self, row: int, entry: Entry, max_bytes: int) -> bytes:
        if entry.offset == LOOSE_FILE:
            try:
                return read_bytes(os.path.join(entry.container, entry.name), max_bytes)
            except MissingImage:
                os.stat(entry.container)  # if the whole folder has gone, this is no bad image
                raise
        if entry.size > max_bytes:
            raise UnreadableImage(f"over the limit of {max_bytes:,} bytes")
        if self._parquet_rows is not None:
            return self._parquet.read(entry.container, self._parquet_row(row), entry.size)
        # A missing archive is no bad image, so its error goes up as it is.
        return self._archives.read(entry.container, entry.offset, entry.size)

    def identities(self, on_progress: Callable[[int], object] = int) -> np.ndarray:
        """Of every row. They are read once for each index."""
        packed = cache(archives.packed_identities)

        def identify(row: int) -> int:
            if self.pixels is not None:
                return identities.of_content(self.pixels[row])
            if self._parquet_rows is not None:
                return self._parquet_row(row).identity
            _, name, container, offset, size = self.entry(row)
            if offset == LOOSE_FILE:
                return identities.of_file(os.path.join(container, name))
            return packed(container).get(offset) or identities.of_byte_range(
                lambda count, start: self._archives.read(container, offset + start, count), size
            )

        return identities.cached(self.path.stem, len(self.labels), identify, on_progress)

    def in_reading_order(self, rows: list[int]) -> list[int]:
        """As they are, unless some can be reached quickly only after those before them in their file."""
        if self._parquet_rows is None:
            return rows
        stored_column = parquet_rows.ParquetRow._fields.index("stored")
        if self._parquet_rows[:, stored_column].all():
            return rows
        return sorted(rows, key=self.arrays["offsets"].item)

    def _parquet_row(self, row: int) -> parquet_rows.ParquetRow:
        assert self._parquet_rows is not None
        return parquet_rows.ParquetRow(*self._parquet_rows[self.arrays["offsets"][row]].view(np.uint64).tolist())


def open_or_build(request: Request, on_progress: Callable[[int], None] = lambda _: None) -> Index:
    key = hashlib.sha256(os.fsencode(repr((FORMAT_VERSION, READING_VERSION, request)))).hexdigest()[:16]
    cached = sorted(index_dir().glob(f"{key}-*.index"), key=stamp, reverse=True)
    for path in cached:
        with suppress(OSError, ValueError, KeyError):
            if not is_intact(path):
                continue
            index = Index(path)
            if not index.is_stale():
                _note_use(path)
                return index
    buffers = serialise(*_scan(Scanner(on_progress), request))
    digest = hashlib.sha256()
    for buffer in buffers:
        digest.update(buffer)
    checksum = _checksum(buffers)
    for path in cached[KEPT_VERSIONS - 1 :]:
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > KEPT_SECONDS:
                path.unlink()
    return Index(store(f"{key}-{digest.hexdigest()[:16]}-{checksum}.index", *buffers))


def _note_use(path: Path) -> None:
    with suppress(OSError):  # the cache may be read-only
        os.utime(path)


def index_dir() -> Path:
    return private_cache_dir("indexes")


def is_intact(path: Path) -> bool:
    with path.open("rb") as file:
        return path.stem.endswith(_checksum(iter(lambda: file.read(2**20), b"")))


def _checksum(buffers: Iterable[bytes | memoryview]) -> str:
    """It shows damage as the hash in an index's name would, and is several times quicker to check at every start."""
    checksum = 0
    for buffer in buffers:
        checksum = zlib.crc32(buffer, checksum)
    return f"{checksum:08x}"


def store(name: str, *buffers: bytes | memoryview) -> Path:
    """The name tells the content, so an intact file stays: under NFS 3, replacing it kills the jobs that map it."""
    path = index_dir() / name
    try:
        with atomic_write(path, replace=path.exists() and not is_intact(path)) as file:
            file.writelines(buffers)
    except OSError as error:
        raise UserError(
            f"Cannot write to {index_dir()}: {error.strerror}. Set HVDTRAIN_CACHE to another folder."
        ) from None
    return path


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


def _scan(scanner: Scanner, request: Request) -> tuple[Facts, Arrays]:
    reading = recognise(scanner, request)
    root = request.root
    entries = Entries()
    name = reading.name or (root.parent.name if split_of(root.name) == "train" else root.name)
    if any(isinstance(split, Pixels) for split in reading.splits.values()):
        facts, arrays = _pack_pixels(root, reading.classes, cast(Mapping[str, Pixels], reading.splits))
        if mnist.is_mnist(arrays["pixels"][: facts["train_samples"], ..., 0]):
            name = "mnist"
        elif name.lower() == "mnist":
            name = f"{name} (not the original)"
    else:
        splits = cast(Mapping[str, Images], reading.splits)
        classes = reading.classes or sort_classes(set().union(*map(labels_of, splits.values())))
        entries = in_row_order(scanner, classes, splits)
        train_samples = len(splits.get("train", ()))
        splits = reading.splits = {}  # frees their memory
        facts, arrays = pack_entries(classes, entries, train_samples)
    count_files(scanner, request, entries)
    facts |= {
        "name": name,
        "layout": reading.layout,
        "notices": list(dict.fromkeys(scanner.notices)),
        "question": scanner.question,
        "validates_on_test": scanner.validates_on_test,
        "found": scanner.found,
        "left_out": [asdict(kind) for kind in scanner.left_out.values()],
        "stamps": scanner.stamps,
    }
    return facts, arrays | reading.arrays


def in_row_order(scanner: Scanner, classes: list[str], splits: Mapping[str, Images]) -> Entries:
    ordered = Entries(classes=classes)
    for split in (splits.get("train", []), splits.get("val", [])):
        entries = split if isinstance(split, Entries) else Entries(split)
        for rows in entries.in_order(classes):
            scanner.tick()
            ordered.add_from(entries, rows)
    assert len(ordered) == sum(map(len, splits.values())), "a format gave a label that is no class, or a third split"
    return ordered


def pack_entries(classes: list[str], entries: Entries, train_samples: int) -> tuple[Facts, Arrays]:
    arrays = entries.arrays()
    facts = _facts(classes, train_samples, arrays["labels"], entries.file_names())
    return facts | {"containers": entries.container_numbers.names}, arrays


def _pack_pixels(root: Path, classes: list[str], splits: Mapping[str, Pixels]) -> tuple[Facts, Arrays]:
    images, labels = zip(*(splits[split] for split in ("train", "val") if split in splits), strict=True)
    present = np.arange(len(classes)) if classes else np.unique(labels[0])
    if images[-1].shape[1:] != images[0].shape[1:] or not np.isin(np.concatenate(labels), present).all():
        raise UserError(f"Validation has another size of images, or other classes, than training in {root}.")
    pixels = np.ascontiguousarray(np.concatenate(images))
    numbers = np.searchsorted(present, np.concatenate(labels)).astype(np.int32)
    train_samples = len(labels[0]) if "train" in splits else 0
    facts = _facts(classes or [str(label) for label in present], train_samples, numbers, [pixels.data])
    return facts | {"containers": []}, {"pixels": pixels, "labels": numbers}


def _facts(classes: list[str], train_samples: int, labels: np.ndarray, identity: Iterable[bytes | memoryview]) -> Facts:
    """The fingerprint holds no folder's path, so a run resumes after its data has moved."""
    digest = hashlib.sha256(json.dumps([classes, train_samples]).encode())
    digest.update(labels.data)
    for buffer in identity:
        digest.update(buffer)
    return {"classes": classes, "train_samples": train_samples, "fingerprint": digest.hexdigest()[:16]}
