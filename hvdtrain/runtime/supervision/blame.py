"""Works out the one cause of a failure from what the ranks left in their shared folder."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hvdtrain.errors import FailureReason, Status
from hvdtrain.runtime.supervision.heartbeat import Phase

Reports = dict[int, dict[str, Any]]


@dataclass(frozen=True)
class Failure:
    message: str
    reason: FailureReason = FailureReason.ERROR
    rank: int | None = None
    host: str | None = None
    details: str = ""  # a traceback or a stack, shown before the message

    @classmethod
    def from_report(cls, report: dict[str, Any]) -> "Failure":
        """An empty one is that of a rank that died while it reported."""
        reason = FailureReason(report.get("reason", FailureReason.ERROR))
        return cls(report.get("message", ""), reason, report.get("rank"), report.get("host"))

    def summary_fields(self) -> dict[str, Any]:
        error = {"message": self.message, "rank": self.rank, "host": self.host}
        return {"status": Status.FAILED, "stop_reason": self.reason, "message": self.message, "error": error}


def crash_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.crash"


def crashed(folder: Path, hosts: Sequence[str]) -> Failure | None:
    """A rank that died of a fatal signal had just time to dump its stack."""
    for rank, host in enumerate(hosts):
        try:
            dump = crash_file(folder, rank).read_text(errors="replace")
        except OSError:
            continue
        if kind := re.search(r"Fatal Python error: (.+)", dump):
            stack = re.search(r"Current thread.*?(?=\n\n|\Z)", dump, re.DOTALL)
            message = f"rank {rank} on {host} crashed: {kind[1]}."
            details = stack[0] if stack else ""
            return Failure(message, FailureReason.CRASH, rank, host, details)
    return None


def killed(rank: int, host: str, after_sigterm: bool) -> Failure:
    why = "The kernel's out-of-memory killer is the usual cause: see dmesg or sacct, and try --memory-limit."
    if after_sigterm:
        why = "The launcher was told to end the job, and left no time to save."
    return Failure(f"rank {rank} on {host} was killed. {why}", FailureReason.KILLED, rank, host)


def unreachable(rank: int, host: str) -> Failure:
    message = f"rank {rank} on {host} is out of reach: its node is down, or cut off from the network."
    return Failure(message, FailureReason.KILLED, rank, host)


def gone(rank: int, host: str) -> Failure:
    message = f"rank {rank} on {host} is gone, and left no report: it was killed, or its node is down."
    return Failure(message, FailureReason.KILLED, rank, host)


def stalled(reports: Reports, hosts: Sequence[str], seconds: float) -> Failure:
    """Ranks inside a collective are only waiting. The cause is one that is elsewhere, or that cannot speak."""
    opening = f"No progress for {seconds:g} s"
    elsewhere = [rank for rank, report in sorted(reports.items()) if not report["in_collective"]]
    silent = [rank for rank in range(len(hosts)) if rank not in reports]
    if elsewhere:
        rank = elsewhere[0]
        report = reports[rank]
        message = f"{opening}: rank {rank} on {hosts[rank]} is stuck in {report['phase']} at step {report['step']}."
        return Failure(
            message + _others(elsewhere + silent), FailureReason.STALL, rank, hosts[rank], details=report["stack"]
        )
    if silent:
        rank = silent[0]
        message = f"{opening}: rank {rank} on {hosts[rank]} does not answer: it is frozen, gone, or cut off."
        return Failure(message + _others(silent), FailureReason.STALL, rank, hosts[rank])
    links = ", ".join(_links(reports))
    cause = f"every rank is waiting in a collective, so suspect the network ({links})"
    message = f"{opening}: {cause}. Run hvdtrain doctor."
    return Failure(message, FailureReason.STALL, details=next(iter(reports.values()))["stack"])


def lost(reports: Reports, hosts: Sequence[str], echo: str) -> Failure:
    silent = [rank for rank in range(len(hosts)) if rank not in reports]
    if not silent:
        advice = "Run hvdtrain doctor, or again with HOROVOD_LOG_LEVEL=warning."
        return Failure(f"Communication failed, although every rank is alive. {advice}", details=echo)
    failure = gone(silent[0], hosts[silent[0]])
    return replace(failure, message=failure.message + _others(silent))


def unconnected(reports: Reports, hosts: Sequence[str], what: str) -> Failure:
    lines = [f"  rank {rank} on {each['host']} tried {each['interface']}" for rank, each in sorted(reports.items())]
    details = "\n".join(lines[:16])
    late = [rank for rank in range(len(hosts)) if rank not in reports or reports[rank]["phase"] != Phase.CONNECTING]
    if late:
        rank = late[0]
        host = reports[rank]["host"] if rank in reports else hosts[rank]
        advice = f"rank {rank} on {host} never arrived.{_others(late)} "
        advice += "Check that it starts and shares this folder, or raise --start-timeout."
        return Failure(f"The ranks {what}: {advice}", FailureReason.START_UP, rank, host, details)
    tried = ", ".join(_links(reports)[:8])
    advice = "Pass --interface with a name or subnet by which all nodes reach each other, and check the firewall."
    return Failure(f"The ranks {what}. Tried: {tried}. {advice}", FailureReason.START_UP, details=details)


def nccl_failed(rank: int, host: str, what: str, warnings: list[str]) -> Failure:
    message = f"NCCL failed: {what.rstrip('.')}.{quote_nccl(rank, host, warnings)}"
    advice = "Run hvdtrain doctor on these nodes; NCCL_DEBUG=INFO shows more."
    details = "\n".join(f"NCCL WARN {each}" for each in warnings)
    return Failure(f"{message} {advice}", FailureReason.ERROR, rank, host, details)


def with_nccl_warnings(failure: Failure, reports: Reports) -> Failure:
    for rank, report in sorted(reports.items()):
        if report["nccl"]:
            return replace(failure, message=failure.message + quote_nccl(rank, report["host"], report["nccl"]))
    return failure


def quote_nccl(rank: int, host: str, warnings: list[str]) -> str:
    """A sentence, with its leading space."""
    quotes = ", ".join(f'"{each}"' for each in warnings[:3]) or "nothing more"
    return f" On rank {rank} on {host}, NCCL said {quotes}."


def _links(reports: Reports) -> list[str]:
    """Each host with its interface, once."""
    return list(dict.fromkeys(f"{report['host']} by {report['interface']}" for report in reports.values()))


def _others(ranks: list[int]) -> str:
    rest = ", ".join(map(str, ranks[1:9]))
    if len(ranks) > 9:
        rest += ", ..."
    return f" Also missing: rank {rest}." if rest else ""
