"""Checkpoint files: ordinary torch archives whose zip comment holds a checksum of every byte before it."""

import io
import os
import shutil
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch

from hvdtrain.errors import UserError
from hvdtrain.files import PARTIAL_SUFFIX, atomic_write, before_writing
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.ranks.world import World
from hvdtrain.runtime.text import shell_word

FORMAT_VERSION = 2
RESERVED_NAMES = (
    "format_version",
    "step",
    "world_size",
    "ranks",  # each rank's replica, where they differ
    "survivor",  # the rank that saved it alone, after a failure
)
TRAILER_BYTES = 2 + len(b"crc32:00000000")
SET_ASIDE = ".damaged"
PLAIN_STATE = "A checkpoint holds only tensors, Python's numbers and text, and lists and dicts of them."


# Plain values, so that torch loads it with `weights_only`: each component's state, beside RESERVED_NAMES.
Checkpoint = dict[str, Any]


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def oldest_first(run: RunFolder) -> list[Path]:
    return [run.checkpoint(step) for step in run.saved_steps()]


def write(path: Path, content: Checkpoint) -> None:
    with atomic_write(path) as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **content}, file)
        except RuntimeError as error:  # torch hides a failed write behind its failure to close the archive
            raise error.__context__ or error from None
        # An archive ends with the length of its comment. torch checks none of its own checksums when it loads.
        length = file.tell() - 2
        if problem := _unloadable(file):
            name = next(name for name, state in content.items() if unstorable(state, io.BytesIO()))
            raise UserError(f"The state of the run's {name} holds {problem}, so it was not saved. {PLAIN_STATE}")
        file.write(_trailer(file, length))


def unstorable(state: Any, file: IO[bytes]) -> str:
    """Tries to save it. Names what a checkpoint could not give back, since loading one runs no code; or nothing."""
    try:
        torch.save(state, file)
    except Exception as error:
        return f"something that cannot be saved ({error})"
    return _unloadable(file)


def _unloadable(file: IO[bytes]) -> str:
    file.seek(0)
    return ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file)))  # type: ignore[arg-type]


def is_intact(path: Path) -> bool:
    with path.open("rb") as file:
        length = os.fstat(file.fileno()).st_size - TRAILER_BYTES
        return length > 0 and _trailer(file, length) == file.read()


def read_latest(run: RunFolder) -> bytes | None:
    """The latest that is intact, for `parse`. None only for a run that has never saved."""
    found = oldest_first(run)
    try:
        for path in reversed(found):
            if is_intact(path):
                return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Fix that, and run again.") from None
    if found or run.weights.exists() or any(run.checkpoints.glob(f"*{SET_ASIDE}")):
        raise none_is_good(run)
    return None


def none_is_good(run: RunFolder) -> UserError:
    found = oldest_first(run)
    what = f"{', '.join(path.name for path in found)}: damaged" if found else "there are none"
    from_weights = f", with --pretrained {shell_word(run.path)}" if run.weights.exists() else ""
    return UserError(
        f"{run.path} holds a run, but no good checkpoint ({what}). Restore one from a backup; or start "
        f"afresh in another --run-dir{from_weights}."
    )


def parse(stored: bytes, run: RunFolder) -> Checkpoint:
    content = torch.load(io.BytesIO(stored), map_location="cpu", weights_only=True)
    version = content["format_version"]
    if version > FORMAT_VERSION:
        raise UserError(f"{run.path} has a checkpoint of format {version}, from a newer hvdtrain. Upgrade to resume.")
    return content


def load_on_ranks(world: World, run: RunFolder, read: Callable[[], bytes | None]) -> Checkpoint | None:
    """Rank 0 alone reads the file. Its bytes travel far quicker than its tensors would."""
    with world.heartbeat.doing("loading the checkpoint"):
        stored = world.on_root(read, "checkpoint")
        return world.on_each(lambda: parse(stored, run), "checkpoint.parsed") if stored else None


def set_damaged_aside(run: RunFolder, resumed_step: int, tell: Callable[[str], None]) -> None:
    """Renames the damaged checkpoints that `read_latest` has skipped."""
    good = run.checkpoint(resumed_step)
    for damaged in oldest_first(run):
        if damaged > good and not is_intact(damaged):
            before_writing(damaged)
            renamed = damaged.replace(f"{damaged}{SET_ASIDE}")
            tell(f"WARNING: {damaged} is damaged. Set it aside as {renamed.name}, and went back to {good.name}.")


def keep_as(checkpoint: Path, name: str) -> None:
    """Gives it a second name, which `prune` leaves alone. Not every file system has hard links."""
    kept = checkpoint.with_name(name)
    before_writing(kept)
    kept.unlink(missing_ok=True)
    try:
        os.link(checkpoint, kept)
    except OSError:
        with checkpoint.open("rb") as source, atomic_write(kept) as copy:
            shutil.copyfileobj(source, copy)


def prune(run: RunFolder, keep: int, also_kept: int | None) -> None:
    for path in oldest_first(run)[:-keep]:
        if also_kept is None or path != run.checkpoint(also_kept):
            before_writing(path)
            path.unlink(missing_ok=True)


def remove_unfinished(run: RunFolder) -> None:
    for folder in (run.path, run.checkpoints):
        for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
            path.unlink(missing_ok=True)


def _trailer(file: IO[bytes], length: int) -> bytes:
    """Reads the first `length` bytes, and leaves the file there."""
    file.seek(0)
    checksum = 0
    for start in range(0, length, 2**22):
        checksum = zlib.crc32(file.read(min(2**22, length - start)), checksum)
    return struct.pack("<H", TRAILER_BYTES - 2) + b"crc32:%08x" % checksum
