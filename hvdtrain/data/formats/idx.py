"""MNIST's IDX files, packed or not, under the names and folders that torchvision and Kaggle give them."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from hvdtrain.data.formats.scanning import Scanner
from hvdtrain.errors import UserError

MAX_BYTES = 2**31
FILE_NAME = re.compile(r"(?:.*[-_])?(train|t10k|test)[-_.](images|labels)[-_.]idx[13][-_.]ubyte(\.gz)?", re.IGNORECASE)
FOLDER_NAME = re.compile(r"raw|.*mnist.*|.*ubyte", re.IGNORECASE)

Files = dict[tuple[str, str], Path]  # by (train or val, images or labels)


def find(scanner: Scanner, folder: Path, depth: int = 3) -> Files:
    folders, names = scanner.listing(folder)
    found: Files = {}
    for match in filter(None, map(FILE_NAME.fullmatch, names)):
        found.setdefault(("train" if match[1].lower() == "train" else "val", match[2].lower()), folder / match[0])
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


def read_split(scanner: Scanner, files: Files, split: str) -> tuple[np.ndarray, np.ndarray]:
    for part in ("images", "labels"):
        if (split, part) not in files:
            name = f"{'train' if split == 'train' else 't10k'}-{part}-idx{3 if part == 'images' else 1}-ubyte"
            raise UserError(f"{next(iter(files.values())).parent} has IDX files, but no {name} or {name}.gz. Add it.")
        scanner.remember(files[split, part])
    images, labels = read(files[split, "images"], dimensions=3), read(files[split, "labels"], dimensions=1)
    if len(images) != len(labels):
        raise UserError(
            f"{files[split, 'images']} has {len(images)} images, but {files[split, 'labels'].name} has "
            f"{len(labels)} labels. Take both from one data set."
        )
    return images, labels


def read(path: Path, dimensions: int) -> np.ndarray:
    """Packed or not is decided by content: browsers unpack a download and keep its name."""
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            magic, *shape = struct.unpack(f">{dimensions + 1}I", file.read(4 * dimensions + 4))
            if magic != 0x800 + dimensions or 0 in shape:
                raise ValueError("it does not begin like one")
            if (size := math.prod(shape)) > MAX_BYTES:
                raise ValueError(f"it claims {size:,} bytes, and the limit is {MAX_BYTES:,}")
            content = bytearray()
            while len(content) <= size and (block := file.read(2**20)):
                content += block
            if len(content) != size:
                raise ValueError(f"it is {'shorter' if len(content) < size else 'longer'} than its header says")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise UserError(f"{path} is not a whole IDX file: {error}. Copy or download it again.") from None
    return np.frombuffer(content, np.uint8).reshape(shape)


def encode(array: np.ndarray) -> bytes:
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.astype(np.uint8).tobytes()
