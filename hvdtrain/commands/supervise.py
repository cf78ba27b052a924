"""For slurm/job.sh: monitors the job's ranks, and restarts them as `hvdtrain launch` does."""

import math
import signal
from collections.abc import Sequence

from hvdtrain.commands.arguments import Parser, positive
from hvdtrain.commands.launch_lines import SRUN_VARIABLES, SURVIVOR_FLAGS, srun_line
from hvdtrain.errors import EXIT_FAILED, UserError
from hvdtrain.runtime.folder import restarts
from hvdtrain.runtime.folder.restarts import Variables
from hvdtrain.runtime.ranks.launcher import expand_counts, expand_hosts
from hvdtrain.runtime.supervision import batch_script, supervisor
from hvdtrain.runtime.supervision.batch_script import Note
from hvdtrain.runtime.supervision.nodes import Allocation
from hvdtrain.runtime.supervision.stopping import STOP_SIGNALS, StopSignals, leave


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    parser = Parser("supervise", __doc__)
    parser.add_argument(
        "variables",
        nargs="*",
        metavar="NAME=VALUE",
        help="Slurm's environment variables, as the batch script sees them",
    )
    parser.add_argument("--srun", action="store_true", help="the script's command is one rank, for srun to start")
    parser.add_argument(
        "--min-nodes",
        type=positive,
        help="the fewest nodes to continue with after a fault [default: half of the job's nodes]",
    )
    options = parser.parse(arguments)
    if not batch_script.folder():
        raise UserError("supervise is for slurm/job.sh. To have ranks restarted, use that or `hvdtrain launch`.")
    restarts.budget()  # a wrong value is refused now, and not at the first fault
    for number in STOP_SIGNALS:  # the script passes them to the ranks, and this process must outlive those
        signal.signal(number, signal.SIG_IGN)
    job_variables = dict(pair.split("=", 1) for pair in options.variables if "=" in pair)
    script = BatchScript(job_variables, options.srun, options.min_nodes)
    code = supervisor.run_with_restarts(script.run_attempt, script.find_allocation)
    _ask("finish", str(code))
    return 0


class BatchScript:
    """This process may be in a container without Slurm's programs, so the script runs every command for it."""

    def __init__(self, job_variables: Variables, uses_srun: bool, min_nodes: int | None) -> None:
        self._job_variables = job_variables
        self._uses_srun = uses_srun
        nodes = expand_hosts(job_variables.get("SLURM_JOB_NODELIST", ""))
        counts = expand_counts(job_variables.get("SLURM_TASKS_PER_NODE", ""))
        self._tasks = dict(zip(nodes, counts, strict=False))
        self._min_nodes = min_nodes or math.ceil(len(self._tasks) / 2)

    def run_attempt(self, variables: Variables) -> int:
        settings = SRUN_VARIABLES | variables
        Note.VARIABLES.leave("".join(f"{name}={value}\0" for name, value in settings.items()))
        if not self._uses_srun:
            # Such a command ends by itself: it is `hvdtrain launch`, or a program that may go on after a failed run.
            _ask("start")
            return supervisor.wait_for_ranks(self, lambda: math.inf)
        env = self._job_variables | variables
        _ask("start", *srun_line(env, mpi=env.get("SLURM_MPI_TYPE")), *SURVIVOR_FLAGS["srun"])
        return supervisor.wait_for_ranks(self, supervisor.seconds_to_leave)

    def find_allocation(self) -> Allocation | None:
        if _ask("is-ending"):
            Note.STOP_SIGNAL.leave()  # Slurm's own signal may still be on the way
            return None
        if not self._tasks:
            return None
        answering = dict(pair.split("=", 1) for pair in _ask("nodes").split() if "=" in pair)
        return Allocation(self._tasks, answering, self._min_nodes)

    def poll(self) -> int | None:
        code = _ask("poll")
        return int(code) if code else None

    def terminate(self) -> None:
        _ask("signal", "TERM")

    def kill(self) -> None:
        _ask("signal", "KILL")


def _ask(*request: str) -> str:
    """One line to `answer_request` in slurm/job.sh, and one line back."""
    try:
        return input(" ".join(request) + "\n").strip()
    except (EOFError, OSError):  # the script has been killed
        leave(EXIT_FAILED)
