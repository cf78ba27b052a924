"""The command line of each launcher that `hvdtrain launch` can start."""

import argparse
import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from hvdtrain.config import Config
from hvdtrain.errors import UserError
from hvdtrain.files import read_text
from hvdtrain.runtime.network.choice import MPI_DEFAULTS, choose, launcher_options
from hvdtrain.runtime.network.node import read_node
from hvdtrain.runtime.network.site import Site, read_site
from hvdtrain.runtime.ranks import spawn
from hvdtrain.runtime.ranks.grants import srun_without_gpu_binding
from hvdtrain.runtime.ranks.horovod_build import require_security_patches
from hvdtrain.runtime.ranks.launcher import open_mpi_version, output_of
from hvdtrain.runtime.supervision.nodes import NODES_VARIABLE
from hvdtrain.runtime.supervision.rescue import SURVIVORS_SECONDS

LAUNCHERS = ("srun", "mpirun", "local", "horovodrun")
MAX_HOSTFILE_BYTES = 2**20
MPI_VARIABLE_LIST = "OMPI_MCA_mca_base_env_list"
# What keeps a launcher from killing the other ranks when one dies. They save, and then leave by themselves.
SURVIVOR_FLAGS = {
    "srun": ["--kill-on-bad-exit=0", "--no-kill", f"--wait={SURVIVORS_SECONDS}"],
    "mpirun": ["--enable-recovery"],
    "local": [],
    "horovodrun": ["sh", "-c", '"$@" || true', "sh"],
}
SRUN_VARIABLES = {
    "SLURM_KILL_BAD_EXIT": "1",  # read by srun, and by the ranks
    "SLURM_OOM_KILL_STEP": "0",  # or a site's OOMKillStep ends the survivors with the rank that ran out of memory
}
# mpirun passes its own OMPI_ and PRTE_ variables to other hosts, but no others.
FORWARDED = re.compile(
    r"(NCCL|UCX|HOROVOD|HVDTRAIN|HF|FI|TORCH|PYTORCH|XDG|OMP|MLFLOW|WANDB)_\w+|(LD_LIBRARY_|PYTHON)?PATH"
)


def default_launcher(options: argparse.Namespace) -> str:
    """Not mpirun on one host, since nothing keeps its control port off the network."""
    if not options.hosts:
        return "srun" if _has_slurm() else "local"
    return "mpirun" if open_mpi_version() else "horovodrun"


def command_of(name: str, options: argparse.Namespace, config: Config) -> tuple[list[str], str]:
    """A launcher's command, and how to describe it should it fail to connect."""
    if name == "srun":
        return _srun(options), "srun"
    if name == "mpirun":
        return _mpirun(options, config)
    if name == "horovodrun":
        if not options.dry_run:
            require_security_patches()
        line = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", str(_count_ranks(options))]
        return line + _host_options(options.hosts), f"horovodrun over ssh to {options.hosts or 'this host'}"
    if options.hosts:
        raise UserError("--launcher local starts ranks on this host alone. Leave out one of --launcher and --hosts.")
    return spawn.command(_count_ranks(options)), "this host"


def _count_ranks(options: argparse.Namespace) -> int:
    listing = options.hosts or ""
    if os.path.isfile(listing):
        listing = read_text(Path(listing), MAX_HOSTFILE_BYTES)
    without_comments = re.sub(r"#.*", "", listing)
    slots = re.findall(r"(?::|slots=)(\d+)", without_comments)
    ranks = options.ranks or sum(map(int, slots))
    if not ranks:
        raise UserError("Say how many ranks to start: -np N, or --hosts node1:8,node2:8.")
    return ranks


def _host_options(hosts: str | None) -> list[str]:
    if not hosts:
        return []
    return ["--hostfile" if os.path.isfile(hosts) else "-H", hosts]


def _has_slurm() -> bool:
    """A workstation may have the programs and no cluster. A cluster that is only down must still count."""
    return bool(shutil.which("srun")) and "configuration source" not in output_of("srun", "--mpi=list")


def _srun(options: argparse.Namespace) -> list[str]:
    if options.hosts:
        raise UserError("Slurm chooses the hosts for srun. Leave out --hosts, or add --launcher mpirun.")
    os.environ.update(SRUN_VARIABLES)
    return srun_line(os.environ, options.mpi, options.ranks)


def srun_line(env: Mapping[str, str], mpi: str | None, ranks: int | None = None) -> list[str]:
    # Slurm's PMIx plugin kills the whole step as soon as one task dies, whatever srun was told.
    line = [*srun_without_gpu_binding(env), f"--mpi={mpi or 'none'}", "--export=ALL"]
    if ranks:
        line.append(f"--ntasks={ranks}")
    if env.get(NODES_VARIABLE):
        line.append(f"--nodelist={env[NODES_VARIABLE]}")
    # Slurm 22.05 and 23.02 do not pass this on from sbatch, and leave each rank one core.
    if env.get("SLURM_CPUS_PER_TASK"):
        line.append(f"--cpus-per-task={env['SLURM_CPUS_PER_TASK']}")
    return line


def _mpirun(options: argparse.Namespace, config: Config) -> tuple[list[str], str]:
    version = open_mpi_version()
    if shutil.which("mpirun") and not version:
        fix = "Leave out --launcher, or start the ranks with it yourself."
        raise UserError(f"The mpirun on PATH is not Open MPI's. {fix}")
    several_nodes = bool(options.hosts) or os.environ.get("SLURM_JOB_NUM_NODES", "1") != "1"
    line = [_mpirun_path() if several_nodes else "mpirun", "--bind-to", "none"]
    if os.geteuid() == 0:
        line.append("--allow-run-as-root")
    ranks = options.ranks or os.environ.get("SLURM_NTASKS")
    if ranks:
        line += ["-np", str(ranks)]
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
        if MPI_DEFAULTS.get(name) == value:
            line += ["--mca", name.removeprefix("OMPI_MCA_"), value]
    line += _forwarding(site, major)
    hosts = options.hosts or os.environ.get("SLURM_JOB_NODELIST", "this host")
    return line, f"mpirun from {os.uname().nodename} by {choice.interface} to {hosts}"


def _mpirun_path() -> str:
    """Open MPI 4 tells other hosts where its daemon lies only if it is called by its full path."""
    found = shutil.which("mpirun")
    if not found:
        return "mpirun"
    beside_daemon = Path(found).resolve().with_name("mpirun")  # the one on PATH may be a link from elsewhere
    return str(beside_daemon if beside_daemon.exists() else Path(found).absolute())


def _forwarding(site: Site, mpi_major: int) -> list[str]:
    """The options that pass our variables on, by name alone.

    Open MPI 4 refuses -x beside a list of variables, so they join that. It may hold values, so it is no option itself.
    """
    names = list(filter(FORWARDED.fullmatch, sorted(os.environ)))
    listed = site.settings.get(MPI_VARIABLE_LIST)
    if not listed or mpi_major >= 5:
        return [word for name in names for word in ("-x", name)]
    delimiter = site.settings.get(f"{MPI_VARIABLE_LIST}_delimiter", ";")
    entries = list(filter(None, listed.split(delimiter)))
    taken = {entry.partition("=")[0] for entry in entries}
    entries += [name for name in names if name not in taken]
    os.environ[MPI_VARIABLE_LIST] = delimiter.join(entries)
    return []
