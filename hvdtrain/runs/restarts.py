"""Whether ranks that have ended start again. `hvdtrain launch` asks it, and so do the batch scripts."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.cluster.supervision import batch_script
from hvdtrain.cluster.supervision.batch_script import Note
from hvdtrain.cluster.supervision.blame import Failure
from hvdtrain.errors import EXIT_BAD_INPUT, EXIT_FINISHED, EXIT_STOPPED, FailureReason, UserError
from hvdtrain.runs import post_mortem
from hvdtrain.runs.folder import RunFolder

RETRY_VARIABLE = "HVDTRAIN_RETRY"  # the number of this start; whoever sets it does the restarting
RUN_VARIABLE = "HVDTRAIN_RESTARTED_RUN"
BUDGET_VARIABLE = "HVDTRAIN_MAX_RETRIES"
DEFAULT_BUDGET = 2
FINAL_CODES = (EXIT_FINISHED, EXIT_BAD_INPUT, EXIT_STOPPED)
WOULD_RECUR = (FailureReason.BAD_INPUT, FailureReason.DIVERGED, FailureReason.OUT_OF_MEMORY, FailureReason.SAVE_FAILED)


@dataclass
class History:
    """What one start of the ranks hands to the next."""

    restarts: int = 0
    fruitless: int = 0  # restarts in a row that saved no new step
    run_dir: str = ""

    def count_start(self) -> None:
        """Reads the notes of the start that has just ended."""
        if attempt := post_mortem.noted_attempt():
            self.run_dir = str(attempt.run.path)
        if Note.ADVANCED.read() is not None:
            self.fruitless = 0
        elif self.restarts:
            self.fruitless += 1


def budget() -> int:
    text = os.environ.get(BUDGET_VARIABLE) or str(DEFAULT_BUDGET)
    if not text.isdecimal():
        raise UserError(f"{BUDGET_VARIABLE} is {text!r}. Set it to a whole number; 0 turns restarts off.")
    return int(text)


def next_start(code: int, history: History) -> dict[str, str] | None:
    """The variables with which to start the ranks again, after they ended with `code`. None ends the job."""
    if code in FINAL_CODES:
        return None
    history.count_start()
    failure = post_mortem.settle()
    if not history.run_dir or not _may_pass(failure) or _asked_to_stop(history) or not budget():
        return None
    if history.fruitless >= budget():
        _say(f"giving up: {history.fruitless} restarts in a row saved no new step. {BUDGET_VARIABLE} allows more.")
        return None
    history.restarts += 1
    _say(f"starting the ranks again (restart {history.restarts}).")
    batch_script.clear_notes_of_ranks()
    return {RETRY_VARIABLE: str(history.restarts), RUN_VARIABLE: history.run_dir}


def _may_pass(failure: Failure) -> bool:
    attempt = post_mortem.noted_attempt()
    return failure.reason not in WOULD_RECUR and (attempt is None or attempt.owns_run())


def _asked_to_stop(history: History) -> bool:
    noted = any(note.read() is not None for note in (Note.STOP_SIGNAL, Note.STOP_TIME_LIMIT))
    return noted or (bool(history.run_dir) and RunFolder(Path(history.run_dir)).stop_file.exists())


def _say(text: str) -> None:
    with suppress(OSError):
        print(f"hvdtrain: {text}", file=sys.stderr, flush=True)
