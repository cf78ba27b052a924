"""The ways that a job can end, and the errors that are shown without a traceback."""

import difflib
import errno
import operator
import re
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path

from hvdtrain.credentials import hide_credentials

EXIT_FINISHED = 0
EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_STOPPED = 75
CLOSE_SPELLING = 0.8  # the least similarity, by difflib's ratio
OUT_OF_MEMORY_SIGNS = (
    "out of memory",
    "can't allocate memory",
    "cannot allocate memory",
    "std::bad_alloc",
    "_status_alloc_failed",
    "allocation_failed",
)


class Status(StrEnum):
    FINISHED = "finished"
    STOPPED = "stopped"
    FAILED = "failed"


class FailureReason(StrEnum):
    """A failed run's `stop_reason`."""

    BAD_INPUT = "bad_input"
    START_UP = "start-up"
    BAD_HOST = "bad_host"
    DIVERGED = "diverged"
    DRIFT = "drift"
    OUT_OF_MEMORY = "out_of_memory"
    SAVE_FAILED = "save_failed"
    STALL = "stall"
    CRASH = "crash"
    KILLED = "killed"
    ERROR = "error"

    @property
    def exit_code(self) -> int:
        return EXIT_BAD_INPUT if self is FailureReason.BAD_INPUT else EXIT_FAILED


class UserError(Exception):
    """Bad input or set-up. The message names the cause and the fix, and is shown without a traceback."""

    exit_code = EXIT_BAD_INPUT
    reason = FailureReason.BAD_INPUT

    def __init__(self, message: object = "", details: str = "") -> None:
        """The message is one line. `details`, such as a compiler's output, are shown before it."""
        super().__init__(hide_credentials(str(message)))  # it may quote what the user typed, and it goes into logs
        self.details = hide_credentials(details)


class JobError(UserError):
    """An error that every rank raises at the same point, so that they can end together."""

    def __init__(self, message: str, reason: FailureReason = FailureReason.BAD_INPUT) -> None:
        super().__init__(message)
        self.reason = reason
        self.exit_code = reason.exit_code


class HostFault(JobError):
    """These hosts cannot use their GPUs, so the job can go on only without them."""

    def __init__(self, message: str, hosts: tuple[str, ...]) -> None:
        advice = f"This is a fault of {', '.join(hosts)}: check nvidia-smi there, and run on other hosts."
        super().__init__(f"{message} {advice}", FailureReason.BAD_HOST)
        self.hosts = hosts


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence, with its leading space, that offers a known word if one is close; or nothing."""
    wanted = typed.lower().lstrip("-")  # the hyphens of two flags would make them look alike
    by_spelling = {word.lower().lstrip("-"): word for word in known}
    for candidate in difflib.get_close_matches(wanted, by_spelling, n=5):
        if _is_close(wanted, candidate):
            return f" Did you mean {by_spelling[candidate]}?"
    return ""


def _is_close(typed: str, known: str) -> bool:
    """A wrong guess misleads more than no guess does."""
    if difflib.SequenceMatcher(None, typed, known).ratio() >= CLOSE_SPELLING:
        return True
    # One slip in a short word already falls below that ratio.
    has_swapped_letters = sorted(typed) == sorted(known)
    has_one_wrong_letter = len(typed) == len(known) and sum(map(operator.ne, typed, known)) == 1
    is_one_of_its_words = typed in re.split("[-_.]", known)
    return has_swapped_letters or has_one_wrong_letter or is_one_of_its_words


def is_out_of_memory(error: BaseException, signs: Iterable[str] = OUT_OF_MEMORY_SIGNS) -> bool:
    """torch and the libraries under it raise a plain RuntimeError for most of it."""
    words = str(error).lower()
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(sign in words for sign in signs))


def unwritable_run_dir(folder: Path, error: OSError) -> UserError:
    return UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --run-dir.")


def lack_of_room(error: BaseException) -> UserError | None:
    """The error to show for a full disk or quota, which needs no traceback. None for any other error."""
    if not isinstance(error, OSError) or error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return None
    message = f"Cannot write {error.filename or 'a file'}: {error.strerror}. Make room, and run the same command again."
    return JobError(message, FailureReason.SAVE_FAILED)


def missing_path(what: str, path: Path) -> UserError:
    """Says that `path` is not there, and suggests a neighbour of its first missing part."""
    missing = path.absolute()
    try:
        while not missing.parent.exists():
            missing = missing.parent
        names = [entry.name for entry in missing.parent.iterdir()]
    except OSError as error:
        return UserError(f"{what} {path} cannot be reached: {error.strerror}.")
    if missing.name in names:
        return UserError(f"{what} {path} cannot be used: {missing} is a broken link, or the wrong kind of file.")
    nearest = difflib.get_close_matches(missing.name, names, n=1)
    if not nearest:
        return UserError(f"{what} {path} does not exist. Check the path, and that every node mounts it.")
    suggestion = missing.parent / nearest[0] / path.absolute().relative_to(missing)
    return UserError(f"{what} {path} does not exist. Did you mean {suggestion}?")
