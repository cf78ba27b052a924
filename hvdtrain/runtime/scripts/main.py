"""Runs a script as Python would, and reports its exception at once: python -m THIS RANK SCRIPT|-m MODULE ARGS...

Its exit would come too late to tell the first rank from those that only miss it, and may never come.
"""

import faulthandler
import os
import re
import runpy
import sys
import traceback

from hvdtrain.errors import EXIT_FAILED, JobError, UserError
from hvdtrain.runtime.scripts import failures
from hvdtrain.runtime.supervision.batch_script import Note
from hvdtrain.runtime.supervision.stopping import wait_until

ECHO = re.compile(r"HorovodInternalError|Dist(Backend|Network|Store)?Error|Connection (closed|reset)|gloo/transport")
ECHO_SECONDS = 3  # for the rank that has really failed to say so


def main(rank: int, words: list[str]) -> None:
    faulthandler.enable()
    try:
        _run(words)
    except SystemExit as leaving:
        if leaving.code and not isinstance(leaving.code, int):
            failures.report(rank, f"{failures.who(rank)} exited: {leaving.code}")
            sys.exit(EXIT_FAILED)
        if leaving.code and str(leaving.code) != Note.EXIT_CODE.read() and not _is_stopping():
            failures.report(rank, f"{failures.who(rank)} exited with code {leaving.code}.", leaving.code)
        raise
    except JobError as error:  # it has been reported
        sys.exit(error.exit_code)
    except UserError as error:
        failures.report(rank, f"{failures.who(rank)}: {error}", error.exit_code, error.details)
        sys.exit(error.exit_code)
    except Exception as error:
        _report(rank, error)
        sys.exit(EXIT_FAILED)


def _run(words: list[str]) -> None:
    if words[0] == "-m":
        sys.argv = words[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        sys.path.insert(0, os.path.dirname(os.path.realpath(words[0])))
        runpy.run_path(words[0], run_name="__main__")


def _report(rank: int, error: Exception) -> None:
    summary = f"{type(error).__name__}: {error}".strip()
    if ECHO.search(summary) and wait_until(lambda: bool(failures.first_failure()) or _is_stopping(), ECHO_SECONDS):
        return
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>", runpy.__file__):
        trace = trace.tb_next
    details = "".join(traceback.format_exception(type(error), error, trace))
    failures.report(rank, f"{failures.who(rank)} failed: {summary.splitlines()[0]}", details=details)


def _is_stopping() -> bool:
    return Note.SCRIPT_STOPPING.read() is not None


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
