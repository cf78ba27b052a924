"""The command line. It imports only the command that was asked for, so that --help is instant."""

import importlib
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from hvdtrain import __version__
from hvdtrain.errors import EXIT_BAD_INPUT, UserError, did_you_mean
from hvdtrain.runtime.ranks.launcher import Launch, detect
from hvdtrain.runtime.supervision import streams
from hvdtrain.runtime.supervision.stopping import StopSignals, fail_unconnected, leave
from hvdtrain.runtime.text import guard_stdout

COMMANDS = {
    "train": "train a recipe, or resume its run",
    "launch": "start a job on several ranks, with the right launcher and flags",
    "submit": "check a run or a sweep, freeze its settings and code, and hand it to Slurm",
    "status": "say whether runs are alive or waiting, how far they are, and why they last stopped",
    "doctor": "check whether a job will run here, and how fast",
    "tune": "measure a run before it starts: its flags, its time and its sbatch line",
    "inspect": "say how a data set is read, and what is left out",
    "evaluate": "score a model on a validation split",
    "predict": "classify images",
    "compare": "set runs side by side: their settings, metrics and curves",
    "clean": "free the checkpoints of finished runs",
    "export": "write a model as ONNX, as .pt2, or for timm",
    "track": "send runs to MLflow or Weights & Biases",
    "pack": "write a data set as WebDataset shards",
    "init": "write the Slurm scripts and the configs into a folder",
    "supervise": "for the Slurm scripts: watch over their ranks, and restart them after a fault",
    "exec": "for `launch` and the Slurm scripts: run your own script as one rank",
    "install-horovod": "build Horovod for the installed torch",
}
USAGE = "usage: hvdtrain COMMAND [--help] ...\n       hvdtrain --version\n\n"
USAGE += "\n".join(f"  {name:17}{text}" for name, text in COMMANDS.items())


def main(arguments: Sequence[str] | None = None) -> None:
    signals = StopSignals()  # first of all: a stop signal during the imports would kill the job
    streams.replace_closed()
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command.startswith(("--local_rank=", "--local-rank=")) and rest:  # torch.distributed.launch puts it first
        command, *rest = rest
    if command in ("-h", "--help", "help"):
        print(USAGE)
        return
    if command == "--version":
        print(f"hvdtrain {__version__}")
        return
    try:
        if command not in COMMANDS:
            raise UserError(f"There is no command {command}.{did_you_mean(command, COMMANDS)}", details=USAGE)
        if command not in ("train", "launch", "exec"):  # nothing to save, so Ctrl-C just ends them
            signals.restore()
            guard_stdout()
        module = importlib.import_module(f"hvdtrain.commands.{command.replace('-', '_')}")
        sys.exit(module.main(rest, signals))
    except UserError as error:
        launch = Launch()
        with suppress(UserError):
            launch = detect()
        fail_unconnected(launch, signals, str(error), EXIT_BAD_INPUT, error.details)
    except KeyboardInterrupt:
        leave(128 + signal.SIGINT)
    except BrokenPipeError:  # piped into head
        leave(128 + signal.SIGPIPE)
