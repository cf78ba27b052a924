"""MNIST's IDX files, packed or not, under the names and folders that torchvision and Kaggle give them."""

import gzip
import math
import re
import struct
import zlib
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from hvdtrain.data.formats.columns import Column, Reading, Samples
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.formats.scanning import Scanner
from hvdtrain.errors import UserError

MAX_BYTES = 2**31
TYPE_CODES = {"u1": 0x800, ">i4": 0xC00}
FILE_NAME = re.compile(
    r"(?P<set>.*[-_])?(?P<split>train|t10k|test)[-_.](?P<part>images|labels)[-_.](idx[13][-_.]ubyte|idx2-int)(\.gz)?",
    re.IGNORECASE,
)
FOLDER_NAME = re.compile(r"raw|.*mnist.*|.*ubyte", re.IGNORECASE)

IdxFiles = dict[tuple[str, str], Path]  # by (train or val, images or labels)


def read_data_set(scanner: Scanner, request: Request) -> Reading | None:
    if not (files := _files_at(scanner, request.root)):
        return None
    if request.val_dir and request.val_dir != request.root:
        val_files = _files_at(scanner, request.val_dir)
        if ("val", "images") not in val_files:
            raise UserError(
                f"{request.root} holds IDX files, but {request.val_dir} has no t10k files. Leave out --val-dir."
            )
        files |= {key: path for key, path in val_files.items() if key[0] == "val"}
    roles = {"train": "train"}
    if any(split == "val" for split, _ in files):
        roles["val"] = "val" if request.val_dir else "test"
    parts = [_read_split(scanner, files, split, role) for split, role in roles.items()]
    first = files["train", "images"].name
    if first.lower().startswith("emnist") and request.turns_upright:
        scanner.notices.append("EMNIST stores its images transposed. They are turned upright.")
        parts = [replace(part, images=np.swapaxes(cast(np.ndarray, part.images), 1, 2)) for part in parts]
    return Reading(f"IDX files, such as {first}", parts)


def _files_at(scanner: Scanner, path: Path) -> IdxFiles:
    """One file stands for the whole data set that it is part of."""
    if path.is_dir():
        return find(scanner, path)
    match = FILE_NAME.fullmatch(path.name)
    return find(scanner, path.parent, depth=0, only=match["set"] or "") if match else {}


def find(scanner: Scanner, folder: Path, depth: int = 3, only: str | None = None) -> IdxFiles:
    folders, names = scanner.listing(folder)
    matches = [match for match in map(FILE_NAME.fullmatch, names) if match and only in (None, match["set"] or "")]
    found: IdxFiles = {}
    for match in matches:
        split = "train" if match["split"].lower() == "train" else "val"
        found.setdefault((split, match["part"].lower()), folder / match[0])
    sets = {match["set"]: match[0] for match in matches if (match["split"] + match["part"]).lower() == "trainimages"}
    if len(sets) > 1:
        raise UserError(f"{folder} holds several data sets. Give one as --data-dir: {', '.join(sets.values())}.")
    if len(found) == 4 or depth == 0:
        return found
    inner = {each: find(scanner, each, depth - 1) for each in folders if FOLDER_NAME.fullmatch(each.name)}
    # torchvision keeps several data sets side by side; their files must never be mixed.
    whole = [each for each, files in inner.items() if len(files) > 1]
    chosen = [each for each in whole if each.name.lower() == "mnist"] or whole
    if len(chosen) > 1:
        raise UserError(f"{folder} holds several data sets. Name one with --data-dir: {', '.join(map(str, chosen))}.")
    for each in chosen or inner:
        found = inner[each] | found
    return found


def _read_split(scanner: Scanner, files: IdxFiles, split: str, role: str) -> Samples:
    for part in ("images", "labels"):
        if (split, part) not in files:
            name = f"{'train' if split == 'train' else 't10k'}-{part}-idx{3 if part == 'images' else 1}-ubyte"
            raise UserError(f"{next(iter(files.values())).parent} has IDX files, but no {name} or {name}.gz. Add it.")
        scanner.use(files[split, part])
    images = read(files[split, "images"], dimensions=3)
    if "idx2-int" in files[split, "labels"].name:  # QMNIST's: the class, and then who wrote the digit
        labels = read(files[split, "labels"], dimensions=2, kind=">i4")[:, 0]
    else:
        labels = read(files[split, "labels"], dimensions=1)
    if len(images) != len(labels):
        raise UserError(
            f"{files[split, 'images']} has {len(images)} images, but {files[split, 'labels'].name} has "
            f"{len(labels)} labels. Take both from one data set."
        )
    scanner.found["rows"] += len(labels)
    return Samples(files[split, "images"], role, images[..., None], Column.of(map(str, labels.tolist())))


def read(path: Path, dimensions: int, kind: str = "u1") -> np.ndarray:
    """Packed or not is decided by content: browsers unpack a download and keep its name."""
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            magic, *shape = struct.unpack(f">{dimensions + 1}I", file.read(4 * dimensions + 4))
            if magic != TYPE_CODES[kind] + dimensions or 0 in shape:
                raise ValueError("it does not begin like one")
            size = math.prod(shape) * np.dtype(kind).itemsize
            if size > MAX_BYTES:
                raise UserError(f"{path} claims {size:,} bytes, and the limit is {MAX_BYTES:,}. Save it as images.")
            content = bytearray()
            while len(content) <= size and (block := file.read(2**20)):
                content += block
            if len(content) != size:
                raise ValueError(f"it is {'shorter' if len(content) < size else 'longer'} than its header says")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise UserError(f"{path} is not a whole IDX file: {error}. Copy or download it again.") from None
    return np.frombuffer(content, kind).reshape(shape)


def encode(array: np.ndarray) -> bytes:
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.astype(np.uint8).tobytes()
