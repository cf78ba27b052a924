"""Whether a person is watching. Open MPI gives every rank a terminal, even when its own output goes to a file."""

import os
import sys
from contextlib import suppress

import psutil

LAUNCHERS = {"mpirun", "mpiexec", "mpirun.openmpi", "mpiexec.openmpi", "orterun", "prterun", "horovodrun"}
REMOTE_DAEMONS = {"orted", "prted"}


def terminal_width() -> int | None:
    """The columns of the terminal that this rank's output ends up on, if it does."""
    with suppress(OSError, ValueError, psutil.Error):
        for parent in psutil.Process().parents()[:3]:
            if parent.name() in REMOTE_DAEMONS:
                return None
            if parent.name() in LAUNCHERS:
                output = f"/proc/{parent.pid}/fd/1"
                if not os.readlink(output).startswith(("/dev/pts", "/dev/tty")):
                    return None
                with os.fdopen(os.open(output, os.O_WRONLY | os.O_NOCTTY), "w") as terminal:
                    # horovodrun puts a tag such as [1,0]<stdout>: before each line.
                    return (os.get_terminal_size(terminal.fileno()).columns or 80) - 15
        return os.get_terminal_size(sys.stdout.fileno()).columns or 80
    return None
