"""What `hvdtrain evaluate` gives beyond the metrics of a run: an interval, each class's results, and the confusions."""

import math
from typing import Any

from hvdtrain.config.tasks import CLASSIFICATION, MULTILABEL, OUTPUT_WORDS, REGRESSION
from hvdtrain.evaluation import intervals
from hvdtrain.evaluation.scored import Scored
from hvdtrain.runtime.text import join_lines
from hvdtrain.tasks.classification.confusions import Confusions, class_name
from hvdtrain.tasks.metric import Metric
from hvdtrain.tasks.names import MAIN_METRIC, METRICS, metrics_to_show, own_metrics
from hvdtrain.tasks.totals import Totals

CONFUSED_PAIRS = 10
SHOWN_CLASSES = 20
METRICS_IN_FIRST_LINE = 3
# The columns of a class's results, with their headings. The table is sorted by the first.
COLUMNS = {
    CLASSIFICATION: {"recall": "recall", "precision": "precision", "f1": "F1", "samples": "images"},
    MULTILABEL: {"ap": "AP", "auroc": "AUROC", "f1": "F1", "positives": "positives", "samples": "images"},
    REGRESSION: {"r2": "R\u00b2", "mae": "MAE", "rmse": "RMSE", "samples": "images"},
}


def details(totals: Totals, confusions: Confusions, scored: Scored | None) -> dict[str, Any]:
    names = totals.head.names
    columns = totals.per_class()
    per_class = [
        {"class": names[number]} | {name: values[number].item() for name, values in columns.items()}
        for number in columns["samples"].nonzero()[0]
    ]
    most_confused = [
        {"class": names[label], "predicted": class_name(guess, names), "count": confusions.pairs[label, guess]}
        for label, guess in confusions.commonest()[:CONFUSED_PAIRS]
    ]
    return _interval(totals, scored) | {"per_class": per_class, "most_confused": most_confused}


def _interval(totals: Totals, scored: Scored | None) -> dict[str, Any]:
    """Of the main metric. Groups never make it narrower than it would be for independent images."""
    main = MAIN_METRIC[totals.head.task]
    ends = totals.plain_interval()
    groups = len(set(scored.groups.tolist()) - {0}) if scored else 0
    facts: dict[str, Any] = {"val_groups": groups} if groups else {}
    if scored and (groups or not ends):
        try:
            estimate = intervals.of_one(scored, main)
        except intervals.NoInterval as reason:
            return facts | {"no_interval": str(reason)}
        ends += [max(0, estimate.low), min(100 if main.is_percentage else math.inf, estimate.high)]
    if not ends:
        return facts | {"no_interval": "there are too many logits"}
    return facts | {main.name_of_interval: [min(ends), max(ends)]}


def describe_split(facts: dict[str, Any]) -> str:
    """Such as "400 test images"."""
    count = f"{facts['val_samples']:,}"
    if "folds" not in facts:
        return f"{count} {facts['val_split']} images"
    if "fold" in facts:
        return f"the {count} images of fold {facts['fold']} of {facts['folds']}"
    return f"the {count} out-of-fold images of {facts['folds']} folds"


def describe_interval(facts: dict[str, Any]) -> str:
    main = MAIN_METRIC[facts["task"]]
    if main.name_of_interval not in facts:
        return f"There is no confidence interval, because {facts['no_interval']}."
    low, high = map(main.format, facts[main.name_of_interval])
    by_group = f", resampling {facts['val_groups']:,} groups" if "val_groups" in facts else ""
    return f"95% confidence interval of {main.label}: {low} to {high}{by_group}"


def headline(facts: dict[str, Any]) -> str:
    main = MAIN_METRIC[facts["task"]]
    result = f"{facts['model']}: {main.describe(facts[main.name])} on {describe_split(facts)}."
    return join_lines([" ".join(filter(None, [result, main.describe_leakage(facts), facts.get("val_warning")]))])


def shown_metrics(facts: dict[str, Any], totals: Totals) -> list[Metric]:
    task = facts["task"]
    shipped = metrics_to_show(task, len(totals.head.names))
    return [metric for metric in shipped if metric.name in facts] + own_metrics(METRICS[task], facts)


def describe(facts: dict[str, Any], totals: Totals) -> str:
    task = facts["task"]
    skipped = f", leaving out {facts['skipped_images']:,} that are unreadable" if facts["skipped_images"] else ""
    metrics = [metric.describe(facts[metric.name]) for metric in shown_metrics(facts, totals)]
    warnings = facts.get("val_warning", "").replace(" WARNING", "\nWARNING").splitlines()
    lines = [
        f"{facts['model']} on {describe_split(facts)} of {facts['dataset']}{skipped}:",
        "  ".join(metrics[:METRICS_IN_FIRST_LINE]),
        describe_interval(facts),
        "  ".join(metrics[METRICS_IN_FIRST_LINE:]),
        *filter(None, [MAIN_METRIC[task].describe_leakage(facts), *warnings]),
        *facts["notes"],
        "",
        *_table_of_classes(task, facts["per_class"]),
    ]
    if facts["most_confused"]:
        lines += ["", "Most confused:"]
        lines += ["{count:7}  {class} taken for {predicted}".format_map(each) for each in facts["most_confused"]]
    return join_lines(lines)


def worst_first(task: str, classes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    by = next(iter(COLUMNS[task]))
    return sorted(classes, key=lambda each: math.inf if math.isnan(each[by]) else each[by])


def format_cell(task: str, value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    if math.isnan(value):
        return "-"
    return f"{value:.4g}" if task == REGRESSION else f"{value:.1f}%"


def _table_of_classes(task: str, classes: list[dict[str, Any]]) -> list[str]:
    one, several = OUTPUT_WORDS[task]
    lines = []
    if len(classes) > SHOWN_CLASSES:
        lines.append(f"The {SHOWN_CLASSES} worst of {len(classes)} {several}; --json gives all:")
        classes = worst_first(task, classes)[:SHOWN_CLASSES]
    lines.append("".join(f"{heading:>10}" for heading in COLUMNS[task].values()) + f"  {one}")
    for each in classes:
        lines.append("".join(f"{format_cell(task, each[name]):>10}" for name in COLUMNS[task]) + f"  {each['class']}")
    return lines
