"""Rank 0's output: one progress bar on a terminal, and timestamped lines in a file."""

import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from hvdtrain.files import before_writing
from hvdtrain.runtime.text import printable

tqdm.set_lock(threading.RLock())  # its default is a semaphore between processes, which can start one
tqdm.monitor_interval = 0

# tqdm cuts off the end of a line that is too long, so training's bar has fewer fields on a narrower terminal.
WIDE_TERMINAL = 110
USUAL_TERMINAL = 80
USUAL_BAR = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} ETA {remaining}{postfix}"
NARROW_BAR = "{desc}: {percentage:3.0f}%|{bar}| ETA {remaining}{postfix}"


class Console:
    def __init__(self, speaks: bool, width: int | None, stream: TextIO | None = None) -> None:
        """`width` is the terminal's, or None for lines only."""
        self._speaks = speaks
        self._width = width if speaks else None
        self._stream = stream or sys.stdout
        self._bar: tqdm[Any] | None = None
        self._log: Path | None = None
        self._unlogged: list[str] = []
        self._last_busy: float | None = None

    def log_to(self, path: Path) -> None:
        self._log = path

    def say(self, text: str, on_terminal: bool = True) -> None:
        """One line, or those that `join_lines` has joined."""
        if not self._speaks:
            return
        text = printable(text)
        stamped = "".join(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {line}\n" for line in text.splitlines())
        with suppress(OSError):  # a closed pipe or a full log must not cost the run
            if not self._width:
                self._stream.write(stamped)
            elif on_terminal:
                tqdm.write(text, file=self._stream)
            self._stream.flush()
        self._write_log(stamped)

    def record(self, line: str) -> None:
        """Writes a line to the run's log, without printing it."""
        self._write_log(printable(line) + "\n")

    def _write_log(self, text: str) -> None:
        self._unlogged.append(text)
        if self._log:
            before_writing(self._log)
            texts, self._unlogged = self._unlogged, []  # another thread may speak during the write
            with suppress(OSError), self._log.open("a", errors="backslashreplace") as log:
                log.writelines(texts)

    def busy(self, text: str) -> None:
        """A sign of life from a long phase, however often it is called."""
        self._last_busy = self._last_busy or time.monotonic()
        if time.monotonic() - self._last_busy > 5:
            self._last_busy = time.monotonic()
            self.say(text)

    def advance(self, done: int, total: int, label: str, note: str, unit: str = "step") -> None:
        if not self._width:
            return
        with suppress(OSError):
            if self._bar is None:
                self._bar = tqdm(
                    desc=label,
                    total=total,
                    initial=done,
                    file=self._stream,
                    ncols=self._width,
                    unit=unit,
                    leave=False,
                    bar_format=_bar_format(self._width) if unit == "step" else None,
                )
            self._bar.set_description_str(label, refresh=False)
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(done - self._bar.n)

    def close_bar(self) -> None:
        if self._bar is not None:
            with suppress(OSError):
                self._bar.close()
            self._bar = None


def _bar_format(width: int) -> str | None:
    """None is tqdm's own format, which also has the elapsed time and the steps per second."""
    if width >= WIDE_TERMINAL:
        return None
    return USUAL_BAR if width >= USUAL_TERMINAL else NARROW_BAR


def format_duration(seconds: float) -> str:
    return tqdm.format_interval(round(seconds))


def format_bytes(count: float) -> str:
    if 0 < count < 2**20:
        return f"{count / 2**10:.0f} KiB"
    return f"{count / 2**30:.1f} GiB" if abs(count) >= 2**30 else f"{count / 2**20:.0f} MiB"
