"""Lets another thread halt training between two changes of its state, and never in the middle of one."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class StateLock:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._unfinished_changes = 0

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self._lock:
            self._unfinished_changes += 1
            yield
            self._unfinished_changes -= 1  # not after an exception

    def halt(self, seconds: float) -> bool:
        """For good. False if a change has failed halfway, or does not end within `seconds`."""
        return self._lock.acquire(timeout=seconds) and not self._unfinished_changes
