"""Where the time of training goes, and what helps against each bottleneck."""

from collections.abc import Mapping

from hvdtrain.runtime.supervision.heartbeat import Phase

PHASES = {"data": Phase.LOADING_DATA, "compute": Phase.COMPUTING, "ranks": Phase.WAITING, "saving": Phase.SAVING}
PHASES_WITH_VALIDATION = PHASES | {"validation": Phase.VALIDATING}
WORDS = {
    "data": "waiting for data",
    "compute": "computing",
    "ranks": "waiting for other ranks",
    "saving": "saving",
    "validation": "validating",
}
ADVICE = {
    "data": "The loader is the bottleneck: give each rank more cores, or try `hvdtrain pack` or --stage-dir.",
    "ranks": "Ranks wait for each other: look at the slowest, run `hvdtrain doctor`, or try --fp16-allreduce.",
    "saving": "Saving is the bottleneck: checkpoint less often, or put --run-dir on a faster disk.",
    "validation": "Validation takes much of the time: validate less often with --val-epochs.",
}
FOR_SYNTHETIC_DATA = "Making the synthetic batches is the bottleneck: give each rank more cores."
DOMINANT_FRACTION = 0.35


def fractions_of(seconds_by_phase: Mapping[str, float]) -> dict[str, float]:
    """By the names in WORDS. Empty if no time has passed."""
    seconds = {
        name: seconds_by_phase[phase] for name, phase in PHASES_WITH_VALIDATION.items() if phase in seconds_by_phase
    }
    total = sum(seconds.values())
    return {name: each / total for name, each in seconds.items() if total}


def describe(fractions: Mapping[str, float]) -> str:
    return ", ".join(f"{WORDS[name]} {fraction:.0%}" for name, fraction in fractions.items())


def advise(fractions: Mapping[str, float], is_synthetic: bool = False, is_crowded: bool = False) -> str:
    """Empty where nothing but computing takes much of the time."""
    worst = max(ADVICE, key=lambda name: fractions.get(name, 0))
    if fractions.get(worst, 0) <= DOMINANT_FRACTION:
        return ""
    if worst == "ranks" and is_crowded:
        return "There are more ranks than cores, so they take turns."
    return FOR_SYNTHETIC_DATA if worst == "data" and is_synthetic else ADVICE[worst]
