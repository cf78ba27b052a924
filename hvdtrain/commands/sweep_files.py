"""Reads a sweep file with the shell functions of slurm/sweep.sh, so that both read it alike."""

import os
import re
import subprocess
from pathlib import Path

from hvdtrain.errors import UserError, missing_path
from hvdtrain.files import shipped_dir

MAX_BYTES = 2**20


def read_sweep(file: Path) -> list[list[str]]:
    """The flags of each run."""
    if not file.is_file():
        raise missing_path("--sweep", file)
    if file.stat().st_size > MAX_BYTES:
        raise UserError(f"--sweep {file} is over the limit of 1 MiB. Check that it is the right file.")
    lines = _call("runs_of", str(file), f"Cannot read --sweep {file}.").split("\n")[:-1]
    if not lines:
        raise UserError(f"--sweep {file} has no runs. Write each run's flags on a line, such as --lr 0.01.")
    runs = []
    for number, line in enumerate(lines, 1):
        words = _call("words_of", line, f"Run {number} of {file} has a quote that is not closed.")
        runs.append(words.split("\0")[:-1])
    return runs


def name_of(file: Path) -> str:
    """The file's name without its suffix. In a name such as lr-0.1, the .1 is not a suffix."""
    return re.sub(r"(?<=.)\.[A-Za-z]+$", "", file.name)


def _call(function: str, argument: str, refusal: str) -> str:
    functions = shipped_dir("slurm") / "sweep_file.sh"
    command = ["bash", "-o", "pipefail", "-c", f'source "$0" && {function} "$1"', str(functions), argument]
    done = subprocess.run(command, capture_output=True)
    if done.returncode:
        raise UserError(refusal)
    return os.fsdecode(done.stdout)
