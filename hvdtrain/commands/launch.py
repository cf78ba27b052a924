"""Starts training, or another command, on several ranks, and again after a fault. A stop signal makes them save."""

import argparse
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from hvdtrain.commands.arguments import Parser, positive
from hvdtrain.commands.launch_lines import LAUNCHERS, SPARING_SURVIVORS, command_of, default_launcher
from hvdtrain.config import Config, load_config
from hvdtrain.config.flags import config_from_flags
from hvdtrain.credentials import hide_credentials
from hvdtrain.errors import EXIT_BAD_INPUT, EXIT_FAILED, UserError, unwritable_run_dir
from hvdtrain.runtime.folder import post_mortem, restarts
from hvdtrain.runtime.folder.lease import has_ended, read_lease
from hvdtrain.runtime.ranks import spawn
from hvdtrain.runtime.ranks.launcher import expand_counts, slurm_owner
from hvdtrain.runtime.supervision import batch_script, streams
from hvdtrain.runtime.supervision.batch_script import Note
from hvdtrain.runtime.supervision.nodes import NODES_VARIABLE
from hvdtrain.runtime.supervision.rescue import SURVIVORS_SECONDS
from hvdtrain.runtime.supervision.stopping import StopSignals, say_error

LEAVING_SECONDS = 3


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    epilog = "Other arguments go to `hvdtrain train`; or begin them with doctor, tune, evaluate or predict."
    parser = Parser("launch", __doc__, epilog)
    parser.add_argument("--launcher", choices=LAUNCHERS, help="default: the first of these that fits this machine")
    parser.add_argument("-n", "-np", "--ranks", type=positive, help="default: the allocation's tasks, or one a slot")
    parser.add_argument("-H", "--hosts", help="without Slurm: node1:8,node2:8, or a hostfile")
    parser.add_argument("--mpi", help="for srun: none (the default), or pmix, under which no rank outlives a fault")
    parser.add_argument("--dry-run", action="store_true", help="print the command, and start nothing")
    options, rest = parser.parse_known_args(arguments)
    if any(word.partition("=")[0] == "--min-nodes" for word in rest):
        raise UserError("--min-nodes is for the Slurm scripts, which can requeue. Get them with `hvdtrain init`.")
    if options.ranks and NODES_VARIABLE in os.environ:  # the job has lost nodes
        options.ranks = min(options.ranks, sum(expand_counts(os.environ["SLURM_TASKS_PER_NODE"])))
    rest = [word for word in rest if word != "--"]
    command, *flags = (
        rest if rest[:1] in (["train"], ["doctor"], ["evaluate"], ["predict"], ["tune"]) else ["train", *rest]
    )
    config = config_from_flags(flags)[0] if command == "train" else _interface_only(flags)
    name = options.launcher or default_launcher(options)
    if name in ("srun", "mpirun") and not shutil.which(name) and not options.dry_run:
        raise UserError(f"{name} is not on PATH. Load its module, or choose another --launcher.")
    restarts.budget()  # refused now, and not at the first fault
    restarts_here = command == "train" and not config.dry_run and restarts.RETRY_VARIABLE not in os.environ
    with ExitStack() as cleanup:
        if not options.dry_run:
            streams.forgive_failed_writes()
            cleanup.enter_context(streams.shielding_children())
        if not options.dry_run and not batch_script.folder():
            os.environ[batch_script.FOLDER_VARIABLE] = cleanup.enter_context(_temporary_job_dir(config))
        history = restarts.History()
        began = time.monotonic()
        while True:
            code = _start(name, options, config, [command, *flags], signals)
            if options.dry_run or not restarts_here or signals.received:
                return code
            if not (variables := restarts.after_exit(code, history, time.monotonic() - began)):
                return code
            batch_script.clear_notes_of_ranks()
            os.environ.update(variables)


