"""Sets an evaluation beside what the run itself reported for the same weights."""

from collections.abc import Mapping
from typing import Any

from hvdtrain.data.sources import Dataset
from hvdtrain.evaluation.classifier import run_of
from hvdtrain.models.weights import Pretrained
from hvdtrain.runs import history, provenance
from hvdtrain.runs.evaluations import TEST
from hvdtrain.tasks.names import MAIN_METRIC

OTHER_IMAGES = "These are other images or labels"


def notes_on_run(source: Pretrained, dataset: Dataset, metrics: Mapping[str, Any]) -> list[str]:
    run = run_of(source)
    if not (run and source.card):
        return []
    main = MAIN_METRIC[source.card.task]
    lines = history.read_metrics(run)
    validations = (line for line in map(history.numbers, lines) if main.name in line)
    line = next((line for line in validations if line["step"] == source.step), None)
    if not line:
        return []
    is_other_split = metrics["val_split"] == TEST and not history.validates_on_test(lines)
    if is_other_split:
        return [f"At this step the run reported {main.describe(line[main.name])} in validation."]
    then = provenance.recorded(run)
    count = line.get("val_samples", metrics["val_samples"])
    reported = f"At this step the run reported {main.describe(line[main.name])} on {count:,} images"
    digests = (then.get("val_content"), dataset.val_content())
    if count != metrics["val_samples"] or (all(digests) and digests[0] != digests[1]):
        return [f"{reported}. {OTHER_IMAGES}, so the two results are not comparable."]
    if line[main.name] == metrics[main.name]:
        return [f"{reported}, as here."]
    causes = "; ".join(provenance.changed_versions(then)) or "a flag, the device or the batch size may be different"
    return [f"{reported}. Here the result differs: {causes}."]
