"""Predicted against true, for each target of a regression."""

from typing import NamedTuple

import numpy as np

from hvdtrain.config.tasks import REGRESSION
from hvdtrain.evaluation.evaluate import Evaluation
from hvdtrain.evaluation.report.charts import Chart, Series, chart
from hvdtrain.tasks.outputs import Outputs

MAX_TARGETS = 12
MAX_POINTS = 2000


class Scatter(NamedTuple):
    charts: list[Chart]
    cuts: list[str]  # what they leave out


def predicted_against_true(found: Evaluation) -> Scatter | None:
    if found.facts["task"] != REGRESSION or not found.scored:
        return None
    names = found.scored.head.names
    outputs = found.scored.outputs
    worst_first = np.argsort(found.totals.per_class()["r2"], kind="stable")
    charts = [_chart(names[number], outputs, number) for number in worst_first[:MAX_TARGETS]]
    cuts = []
    if len(names) > MAX_TARGETS:
        cuts.append(f"These are the {MAX_TARGETS} of {len(names):,} targets with the lowest R\u00b2.")
    if len(outputs.rows) > MAX_POINTS:
        cuts.append(f"Each chart shows a random sample of at most {MAX_POINTS:,} images.")
    return Scatter(list(filter(None, charts)), cuts)


def _chart(name: str, outputs: Outputs, column: int) -> Chart | None:
    known = np.flatnonzero(outputs.has_answer & ~np.isnan(outputs.targets[:, column]))
    if not len(known):
        return None
    sample = np.random.default_rng(0).permutation(known)[:MAX_POINTS]
    true = outputs.targets[sample, column]
    predicted = outputs.logits[sample, column]
    ends = [min(true.min(), predicted.min()), max(true.max(), predicted.max())]
    series = [Series("predicted = true", "guide", ends, ends), Series("", "first", true, predicted, is_joined=False)]
    return chart(f"Predicted {name}", f"true {name}", series)
