"""What made a run's numbers. Each attempt records it, and whoever repeats them is told what differs."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from hvdtrain.credentials import hide_credentials
from hvdtrain.files import read_json, write_json
from hvdtrain.runtime.folder.run_folder import Attempt, RunFolder
from hvdtrain.runtime.text import shell_line
from hvdtrain.version import __version__

FILE = "start.json"
LIBRARIES = ("torch", "torchvision", "horovod", "numpy", "pillow", "simplejpeg", "timm", "transformers")
GIT_SECONDS = 3
# For each fact that can change a result, its name in a message. Those of one image set are in DATA.
FACTS = {
    "micro_batch_size": "the micro-batch size",
    "world_size": "the number of ranks",
    "device": "the device",
    "threads": "the number of threads",
    "commit": "the commit",
}
DATA = ("fingerprint", "data_content")


@cache
def versions() -> dict[str, str]:
    found = {"hvdtrain": __version__, "python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


@cache
def commits(folder: str) -> dict[str, str | None]:
    """Of that folder, and of hvdtrain if it is a checkout. Call it first before MPI starts, since it runs git."""
    checkout = Path(__file__).resolve().parents[2]
    return {"commit": _commit(folder), "hvdtrain_commit": _commit(checkout) if (checkout / ".git").exists() else None}


def of_this_process(has_our_flags: bool) -> dict[str, Any]:
    """A script's own arguments are left out, since they may hold a secret that we would not know for one."""
    words = sys.argv if has_our_flags else sys.argv[:1]
    command = shell_line(map(hide_credentials, words))
    return {"command": command, "folder": os.getcwd(), "versions": versions(), **commits(os.getcwd())}


def record(attempt: Attempt, facts: dict[str, Any]) -> None:
    write_json(attempt.folder / FILE, facts, durable=False)


def recorded(run: RunFolder) -> dict[str, Any]:
    """Of the last attempt that trained. Without such a record, the summary has some of it."""
    numbers = range(run.latest_attempt().number, 0, -1)
    records = (read_json(run.attempt(number).folder / FILE) for number in numbers)
    summary = read_json(run.summary)
    return {"micro_batch_size": summary.get("batch_size")} | summary | next(filter(None, records), {})


def changed_versions(then: Mapping[str, Any]) -> list[str]:
    earlier = then.get("versions", {})
    return [
        f"{name} was {earlier[name]}, and is now {now}"
        for name, now in versions().items()
        if earlier.get(name, now) != now
    ]


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """Only what both records know."""

    def differs(name: str) -> bool:
        return None not in (then.get(name), now.get(name)) and then[name] != now[name]

    if any(map(differs, DATA)):
        yield "the images or their labels are not the same"
    if differs("code_fingerprints"):
        yield "your own code is not the same"
    yield from (f"{words} was {then[name]}, and is now {now[name]}" for name, words in FACTS.items() if differs(name))
    yield from changed_versions(then)


def _commit(folder: str | Path) -> str | None:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=GIT_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    lines = done.stdout.decode(errors="replace").splitlines()
    commit = lines[0].rpartition(" ")[2]
    return commit if all(line.startswith("#") for line in lines) else f"{commit} with uncommitted changes"
