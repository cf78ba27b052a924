"""What `hvdtrain evaluate` gives beyond the metrics of a run: an interval, each class's results, and the confusions."""

from typing import Any

from hvdtrain.runtime.text import join_lines
from hvdtrain.tasks.classification.metrics import Totals
from hvdtrain.tasks.classification.mistakes import Mistakes
from hvdtrain.tasks.classification.names import MAIN_METRIC, METRICS

INTERVAL = "val_top1_interval"
CONFUSED_PAIRS = 10
SHOWN_CLASSES = 20
METRICS_IN_FIRST_LINE = 3


def details(totals: Totals, mistakes: Mistakes, classes: list[str]) -> dict[str, Any]:
    percentages = {"top1": totals.recall, "precision": totals.precision, "recall": totals.recall, "f1": totals.f1}
    per_class = []
    for number in totals.samples.nonzero()[0]:
        of_class = {name: float(values[number]) for name, values in percentages.items()}
        per_class.append({"class": classes[number], "samples": int(totals.samples[number])} | of_class)
    most_confused = [
        {"class": classes[label], "predicted": class_name(guess, classes), "count": mistakes.pairs[label, guess]}
        for label, guess in mistakes.commonest()[:CONFUSED_PAIRS]
    ]
    return {INTERVAL: totals.top1_interval(), "per_class": per_class, "most_confused": most_confused}


def class_name(number: int, classes: list[str]) -> str:
    """A head may have more outputs than there are classes."""
    return classes[number] if number < len(classes) else str(number)


def describe(facts: dict[str, Any]) -> str:
    skipped = f", leaving out {facts['skipped_images']:,} that are unreadable" if facts["skipped_images"] else ""
    images = "test images" if facts["val_split"] == "test" else "images"
    metrics = [metric.describe(facts[metric.name]) for metric in METRICS]
    warnings = facts.get("val_warning", "").replace(" WARNING", "\nWARNING").splitlines()
    lines = [
        f"{facts['model']} on {facts['val_samples']:,} {images} of {facts['dataset']}{skipped}:",
        "  ".join(metrics[:METRICS_IN_FIRST_LINE]),
        "95% interval of top-1: {:.2f}% to {:.2f}%".format(*facts[INTERVAL]),
        "  ".join(metrics[METRICS_IN_FIRST_LINE:]),
        *filter(None, [MAIN_METRIC.describe_leakage(facts), *warnings]),
        *facts["notes"],
        "",
        *_table_of_classes(facts["per_class"]),
    ]
    if facts["most_confused"]:
        lines += ["", "Most confused:"]
        lines += ["{count:7}  {class} taken for {predicted}".format_map(each) for each in facts["most_confused"]]
    return join_lines(lines)


def _table_of_classes(classes: list[dict[str, Any]]) -> list[str]:
    lines = []
    if len(classes) > SHOWN_CLASSES:
        lines.append(f"The {SHOWN_CLASSES} worst of {len(classes)} classes; --json gives all:")
        classes = sorted(classes, key=lambda each: each["recall"])[:SHOWN_CLASSES]
    lines.append(" recall precision     F1  images  class")
    lines += ["{recall:6.1f}%{precision:9.1f}%{f1:6.1f}%{samples:8}  {class}".format_map(each) for each in classes]
    return lines
