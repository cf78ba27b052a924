"""What a run has cost over all its starts: its time, the share of that which trained it, and each restart."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hvdtrain.errors import FailureReason, Status
from hvdtrain.files import read_json, write_json
from hvdtrain.runtime.folder.lease import read_lease
from hvdtrain.runtime.folder.run_folder import Attempt, RunFolder
from hvdtrain.runtime.supervision.batch_script import first_started
from hvdtrain.runtime.supervision.watchdog import FAILURE_FILE

RECORD_FILE = "cost.json"


@dataclass(frozen=True)
class AttemptCost:
    """From its record, and from its lease, which is at most a few seconds older than a sudden death."""

    number: int
    began: float | None  # None if it died at once
    held_since: float  # when whatever restarted it first started any ranks
    seconds: float
    first_step: int | None  # None unless it came as far as training
    step: int | None
    step_seconds: float | None
    cause: str | None
    host: str | None
    false_starts: list[str | None]  # after it, ranks that never took the run; each with the host to blame


def record(attempt: Attempt, **facts: Any) -> None:
    """Adds to what is known of this start."""
    path = attempt.folder / RECORD_FILE
    if attempt.owns_run():
        with suppress(OSError):
            write_json(path, read_json(path) | facts, durable=False)


def record_beginning(attempt: Attempt, began: float) -> None:
    record(attempt, began=began, held_since=first_started(began))


def record_ending(attempt: Attempt, summary: Mapping[str, Any], seconds: float, step_seconds: float | None) -> None:
    ending = {"cause": summary["stop_reason"], "host": summary.get("error", {}).get("host")}
    record(attempt, **ending, step=summary.get("step"), seconds=seconds, step_seconds=step_seconds)


def record_false_start(latest: Attempt, host: str | None) -> None:
    earlier = read_json(latest.folder / RECORD_FILE).get("false_starts", [])
    record(latest, false_starts=[*earlier, host])


def of_run(run: RunFolder, is_running: bool = False) -> dict[str, Any]:
    attempts = map(run.attempt, range(1, run.latest_attempt().number + 1))
    starts = list(filter(None, map(_read, attempts)))
    resumed_at = _resumed_at(starts, None if is_running else _saved_step(run))
    elapsed = _elapsed_seconds(starts)
    share = min(1.0, _useful_seconds(starts, resumed_at) / elapsed) if elapsed else None
    restarts = []
    for start, resumed in zip(starts, resumed_at, strict=True):
        if start is not starts[-1] or start.false_starts:
            lost = _steps_lost(start, resumed)
            restarts.append({"attempt": start.number, "cause": start.cause, "host": start.host, "steps_lost": lost})
        for host in start.false_starts:
            restarts.append({"attempt": None, "cause": FailureReason.START_UP.value, "host": host, "steps_lost": 0})
    if starts and starts[-1].false_starts:
        restarts.pop()  # no start has followed it
    return {
        "elapsed_seconds": round(elapsed, 1) if elapsed else None,
        "useful_share": share and round(share, 4),
        "restarts": restarts,
    }


def span(run: RunFolder) -> tuple[float | None, float | None]:
    """When it began, and when it last gave a sign of life, in seconds since 1970."""
    first = run.attempt(1)
    began = read_json(first.folder / RECORD_FILE).get("began") or read_lease(first).get("renewed")
    return began, read_lease(run.latest_attempt()).get("renewed")


def _read(attempt: Attempt) -> AttemptCost | None:
    """None for a command that was refused, or that found the run finished."""
    lease = read_lease(attempt)
    facts = read_json(attempt.folder / RECORD_FILE)
    failure = read_json(attempt.folder / FAILURE_FILE)
    unreported_cause = None if lease.get("ended") else FailureReason.KILLED.value
    cause = facts.get("cause") or failure.get("reason") or unreported_cause
    steps = [step for step in (facts.get("first_step"), lease.get("step"), facts.get("step")) if step is not None]
    if not attempt.folder.is_dir() or (not steps and cause in (None, FailureReason.BAD_INPUT)):
        return None
    began = facts.get("began")
    seconds = 0
    if began:
        seconds = facts.get("seconds") or max(0, lease.get("renewed", 0) - began)
    return AttemptCost(
        number=attempt.number,
        began=began,
        held_since=facts.get("held_since", 0),
        seconds=seconds,
        first_step=facts.get("first_step"),
        step=max(steps, default=None),
        step_seconds=facts.get("step_seconds") or lease.get("step_seconds"),
        cause=cause,
        host=facts.get("host") or failure.get("host"),
        false_starts=facts.get("false_starts", []),
    )


def _saved_step(run: RunFolder) -> int:
    """A finished run may have had its checkpoints removed."""
    summary = read_json(run.summary)
    finished_at = summary.get("step") if summary.get("status") == Status.FINISHED else None
    return max(run.saved_steps(), default=finished_at or 0)


def _resumed_at(starts: list[AttemptCost], last: int | None) -> list[int | None]:
    """For each start, the step from which the run went on afterwards, or will."""
    steps = []
    for start in reversed(starts):
        steps.append(last)
        if start.step is not None:
            last = start.first_step
    return steps[::-1]


def _steps_lost(start: AttemptCost, resumed: int | None) -> int | None:
    if start.step is None:
        return 0
    return None if resumed is None else max(0, start.step - resumed)


def _elapsed_seconds(starts: list[AttemptCost]) -> float:
    """With the pauses before restarts, but not those in a queue, or before a user ran the command again."""
    total = 0.0
    last_end = 0.0
    for start in starts:
        if start.began is None:
            continue
        pause = max(0, start.began - max(last_end, start.held_since))
        total += pause + start.seconds
        last_end = start.began + start.seconds
    return total


def _useful_seconds(starts: list[AttemptCost], resumed_at: list[int | None]) -> float:
    """Those of the steps that no later start had to repeat."""
    paces = [start.step_seconds for start in starts if start.step_seconds]
    total = 0.0
    kept_until = None
    for start, resumed in reversed(list(zip(starts, resumed_at, strict=True))):
        if start.first_step is None or not paces:
            continue
        ends = [step for step in (resumed, kept_until) if step is not None]
        kept_until = min(ends, default=start.step or 0)
        total += max(0, kept_until - start.first_step) * (start.step_seconds or min(paces))
    return total
