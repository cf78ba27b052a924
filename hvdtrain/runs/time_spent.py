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
    "data": "The loader is the bottleneck. Give each rank more cores.",
    "ranks": "Ranks wait for each other. Look at the slowest rank, or run `hvdtrain doctor`.",
    "saving": "Saving is the bottleneck. Save checkpoints less often, or put the run folder on a faster disk.",
    "validation": "Validation takes much of the time. Validate less often.",
}
# A user's own loop has none of these flags.
ADVICE_FOR_TRAINER = {
    "data": "You can also try `hvdtrain pack` or --stage-dir.",
    "ranks": "On a slow network, try --fp16-allreduce.",
    "validation": "The flag is --val-epochs.",
}
FOR_SYNTHETIC_DATA = "Making the synthetic batches is the bottleneck. Give each rank more cores."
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


def advise(
    fractions: Mapping[str, float], is_synthetic: bool = False, is_crowded: bool = False, is_own_loop: bool = False
) -> str:
    """Empty where nothing but computing takes much of the time."""
    worst = max(ADVICE, key=lambda name: fractions.get(name, 0))
    if fractions.get(worst, 0) <= DOMINANT_FRACTION:
        return ""
    if worst == "ranks" and is_crowded:
        return "There are more ranks than cores, so they take turns."
    if worst == "data" and is_synthetic:
        return FOR_SYNTHETIC_DATA
    if is_own_loop or worst not in ADVICE_FOR_TRAINER:
        return ADVICE[worst]
    return f"{ADVICE[worst]} {ADVICE_FOR_TRAINER[worst]}"
