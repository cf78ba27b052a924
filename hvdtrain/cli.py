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
    "train": "train a model, or resume a run",
    "launch": "start a job on several ranks (processes), such as one for each GPU",
    "submit": "check a run or a sweep, and submit it to Slurm with a copy of its code",
    "status": "show the state and progress of runs, and why they last stopped",
    "doctor": "check whether a job will run here, and how fast",
    "tune": "measure throughput before a run, and suggest flags and an sbatch command",
    "inspect": "show how a data set is read: its splits, classes and duplicates",
    "evaluate": "compute a model's metrics on a validation or test split",
    "predict": "predict classes, labels or numbers for images",
    "compare": "compare the settings, metrics and curves of runs",
    "clean": "delete the checkpoints of finished runs",
    "export": "export a model as ONNX, as .pt2, or for timm or transformers",
    "track": "send runs to MLflow or Weights & Biases",
    "pack": "write a data set as WebDataset shards",
    "init": "write the Slurm scripts and the configs into a folder",
    "supervise": "for the Slurm scripts: monitor the ranks, and restart them after a fault",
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
