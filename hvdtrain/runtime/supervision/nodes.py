"""The nodes of a Slurm job on which its ranks can start again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

NODES_VARIABLE = "HVDTRAIN_NODES"  # for srun's --nodelist, which no variable of Slurm's stands for


@dataclass(frozen=True)
class Allocation:
    tasks: dict[str, int]  # of every node that the job began with
    answering: dict[str, str]  # the host name of each node that can still run a task
    min_nodes: int

    def node_of(self, host: str | None) -> str | None:
        """Slurm's name for it. Nodes that share a host cannot be told apart."""
        nodes = [node for node, name in self.answering.items() if name == host]
        return nodes[0] if len(nodes) == 1 else None

    def usable(self, left_out: Mapping[str, str]) -> list[str]:
        return [node for node in self.tasks if node in self.answering and node not in left_out]

    def describe(self, left_out: Mapping[str, str]) -> str:
        """`left_out` has the reason for each node."""
        reasons = [f"{node} does not answer" for node in self.tasks if node not in self.answering]
        reasons += [f"{node} {reason}" for node, reason in left_out.items() if node in self.answering]
        return f"{len(self.usable(left_out))} of {len(self.tasks)} nodes ({'; '.join(reasons)})"

    def variables(self, nodes: Sequence[str]) -> dict[str, str]:
        """What srun and mpirun would have been told, had the job got only these."""
        tasks = [self.tasks[node] for node in nodes]
        node_list = ",".join(nodes)
        return {
            NODES_VARIABLE: node_list,
            "SLURM_JOB_NODELIST": node_list,
            "SLURM_NODELIST": node_list,
            "SLURM_JOB_NUM_NODES": str(len(nodes)),
            "SLURM_NNODES": str(len(nodes)),
            "SLURM_NTASKS": str(sum(tasks)),
            "SLURM_NPROCS": str(sum(tasks)),
            "SLURM_TASKS_PER_NODE": ",".join(map(str, tasks)),
        }
