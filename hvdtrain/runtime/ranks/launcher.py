"""Who started this process, read from its environment before any rank has connected."""

import hashlib
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

import psutil

from hvdtrain.errors import UserError
from hvdtrain.files import read_kernel_file
from hvdtrain.runtime.ranks import script_variables


class Meeting(Enum):
    """How the ranks find each other where MPI does not join them."""

    HOROVOD = auto()  # horovodrun's own rendezvous
    FILE = auto()  # ours, whose address is in a shared folder
    MASTER = auto()  # the same, listening at MASTER_ADDR and MASTER_PORT


@dataclass(frozen=True)
class Launch:
    name: str = "python"  # for messages alone
    meeting: Meeting | None = None  # None without a launcher
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    on_one_node: bool = True
    uses_mpi: bool = False  # if Horovod was built with it
    ends_job_on_failure: bool = True
    token: str = ""  # no secret: a name that this launch's ranks share, and where possible no other launch
    hosts: tuple[str, ...] = ()  # each rank's, where the launcher tells

    def needs_rendezvous(self, mpi_built: bool) -> bool:
        if self.size == 1:
            return False
        if self.uses_mpi and mpi_built:
            return False
        return self.meeting is not Meeting.HOROVOD


def detect(env: Mapping[str, str] = os.environ) -> Launch:
    """Launchers nest (torchrun under srun, mpirun in an allocation), so the innermost is looked for first."""
    env = script_variables.as_before(env)

    def number(name: str, default: int | None = None) -> int:
        value = env.get(name, str(default))
        if not value.strip().isdigit():
            raise UserError(f"The launcher must set {name} to a whole number; it is {env.get(name, 'not set')}.")
        return int(value)

    def launch(name: str, variables: str, token: str, meeting: Meeting = Meeting.FILE, mpi: bool = False) -> Launch:
        """`variables` names those of the rank, the size, the local rank and the local size."""
        rank, size, local_rank, local_size = variables.split()
        own_rank = number(rank, default=0 if mpi else None)
        if own_rank >= number(size):
            raise UserError(f"{rank} is {env.get(rank)}, but ranks count from 0 and {size} is {env[size]}.")
        one_node = number(size) in (1, number(local_size, 0))
        token = re.sub(r"[^\w.]+", "-", " ".join(env.get(part, "") for part in token.split()))
        if not token.strip("-"):
            token = _token_by_command(env)
        if one_node or token.startswith(("127.", "localhost")):  # a job on another node may have the same port
            token += f"-{os.uname().nodename}"
        return Launch(
            name=name,
            meeting=meeting,
            rank=own_rank,
            size=number(size),
            local_rank=number(local_rank, 0),
            on_one_node=one_node,
            uses_mpi=mpi,
            ends_job_on_failure=meeting is not Meeting.MASTER,  # such ranks were started one by one
            token=token,
        )

    plain = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE"
    if "TORCHELASTIC_RUN_ID" in env:
        # Its count of restarts is of no use in the token, since each node keeps its own.
        return launch("torchrun", plain, "MASTER_ADDR MASTER_PORT")
    if "HVDTRAIN_SPAWN" in env:
        return launch("hvdtrain launch", plain, "HVDTRAIN_SPAWN")
    if "HOROVOD_GLOO_RENDEZVOUS_ADDR" in env:
        variables = "HOROVOD_RANK HOROVOD_SIZE HOROVOD_LOCAL_RANK HOROVOD_LOCAL_SIZE"
        return launch("horovodrun --gloo", variables, "HOROVOD_GLOO_RENDEZVOUS_PORT", Meeting.HOROVOD)
    if "OMPI_COMM_WORLD_SIZE" in env:
        variables = " ".join(f"OMPI_COMM_WORLD_{part}" for part in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
        started = launch("mpirun", variables, "PMIX_NAMESPACE", mpi=True)
        return replace(started, uses_mpi=env.get("HOROVOD_CONTROLLER", "").lower() != "gloo")
    pmi = "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS"
    if "MPI_LOCALNRANKS" in env:  # MPICH and Intel MPI. Under Slurm, the step that shows here is that of their proxies
        # It ends the job for a rank that a signal has killed, but not for an exit code.
        return replace(launch("mpiexec", pmi, token=""), ends_job_on_failure=False)
    in_step = number("SLURM_STEP_NUM_TASKS", 1) > 1 and not _in_interactive_shell(env)
    numbered_by_srun = in_step and "RANK" not in env
    if "WORLD_SIZE" in env and not numbered_by_srun:
        _check_exported(env)
        return launch("env://", plain, "MASTER_ADDR MASTER_PORT", Meeting.MASTER)
    if in_step:
        pmix = "PMIX_RANK" in env
        return Launch(
            name="srun --mpi=pmix" if pmix else "srun",
            meeting=Meeting.FILE,
            rank=number("SLURM_PROCID"),
            size=number("SLURM_STEP_NUM_TASKS"),
            local_rank=number("SLURM_LOCALID", 0),
            on_one_node=number("SLURM_STEP_NUM_NODES", 0) == 1,
            uses_mpi=pmix,
            ends_job_on_failure=env.get("SLURM_KILL_BAD_EXIT") == "1",
            token=f"{slurm_owner(env)}.{number('SLURM_STEP_ID', 0)}",
            hosts=_hosts_of_step(env),
        )
    if "PMI_SIZE" in env:
        return launch("mpiexec", pmi, token="")
    return Launch()


def output_of(*command: str) -> str:
    """All that a program says, whether or not it succeeds. Empty where there is no such program."""
    try:
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    except OSError:
        return ""


def open_mpi_version() -> str:
    """Empty unless the mpirun on PATH is Open MPI's."""
    found = re.search(r"\((?:Open MPI|OpenRTE)\) (\S+)", output_of("mpirun", "--version"))
    return found[1] if found else ""


def slurm_owner(env: Mapping[str, str] = os.environ) -> str:
    """job.requeue.retry: a later attempt of the same Slurm job proves that the earlier one has ended."""
    job = env.get("SLURM_JOB_ID")
    return f"{job}.{env.get('SLURM_RESTART_COUNT', 0)}.{env.get('HVDTRAIN_RETRY', 0)}" if job else ""


def expand_hosts(compressed: str) -> list[str]:
    """Slurm's node[01-03,7],gpu1 as a list."""
    hosts = []
    for entry in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", compressed):
        match = re.fullmatch(r"([^\[]*)\[([\d,-]+)\](.*)", entry)
        if not match:
            hosts.append(entry)
            continue
        prefix, spans, suffix = match.groups()
        for span in spans.split(","):
            first, _, last = span.partition("-")
            for index in range(int(first), int(last or first) + 1):
                hosts += expand_hosts(f"{prefix}{index:0{len(first)}d}{suffix}")
    return hosts


def expand_counts(compressed: str) -> list[int]:
    """Slurm's 4(x2),1 as a list."""
    counts = []
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", compressed):
        counts += [int(count)] * int(repeats or 1)
    return counts


def _token_by_command(env: Mapping[str, str]) -> str:
    """For a launcher that exports no name for its launch.

    MPICH's proxies are all told the address of their mpiexec, which tells two launches of one command apart.
    Elsewhere, what the ranks share is their own command.
    """
    shared = [slurm_owner(env), *sys.argv]
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            words = parent.cmdline()
            if "--control-port" in words[:-1]:
                shared = [words[words.index("--control-port") + 1]]
                break
    return hashlib.sha256(repr(shared).encode()).hexdigest()[:12]


def _in_interactive_shell(env: Mapping[str, str]) -> bool:
    """That of `srun --ntasks 4 --pty bash`, whose other tasks run nothing."""
    if "SLURM_PTY_PORT" not in env or env.get("SLURM_PROCID") != "0":
        return False
    # An srun from that shell hands the variable on. Its tasks have operands, and a bare shell has none.
    task = env.get("SLURM_TASK_PID")
    if task:
        program, *words = read_kernel_file(Path("/proc", task, "cmdline")).rstrip("\0").split("\0")
        return program.endswith("sh") and all(word.startswith("-") for word in words)
    return True


def _check_exported(env: Mapping[str, str]) -> None:
    """Batch scripts written for torch.distributed export these by hand."""
    if "RANK" not in env:
        raise UserError(
            f"WORLD_SIZE is {env['WORLD_SIZE']}, but RANK is not set, so no launcher has started that many ranks. "
            "Start the command with srun or `hvdtrain launch`, or unset WORLD_SIZE."
        )
    task = env.get("SLURM_PROCID", "0")
    has_rank_of_script = env["RANK"] == "0" and task != "0"
    if has_rank_of_script and env["WORLD_SIZE"] == env.get("SLURM_STEP_NUM_TASKS"):
        raise UserError(
            f"RANK is 0 where SLURM_PROCID is {task}: the batch script has exported its own value to every task. "
            "Leave RANK unset, since srun numbers the ranks."
        )


def _hosts_of_step(env: Mapping[str, str]) -> tuple[str, ...]:
    if not env.get("SLURM_DISTRIBUTION", "block").startswith("block"):
        return ()
    counts = expand_counts(env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    nodes = expand_hosts(env.get("SLURM_STEP_NODELIST", ""))
    return tuple(node for node, count in zip(nodes, counts, strict=False) for _ in range(count))
