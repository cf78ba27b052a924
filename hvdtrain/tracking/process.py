"""Runs the follower in a process beside rank 0. One pipe tells it the run, and another brings back its messages."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from hvdtrain.credentials import hide_credentials
from hvdtrain.errors import Status
from hvdtrain.runtime.folder.run_folder import Attempt, RunFolder
from hvdtrain.runtime.supervision.stopping import stop_signals_blocked
from hvdtrain.runtime.text import shell_word, show
from hvdtrain.tracking.follower import POLL_SECONDS, Follower

LOG_FILE = "tracker.log"
PLACE = "place"
ERROR = "error"
LONGEST_MESSAGE = 500
LAST_SECONDS = 20
LAST_SECONDS_IF_STOPPED = 5  # a stopped job may be short of time, and its next attempt catches up
LISTENING_SECONDS = 1
LONGEST_PAUSE_SECONDS = 120


class TrackerProcess:
    """Rank 0's end. Without a tracker, and on other ranks, it does nothing."""

    def __init__(self, tracker: str | None) -> None:
        """Before MPI starts."""
        self._tracker = tracker
        self._process = None
        self._listener: threading.Thread | None = None
        self._place = ""
        if tracker:
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            line = [sys.executable, "-m", __name__, tracker]
            with stop_signals_blocked(), suppress(OSError):  # `finish` tells of a follower that never began
                self._process = subprocess.Popen(line, bufsize=0, start_new_session=True, **streams)  # type: ignore[call-overload]

    def follow(self, attempt: Attempt, tell: Callable[[str], None]) -> None:
        """Once this attempt has written its settings, and has cut the metrics back."""
        if self._process:
            with suppress(OSError):
                self._process.stdin.write(json.dumps([str(attempt.run.path), attempt.number]).encode() + b"\n")
            self._listener = threading.Thread(target=self._listen, args=[self._process.stdout, tell], daemon=True)
            self._listener.start()

    def finish(self, attempt: Attempt, status: Status, tell: Callable[[str], None]) -> None:
        """Once the summary is written."""
        self.close()
        if self._process:
            timeout_seconds = LAST_SECONDS_IF_STOPPED if status is Status.STOPPED else LAST_SECONDS
            try:
                self._process.wait(timeout_seconds)
            except subprocess.TimeoutExpired:
                os.killpg(self._process.pid, signal.SIGKILL)
            if self._listener:
                self._listener.join(LISTENING_SECONDS)
            if self._process.returncode == 0:
                return tell(f"The run is in {self._tracker}. It is at {self._place}")
        if self._tracker:
            later = f"hvdtrain track {shell_word(attempt.run.path)} --to {self._tracker}"
            log = attempt.folder / LOG_FILE
            tell(f"WARNING: {self._tracker} has not received all of the run; see {log}. To send it: {later}")

    def close(self) -> None:
        if self._process:
            self._process.stdin.close()

    def _listen(self, pipe: IO[bytes], tell: Callable[[str], None]) -> None:
        with pipe:
            for kind, text in map(json.loads, pipe):
                if kind == PLACE:
                    self._place = text
                    tell(f"Sending the run to {self._tracker}, at {text}")
                else:
                    tell(f"WARNING: {self._tracker} does not take the run, and training goes on without it: {text}")


class _Messages:
    """Sends rank 0 the first message of each kind. Make it before a tracker's library can print."""

    def __init__(self) -> None:
        self._pipe = os.dup(1)
        self._told: set[str] = set()

    def tell(self, kind: str, text: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            with suppress(OSError):  # rank 0 has died
                os.write(self._pipe, json.dumps([kind, hide_credentials(text)[:LONGEST_MESSAGE]]).encode() + b"\n")


def _follow(tracker: str, messages: _Messages) -> None:
    line = sys.stdin.readline()
    if not line:
        return
    path, number = json.loads(line)
    attempt = RunFolder(Path(path)).attempt(number)
    ended = threading.Event()
    threading.Thread(target=_await_the_end, args=[ended], daemon=True).start()
    with (attempt.folder / LOG_FILE).open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    follower = Follower(attempt.run, tracker)
    pause = 0
    while not ended.wait(pause) and attempt.owns_run():
        try:
            follower.catch_up()
            messages.tell(PLACE, follower.place)
            pause = POLL_SECONDS
        except Exception as error:  # the trackers' errors have no common base
            messages.tell(ERROR, str(error))
            pause = min(max(POLL_SECONDS, 2 * pause), LONGEST_PAUSE_SECONDS)
            show(f"{time.strftime('%F %T')}  {hide_credentials(str(error))}", f"Trying again in {pause} s.")
    if attempt.owns_run():
        follower.close(has_ended=True)
        messages.tell(PLACE, follower.place)


def _await_the_end(ended: threading.Event) -> None:
    """The pipe closes however rank 0 ends. No tracker keeps this process for long after that."""
    while os.read(0, 1):
        pass
    ended.set()
    time.sleep(LAST_SECONDS + 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    to_rank_0 = _Messages()
    try:
        _follow(sys.argv[1], to_rank_0)
    except Exception as failure:  # a tracker's error may quote its URL
        to_rank_0.tell(ERROR, str(failure))
        sys.exit(hide_credentials(traceback.format_exc()))
