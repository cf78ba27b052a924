"""Only the first failure of a script is reported. Where the script has called hvdtrain, the watchdog reports it."""

import json
import socket

from hvdtrain.errors import EXIT_BAD_INPUT, EXIT_FAILED
from hvdtrain.runtime.supervision.batch_script import Note
from hvdtrain.runtime.supervision.stopping import say_error


def who(rank: int) -> str:
    return f"rank {rank} on {socket.gethostname()}"


def report(rank: int, message: str, exit_code: int = EXIT_FAILED, details: str = "") -> None:
    """Prints the message, unless another rank has reported before."""
    if Note.SCRIPT_FAILURE.leave_if_first(json.dumps({"reporter": rank, "exit_code": exit_code, "message": message})):
        say_error(message, details)


def first_failure() -> dict[str, int]:
    return dict(json.loads(Note.SCRIPT_FAILURE.read() or "{}"))


def has_live_run() -> bool:
    """Whether a run of hvdtrain's is under way. Its ranks watch each other, and need time to save when one fails."""
    return Note.ATTEMPT.read() is not None and Note.EXIT_CODE.read() is None


def has_run_reported() -> bool:
    return Note.EXIT_CODE.read() in (str(EXIT_FAILED), str(EXIT_BAD_INPUT))
