"""Starts training, another command or your own script on several ranks (processes), and restarts it after a fault."""

import argparse
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.commands.arguments import Parser, positive
from hvdtrain.commands.exec import Script, find_script, read_options
from hvdtrain.commands.launch_lines import LAUNCHERS, SURVIVOR_FLAGS, command_of, default_launcher
from hvdtrain.config import Config, load_config
from hvdtrain.credentials import hide_credentials
from hvdtrain.errors import EXIT_BAD_INPUT, EXIT_FAILED, UserError, unwritable_run_dir
from hvdtrain.files import cache_dir
from hvdtrain.runs.reading_commands import read_command
from hvdtrain.runs.slurm_jobs import recording_refusal
from hvdtrain.runtime.folder import post_mortem, restarts
from hvdtrain.runtime.folder.lease import has_ended, read_lease
from hvdtrain.runtime.folder.restarts import Variables
from hvdtrain.runtime.options import runs_folder
from hvdtrain.runtime.ranks import spawn
from hvdtrain.runtime.ranks.launcher import expand_counts, slurm_owner
from hvdtrain.runtime.supervision import batch_script, streams, supervisor
from hvdtrain.runtime.supervision.batch_script import Note
from hvdtrain.runtime.supervision.nodes import NODES_VARIABLE
from hvdtrain.runtime.supervision.rescue import SURVIVORS_SECONDS
from hvdtrain.runtime.supervision.stopping import StopSignals, say_error
from hvdtrain.runtime.text import shell_line

COMMANDS = ("train", "doctor", "evaluate", "predict", "tune")


@dataclass(frozen=True)
class Program:
    """What each rank runs."""

    command: list[str]
    config: Config
    trains: bool  # it saves on a stop signal and after a fault, and resumes when it is started again
    is_script: bool = False  # the user's own. It tells the supervisor itself whether it does those things


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    if script := find_script(arguments):
        options, rest = parse(script.before)
        program = _script_program(Script(rest, script.words))
    else:
        with recording_refusal(arguments):
            options, rest = parse(arguments)
            program = _program(rest)
    options.launcher = options.launcher or default_launcher(options)
    restarts.budget()  # a wrong value is refused now, and not at the first fault
    if options.dry_run:
        line, _ = _command_line(options, program)
        print(hide_credentials(shell_line(line)))
        return 0
    if options.launcher in ("srun", "mpirun") and not shutil.which(options.launcher):
        raise UserError(f"{options.launcher} is not on PATH. Load its module, or choose another --launcher.")

    def run_attempt(variables: Variables) -> int:
        os.environ.update(variables)
        return _run_attempt(options, program, signals)

    streams.forgive_failed_writes()
    with ExitStack() as cleanup:
        cleanup.enter_context(streams.shielding_children())
        if not batch_script.folder():
            os.environ[batch_script.FOLDER_VARIABLE] = cleanup.enter_context(_temporary_job_dir(program))
        caller_restarts = restarts.RETRY_VARIABLE in os.environ
        if caller_restarts or not program.trains:
            return run_attempt({})
        return supervisor.run_with_restarts(run_attempt)


def parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    epilog = (
        "Other arguments go to `hvdtrain train`, unless they begin with doctor, tune, evaluate or predict. "
        "To run your own program, end with SCRIPT.py ARGS or -m MODULE ARGS. Before its name, you can give "
        "--interface, --start-timeout and, if it resumes from its own checkpoints, --restarts."
    )
    parser = Parser("launch", __doc__, epilog)
    parser.add_argument(
        "--launcher",
        choices=LAUNCHERS,
        help="the program that starts the ranks [default: the first of these that works here]",
    )
    parser.add_argument(
        "-n",
        "-np",
        "--ranks",
        type=positive,
        help="the number of ranks [default: one for each Slurm task, or for each slot of the hosts]",
    )
    parser.add_argument("-H", "--hosts", help="the hosts to use without Slurm, as node1:8,node2:8 or as a hostfile")
    parser.add_argument(
        "--mpi", help="srun's MPI plugin: none (the default), or pmix, with which a fault ends all ranks at once"
    )
    parser.add_argument("--dry-run", action="store_true", help="print the command, and start nothing")
    options, rest = parser.parse_known_args(arguments)
    if any(word.partition("=")[0] == "--min-nodes" for word in rest):
        raise UserError("--min-nodes is for the Slurm scripts, which can requeue. Get them with `hvdtrain init`.")
    if options.ranks and NODES_VARIABLE in os.environ:  # the job has lost nodes
        options.ranks = min(options.ranks, sum(expand_counts(os.environ["SLURM_TASKS_PER_NODE"])))
    return options, [word for word in rest if word != "--"]


def _program(words: list[str]) -> Program:
    if not words or words[0] not in COMMANDS:
        words = ["train", *words]
    name, *flags = words
    command = [sys.executable, "-m", "hvdtrain", *words]
    if name != "train":
        return Program(command, _interface_only(flags), trains=False)
    training = read_command(flags)
    if training.requeued_run:  # a rank that ssh starts may not know that the job was requeued
        os.environ[restarts.RUN_VARIABLE] = str(training.requeued_run)
    return Program(command, training.config, trains=not training.config.dry_run)


