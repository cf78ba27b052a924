"""Reads again after an error that may pass, as those of a shared file system often do."""

import time
from collections.abc import Callable
from typing import TypeVar

from hvdtrain.errors import EXIT_FAILED, FailureReason, UserError

T = TypeVar("T")
PAUSES = (0.1, 0.5, 2, 7.4)  # seconds


class ReadFailed(UserError):
    exit_code = EXIT_FAILED
    reason = FailureReason.ERROR


def with_retries(read: Callable[[], T], name: Callable[[], str]) -> T:
    pauses = iter(PAUSES)
    while True:
        try:
            return read()
        except OSError as error:
            if error.errno is None:  # a library's word for bad content
                raise
            pause = next(pauses, None)
            if pause is None:
                raise ReadFailed(
                    f"Cannot read {name()}, after trying for {sum(PAUSES):g} s: {error.strerror}. "
                    "Check that the data is still there, and mounted on this node; then run the same command again."
                ) from None
            time.sleep(pause)
