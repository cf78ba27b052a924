"""Sets an evaluation beside what the run itself reported for the same weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hvdtrain.data.sources import Dataset
from hvdtrain.models.weights import Pretrained
from hvdtrain.runs import history, provenance
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.tasks import MAIN_METRIC


def notes_on_run(source: Pretrained, dataset: Dataset, metrics: Mapping[str, Any]) -> list[str]:
    run = RunFolder.holding(Path(source.origin)) if source.card else None
    if not run:
        return []
    validations = (line for line in map(history.numbers, history.read_metrics(run)) if MAIN_METRIC.name in line)
    line = next((line for line in validations if line["step"] == source.step), None)
    if not line:
        return []
    then = provenance.recorded(run)
    count = line.get("val_samples", metrics["val_samples"])
    reported = f"At this step the run reported {MAIN_METRIC.describe(line[MAIN_METRIC.name])} on {count:,} images"
    digests = (then.get("val_content"), dataset.val_content())
    if count != metrics["val_samples"] or (all(digests) and digests[0] != digests[1]):
        return [f"{reported}. These are other images or labels, so the two results do not compare."]
    if line[MAIN_METRIC.name] == metrics[MAIN_METRIC.name]:
        return [f"{reported}, as here."]
    causes = "; ".join(provenance.changed_versions(then)) or "a flag, the device or the batch size may be another"
    return [f"{reported}. Here the result differs: {causes}."]
