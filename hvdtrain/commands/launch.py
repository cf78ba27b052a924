"""Starts training, or another command, on several ranks, and again after a fault. A stop signal makes them save."""

import argparse
import math
import os
import re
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

from hvdtrain.cluster import spawn
from hvdtrain.cluster.grants import srun_without_gpu_binding
from hvdtrain.cluster.launcher import expand_counts, open_mpi_version, output_of, slurm_owner
from hvdtrain.cluster.network.choice import MPI_DEFAULTS, choose, launcher_options
from hvdtrain.cluster.network.node import read_node
from hvdtrain.cluster.network.site import read_site
from hvdtrain.cluster.supervision import batch_script, streams
from hvdtrain.cluster.supervision.batch_script import Note
from hvdtrain.cluster.supervision.nodes import NODES_VARIABLE
from hvdtrain.cluster.supervision.rescue import SURVIVORS_SECONDS
from hvdtrain.cluster.supervision.stopping import StopSignals, say_error
from hvdtrain.commands.arguments import Parser, positive
from hvdtrain.config import Config, load_config
from hvdtrain.config.flags import config_from_flags
from hvdtrain.errors import EXIT_BAD_INPUT, EXIT_FAILED, UserError, unwritable_run_dir
from hvdtrain.files import read_text
from hvdtrain.runs import post_mortem, restarts
from hvdtrain.runs.lease import has_ended, read_lease

LAUNCHERS = ("srun", "mpirun", "local", "horovodrun")
MAX_HOSTFILE_BYTES = 2**20
LEAVING_SECONDS = 3
# What keeps a launcher from killing the other ranks when one dies. They save, and then leave by themselves.
SPARING_SURVIVORS = {
    "srun": ["--kill-on-bad-exit=0", "--no-kill", f"--wait={SURVIVORS_SECONDS}"],
    "mpirun": ["--enable-recovery"],
    "horovodrun": ["sh", "-c", '"$@" || true', "sh"],
}
# mpirun passes its own OMPI_ and PRTE_ variables to other hosts, but no others.
FORWARDED = re.compile(
    r"(NCCL|UCX|HOROVOD|HVDTRAIN|HF|FI|TORCH|PYTORCH|XDG|OMP|MLFLOW|WANDB)_\w+|(LD_LIBRARY_|PYTHON)?PATH"
)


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
    name = options.launcher or _default_launcher(options)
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
        history, began = restarts.History(), time.monotonic()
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
    launcher, tried = _command_of(name, options, config)
    launcher += SPARING_SURVIVORS.get(name, []) if trains else []
    line = [*launcher, sys.executable, "-m", "hvdtrain", *command]
    print(shlex.join(line), file=sys.stdout if options.dry_run else sys.stderr, flush=True)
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


def _default_launcher(options: argparse.Namespace) -> str:
    if not options.hosts and _has_slurm():
        return "srun"
    if open_mpi_version():
        return "mpirun"
    return "horovodrun" if options.hosts else "local"


def _command_of(name: str, options: argparse.Namespace, config: Config) -> tuple[list[str], str]:
    """A launcher's command, and how to describe it should it fail to connect."""
    if name == "srun":
        return _srun(options), "srun"
    if name == "mpirun":
        return _mpirun(options, config)
    if name == "horovodrun":
        line = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", str(_count_ranks(options))]
        return line + _host_options(options.hosts), f"horovodrun over ssh to {options.hosts or 'this host'}"
    if options.hosts:
        raise UserError("--launcher local starts ranks on this host alone. Leave out one of --launcher and --hosts.")
    return spawn.command(_count_ranks(options)), "this host"


def _count_ranks(options: argparse.Namespace) -> int:
    hosts = options.hosts or ""
    listing = read_text(Path(hosts), MAX_HOSTFILE_BYTES) if os.path.isfile(hosts) else hosts
    slots = re.findall(r"(?::|slots=)(\d+)", re.sub(r"#.*", "", listing))
    if not (ranks := options.ranks or sum(map(int, slots))):
        raise UserError("Say how many ranks to start: -np N, or --hosts node1:8,node2:8.")
    return ranks


def _host_options(hosts: str | None) -> list[str]:
    return ["--hostfile" if os.path.isfile(hosts) else "-H", hosts] if hosts else []


def _has_slurm() -> bool:
    """A workstation may have the programs and no cluster. A cluster that is only down must still count."""
    return bool(shutil.which("srun")) and "configuration source" not in output_of("srun", "--mpi=list")


def _srun(options: argparse.Namespace) -> list[str]:
    if options.hosts:
        raise UserError("Slurm chooses the hosts for srun. Leave out --hosts, or add --launcher mpirun.")
    os.environ["SLURM_KILL_BAD_EXIT"] = "1"  # read by srun, and by the ranks
    # Slurm's PMIx plugin kills the whole step as soon as one task dies, whatever srun was told.
    line = [*srun_without_gpu_binding(), f"--mpi={options.mpi or 'none'}", "--export=ALL"]
    line += [f"--ntasks={options.ranks}"] if options.ranks else []
    line += [f"--nodelist={nodes}"] if (nodes := os.environ.get(NODES_VARIABLE)) else []
    # Slurm 22.05 and 23.02 do not pass this on from sbatch, and leave each rank one core.
    line += [f"--cpus-per-task={cpus}"] if (cpus := os.environ.get("SLURM_CPUS_PER_TASK")) else []
    return line


def _mpirun(options: argparse.Namespace, config: Config) -> tuple[list[str], str]:
    version = open_mpi_version()
    if shutil.which("mpirun") and not version:
        fix = "Leave out --launcher, or start the ranks with it yourself."
        raise UserError(f"The mpirun on PATH is not Open MPI's. {fix}")
    line = ["mpirun", "--bind-to", "none", *(["--allow-run-as-root"] if os.geteuid() == 0 else [])]
    ranks = options.ranks or os.environ.get("SLURM_NTASKS")
    line += ["-np", str(ranks)] if ranks else []
    several_nodes = options.hosts or os.environ.get("SLURM_JOB_NUM_NODES", "1") != "1"
    line += _host_options(options.hosts)
    if not options.hosts and "SLURM_JOB_ID" not in os.environ:
        line += ["-H", f"localhost:{_count_ranks(options)}"]
    site = read_site()
    choice = choose(read_node(), site, config.interface, not several_nodes, has_verbs=True)
    major = int(version.partition(".")[0] or 4)
    line += launcher_options(choice, site, major)
    if several_nodes and major >= 5:  # it aborts a rank whose connection breaks, before that rank can save
        os.environ.setdefault("HOROVOD_CONTROLLER", "gloo")
    if "SLURM_JOB_ID" in os.environ:  # for the srun that starts mpirun's daemons: a dead node must not end them all
        os.environ.update(SLURM_NO_KILL="set", SLURM_KILL_BAD_EXIT="0")
    # Each rank would set these too; here they are in view. Interface names are left to each node.
    for name, value in choice.variables.items():
        line += ["--mca", name.removeprefix("OMPI_MCA_"), value] if name in MPI_DEFAULTS else []
    line += [word for name in sorted(os.environ) if FORWARDED.fullmatch(name) for word in ("-x", name)]
    hosts = options.hosts or os.environ.get("SLURM_JOB_NODELIST", "this host")
    return line, f"mpirun from {os.uname().nodename} by {choice.interface} to {hosts}"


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
    deadline, last_exit = time.monotonic() + patience, math.inf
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
    batch_script.refresh()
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
