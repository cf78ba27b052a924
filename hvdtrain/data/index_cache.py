"""Keeps indexes in the user's cache. One is used again only while it is what a new reading would give."""

import hashlib
import os
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from hvdtrain.data import content, indexing
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.formats.scanning import Scanner
from hvdtrain.data.identifying import Progress
from hvdtrain.data.index import FORMAT_VERSION, Images, Index, serialise
from hvdtrain.errors import UserError
from hvdtrain.files import atomic_write, private_cache_dir
from hvdtrain.migrations.readings import READING_VERSION, earlier_readings

KEPT_VERSIONS = 3
KEPT_SECONDS = 30 * 86400  # since a job last opened it: one that is running has it mapped


@dataclass(frozen=True)
class Begun:
    """A run or a pack that has its data already. It is asked no question about that reading."""

    fingerprint: str = ""
    reading_version: int = READING_VERSION
    # For a resume, which looks at these image files and at a sample of the others.
    suspects: Sequence[int] | None = None


NEW = Begun()


def open_or_build(request: Request, on_progress: Progress = int, begun: Begun = NEW) -> Index:
    for changes in earlier_readings(begun.reading_version):
        with suppress(UserError):
            return _open_or_build(replace(request, **changes), on_progress, begun, must_match=True)
    return _open_or_build(request, on_progress, begun, must_match=False)


def _open_or_build(request: Request, on_progress: Progress, begun: Begun, must_match: bool) -> Index:
    def accept(images: Images) -> None:
        if images.facts["fingerprint"] != begun.fingerprint and (must_match or images.facts["question"]):
            raise UserError(images.facts["question"])

    of_places = _short_hash(request.places)
    key = of_places + _short_hash(request)
    for index in _intact(key):
        if content.is_current(index, begun.suspects, on_progress):
            accept(index)
            with suppress(OSError):  # the cache may be read-only
                os.utime(index.path)
            return index
    images = indexing.scan(Scanner(on_progress), request)
    accept(images)
    arrays = images.arrays | content.identify(images, _intact(of_places), on_progress)
    buffers = serialise(images.facts, arrays)
    digest = hashlib.sha256()
    for buffer in buffers:
        digest.update(buffer)
    _remove_unused(key)
    return Index(store(f"{key}-{digest.hexdigest()[:16]}-{_checksum(buffers)}.index", *buffers))


def index_dir() -> Path:
    return private_cache_dir("indexes")


def is_intact(path: Path) -> bool:
    with path.open("rb") as file:
        return path.stem.endswith(_checksum(iter(lambda: file.read(2**20), b"")))


def store(name: str, *buffers: bytes | memoryview) -> Path:
    """The name tells the content, so an intact file stays: under NFS 3, replacing it kills the jobs that map it."""
    path = index_dir() / name
    try:
        with atomic_write(path, replace=path.exists() and not is_intact(path)) as file:
            file.writelines(buffers)
    except OSError as error:
        raise UserError(
            f"Cannot write to {index_dir()}: {error.strerror}. Set HVDTRAIN_CACHE to another folder."
        ) from None
    return path


def _short_hash(value: object) -> str:
    return hashlib.sha256(os.fsencode(repr((FORMAT_VERSION, READING_VERSION, value)))).hexdigest()[:8]


def _latest_first(prefix: str) -> list[tuple[float, Path]]:
    """With the time at which each was last used."""
    found = []
    for path in index_dir().glob(f"{prefix}*.index"):
        with suppress(OSError):
            found.append((path.stat().st_mtime, path))
    return sorted(found, reverse=True)


def _intact(prefix: str) -> Iterator[Index]:
    for _, path in _latest_first(prefix)[:KEPT_VERSIONS]:
        with suppress(OSError, ValueError, KeyError):
            if is_intact(path):
                yield Index(path)


def _remove_unused(key: str) -> None:
    for last_used, path in _latest_first(key)[KEPT_VERSIONS - 1 :]:
        if time.time() - last_used > KEPT_SECONDS:
            with suppress(OSError):
                path.unlink()


def _checksum(buffers: Iterable[bytes | memoryview]) -> str:
    """It shows damage as the hash in an index's name would, and is several times quicker to check when a job starts."""
    checksum = 0
    for buffer in buffers:
        checksum = zlib.crc32(buffer, checksum)
    return f"{checksum:08x}"
