"""The progress bar on a real terminal."""

import os
import pty
import re
import termios
from contextlib import suppress

import pytest

from hvdtrain.runtime.console import Console

NOTE = "loss 6.908, 12,345 images/s"


@pytest.mark.parametrize("width", [80, 65], ids=["alone", "after a launcher's tag"])
def test_the_bar_of_a_long_run_is_whole_at_80_columns(width, monkeypatch):
    now = 0.0
    monkeypatch.setattr("tqdm.std.time", lambda: now)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    with open(theirs, "w", encoding="utf-8") as terminal:
        console = Console(speaks=True, width=width, stream=terminal)
        console.advance(100_000, 750_600, "epoch 100/600", "")
        now = 3600.0
        console.advance(150_000, 750_600, "epoch 120/600", NOTE)
        console.close_bar()
    screen = b""
    with suppress(OSError):  # Linux's way to say that the other end is closed
        while block := os.read(ours, 4096):
            screen += block
    os.close(ours)
    (bar,) = (line for line in screen.decode().split("\r") if line.startswith("epoch 120/600"))
    assert re.fullmatch(rf"epoch 120/600:  20%\|.+\|.* ETA 12:00:43, {NOTE}", bar)
    assert len(bar) <= width
