"""Copies a data set's files to a node's local disk. An interrupted copy goes on where it stopped.

All of a user's data sets share one folder, in which a copy is named after the version of its source. Each data set has
a list of the versions that it needs, and a copy that no list names is removed. A job whose copy goes reads the source.
"""

import errno
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from hvdtrain.data.index import Index, staged_file
from hvdtrain.data.splits import identities
from hvdtrain.errors import UserError
from hvdtrain.files import PARTIAL_SUFFIX, atomic_write, locked
from hvdtrain.migrations.caches import remove_staged_copies
from hvdtrain.permissions import private_folder

COPIERS = 8
SAMPLED_FILES = 1000
BLOCK_BYTES = 2**24
KEPT_SECONDS = 30 * 86400  # since a data set was last staged or used

Progress = Callable[[], None]


def staged_folder(stage_dir: Path) -> Path:
    """Only this user can enter it."""
    return private_folder(stage_dir / "hvdtrain-staged")


def stage(index: Index, stage_dir: Path, on_progress: Progress) -> None:
    try:
        folder = staged_folder(stage_dir)
        remove_staged_copies(stage_dir)
        with locked(folder / "lock", on_progress):  # another job on this node may be making the same copy
            _bring_up_to_date(index, folder, on_progress)
    except OSError as error:
        raise UserError(
            f"Cannot stage the data in {stage_dir}: {error}. Make room, or leave out --stage-dir."
        ) from None


def _bring_up_to_date(index: Index, folder: Path, on_progress: Progress) -> None:
    versions, rows = np.unique(index.arrays["versions"][: len(index.labels)], return_index=True)
    own_list = folder / f"{identities.of_text(repr(index.facts['places'])):016x}.list"
    if own_list.exists() and own_list.read_bytes() == versions.tobytes() and not _looks_purged(folder, versions):
        own_list.touch()
        return
    own_list.unlink(missing_ok=True)
    try:
        _remove_unneeded(folder, versions, KEPT_SECONDS, on_progress)
        _copy_missing(index, rows, folder, on_progress)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _remove_unneeded(folder, versions, 0, on_progress)  # the other data sets give way
        _copy_missing(index, rows, folder, on_progress)
    with atomic_write(own_list) as file:
        file.write(versions.tobytes())


def _looks_purged(folder: Path, versions: np.ndarray) -> bool:
    """Goes by a sample. Any other file that has gone is read from the data set itself."""
    sample = versions[:: len(versions) // SAMPLED_FILES + 1].tolist()
    return not all(os.path.exists(staged_file(folder, version)) for version in sample)


def _remove_unneeded(folder: Path, own: np.ndarray, kept_seconds: float, on_progress: Progress) -> None:
    needed = [own]
    for other in folder.glob("*.list"):
        if time.time() - other.stat().st_mtime < kept_seconds:
            needed.append(np.fromfile(other, identities.DTYPE))
        else:
            other.unlink()
    versions = np.concatenate(needed)
    for part in folder.glob("[0-9a-f][0-9a-f]"):
        on_progress()
        kept = {f"{version:016x}" for version in versions[versions >> np.uint64(56) == int(part.name, 16)].tolist()}
        for name in os.listdir(part):
            if name.removesuffix(PARTIAL_SUFFIX) not in kept:
                (part / name).unlink(missing_ok=True)


def _copy_missing(index: Index, rows: np.ndarray, folder: Path, on_progress: Progress) -> None:
    def run_copier(copier: int) -> None:
        for row in rows[copier::COPIERS].tolist():
            on_progress()
            target = Path(staged_file(folder, index.arrays["versions"].item(row)))
            if not target.exists():
                _copy(index.entry(row).file, target, on_progress)

    with ThreadPoolExecutor(COPIERS) as pool:
        list(pool.map(run_copier, range(COPIERS)))


def _copy(source: str, target: Path, on_progress: Progress) -> None:
    partial = target.with_suffix(PARTIAL_SUFFIX)
    target.parent.mkdir(exist_ok=True)
    # The copy of such a file stays empty, and the loader names and counts it, as it would without staging.
    unreadable = suppress(FileNotFoundError, PermissionError, IsADirectoryError)
    with partial.open("ab") as writing, unreadable, open(source, "rb") as reading:
        reading.seek(writing.tell())
        while block := reading.read(BLOCK_BYTES):
            writing.write(block)
            on_progress()
    partial.rename(target)
