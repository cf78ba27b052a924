"""For slurm/job.sh, which may have no Python but a container's: says in notes whether and where the ranks start."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from hvdtrain.commands.arguments import Parser, positive
from hvdtrain.errors import UserError
from hvdtrain.runtime.folder import restarts
from hvdtrain.runtime.ranks.launcher import detect, expand_counts, expand_hosts
from hvdtrain.runtime.supervision import batch_script
from hvdtrain.runtime.supervision.batch_script import Note
from hvdtrain.runtime.supervision.nodes import Allocation
from hvdtrain.runtime.supervision.stopping import StopSignals


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    parser = Parser("next-start", __doc__)
    parser.add_argument("--code", type=int, help="with which the ranks ended; none after a requeue")
    parser.add_argument("--seconds", type=float, default=0, help="since they first started")
    parser.add_argument("--nodes", default="", help="the job's, as in SLURM_JOB_NODELIST")
    parser.add_argument("--tasks", default="", help="as in SLURM_TASKS_PER_NODE")
    parser.add_argument("--answering", default="", help="the nodes that can run a task, as node=host node=host")
    parser.add_argument("--min-nodes", type=positive, help="default: half of the job's")
    options = parser.parse(arguments)
    if not batch_script.folder():
        raise UserError("next-start is for slurm/job.sh. To have ranks restarted, use that or `hvdtrain launch`.")
    if detect().rank > 0:  # a script's own srun line may fix the number of tasks
        return 0
    tasks = dict(zip(expand_hosts(options.nodes), expand_counts(options.tasks), strict=False))
    answering = dict(pair.split("=", 1) for pair in options.answering.split() if "=" in pair)
    allocation = Allocation(tasks, answering, options.min_nodes or (len(tasks) + 1) // 2) if tasks else None
    history = restarts.History(**json.loads(Note.HISTORY.read() or "{}"))
    if options.code is not None:
        variables = restarts.after_exit(options.code, history, options.seconds, allocation)
    else:
        variables = restarts.after_requeue(history, allocation) if allocation else {}
    Note.HISTORY.leave(json.dumps(asdict(history)))
    Note.LEFT_OUT.leave(",".join(history.left_out()))
    if variables is not None:
        Note.NEXT_START.leave("".join(f"{name}={value}\0" for name, value in variables.items()))
    return 0
