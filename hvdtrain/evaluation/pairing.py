"""Says whether one set of runs is better than another, from what `hvdtrain evaluate` has kept in them."""

from collections.abc import Iterator, Mapping, Sequence

from hvdtrain.errors import UserError
from hvdtrain.evaluation import intervals
from hvdtrain.evaluation.scored import Scored
from hvdtrain.runs import evaluations
from hvdtrain.runs.comparison import Compared, name_of_set
from hvdtrain.tasks.metric import Metric
from hvdtrain.tasks.names import find_metric

Runs = Mapping[str, Compared]


def verdicts(first: Runs, second: Runs, split: str, metric_names: Sequence[str]) -> Iterator[str]:
    """Every run must have an evaluation of that split."""
    names = name_of_set(first), name_of_set(second)
    runs = [*first.values(), *second.values()]
    yield f"{names[1]} minus {names[0]}, on the {split} images, with {_weights(runs, split)}:"
    try:
        sides = [[_load(run, split) for run in sorted(each.values(), key=_order)] for each in (first, second)]
    except UserError as error:
        yield f"  There is no paired interval. {error}"
        return
    tasks = {scored.head.task for side in sides for scored in side}
    for name in metric_names:
        if len(tasks) > 1 or not (metric := find_metric(min(tasks), name)):
            yield f"  {name} has no paired interval, because it is not a shipped metric of all these runs."
            continue
        try:
            estimate = intervals.of_difference(sides[0], sides[1], metric)
        except intervals.NoInterval as reason:
            yield f"  {metric.label} has no paired interval, because {reason}."
            continue
        has_groups = any(scored.groups.any() for side in sides for scored in side)
        yield f"  {_difference(metric, estimate, 'groups' if has_groups else 'images')}"
        yield f"    {_verdict(metric, estimate, names)}"
    if min(len(side) // len({scored.digest for scored in side}) for side in sides) == 1:
        yield "  With one seed, the interval covers these trained models, and not the variation between seeds."


def _order(run: Compared) -> tuple[int, int]:
    return run.settings["seed"], run.settings["fold"] or 0


def _load(run: Compared, split: str) -> Scored:
    facts = run.kept[split]
    if not facts["has_outputs"]:
        raise UserError(f"{run.run.path} had too many logits to keep.")
    return Scored.load(evaluations.file_of(run.run, facts).with_suffix(".npz"))


def _weights(runs: Sequence[Compared], split: str) -> str:
    steps = [(run.kept[split]["step"], run.summary) for run in runs]
    if all(step == summary["step"] for step, summary in steps):
        return "each run's last weights"
    if all(step == summary["best_step"] for step, summary in steps):
        return "each run's best weights"
    return "the best weights of some runs and the last of others"


def _difference(metric: Metric, estimate: intervals.Estimate, units: str) -> str:
    value, low, high = (f"{each:+.2f}" if metric.is_percentage else f"{each:+.4g}" for each in estimate[:3])
    unit = " points" if metric.is_percentage else ""
    return (
        f"{metric.label} {value}{unit}, 95% confidence interval {low} to {high}, resampling {estimate.units:,} {units}."
    )


def _verdict(metric: Metric, estimate: intervals.Estimate, names: tuple[str, str]) -> str:
    if estimate.low <= 0 <= estimate.high:
        return "The data cannot tell them apart."
    return f"The better is {names[(estimate.value < 0) == metric.is_lower_better]}."
