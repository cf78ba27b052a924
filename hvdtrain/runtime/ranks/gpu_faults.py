"""Tells a host whose GPU has failed, which a job can leave out, from a job that was set up wrongly."""

from collections.abc import Collection, Sequence

from hvdtrain.errors import HostFault, JobError
from hvdtrain.runtime.supervision import batch_script


def hosts_at_fault(troubled_ranks: Collection[int], hosts: Sequence[str]) -> tuple[str, ...]:
    """`hosts` has each rank's. None is at fault where the set-up is to blame.

    The set-up is sound if it works for other ranks. A lone host has only its own earlier attempt to compare with.
    """
    works_elsewhere = len(troubled_ranks) < len(hosts)
    worked_before = len(set(hosts)) == 1 and batch_script.is_restart()
    if not (works_elsewhere or worked_before):
        return ()
    return tuple(dict.fromkeys(hosts[rank] for rank in troubled_ranks))


def raise_for(problems: Sequence[str], hosts: Sequence[str]) -> None:
    """Every rank calls it with every rank's problem, which is empty where there is none."""
    troubled = [rank for rank, problem in enumerate(problems) if problem]
    if not troubled:
        return
    first = troubled[0]
    if faulty := hosts_at_fault(troubled, hosts):
        raise HostFault(f"rank {first} on {hosts[first]}: {problems[first]}", faulty)
    raise JobError(problems[first])
