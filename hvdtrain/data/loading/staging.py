"""Copies a data set to a node's local disk. An interrupted copy goes on where it stopped."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hvdtrain.data.formats.scanning import LOOSE_FILE
from hvdtrain.data.index import Index
from hvdtrain.errors import UserError
from hvdtrain.files import locked
from hvdtrain.migrations.caches import close_staged_copies
from hvdtrain.permissions import private_folder

COPIERS = 8
SAMPLE_ROWS = 1000
BLOCK_BYTES = 2**24


def staged_folder(index: Index, stage_dir: Path) -> Path:
    """Named after the index, which changes whenever the data does. Only this user can enter it."""
    return private_folder(stage_dir / f"hvdtrain-{index.path.stem}")


def stage(index: Index, stage_dir: Path, on_progress: Callable[[], None]) -> None:
    try:
        folder = staged_folder(index, stage_dir)
        close_staged_copies(stage_dir)
        with locked(folder / "lock", on_progress):  # another job on this node may be making the same copy
            if not (folder / "complete").exists() or _looks_purged(index, folder):
                _copy_all(index, folder, on_progress)
                (folder / "complete").touch()
    except OSError as error:
        raise UserError(
            f"Cannot stage the data in {stage_dir}: {error}. Make room, or leave out --stage-dir."
        ) from None


def _looks_purged(index: Index, folder: Path) -> bool:
    """Goes by a sample. Any other file that has gone is read from the data set itself."""
    if not index.reads_files:
        return False
    stride = max(1, len(index.labels) // SAMPLE_ROWS)
    for row in range(0, len(index.labels), stride):
        entry = index.entry(row, folder)
        path = Path(entry.container, entry.name) if entry.offset == LOOSE_FILE else Path(entry.container)
        if not path.exists():
            return True
    return False


def _copy_all(index: Index, folder: Path, on_progress: Callable[[], None]) -> None:
    def run_copier(copier: int) -> None:
        for number in archives[copier::COPIERS]:
            _copy(index.facts["containers"][number], folder / str(number), on_progress)
        for row in loose_rows[copier::COPIERS]:
            entry = index.entry(row)
            target = folder / str(index.arrays["containers"][row]) / entry.name
            target.parent.mkdir(exist_ok=True)
            source = os.path.join(entry.container, entry.name)
            # The loader names and counts an image that is missing, as it would without staging.
            if os.access(source, os.R_OK):
                _copy(source, target, on_progress)

    loose = index.arrays["offsets"] == LOOSE_FILE
    loose_rows = loose.nonzero()[0]
    archives = sorted(set(index.arrays["containers"][~loose].tolist()))
    with ThreadPoolExecutor(COPIERS) as pool:
        list(pool.map(run_copier, range(COPIERS)))


def _copy(source: str, target: Path, on_progress: Callable[[], None]) -> None:
    with open(source, "rb") as reading, target.open("ab") as writing:
        reading.seek(writing.tell())
        while block := reading.read(BLOCK_BYTES):
            writing.write(block)
            on_progress()
