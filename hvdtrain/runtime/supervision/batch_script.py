"""The files by which the ranks, their supervisor and slurm/job.sh talk to each other."""

import os
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from hvdtrain import shared_files
from hvdtrain.files import atomic_write, write_text

FOLDER_VARIABLE = "HVDTRAIN_JOB_DIR"
SPENT_VARIABLE = "HVDTRAIN_SECONDS_SPENT"  # by the attempts before this one; set only for a restart
ASKED = "asked"


class Note(StrEnum):
    # To the ranks.
    STOP_SIGNAL = "stop-signal"
    STOP_TIME_LIMIT = "stop-time_limit"
    # From the ranks.
    HOST = "host-"  # followed by the name of a node that has started; holds its interface
    ATTEMPT = "run-dir"  # holds this attempt's folder in logs/
    RUN_OF_COMMAND = "run-of-"  # followed by a command's key; holds its run folder, for the attempt after a requeue
    ADVANCED = "advanced"  # a new step has been saved, so a requeue would not go round in circles
    OUT_OF_TIME = "out-of-time"
    BAD_HOSTS = "bad-hosts"  # those whose GPUs have failed
    EXIT_CODE = "exit-code"  # srun's own is the highest of any task, so one killed rank would hide the true one
    RESUMES = "resumes"  # a new attempt would go on from saved work. Holds ASKED where that is only the user's word
    # From the ranks of a user's script.
    SCRIPT_BEGAN = "script-began"  # in this attempt or an earlier one
    SCRIPT_FAILURE = "script-failure"  # the first, as JSON
    SCRIPT_STOPPING = "script-stopping"  # it was sent a stop signal, so its end is no failure
    SCRIPT_ENDED = "script-ended"  # on all ranks
    # From the supervisor.
    VARIABLES = "variables"  # for the next attempt: NAME=VALUE, each ended by a NUL
    REQUEUE = "requeue"  # too few nodes are left
    LEFT_OUT = "left-out"  # the nodes that a requeue should avoid
    HISTORY = "history"  # for the supervisor that follows a requeue

    def leave(self, text: object = "", suffix: str = "") -> None:
        path = self._path(suffix)
        if path:
            with suppress(OSError):
                write_text(path, f"{text}\n", durable=False)

    def leave_if_first(self, text: str) -> bool:
        """Of ranks that try at once, one succeeds. So does any that cannot write: better said twice than never."""
        if path := self._path(""):
            with suppress(OSError), atomic_write(path, durable=False, replace=False) as file:
                file.write(text.encode())
        return self.read() in (text, None)

    def remove(self, suffix: str = "") -> None:
        path = self._path(suffix)
        if path:
            path.unlink(missing_ok=True)

    def read(self, suffix: str = "") -> str | None:
        path = self._path(suffix)
        if path and shared_files.exists(path):
            with suppress(OSError):
                return path.read_text().strip()
        return None

    def _path(self, suffix: str) -> Path | None:
        place = folder()
        return place / f"{self}{suffix}" if place else None


def folder() -> Path | None:
    name = os.environ.get(FOLDER_VARIABLE)
    return Path(name) if name else None


def first_started(started: float) -> float:
    """When the first of this command's attempts began, given when this one did."""
    return started - float(os.environ.get(SPENT_VARIABLE, 0))


def is_restart() -> bool:
    return SPENT_VARIABLE in os.environ


def started_hosts() -> list[str]:
    place = folder()
    if not place:
        return []
    notes = shared_files.glob(place, f"{Note.HOST}*")
    return [note.name.removeprefix(Note.HOST) for note in notes]


def clear_notes_of_attempt() -> None:
    """Before the ranks start again."""
    for note in (Note.ATTEMPT, Note.ADVANCED, Note.OUT_OF_TIME, Note.BAD_HOSTS, Note.EXIT_CODE, Note.REQUEUE):
        note.remove()
    for note in (Note.SCRIPT_FAILURE, Note.SCRIPT_STOPPING, Note.SCRIPT_ENDED):
        note.remove()
    for host in started_hosts():
        Note.HOST.remove(host)


def forget_finished_run() -> None:
    """For a script, which goes on after its run and may yet fail by itself."""
    Note.EXIT_CODE.remove()
    Note.ATTEMPT.remove()