def _script_program(script: Script) -> Program:
    _, config = read_options(script)
    command = [sys.executable, "-m", "hvdtrain", "exec", *script.before, *script.words]
    return Program(command, config, trains=True, is_script=True)


def _interface_only(flags: list[str]) -> Config:
    named = [flags[at + 1] for at, word in enumerate(flags[:-1]) if word == "--interface"]
    named += [word.partition("=")[2] for word in flags if word.startswith("--interface=")]
    if not named:
        return load_config()
    return load_config(interface=named[-1])


def _temporary_job_dir(program: Program) -> tempfile.TemporaryDirectory[str]:
    """In a folder that every node sees."""
    folder = program.config.run_dir or runs_folder()
    if program.is_script:  # it may have no use for runs/
        folder = Path.cwd() if os.access(".", os.W_OK) else cache_dir()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".job-", dir=folder, ignore_cleanup_errors=True)
    except OSError as error:
        raise unwritable_run_dir(folder, error) from None


def _command_line(options: argparse.Namespace, program: Program) -> tuple[list[str], str]:
    """The whole command, and how to describe its launcher should that fail to connect."""
    launcher, description = command_of(options.launcher, options, program.config)
    if program.trains:
        launcher += SURVIVOR_FLAGS[options.launcher]
    return [*launcher, *program.command], description


class _Launcher(subprocess.Popen[bytes]):
    """It ends when this process dies."""

    def __init__(self, name: str, line: list[str]) -> None:
        # Our own launcher would only pass SIGTERM on. Its ranks die with it.
        self._ending = signal.SIGKILL if name == "local" else signal.SIGTERM
        super().__init__(
            line,
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # srun and mpirun would answer the terminal's signals by killing the ranks
            preexec_fn=lambda: spawn.end_with_parent(self._ending),
        )

    def terminate(self) -> None:
        self.send_signal(self._ending)


def _run_attempt(options: argparse.Namespace, program: Program, signals: StopSignals) -> int:
    """Runs the ranks once, and returns their exit code."""
    line, description = _command_line(options, program)
    print(hide_credentials(shell_line(line)), file=sys.stderr, flush=True)
    # srun may be waiting in the queue, but the others are late only if they cannot reach a host.
    start_timeout = math.inf if options.launcher == "srun" else program.config.start_timeout
    start_deadline = time.monotonic() + start_timeout

    def seconds_left() -> float:
        nonlocal start_deadline
        if signals.received and not program.trains:
            return 0
        _pass_on_stop(signals)
        if time.monotonic() > start_deadline:
            if not batch_script.started_hosts():
                return 0
            start_deadline = math.inf
        return min(supervisor.seconds_to_leave(), _seconds_after_lease())

    code = supervisor.wait_for_ranks(_Launcher(options.launcher, line), seconds_left)
    if signals.received:
        Note.STOP_SIGNAL.leave()  # too late for the ranks, but it prevents a restart
    if Note.EXIT_CODE.read():
        return code
    if code == 0 and not program.trains:
        return code
    return _report_for_ranks(description)


def _pass_on_stop(signals: StopSignals) -> None:
    if signals.received:
        signals.received = 0
        print("Asked the ranks to save and stop. Ctrl-\\ ends them at once.", flush=True)
        Note.STOP_SIGNAL.leave()


def _seconds_after_lease() -> float:
    """mpirun may wait for ever for the ranks of a dead node, although no rank is left to report."""
    attempt = post_mortem.noted_attempt()
    if not attempt:
        return math.inf
    # A rank that ssh started may not know which attempt of a Slurm job it is, and would seem to be of an earlier one.
    if read_lease(attempt).get("slurm", "") != slurm_owner():
        return math.inf
    is_over = has_ended(attempt) and post_mortem.noted_attempt()  # ranks that go on to the next fold remove the note
    return SURVIVORS_SECONDS if is_over else math.inf


def _report_for_ranks(launcher_description: str) -> int:
    """Says why they failed when none lived to do so, and returns the exit code."""
    notes = batch_script.folder()
    if notes and not notes.exists():  # a restart would begin at step 0
        say_error(f"{notes.parent} was moved or removed while the job was using it, so the job has ended.")
        return EXIT_BAD_INPUT
    if post_mortem.noted_attempt():
        post_mortem.settle()
        return EXIT_FAILED
    if Note.SCRIPT_BEGAN.read() is not None:
        say_error("The script's ranks were killed before any could report: by the launcher, Slurm or the kernel.")
        return EXIT_FAILED
    hosts = [f"{host} by {Note.HOST.read(host)}" for host in batch_script.started_hosts()]
    what = "The ranks ended before they had connected" if hosts else "No rank started"
    tried = ", ".join(hosts[:8]) or launcher_description
    advice = "Read the launcher's output above. If nodes cannot reach each other, choose another --interface."
    say_error(f"{what}. Tried: {tried}. {advice}")
    return EXIT_FAILED
