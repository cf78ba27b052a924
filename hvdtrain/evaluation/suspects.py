"""Finds the labels that are most likely wrong, from the outputs of a model that has not been trained on them."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from hvdtrain import extras
from hvdtrain.config.tasks import CLASSIFICATION, MULTILABEL, REGRESSION
from hvdtrain.data.sources import Source
from hvdtrain.data.targets import POSITIVE
from hvdtrain.evaluation.scored import Scored
from hvdtrain.spreadsheet import as_text
from hvdtrain.tasks.outputs import Outputs, take

FLAG = "--suspects"
FAR_DEVIATIONS = 3.5  # Iglewicz and Hoaglin's limit for an outlier
DEVIATION_OVER_MEDIAN = 1.4826  # of a normal distribution's absolute values


class Suspect(NamedTuple):
    row: int
    column: str  # which label or target. It is empty in classification
    given: str | float
    predicted: str | float
    doubt: float  # the probability that the model gives to other answers; in regression, the error in deviations


def find(scored: Scored) -> list[Suspect]:
    """The most doubtful first."""
    outputs = take(scored.outputs, scored.outputs.has_answer)
    finder = {CLASSIFICATION: _of_classes, MULTILABEL: _of_labels, REGRESSION: _of_numbers}[scored.head.task]
    return sorted(finder(outputs, scored.head.names), key=lambda each: (-each.doubt, each.row, each.column))


def as_csv(suspects: Sequence[Suspect], source: Source, task: str, split: str) -> str:
    text = io.StringIO()
    rows = csv.writer(text)
    has_columns = task != CLASSIFICATION
    rows.writerow(["path", *["column"] * has_columns, "given", "predicted", "doubt", "split"])
    for each in suspects:
        cells = [source.name(each.row), *[each.column] * has_columns, each.given, each.predicted, each.doubt, split]
        rows.writerow(as_text(cell) if isinstance(cell, str) else f"{cell:.10g}" for cell in cells)
    return text.getvalue()


def _of_classes(outputs: Outputs, names: list[str]) -> Iterator[Suspect]:
    probabilities = softmax(outputs.logits[:, : len(names)].astype(np.float64), 1)
    for position in _label_issues(outputs.labels, probabilities):
        label = outputs.labels[position]
        own = probabilities[position]
        yield Suspect(int(outputs.rows[position]), "", names[label], names[own.argmax()], float(1 - own[label]))


def _of_labels(outputs: Outputs, names: list[str]) -> Iterator[Suspect]:
    for name, rows, given, logits in _known_columns(outputs, names):
        labels = (given >= POSITIVE).astype(np.int64)
        probabilities = expit(np.column_stack([-logits, logits]))
        for position in _label_issues(labels, probabilities):
            other = int(1 - labels[position])
            yield Suspect(int(rows[position]), name, 1 - other, other, float(probabilities[position, other]))


def _of_numbers(outputs: Outputs, names: list[str]) -> Iterator[Suspect]:
    for name, rows, given, predicted in _known_columns(outputs, names):
        errors = np.abs(predicted - given)
        if deviation := DEVIATION_OVER_MEDIAN * np.median(errors):
            for at in np.flatnonzero(errors > FAR_DEVIATIONS * deviation):
                doubt = float(errors[at] / deviation)
                yield Suspect(int(rows[at]), name, float(given[at]), float(predicted[at]), doubt)


def _known_columns(outputs: Outputs, names: list[str]) -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
    """For each label or target: the rows that have it, their values, and the model's."""
    for name, given, logits in zip(names, outputs.targets.T, outputs.logits.T, strict=True):
        if (is_known := ~np.isnan(given)).any():
            yield name, outputs.rows[is_known], given[is_known], logits[is_known].astype(np.float64)


def _label_issues(labels: np.ndarray, probabilities: np.ndarray) -> list[int]:
    """By confident learning (Northcutt, Jiang and Chuang, 2021). One job, since nothing may fork under MPI."""
    if len(np.unique(labels)) < 2:
        return []
    is_issue = extras.load("cleanlab.filter", FLAG).find_label_issues(labels, probabilities, n_jobs=1)
    return np.flatnonzero(is_issue).tolist()