def _start(name: str, options: argparse.Namespace, config: Config, command: list[str], signals: StopSignals) -> int:
    """Runs the ranks once, and gives their exit code."""
    trains = command[0] == "train" and not config.dry_run
    launcher, tried = command_of(name, options, config)
    launcher += SPARING_SURVIVORS.get(name, []) if trains else []
    line = [*launcher, sys.executable, "-m", "hvdtrain", *command]
    print(hide_credentials(shlex.join(line)), file=sys.stdout if options.dry_run else sys.stderr, flush=True)
    if options.dry_run:
        return 0
    # srun may be waiting in the queue, but the others are late only if they cannot reach a host.
    patience = math.inf if name == "srun" else config.start_timeout
    # Our own launcher would only pass SIGTERM on. Its ranks die with it.
    ending = signal.SIGKILL if name == "local" else signal.SIGTERM
    code = _supervise(line, signals, patience, ending, can_save=trains)
    if code == 0 and not trains:
        return code
    return _outcome(tried)  # a launcher that spares survivors also hides a death


def _interface_only(flags: list[str]) -> Config:
    named = [flags[at + 1] for at, word in enumerate(flags[:-1]) if word == "--interface"]
    named += [word.partition("=")[2] for word in flags if word.startswith("--interface=")]
    return load_config(**({"interface": named[-1]} if named else {}))


def _temporary_job_dir(config: Config) -> tempfile.TemporaryDirectory[str]:
    folder = config.run_dir or Path("runs").absolute()  # one that every node sees
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".job-", dir=folder, ignore_cleanup_errors=True)
    except OSError as error:
        raise unwritable_run_dir(folder, error) from None


def _supervise(line: list[str], signals: StopSignals, patience: float, ending: signal.Signals, can_save: bool) -> int:
    """Runs the launcher to its end, or until the ranks have failed, or for `patience` seconds if none has started.

    It gets `ending` if this process dies first.
    """
    # srun and mpirun answer SIGINT and SIGTERM by killing the ranks, so they are kept from hearing the terminal's.
    launcher = subprocess.Popen(
        line,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: spawn.end_with_parent(ending),
    )
    deadline = time.monotonic() + patience
    last_exit = math.inf
    while launcher.poll() is None and time.monotonic() < last_exit:
        last_exit = min(last_exit, time.monotonic() + _seconds_to_leave())
        if time.monotonic() > deadline:
            if not batch_script.started_hosts():
                break
            deadline = math.inf
        if signals.received:
            if not can_save:
                break
            signals.received = 0
            print("Asked the ranks to save and stop. Ctrl-\\ ends them at once.", flush=True)
            Note.STOP_SIGNAL.leave()
        time.sleep(0.1)
    launcher.send_signal(ending)
    with suppress(subprocess.TimeoutExpired):
        launcher.wait(10)
    launcher.kill()
    return abs(launcher.wait())


def _seconds_to_leave() -> float:
    """A rank that is frozen or cut off never leaves, and mpirun may wait for ever for those of a dead node."""
    if Note.EXIT_CODE.read() in (str(EXIT_FAILED), str(EXIT_BAD_INPUT)):
        return LEAVING_SECONDS
    attempt = post_mortem.noted_attempt()
    # A rank that ssh started may not know which start of a Slurm job it is, and would seem to be of an earlier one.
    is_over = attempt and read_lease(attempt).get("slurm", "") == slurm_owner() and has_ended(attempt)
    return SURVIVORS_SECONDS if is_over else math.inf


def _outcome(tried_by_launcher: str) -> int:
    """The ranks' own exit code. If none lived to report, this does it for them."""
    if code := Note.EXIT_CODE.read():
        return int(code)
    if (notes := batch_script.folder()) and not notes.exists():  # a restart would begin at step 0
        say_error(f"{notes.parent} was moved or removed while the job was using it, so the job has ended.")
        return EXIT_BAD_INPUT
    if not post_mortem.noted_attempt():
        hosts = [f"{host} by {Note.HOST.read(host)}" for host in batch_script.started_hosts()]
        what = "The ranks ended before they had connected" if hosts else "No rank started"
        advice = "Read the launcher's words above. If nodes cannot reach each other, choose another --interface."
        say_error(f"{what}. Tried: {', '.join(hosts[:8]) or tried_by_launcher}. {advice}")
        return EXIT_FAILED
    post_mortem.settle()
    return EXIT_FAILED
