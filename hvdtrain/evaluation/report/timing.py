"""Where the time of the runs went, from their start to their end, and how often they were restarted."""

from collections import Counter
from typing import NamedTuple

from hvdtrain.evaluation.report.recorded import Recorded
from hvdtrain.evaluation.report.wording import capitalised, counted
from hvdtrain.runs import history
from hvdtrain.runs.time_spent import PHASES_WITH_VALIDATION, WORDS
from hvdtrain.runtime.console import format_duration
from hvdtrain.runtime.folder.lease import read_lease

REST = "Start-up, restarts and the rest"
MINUTE = 60


class Part(NamedTuple):
    name: str
    duration: str
    fraction: float


class Timing(NamedTuple):
    sentences: list[str]
    parts: list[Part]  # they add up to the whole time


def describe(runs: list[Recorded]) -> Timing | None:
    summaries = [history.numbers(run.summary) for run in runs]
    elapsed = sum(summary.get("elapsed_seconds", 0) for summary in summaries)
    sentences = []
    if elapsed:
        subject = "The run" if len(runs) == 1 else f"Added up, the {len(runs)} runs"
        sentences.append(f"{subject} took {_duration(elapsed)}.")
    if throughputs := [summary["images_per_second"] for summary in summaries if "images_per_second" in summary]:
        sentences.append(f"The throughput of training was {sum(throughputs) / len(throughputs):,.0f} images a second.")
    sentences += _restarts(runs)
    return Timing(sentences, _parts(runs, elapsed)) if sentences else None


def _parts(runs: list[Recorded], elapsed: float) -> list[Part]:
    """As rank 0 measured them. Empty where the run has no such record."""
    by_phase = Counter[str]()
    for run in runs:
        for number in range(1, run.folder.latest_attempt().number + 1):
            by_phase.update(read_lease(run.folder.attempt(number)).get("seconds_by_phase", {}))
    seconds: dict[str, float] = {
        capitalised(WORDS[name]): by_phase[phase] for name, phase in PHASES_WITH_VALIDATION.items()
    }
    if not (elapsed and any(seconds.values())):
        return []
    seconds[REST] = max(0, elapsed - sum(seconds.values()))
    return [Part(name, _duration(each), each / sum(seconds.values())) for name, each in seconds.items()]


def _restarts(runs: list[Recorded]) -> list[str]:
    """Without their hosts."""
    restarts = [restart for run in runs for restart in run.summary.get("restarts") or []]
    if not restarts:
        return []
    causes = Counter(str(restart["cause"] or "unknown").replace("_", " ") for restart in restarts)
    listed = ", ".join(cause if count == 1 else f"{cause} ({count} times)" for cause, count in causes.items())
    lost = sum(restart["steps_lost"] or 0 for restart in restarts)
    return [
        f"There {'was' if len(restarts) == 1 else 'were'} {counted(len(restarts), 'restart')}, after: {listed}.",
        f"Restarts cost {counted(lost, 'repeated step')}." if lost else "No step had to be repeated.",
    ]


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < MINUTE else format_duration(seconds)
