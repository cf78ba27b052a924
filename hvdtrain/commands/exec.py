"""For `hvdtrain launch` and the Slurm scripts: runs a Python program as one rank of a job."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hvdtrain.commands.arguments import Parser, positive
from hvdtrain.config import Config, load_config
from hvdtrain.errors import UserError, missing_path
from hvdtrain.runtime.scripts.guard import run_rank
from hvdtrain.runtime.supervision import batch_script
from hvdtrain.runtime.supervision.stopping import StopSignals, leave


class Script(NamedTuple):
    before: list[str]  # the flags that are ours
    words: list[str]  # what Python would get


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    script = find_script(arguments) or Script(list(arguments), [])
    options, config = read_options(script)
    job_dir = batch_script.folder()
    if not (script.words and job_dir):
        raise UserError("exec is for `hvdtrain launch` and slurm/job.sh. Use: hvdtrain launch -np 2 SCRIPT.py ARGS")
    leave(run_rank(script.words, config.runtime, options.restarts, signals, job_dir))


def find_script(arguments: Sequence[str]) -> Script | None:
    """It begins at the first word that is -m or ends in .py. default_recipe in slurm/job.sh has the same rule."""
    for place, word in enumerate(arguments):
        if word == "-m" or (word.endswith(".py") and not word.startswith("-")):
            return Script([each for each in arguments[:place] if each != "--"], list(arguments[place:]))
        if word == "--config" or word.startswith("--config="):
            break
    return None


def read_options(script: Script) -> tuple[argparse.Namespace, Config]:
    parser = Parser("exec [options] SCRIPT.py ARGS", __doc__)
    parser.add_argument(
        "--restarts",
        action="store_true",
        help="restart the script after a fault; it must resume from its own checkpoints",
    )
    parser.add_argument("--interface", help="the network interface or subnet for all traffic")
    parser.add_argument(
        "--start-timeout",
        metavar="SECONDS",
        type=positive,
        help="how long to wait for the ranks to connect [default: 120]",
    )
    options, unknown = parser.parse_known_args(script.before)
    if unknown:
        raise UserError(f"Unexpected argument {unknown[0]}. The script's own arguments go after its name.")
    if script.words == ["-m"]:
        raise UserError("-m needs the name of a module.")
    if script.words and script.words[0] != "-m" and not os.path.isfile(script.words[0]):
        raise missing_path("The script", Path(script.words[0]))
    given = {name: value for name in ("interface", "start_timeout") if (value := getattr(options, name))}
    if options.interface:  # for a script that calls hvdtrain
        os.environ["HVDTRAIN_INTERFACE"] = options.interface
    return options, load_config(**given)
