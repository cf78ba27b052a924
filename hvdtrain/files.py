"""Where hvdtrain keeps files, how it writes one so that no reader sees half of it, and how it reads text."""

import json
import math
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from hvdtrain.errors import UserError
from hvdtrain.permissions import EVERYONE, Readers, private_folder

PARTIAL_SUFFIX = ".partial"

_guards: dict[Path, Callable[[], None]] = {}


def cache_dir() -> Path:
    """The user's cache; or a private temporary folder where that is read-only, as in many containers."""
    import platformdirs

    chosen = os.environ.get("HVDTRAIN_CACHE")
    with suppress(OSError, RuntimeError):  # the latter, for a user without a home folder
        folder = Path(chosen or platformdirs.user_cache_dir("hvdtrain")).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder.absolute()
    fallback = Path(tempfile.gettempdir(), f"hvdtrain-{os.getuid()}")
    fallback.mkdir(mode=0o700, exist_ok=True)
    if fallback.lstat().st_uid != os.getuid():
        usual = chosen or "your cache folder"
        raise UserError(f"Neither {usual} nor {fallback} is yours to write. Set HVDTRAIN_CACHE to a folder that is.")
    return fallback


def private_cache_dir(name: str) -> Path:
    """A folder in the cache for what comes from the user's data. The cache itself may be shared."""
    usual = cache_dir() / name
    try:
        return private_folder(usual)
    except OSError as error:
        raise UserError(f"Cannot write to {usual}: {error.strerror}. Set HVDTRAIN_CACHE to another folder.") from None


def shipped_dir(name: str) -> Path:
    """A folder that lies inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / name if (package / name).is_dir() else package.parent / name


@contextmanager
def guarding(folder: Path, guard: Callable[[], None]) -> Iterator[None]:
    """Calls `guard` before any thread writes under `folder`. It prevents the write by not returning."""
    _guards[folder] = guard
    try:
        yield
    finally:
        _guards.pop(folder, None)


def before_writing(path: Path) -> None:
    """For any change to a run folder that does not go through `atomic_write`."""
    for folder, guard in list(_guards.items()):
        if path.is_relative_to(folder):
            guard()


@contextmanager
def atomic_write(
    path: Path, durable: bool = True, replace: bool = True, readers: Readers = EVERYONE
) -> Iterator[BinaryIO]:
    """Writes under a hidden name, and gives the file its real one only once it is whole.

    Without `replace`, a file that already has that name stays.
    """
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    before_writing(path)
    try:
        with open(partial, "w+b", opener=readers.open) as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        before_writing(path)
        if replace or not _link(partial, path):
            os.replace(partial, path)
    except OSError as error:
        if error.errno and not error.filename:  # a failed write does not say where
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def _link(source: Path, target: Path) -> bool:
    """Whether `target` exists afterwards. Not every file system has hard links."""
    try:
        os.link(source, target)
    except OSError as error:
        return isinstance(error, FileExistsError) or target.exists()
    return True


@contextmanager
def locked(path: Path, while_waiting: Callable[[], object]) -> Iterator[None]:
    """Waits until no other job holds the lock. Raises OSError on a file system without flock."""
    from filelock import FileLock

    def should_give_up() -> bool:
        while_waiting()
        return False

    # A soft lock outlives a job that is killed, and would keep the jobs of other nodes waiting for ever.
    with FileLock(path, fallback_to_soft=False).acquire(poll_interval=0.5, cancel_check=should_give_up):
        yield


@contextmanager
def writing(path: Path, flag: str) -> Iterator[None]:
    """For a file that the user has named with `flag`."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another {flag}.") from None


def write_text(path: Path, text: str, durable: bool = True) -> None:
    with atomic_write(path, durable) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, content: dict[str, Any], durable: bool = True) -> None:
    write_text(path, to_json(content) + "\n", durable)


def to_json(content: Any) -> str:
    """JSON has no NaN and no infinity, so they become null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(content), indent=2, allow_nan=False)


def read_json(path: Path) -> dict[str, Any]:
    """Empty where the file is absent or unfinished."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


@contextmanager
def named_in_utf8(path: Path) -> Iterator[Path]:
    """For a library that opens no file whose name is in another encoding, as safetensors."""
    if str(path).isprintable():
        yield path
        return
    with path.open("rb") as file:
        yield Path(f"/proc/self/fd/{file.fileno()}")


def read_kernel_file(path: Path) -> str:
    """A file of /proc or /sys. Empty where it is absent, or refuses, as the speed of a link that is down does."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def open_text(path: Path) -> TextIO:
    """As `read_text`, for a file that is too large to hold. Its first line that is not ASCII tells the encoding."""
    from bs4.dammit import UnicodeDammit

    with path.open("rb") as file:
        line = next((line for line in file if not line.isascii()), b"\n")
    whole_characters = line + b"\n" * (len(line) % 2)  # in UTF-16 too
    encoding = UnicodeDammit(whole_characters, user_encodings=["utf-8", "windows-1252"]).original_encoding
    return path.open(encoding=encoding or "utf-8", errors="replace")


def read_text(path: Path, max_bytes: int) -> str:
    """Text as editors and spreadsheets save it: UTF-8, UTF-16 or Windows-1252, with any line ending."""
    from bs4.dammit import UnicodeDammit

    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            # A pipe has no size until it is read.
            raw = b"" if size > max_bytes else file.read(size or max_bytes + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if max(size, len(raw)) > max_bytes:
        raise UserError(f"{path} is over the limit of {max_bytes // 1024:,} KiB. Check that it is the right file.")
    if not raw:  # which the library would call undecodable
        return ""
    text = UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    del raw  # a table may be large
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
