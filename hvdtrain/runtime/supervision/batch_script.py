"""The files by which the ranks talk to whatever watches over them: slurm/job.sh, or `hvdtrain launch`."""

import os
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from hvdtrain import shared_files
from hvdtrain.files import write_text

FOLDER_VARIABLE = "HVDTRAIN_JOB_DIR"
SPENT_VARIABLE = "HVDTRAIN_SECONDS_SPENT"  # by the starts before this one; set only for a restart


class Note(StrEnum):
    STOP_SIGNAL = "stop-signal"  # to the ranks, as is the next
    STOP_TIME_LIMIT = "stop-time_limit"
    HOST = "host-"  # followed by the name of a node that has started; holds its interface
    ATTEMPT = "run-dir"  # holds this start's folder in logs/; older scripts clear it by this name
    ADVANCED = "advanced"  # a new step has been saved, so a requeue would not go round in circles
    OUT_OF_TIME = "out-of-time"
    BAD_HOSTS = "bad-hosts"  # those whose GPUs have failed
    EXIT_CODE = "exit-code"  # srun's own is the highest of any task, so one killed rank would hide the true one
    NEXT_START = "next-start"  # from `hvdtrain next-start`, as are the rest; holds NAME=VALUE, each ended by a NUL
    REQUEUE = "requeue"  # too few nodes are left
    LEFT_OUT = "left-out"  # the nodes that a requeue should avoid
    HISTORY = "history"  # for its own next call

    def leave(self, text: object = "", suffix: str = "") -> None:
        if place := folder():
            with suppress(OSError):
                write_text(place / f"{self}{suffix}", f"{text}\n", durable=False)

    def remove(self, suffix: str = "") -> None:
        if place := folder():
            (place / f"{self}{suffix}").unlink(missing_ok=True)

    def read(self, suffix: str = "") -> str | None:
        if (place := folder()) and shared_files.exists(path := place / f"{self}{suffix}"):
            with suppress(OSError):
                return path.read_text().strip()
        return None


def folder() -> Path | None:
    return Path(name) if (name := os.environ.get(FOLDER_VARIABLE)) else None


def first_started(started: float) -> float:
    """When the first of this command's starts began, given when this one did."""
    return started - float(os.environ.get(SPENT_VARIABLE, 0))


def is_restart() -> bool:
    return SPENT_VARIABLE in os.environ


def started_hosts() -> list[str]:
    place = folder()
    notes = shared_files.glob(place, f"{Note.HOST}*") if place else []
    return [note.name.removeprefix(Note.HOST) for note in notes]


def clear_notes_of_ranks() -> None:
    """Before they start again."""
    for note in (Note.ATTEMPT, Note.ADVANCED, Note.OUT_OF_TIME, Note.EXIT_CODE):
        note.remove()
    for host in started_hosts():
        Note.HOST.remove(host)
