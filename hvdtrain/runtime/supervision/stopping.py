"""Requests to stop, and the way out of the process."""

import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

from hvdtrain.runtime.ranks.launcher import Launch
from hvdtrain.runtime.supervision.batch_script import Note
from hvdtrain.runtime.text import keep_lines, printable

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
SECONDS_FOR_RANK_0_TO_SPEAK = 5
LONGEST_PAUSE_SECONDS = 1


def signals_to_catch() -> list[signal.Signals]:
    """nohup asks that SIGHUP be ignored."""
    numbers = list(STOP_SIGNALS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        numbers.remove(signal.SIGHUP)
    return numbers


class StopSignals:
    """The handlers only take note; the ranks act on it together, at the end of a step."""

    def __init__(self) -> None:
        self.received = 0
        self.started = time.time()
        self._started_monotonic = time.monotonic()
        self._previous = {}
        if threading.current_thread() is not threading.main_thread():
            return  # Python lets no other thread set a handler
        for number in signals_to_catch():
            self._previous[number] = signal.signal(number, self._note)
            signal.siginterrupt(number, False)  # MPI and Gloo do not all expect EINTR

    def seconds_since_start(self) -> float:
        return time.monotonic() - self._started_monotonic

    def _note(self, number: int, _: FrameType | None) -> None:
        self.received = number

    def restore(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """A process started in here never gets them. Unlike ignoring them, this loses none that comes meanwhile."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """The pauses grow with the wait, since every rank may be asking the same file server."""
    began = time.monotonic()
    while not condition():
        waited = time.monotonic() - began
        if waited >= seconds:
            return False
        time.sleep(min(0.02 + waited / 20, LONGEST_PAUSE_SECONDS))
    return True


def say_error(message: str, details: str = "") -> None:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    with suppress(OSError, ValueError):
        # In one write with its line's end, or a launcher's own output could land in between.
        sys.stderr.write(f"{keep_lines(details.rstrip())}\nhvdtrain: error: {printable(message)}\n".lstrip("\n"))
        sys.stderr.flush()


def fail_unconnected(launch: Launch, signals: StopSignals, message: str, code: int, details: str = "") -> NoReturn:
    """Prints an error once, without a collective. The other ranks wait a moment, in case rank 0 reports it."""
    if launch.rank == 0:
        say_error(message, details)
    elif launch.ends_job_on_failure or launch.local_rank == 0:
        has_been_said = wait_until(lambda: _has_been_said(signals), SECONDS_FOR_RANK_0_TO_SPEAK)
        if not has_been_said:
            say_error(f"rank {launch.rank} on {os.uname().nodename}: {message}", details)
    Note.EXIT_CODE.leave(code)
    leave(code)


def _has_been_said(signals: StopSignals) -> bool:
    return signals.received == signal.SIGTERM or Note.EXIT_CODE.read() is not None


def leave(code: int) -> NoReturn:
    """Exits without running exit handlers, since Horovod's would wait for ranks that may never come."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    if "multiprocessing.forkserver" in sys.modules:
        from multiprocessing.util import get_temp_dir

        shutil.rmtree(get_temp_dir(), ignore_errors=True)
    os._exit(code)
