"""Keeps archives open between reads, since on a shared file system each open() is a trip to a server."""

import os
import resource
import threading
import weakref

MAX_DESCRIPTORS = 4096


class OpenArchives:
    """Safe on any number of threads. Once there is no room for more, the rest are opened for each read.

    Rows come in random order, so closing an old archive for a new one would save nothing.
    """

    def __init__(self) -> None:
        self._kept: dict[str, int] = {}
        self._opening: dict[str, threading.Lock] = {}
        weakref.finalize(self, _close_all, self._kept).atexit = False  # threads may still be reading at exit

    def read(self, path: str, offset: int, size: int) -> bytes:
        with self._opening.setdefault(path, threading.Lock()):
            descriptor = self._kept.get(path)
            if descriptor is None:
                descriptor = os.open(path, os.O_RDONLY)
                # A new descriptor has the lowest free number, so this counts all that the process has open.
                if descriptor < min(MAX_DESCRIPTORS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2):
                    self._kept[path] = descriptor
        try:
            return os.pread(descriptor, size, offset)
        except OSError:
            with open(path, "rb") as again:  # a stale handle never recovers, so the next try gets a new one
                os.dup2(again.fileno(), descriptor, inheritable=False)
            raise
        finally:
            if self._kept.get(path) != descriptor:
                os.close(descriptor)


def allow_many() -> None:
    """The usual soft limit of 1,024 is too low for ImageNet's shards."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2 * MAX_DESCRIPTORS)), hard))


def _close_all(kept: dict[str, int]) -> None:
    for descriptor in kept.values():
        os.close(descriptor)
