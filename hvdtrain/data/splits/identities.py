"""A number for each image, taken from its content, so that it is known again under any name and in any layout.

Runs and packs store these numbers, so the way to compute them must never change.
"""

import base64
import hashlib
import os
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from hvdtrain.data import targets
from hvdtrain.data.loading.decoding import MAX_IMAGE_BYTES

DTYPE = np.dtype("<u8")
TAIL_BYTES = 2**13
COMPRESSED_ENDINGS = (b"\xff\xd9", b"IEND\xaeB`\x82")  # of JPEG and PNG


def of_content(content: bytes | np.ndarray) -> int:
    if isinstance(content, np.ndarray):
        return digest(content.tobytes())
    return of_byte_range(lambda size, start: content[start : start + size], len(content))


def of_byte_range(read: Callable[[int, int], bytes], size: int) -> int:
    """The end of a JPEG or PNG tells it from others. A file that is not compressed may end in a blank margin."""
    tail = read(min(size, TAIL_BYTES), max(0, size - TAIL_BYTES))
    is_enough = size <= TAIL_BYTES or size > MAX_IMAGE_BYTES or tail.endswith(COMPRESSED_ENDINGS)
    return digest(size.to_bytes(8, "little") + (tail if is_enough else read(size, 0)))


def of_file(path: str, row: int) -> int:
    """A file that gives nothing is known by its row. The loader names and counts it."""
    with suppress(FileNotFoundError, PermissionError, IsADirectoryError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            if size := os.fstat(descriptor).st_size:
                return of_byte_range(lambda count, start: os.pread(descriptor, count, start), size)
        finally:
            os.close(descriptor)
    return row + 1


def is_void(identities: np.ndarray) -> np.ndarray:
    return identities < 2**32


def of_text(text: str) -> int:
    return digest(os.fsencode(text))


def of_group(name: str) -> int:
    return of_text(name) if name else 0


def mixed(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's mixing, which is one to one."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        numbers = (numbers ^ numbers >> np.uint64(shift)) * np.uint64(factor)
    return numbers


def of_rows(identities: np.ndarray, rows: np.ndarray) -> int:
    """One number for these images in these rows. It is a sum, so that of some rows can be taken from that of all."""
    return int(mixed(identities[rows] + rows.astype(DTYPE)).sum())


def among(identities: np.ndarray, others: np.ndarray) -> np.ndarray:
    """As np.isin, and several times quicker on a million."""
    if not len(others):
        return np.zeros(len(identities), bool)
    others = np.sort(others)
    return others[np.searchsorted(others, identities).clip(max=len(others) - 1)] == identities


def to_text(numbers: np.ndarray) -> str:
    return base64.b64encode(numbers.astype(DTYPE).tobytes()).decode()


def from_text(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), DTYPE)


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def of_labels(labels: np.ndarray, stored_targets: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """A number for each image's label or targets, however the classes are numbered."""
    names = np.array([zlib.crc32(os.fsencode(name)) for name in classes], DTYPE)
    if not stored_targets.size:
        return names[labels]
    bits = (np.nan_to_num(chunk, nan=np.inf).view(DTYPE) for chunk in targets.in_chunks(stored_targets))
    return np.concatenate([mixed(chunk + names).sum(1) for chunk in bits])
