"""A data set as packed arrays in one cached file, memory-mapped so that a node's processes share one copy."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from hvdtrain.data import identities, mnist
from hvdtrain.data.decoding import MAX_IMAGE_BYTES, UnreadableImage, read_bytes
from hvdtrain.data.formats import archives, idx, layouts
from hvdtrain.data.formats.layouts import Request
from hvdtrain.data.formats.scanning import LOOSE_FILE, Entry, Scanner, stamp
from hvdtrain.data.open_archives import OpenArchives
from hvdtrain.errors import UserError
from hvdtrain.files import atomic_write, cache_dir

FORMAT_VERSION = 1
KEPT_VERSIONS = 3  # a running job may still have an older one mapped
DTYPES = {"U8": np.uint8, "I32": np.int32, "I64": np.int64}


class Index:
    """Rows hold the training split and then validation. `staged` names a node's own copy of the containers."""

    def __init__(self, path: Path, staged: Path | None = None) -> None:
        self.path, self.staged = path, staged
        mapped = np.memmap(path, np.uint8, "r").view(np.ndarray)
        start = 8 + int.from_bytes(mapped[:8].tobytes(), "little")
        self.arrays = {
            name: mapped[start:][slice(*where["data_offsets"])].view(DTYPES[where["dtype"]]).reshape(where["shape"])
            for name, where in json.loads(mapped[8:start].tobytes()).items()
        }
        self.facts: dict[str, Any] = json.loads(self.arrays["facts"].tobytes())
        self.labels = self.arrays["labels"]
        self.pixels = self.arrays.get("pixels")
        self.channels = 3 if self.pixels is None else 1
        self.classes: list[str] = self.facts["classes"]
        self.train_rows = range(self.facts["train_samples"])
        self.val_rows = range(len(self.train_rows), len(self.labels))
        self.reads_files = self.pixels is None
        self._archives = OpenArchives()
        self.ready_shape: tuple[int, ...] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.path, self.staged)

    def is_stale(self) -> bool:
        return any(stamp(path) != then for path, then in self.facts["stamps"].items())

    def entry(self, row: int) -> Entry:
        ends = self.arrays["name_ends"]
        name = os.fsdecode(self.arrays["names"][ends[row - 1] if row else 0 : ends[row]].tobytes())
        number = int(self.arrays["containers"][row])
        container = str(self.staged / str(number)) if self.staged else self.facts["containers"][number]
        place = int(self.arrays["offsets"][row]), int(self.arrays["sizes"][row])
        return Entry(self.classes[self.labels[row]], name, container, *place)

    def name(self, row: int) -> str:
        if self.pixels is not None:
            return f"image {row}"
        return os.path.join(self.facts["containers"][self.arrays["containers"][row]], self.entry(row).name)

    def load(self, row: int, max_bytes: int = MAX_IMAGE_BYTES) -> tuple[bytes | np.ndarray, int]:
        if self.pixels is not None:
            return self.pixels[row], int(self.labels[row])
        entry = self.entry(row)
        if entry.offset == LOOSE_FILE:
            return read_bytes(os.path.join(entry.container, entry.name), max_bytes), int(self.labels[row])
        if entry.size > max_bytes:
            raise UnreadableImage(f"over the limit of {max_bytes:,} bytes")
        # A missing archive is no bad image, so its error goes up as it is.
        return self._archives.read(entry.container, entry.offset, entry.size), int(self.labels[row])

    def identities(self, on_progress: Callable[[int], object] = int) -> np.ndarray:
        """Of every row. They are read once for each index."""
        packed = cache(archives.packed_identities)

        def identify(row: int) -> int:
            if self.pixels is not None:
                return identities.of_content(self.pixels[row])
            _, name, container, offset, size = self.entry(row)
            if offset == LOOSE_FILE:
                return identities.of_file(os.path.join(container, name))
            return packed(container).get(offset) or identities.of_part(
                lambda count, start: self._archives.read(container, offset + start, count), size
            )

        return identities.cached(self.path.stem, len(self.labels), identify, on_progress)


def open_or_build(request: Request, on_progress: Callable[[int], None] = lambda _: None) -> Index:
    key = hashlib.sha256(os.fsencode(repr((FORMAT_VERSION, request)))).hexdigest()[:16]
    cached = sorted(index_dir().glob(f"{key}-*.index"), key=stamp, reverse=True)
    for path in cached:
        with suppress(OSError, ValueError, KeyError):
            if is_intact(path) and not (index := Index(path)).is_stale():
                return index
    content = serialise(*_scan(Scanner(on_progress), request))
    for path in cached[KEPT_VERSIONS - 1 :]:
        path.unlink(missing_ok=True)
    return Index(store(f"{key}-{hashlib.sha256(content).hexdigest()[:16]}.index", content))


