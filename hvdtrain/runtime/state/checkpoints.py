"""Checkpoint files: ordinary torch archives whose zip comment holds a checksum of every byte before it."""

import io
import os
import re
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NotRequired, TypedDict

import torch

from hvdtrain.errors import UserError
from hvdtrain.files import PARTIAL_SUFFIX, atomic_write, before_writing
from hvdtrain.runtime.folder.run_folder import RunFolder

FORMAT_VERSION = 1
TRAILER_BYTES = 2 + len(b"crc32:00000000")
SET_ASIDE = ".damaged"
PLAIN_STATE = "A checkpoint holds only tensors, Python's numbers and text, and lists and dicts of them."


class LearnerState(TypedDict):
    model: dict[str, torch.Tensor]
    ema: dict[str, torch.Tensor] | None
    optimizer: dict[str, Any]
    scaler: dict[str, Any]
    loss: NotRequired[dict[str, torch.Tensor]]


class Checkpoint(LearnerState):
    """Plain values, so that torch loads it with `weights_only`. Older files lack any new key: make it NotRequired."""

    step: int
    world_size: int
    ranks: list[LearnerState]  # each rank's own, where they differ
    state: dict[str, Any]  # RunState's fields
    config: dict[str, Any]  # Config's
    card: dict[str, Any]  # Card's
    data: dict[str, Any]  # by which a resume knows its data set
    survivor: NotRequired[int]  # the rank that saved it alone, after a failure
    published: NotRequired[dict[str, torch.Tensor]]  # where that is not the EMA or else the model; empty if not known


def published_weights(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    return checkpoint.get("published", checkpoint["ema"] or checkpoint["model"])


def path_for(run: RunFolder, step: int) -> Path:
    return run.checkpoints / f"step-{step:09d}.pt"


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def oldest_first(run: RunFolder) -> list[Path]:
    return sorted(path for path in run.checkpoints.glob("step-*.pt") if re.fullmatch(r"step-\d{9}", path.stem))


def write(path: Path, content: Checkpoint) -> None:
    with atomic_write(path) as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **content}, file)
        except RuntimeError as error:  # torch hides a failed write behind its failure to close the archive
            raise error.__context__ or error from None
        # An archive ends with the length of its comment. torch checks none of its own checksums when it loads.
        length = file.tell() - 2
        if problem := _unloadable(file):
            raise UserError(
                f"The state of a model, an optimizer or a hook holds {problem}, so it was not saved. {PLAIN_STATE}"
            )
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


def read_latest(run: RunFolder, tell: Callable[[str], None]) -> bytes | None:
    """The file, for `parse`. None only for a run that has never saved."""
    found = oldest_first(run)
    try:
        good = next((path for path in reversed(found) if is_intact(path)), None)
        stored = good.read_bytes() if good else None
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Mend that, and run again.") from None
    if good is None:
        if found or run.weights.exists() or any(run.checkpoints.glob(f"*{SET_ASIDE}")):
            what = f"{', '.join(path.name for path in found)}: damaged" if found else "there are none"
            raise UserError(
                f"{run.path} holds a run, but no good checkpoint ({what}). Restore one from a backup; or start "
                f"afresh in another --run-dir{f', with --pretrained {run.path}' if run.weights.exists() else ''}."
            )
        return None
    for damaged in found[found.index(good) + 1 :]:
        before_writing(damaged)
        damaged.replace(f"{damaged}{SET_ASIDE}")
        tell(f"WARNING: {damaged} is damaged. Set it aside as {damaged.name}{SET_ASIDE}, and went back to {good.name}.")
    return stored


def parse(stored: bytes, run: RunFolder) -> Checkpoint:
    content = torch.load(io.BytesIO(stored), map_location="cpu", weights_only=True)
    if (version := content["format_version"]) > FORMAT_VERSION:
        raise UserError(f"{run.path} has a checkpoint of format {version}, from a newer hvdtrain. Upgrade to resume.")
    return content


def prune(run: RunFolder, keep: int, best_step: int | None) -> None:
    for path in oldest_first(run)[:-keep]:
        if best_step is None or path != path_for(run, best_step):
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
