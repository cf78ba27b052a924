"""Runs the ranks, and runs them again after a fault: for `hvdtrain launch`, and for the Slurm scripts."""

import math
import time
from collections.abc import Callable
from typing import Protocol

from hvdtrain.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_FINISHED, EXIT_STOPPED
from hvdtrain.runtime.folder import post_mortem, restarts
from hvdtrain.runtime.folder.restarts import History, Variables
from hvdtrain.runtime.supervision import batch_script
from hvdtrain.runtime.supervision.batch_script import Note
from hvdtrain.runtime.supervision.nodes import Allocation
from hvdtrain.runtime.supervision.stopping import say_error, wait_until

POLL_SECONDS = 0.1
LEAVING_SECONDS = 3  # for the ranks to exit by themselves, once one has reported a failure
TERMINATING_SECONDS = 10


class Process(Protocol):
    """The launcher of one attempt. These are methods of subprocess.Popen."""

    def poll(self) -> int | None: ...
    def terminate(self) -> None: ...
    def kill(self) -> None: ...


def run_with_restarts(
    run_attempt: Callable[[Variables], int], find_allocation: Callable[[], Allocation | None] = lambda: None
) -> int:
    """`run_attempt` starts the ranks with these further variables, and returns their exit code."""
    if restarts.would_start_from_nothing():
        say_error(
            "Slurm has requeued this job, and its script would start again from nothing, so it was not started. "
            "If the script resumes from checkpoints of its own, put --restarts before its name."
        )
        return EXIT_BAD_INPUT
    began = time.monotonic()
    history = History.load()
    variables: Variables = {}
    if history != History():
        variables = restarts.after_requeue(history, find_allocation())
        history.save()
    while True:
        batch_script.clear_notes_of_attempt()
        code = run_attempt(variables)
        if code in restarts.FINAL_CODES:
            return code
        allocation = find_allocation()
        planned = restarts.after_failure(history, time.monotonic() - began, allocation)
        history.save()
        if planned is None:
            return code
        variables = planned


def wait_for_ranks(launcher: Process, seconds_left: Callable[[], float]) -> int:
    """Returns the ranks' own exit code. The launcher is ended once any answer of `seconds_left` has run out."""
    deadline = math.inf
    while launcher.poll() is None and time.monotonic() < deadline:
        deadline = min(deadline, time.monotonic() + seconds_left())
        time.sleep(POLL_SECONDS)
    return _exit_code_of_ranks(_end(launcher))


def seconds_to_leave() -> float:
    """A launcher that lets survivors live waits for ever for a rank that is frozen or cut off."""
    has_failed = Note.EXIT_CODE.read() not in (None, str(EXIT_FINISHED), str(EXIT_STOPPED))
    return LEAVING_SECONDS if has_failed else math.inf


def _end(launcher: Process) -> int:
    launcher.terminate()
    if not wait_until(lambda: launcher.poll() is not None, TERMINATING_SECONDS):
        launcher.kill()
    code = launcher.poll()
    while code is None:
        time.sleep(POLL_SECONDS)
        code = launcher.poll()
    return abs(code)


def _exit_code_of_ranks(launcher_code: int) -> int:
    reported = Note.EXIT_CODE.read()
    if reported:
        return int(reported)
    if launcher_code == 0 and post_mortem.noted_attempt():
        return EXIT_FAILED  # a launcher that lets survivors live also hides a death
    return launcher_code
