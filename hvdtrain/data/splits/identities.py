"""A number for each image, taken from its content, so that it is known again under any name and in any layout.

Runs and packs store these numbers, so the way to compute them must never change.
"""

import base64
import hashlib
import os
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from hvdtrain.data import targets
from hvdtrain.data.formats.scanning import stamp
from hvdtrain.data.loading.decoding import MAX_IMAGE_BYTES
from hvdtrain.errors import UserError
from hvdtrain.files import atomic_write, private_cache_dir

Progress = Callable[[int], object]

DTYPE = np.dtype("<u8")
TAIL_BYTES = 2**13
COMPRESSED_ENDINGS = (b"\xff\xd9", b"IEND\xaeB`\x82")  # of JPEG and PNG
READS_IN_FLIGHT = 16
ROWS_PER_TASK = 256
PATIENCE_SECONDS = 0.1
KEPT_FILES = 32


def of_content(content: bytes | np.ndarray) -> int:
    if isinstance(content, np.ndarray):
        return _digest(content.tobytes())
    return of_byte_range(lambda size, start: content[start : start + size], len(content))


def of_byte_range(read: Callable[[int, int], bytes], size: int) -> int:
    """The end of a JPEG or PNG tells it from others. A file that is not compressed may end in a blank margin."""
    tail = read(min(size, TAIL_BYTES), max(0, size - TAIL_BYTES))
    is_enough = size <= TAIL_BYTES or size > MAX_IMAGE_BYTES or tail.endswith(COMPRESSED_ENDINGS)
    return _digest(size.to_bytes(8, "little") + (tail if is_enough else read(size, 0)))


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
    return _digest(os.fsencode(text))


def of_group(name: str) -> int:
    return of_text(name) if name else 0


def version_of(path: str) -> int:
    """A number that changes whenever the file may have."""
    return of_text(f"{path}{stamp(path)}")


def of_files(paths: Sequence[str], on_progress: Progress) -> np.ndarray:
    """They are read only if one has changed since the last time."""
    versions = of_each(len(paths), lambda row: version_of(paths[row]), on_progress)
    path = private_cache_dir("identities") / f"{_digest(versions.tobytes()):016x}"
    with suppress(OSError):
        content = path.read_bytes()
        if content[:32] == hashlib.sha256(memoryview(content)[32:]).digest():
            path.touch()
            return np.frombuffer(content, DTYPE, offset=32)
    identities = of_each(len(paths), lambda row: of_file(paths[row], row), on_progress)
    with suppress(OSError):  # a full cache costs only time
        _store(path, hashlib.sha256(identities.data).digest() + identities.tobytes())
    return identities


def of_each(
    count: int, identify: Callable[[int], int], on_progress: Progress, out: np.ndarray | None = None
) -> np.ndarray:
    """Threads hide the latency of a shared file system, but only hinder each other on a quick one."""
    identities = np.empty(count, DTYPE) if out is None else out

    def fill(first: int) -> int:
        rows = range(count)[first : first + ROWS_PER_TASK]
        identities[first : rows.stop] = [identify(row) for row in rows]
        return rows.stop

    tasks = iter(range(0, count, ROWS_PER_TASK))
    pool = ThreadPoolExecutor(READS_IN_FLIGHT)
    try:
        began = time.monotonic()
        cpu_before = time.thread_time()
        for first in tasks:
            on_progress(fill(first))
            waited = time.monotonic() - began - (time.thread_time() - cpu_before)
            if waited > PATIENCE_SECONDS + (time.monotonic() - began) / 2:
                break
        for done in pool.map(fill, tasks):
            on_progress(done)
    except OSError as error:
        raise UserError(f"Cannot read the data: {error}. Check its file system, and try again.") from None
    finally:
        pool.shutdown(cancel_futures=True)
    return identities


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


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def _store(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)
    for unused in sorted(path.parent.glob("[!.]*"), key=stamp)[:-KEPT_FILES]:
        unused.unlink()


def of_labels(labels: np.ndarray, stored_targets: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """A number for each image's label or targets, however the classes are numbered."""
    names = np.array([zlib.crc32(os.fsencode(name)) for name in classes], DTYPE)
    if not stored_targets.size:
        return names[labels]
    bits = (np.nan_to_num(chunk, nan=np.inf).view(DTYPE) for chunk in targets.in_chunks(stored_targets))
    return np.concatenate([mixed(chunk + names).sum(1) for chunk in bits])