def index_dir() -> Path:
    return cache_dir() / "indexes"


def is_intact(path: Path) -> bool:
    with path.open("rb") as file:
        return path.stem.endswith(hashlib.file_digest(file, "sha256").hexdigest()[:16])


def store(name: str, content: bytes) -> Path:
    try:
        index_dir().mkdir(exist_ok=True)
        with atomic_write(index_dir() / name) as file:
            file.write(content)
    except OSError as error:
        raise UserError(
            f"Cannot write to {index_dir()}: {error.strerror}. Set HVDTRAIN_CACHE to another folder."
        ) from None
    return index_dir() / name


def serialise(facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> bytes:
    return safetensors.numpy.save(arrays | {"facts": np.frombuffer(json.dumps(facts).encode(), np.uint8)})


def pack_entries(classes: list[str], splits: dict[str, list[Entry]]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Sorts by class and file name, so that every layout of the same images gives the same rows."""
    numbers = {name: number for number, name in enumerate(classes)}
    entries = [
        entry
        for split in ("train", "val")
        for entry in sorted(splits[split], key=lambda e: (numbers[e.label], e.name.rpartition("/")[2], e.container))
    ]
    containers = {name: number for number, name in enumerate(dict.fromkeys(entry.container for entry in entries))}
    names = [os.fsencode(entry.name) for entry in entries]
    arrays: dict[str, np.ndarray] = {
        "labels": np.array([numbers[entry.label] for entry in entries], np.int32),
        "names": np.frombuffer(b"".join(names), np.uint8),
        "name_ends": np.cumsum([len(name) for name in names], dtype=np.int64),
        "containers": np.array([containers[entry.container] for entry in entries], np.int32),
        "offsets": np.array([entry.offset for entry in entries], np.int64),
        "sizes": np.array([min(entry.size, 2**31 - 1) for entry in entries], np.int32),
    }
    identity = b"/".join(name.rpartition(b"/")[2] for name in names)
    return _facts(classes, len(splits["train"]), arrays["labels"], identity) | {"containers": list(containers)}, arrays


def _scan(scanner: Scanner, request: Request) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    root = request.data_dir or request.train_dir or request.val_dir
    assert root is not None
    name = root.parent.name if layouts.SPLIT_NAMES["train"].fullmatch(root.name) else root.name
    if root.is_dir() and (files := idx.find(scanner, root)):
        if request.val_dir and request.val_dir != root:
            own = idx.find(scanner, request.val_dir) if request.val_dir.is_dir() else {}
            if ("val", "images") not in own:
                raise UserError(
                    f"{root} holds IDX files, but {request.val_dir} has no t10k files. Leave out --val-dir."
                )
            files |= {key: path for key, path in own.items() if key[0] == "val"}
        facts, arrays = _pack_pixels(scanner, files)
        genuine = mnist.is_mnist(arrays["pixels"][: facts["train_samples"], ..., 0])
        name = "mnist" if genuine else f"{name} (not the original)" if name.lower() == "mnist" else name
    else:
        facts, arrays = pack_entries(*layouts.read(scanner, request))
    return facts | {"name": name, "stamps": scanner.stamps, "notices": scanner.notices}, arrays


def _pack_pixels(scanner: Scanner, files: idx.Files) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    splits = ["train", "val"] if any(split == "val" for split, _ in files) else ["train"]
    images, labels = zip(*(idx.read_split(scanner, files, split) for split in splits), strict=True)
    present = np.unique(labels[0])
    if images[-1].shape[1:] != images[0].shape[1:] or not np.isin(labels[-1], present).all():
        raise UserError(f"{files['val', 'images']} has another size, or other classes, than the training images.")
    pixels = np.concatenate(images)[..., None]
    numbers = np.searchsorted(present, np.concatenate(labels)).astype(np.int32)
    facts = _facts([str(label) for label in present], len(labels[0]), numbers, pixels.data)
    return facts | {"containers": []}, {"pixels": pixels, "labels": numbers}


def _facts(classes: list[str], train_samples: int, labels: np.ndarray, identity: bytes | memoryview) -> dict[str, Any]:
    """The fingerprint holds no folder's path, so a run resumes after its data has moved."""
    digest = hashlib.sha256(json.dumps([classes, train_samples]).encode() + labels.tobytes())
    digest.update(identity)
    return {"classes": classes, "train_samples": train_samples, "fingerprint": digest.hexdigest()[:16]}
