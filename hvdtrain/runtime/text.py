"""Keeps names from users' files as text: on a terminal, in a log, and in a command that is printed to be pasted.

A message is escaped where it is printed, so whoever writes one puts names into it as they are. Its line breaks are
escaped too, unless `join_lines` has made them.
"""

import io
import os
import shlex
import sys
from collections.abc import Iterable
from typing import TextIO


class _Lines(str):
    """Text that is escaped already, and whose line breaks are ours."""


def printable(text: str) -> str:
    """With Python's escapes for line breaks, a terminal's codes, invisible marks and bytes that are no characters."""
    if isinstance(text, _Lines) or text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def join_lines(lines: Iterable[str]) -> str:
    """A message of several lines. Its lines may be such messages too."""
    return _Lines("\n".join(map(printable, lines)))


def keep_lines(text: str) -> str:
    """For what has lines already: a traceback, another program's output, or a table of printable cells."""
    return join_lines(text.expandtabs().split("\n"))


def show(*lines: str, file: TextIO | None = None) -> None:
    """`print`, for a message that may hold a name."""
    print(join_lines(lines), file=file, flush=True)


def shell_word(name: object) -> str:
    """What a shell reads back as that name. It is printable, so no escaping changes it."""
    text = str(name)
    if text.isprintable():
        return shlex.quote(text)
    letters = (letter if letter.isprintable() and letter not in "\\'" else _as_octal(letter) for letter in text)
    return f"$'{''.join(letters)}'"


def shell_line(words: Iterable[object]) -> str:
    return " ".join(map(shell_word, words))


def _as_octal(letter: str) -> str:
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(letter))


class _WithoutEscapeCodes(io.TextIOWrapper):
    def write(self, text: str) -> int:
        super().write(text.replace("\x1b", printable("\x1b")))
        return len(text)


def guard_stdout() -> None:
    """For results that are printed in a format of their own, such as CSV. A file's name need not fit the locale."""
    stream = sys.stdout
    if stream is sys.__stdout__ and isinstance(stream, io.TextIOWrapper):
        sys.stdout = _WithoutEscapeCodes(
            stream.buffer,
            stream.encoding,
            errors="backslashreplace",
            line_buffering=stream.line_buffering,
            write_through=stream.write_through,
        )
