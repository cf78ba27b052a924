"""CIFAR-10's and CIFAR-100's own batches, in the Python or the binary version."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.data.formats.accounting import ask_about_gap
from hvdtrain.data.formats.columns import Reading, Samples, label_column
from hvdtrain.data.formats.idx import MAX_BYTES
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.formats.scanning import Scanner
from hvdtrain.errors import UserError

TRAIN_FILE = re.compile(r"(data_batch_\d+|train)(\.bin)?")
TEST_FILE = re.compile(r"(test_batch|test)(\.bin)?")
CIFAR_10_BATCHES = 5
SHAPE = (3, 32, 32)
IMAGE_BYTES = 3072
LABEL_KEYS = {10: ["labels"], 100: ["coarse_labels", "fine_labels"]}  # in the order of a binary record's first bytes
NAME_FILES = ("batches.meta", "meta", "batches.meta.txt", "{}.txt")


Pixels = tuple[np.ndarray, np.ndarray]  # images, and their labels


def read(scanner: Scanner, request: Request) -> Reading | None:
    if not (folder := _folder(scanner, request.root)):
        return None
    files = {
        "train": _batches(scanner, folder, TRAIN_FILE) if request.data_dir or request.train_dir else [],
        "val": _batches(scanner, _folder(scanner, request.val_dir or folder), TEST_FILE),
    }
    if request.val_dir and not files["val"]:
        raise UserError(f"{folder} holds CIFAR's batches, but {request.val_dir} has no test batch. Drop --val-dir.")
    kind = 10 if "batch" in (files["train"] or files["val"])[0].name else 100
    key = request.label_column or LABEL_KEYS[kind][-1]
    if key not in LABEL_KEYS[kind]:
        raise UserError(f"CIFAR-{kind} has no {key}. --label-column may be: {', '.join(LABEL_KEYS[kind])}.")
    if kind == 10 and 0 < len(files["train"]) < CIFAR_10_BATCHES:
        found = ", ".join(path.name for path in files["train"])
        gap = f"CIFAR-10 has {CIFAR_10_BATCHES} training batches, but here are only {found}"
        ask_about_gap(scanner, request, f"{gap}. Copy the rest")
    classes = _classes(scanner, folder, key)
    parts = []
    for split in filter(files.__getitem__, files):
        batches = [_batch(scanner, path, LABEL_KEYS[kind], key) for path in files[split]]
        images, labels = map(np.concatenate, zip(*batches, strict=True))
        role = "test" if split == "val" and not request.val_dir else split
        place = files[split][0]
        parts.append(Samples(place, role, images, label_column(labels.tolist(), classes, place), classes=classes))
    return Reading(f"CIFAR-{kind}'s batches, with their {key}", parts)


def _folder(scanner: Scanner, root: Path) -> Path | None:
    """One batch stands for the data set that it is part of. torchvision keeps several data sets side by side."""
    if not root.is_dir():
        return root.parent if TRAIN_FILE.fullmatch(root.name) or TEST_FILE.fullmatch(root.name) else None
    places = [root, *(inner for inner in scanner.listing(root)[0] if "cifar" in inner.name.lower())]
    found = [each for each in places if _batches(scanner, each, TRAIN_FILE) or _batches(scanner, each, TEST_FILE)]
    if len(found) > 1:
        raise UserError(f"{root} holds several data sets. Name one with --data-dir: {', '.join(map(str, found))}.")
    return found[0] if found else None


def _batches(scanner: Scanner, folder: Path | None, name: re.Pattern[str]) -> list[Path]:
    return [folder / file for file in scanner.listing(folder)[1] if name.fullmatch(file)] if folder else []


def _batch(scanner: Scanner, path: Path, keys: list[str], key: str) -> Pixels:
    def parse() -> Pixels:
        if path.suffix == ".bin":
            records = np.fromfile(path, np.uint8).reshape(-1, len(keys) + IMAGE_BYTES)
            images = records[:, len(keys) :]
            labels = records[:, keys.index(key)]
        else:
            content = _unpickle(path)
            images = np.asarray(content["data"])
            labels = np.array([int(label) for label in content[key]])
        if images.dtype != np.uint8 or images.shape != (len(labels), IMAGE_BYTES) or not len(labels):
            raise ValueError(f"it has {len(labels)} labels, and pixels of the shape {images.shape}")
        return images.reshape(-1, *SHAPE).transpose(0, 2, 3, 1), labels

    batch: Pixels = _read(scanner, path, parse)
    scanner.found["rows"] += len(batch[1])
    return batch


def _classes(scanner: Scanner, folder: Path, key: str) -> list[str]:
    names = f"{key.removesuffix('s')}_names"
    candidates = [folder / name.format(names) for name in NAME_FILES]
    path = next(filter(Path.is_file, candidates), None)
    if not path:
        return []
    if path.suffix == ".txt":
        return list(_read(scanner, path, lambda: filter(None, map(str.strip, path.read_text().splitlines()))))
    return list(_read(scanner, path, lambda: [_text(name) for name in _unpickle(path)[names]]))


def _read(scanner: Scanner, path: Path, parse: Any) -> Any:
    scanner.use(path)
    scanner.tick()
    if path.exists() and path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES:,} bytes. Save its images as files.")
    try:
        return parse()
    except Exception as error:  # a damaged pickle raises many kinds
        raise UserError(f"{path} is not a whole CIFAR file: {error}. Copy or download it again.") from None


def _unpickle(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = _DataOnly(file, encoding="bytes").load()
    return {_text(key): value.array if isinstance(value, _Array) else value for key, value in content.items()}


def _text(name: str | bytes) -> str:
    return name if isinstance(name, str) else name.decode()


class _DataOnly(pickle.Unpickler):
    """Imports nothing. The few names with which NumPy writes an array of integers get stand-ins of ours."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, _: text.encode("latin-1")
        stand_ins = {
            "ndarray": None,
            "dtype": _Integers,
            "_reconstruct": _Array,
            "_frombuffer": _array,
            "scalar": lambda kind, content: int(_array(content, kind, ())),
        }
        if module.partition(".")[0] != "numpy" or name not in stand_ins:
            raise ValueError(f"it asks to run {module}.{name}, and no code is run from a file")
        return stand_ins[name]


class _Integers:
    def __init__(self, code: str | bytes, *_: object) -> None:
        if not re.fullmatch("[iu][1248]", _text(code)):
            raise ValueError(f"it holds an array of {_text(code)}")
        self.code = _text(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = _text(state[1]) + self.code  # the order of the bytes


class _Array:
    def __init__(self, *_: object) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, by_column, content = state
        self.array = _array(content, kind, shape, "F" if by_column else "C")


def _array(content: bytes, kind: _Integers, shape: tuple[int, ...], order: Any = "C") -> np.ndarray:
    return np.frombuffer(content, kind.code).reshape(shape, order=order)
