"""Computes the identities of many images quickly: with threads on a slow file system, and with a cache."""

import hashlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from hvdtrain.data.formats.scanning import stamp
from hvdtrain.data.splits.identities import DTYPE, digest, of_file, of_text
from hvdtrain.errors import UserError
from hvdtrain.files import atomic_write, private_cache_dir

Progress = Callable[[int], object]
READS_IN_FLIGHT = 16
ROWS_PER_TASK = 256
PATIENCE_SECONDS = 0.1
KEPT_FILES = 32


def version_of(path: str) -> int:
    """A number that changes whenever the file may have."""
    return of_text(f"{path}{stamp(path)}")


def of_files(paths: Sequence[str], on_progress: Progress) -> np.ndarray:
    """They are read only if one has changed since the last time."""
    versions = of_each(len(paths), lambda row: version_of(paths[row]), on_progress)
    path = private_cache_dir("identities") / f"{digest(versions.tobytes()):016x}"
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


def _store(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)
    for unused in sorted(path.parent.glob("[!.]*"), key=stamp)[:-KEPT_FILES]:
        unused.unlink()
