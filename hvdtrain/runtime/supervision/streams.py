"""Keeps a job alive when its output has nowhere to go: a closed descriptor, a full disk, or a reader that left."""

import io
import os
import select
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        written = 0
        with suppress(OSError):
            while written < len(data):
                select.select([], [self], [])  # another program may have made it non-blocking
                written += super().write(data[written:]) or 0
        return len(data)


def replace_closed() -> None:
    """Opens /dev/null for a closed stream. Otherwise the next file would get its descriptor, and libraries' output."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            stream = open(os.devnull, mode)  # noqa: SIM115 (for the life of the process)
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)


def forgive_failed_writes() -> None:
    """Unbuffered too, so that a kill loses no line, and a write that blocks holds no lock against the watchdog."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        with suppress(OSError):
            stream.flush()
        if stream is getattr(sys, f"__{name}__"):
            raw = _Forgiving(stream.fileno(), "w", closefd=False)
            setattr(sys, name, io.TextIOWrapper(raw, stream.encoding, "backslashreplace", write_through=True))


@contextmanager
def shielding_children() -> Iterator[None]:
    """Passes piped output on through this process, since mpirun ends the job once its reader has left."""
    with ExitStack() as cleanup:
        relays: dict[int, int] = {}  # by inode: after 2>&1 the two share one, and keep their order
        for descriptor in (1, 2):
            status = os.fstat(descriptor)
            is_piped = stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)
            if not is_piped:
                continue
            original = cleanup.enter_context(_Forgiving(os.dup(descriptor), "w"))
            if status.st_ino not in relays:
                relays[status.st_ino] = cleanup.enter_context(_relay_to(original))
            os.dup2(relays[status.st_ino], descriptor)
            cleanup.callback(os.dup2, original.fileno(), descriptor)
        yield


@contextmanager
def _relay_to(target: _Forgiving) -> Iterator[int]:
    reading, writing = os.pipe()
    ended = threading.Event()

    def has_output(seconds: float) -> bool:
        readable, _, _ = select.select([reading], [], [], seconds)
        return bool(readable)

    def copy() -> None:
        # An orphan may hold the pipe open, so the end is when it has run dry.
        while not ended.is_set() or has_output(0):
            if has_output(0.1):
                target.write(os.read(reading, 2**16))

    copier = threading.Thread(target=copy, name="relay", daemon=True)
    copier.start()
    try:
        yield writing
    finally:
        ended.set()
        copier.join()
        os.close(reading)
        os.close(writing)
