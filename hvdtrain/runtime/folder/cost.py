"""What a run has cost over all its attempts: its time, the fraction of that spent on useful steps, and each restart."""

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
    false_starts: list[str | None]  # the host to blame for each later launch that never locked the run folder


def record(attempt: Attempt, **facts: Any) -> None:
    """Adds to what is known of this attempt."""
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
    numbers = range(1, run.latest_attempt().number + 1)
    costs = [_read(run.attempt(number)) for number in numbers]
    attempts = list(filter(None, costs))
    resumed_at = _resumed_at(attempts, None if is_running else _saved_step(run))
    elapsed = _elapsed_seconds(attempts)
    fraction = min(1.0, _useful_seconds(attempts, resumed_at) / elapsed) if elapsed else None
    restarts = []
    for attempt, resumed in zip(attempts, resumed_at, strict=True):
        if attempt is not attempts[-1] or attempt.false_starts:
            lost = _steps_lost(attempt, resumed)
            restarts.append(
                {"attempt": attempt.number, "cause": attempt.cause, "host": attempt.host, "steps_lost": lost}
            )
        for host in attempt.false_starts:
            restarts.append({"attempt": None, "cause": FailureReason.START_UP.value, "host": host, "steps_lost": 0})
    if attempts and attempts[-1].false_starts:
        restarts.pop()  # no attempt has followed it
    return {
        "elapsed_seconds": round(elapsed, 1) if elapsed else None,
        "useful_share": fraction and round(fraction, 4),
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


def _resumed_at(attempts: list[AttemptCost], last: int | None) -> list[int | None]:
    """For each attempt, the step from which the run went on afterwards, or will."""
    steps = []
    for attempt in reversed(attempts):
        steps.append(last)
        if attempt.step is not None:
            last = attempt.first_step
    return steps[::-1]


def _steps_lost(attempt: AttemptCost, resumed: int | None) -> int | None:
    if attempt.step is None:
        return 0
    return None if resumed is None else max(0, attempt.step - resumed)


def _elapsed_seconds(attempts: list[AttemptCost]) -> float:
    """This counts the pauses before restarts, but not the time in a queue or before a user ran the command again."""
    total = 0.0
    last_end = 0.0
    for attempt in attempts:
        if attempt.began is None:
            continue
        pause = max(0, attempt.began - max(last_end, attempt.held_since))
        total += pause + attempt.seconds
        last_end = attempt.began + attempt.seconds
    return total


def _useful_seconds(attempts: list[AttemptCost], resumed_at: list[int | None]) -> float:
    """The time spent on steps that no later attempt had to repeat."""
    step_times = [attempt.step_seconds for attempt in attempts if attempt.step_seconds]
    total = 0.0
    kept_until = None
    for attempt, resumed in reversed(list(zip(attempts, resumed_at, strict=True))):
        if attempt.first_step is None or not step_times:
            continue
        ends = [step for step in (resumed, kept_until) if step is not None]
        kept_until = min(ends, default=attempt.step or 0)
        total += max(0, kept_until - attempt.first_step) * (attempt.step_seconds or min(step_times))
    return total
