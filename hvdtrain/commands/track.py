"""Sends runs to MLflow or Weights & Biases from their folders. A run that was sent before is brought up to date."""

import os
import time
from collections.abc import Sequence

from hvdtrain import extras
from hvdtrain.commands.arguments import Parser, path
from hvdtrain.credentials import hide_credentials
from hvdtrain.errors import EXIT_BAD_INPUT, Status, UserError, missing_path
from hvdtrain.runtime.folder.lease import is_alive
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.supervision.stopping import StopSignals, say_error
from hvdtrain.runtime.text import show
from hvdtrain.tracking.follower import POLL_SECONDS, Follower
from hvdtrain.tracking.trackers import TRACKERS

EPILOG = """The tracker's own environment variables choose the destination:
MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME,
or WANDB_PROJECT, WANDB_ENTITY and WANDB_MODE. MLFLOW_RUN_ID or WANDB_RUN_ID names the run there."""


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    parser = Parser("track", __doc__, EPILOG)
    parser.add_argument("runs", metavar="RUN", nargs="+", type=path, help="run folders")
    parser.add_argument("--to", choices=TRACKERS, required=True, help="the tracker to send the runs to")
    parser.add_argument(
        "--follow", action="store_true", help="keep sending until the runs finish, even if Slurm requeues them"
    )
    options = parser.parse(arguments)
    extras.require(options.to, f"--to {options.to}")
    runs = [RunFolder(folder) for folder in dict.fromkeys(options.runs)]
    for run in runs:
        if not run.path.is_dir():
            raise missing_path("The run folder", run.path)
        if not (run.config.is_file() and run.logs.is_dir()):
            raise UserError(f"{run.path} holds no run. Name the folder that has config.yaml and logs/ in it.")
    variable = TRACKERS[options.to].RUN_VARIABLE
    if os.environ.get(variable) and len(runs) > 1:
        raise UserError(f"{variable} names one run in {options.to}, and these are {len(runs)}. Unset it, or send one.")
    unsent = {Follower(run, options.to): -1 for run in runs}
    while True:
        for follower in list(unsent):
            try:
                _advance(follower, unsent, options.follow)
            except Exception as error:  # the trackers' errors have no common base
                again = "Trying again." if options.follow else "Fix that, and run this again."
                cause = hide_credentials(str(error)).rstrip(".")
                say_error(f"{follower.run.path} is not in {options.to}: {cause}. {again}")
        if not unsent:
            return 0
        if not options.follow:
            return EXIT_BAD_INPUT
        time.sleep(POLL_SECONDS)


def _advance(follower: Follower, unsent: dict[Follower, int], follows: bool) -> None:
    """`unsent` holds, for each run, the last attempt whose end the tracker knows."""
    attempt = follower.run.latest_attempt()
    alive = is_alive(attempt)
    if alive and follows:
        follower.catch_up()
    elif unsent[follower] != attempt.number:
        status = follower.close(has_ended=not alive)
        show(f"Sent {follower.run.path}: {status or 'running'}. It is at {follower.place}")
        unsent[follower] = attempt.number
        if status is Status.FINISHED or not follows:
            del unsent[follower]
