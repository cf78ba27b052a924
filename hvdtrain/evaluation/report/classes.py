"""The results of every class, label or target, and which classes are taken for each other."""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hvdtrain.config.tasks import CLASSIFICATION, MULTILABEL, REGRESSION
from hvdtrain.evaluation import results
from hvdtrain.evaluation.evaluate import Evaluation
from hvdtrain.evaluation.report.wording import capitalised, counted, name_of
from hvdtrain.tasks.classification.metrics import ClassTotals

MAX_MATRIX_CLASSES = 24
SHOWN_PAIRS = 10
NAMED_GUESSES = 2
RECALL_BINS = 10
MAX_SHADE = 0.6  # so that a cell's text stays readable
KEYS = {
    CLASSIFICATION: "Recall is the fraction of a class's images that were found. Precision is the fraction of its "
    "predictions that were right. F1 is their harmonic mean. With few images, all three are very uncertain.",
    MULTILABEL: "AP is average precision, and guessing gives about the fraction of images that are positive. F1 is the "
    "harmonic mean of precision and recall. Images counts those for which the label is known. A dash is undefined.",
    REGRESSION: "MAE and RMSE are in each target's own unit. Images counts those for which the target is known.",
}


class Row(NamedTuple):
    name: str
    remark: str
    cells: list[str]


class Table(NamedTuple):
    headings: list[str]
    rows: list[Row]  # the worst first, and those with no images last
    summary: str
    key: str


class Pair(NamedTuple):
    label: str
    guess: str
    mistakes: int
    images: int  # of the label


class Cell(NamedTuple):
    images: int
    shade: float


class Bin(NamedTuple):
    span: str
    classes: int
    fraction: float  # of the fullest bin


class Confused(NamedTuple):
    pairs: list[Pair]
    cut: str  # what the list of pairs leaves out
    names: list[str]  # of the matrix's rows and columns. There are none where it would be too large
    matrix: list[list[Cell]]
    recalls: list[Bin]  # in place of a matrix


def table(found: Evaluation) -> Table:
    task = found.facts["task"]
    values = found.totals.per_class()
    columns = {name: heading for name, heading in results.COLUMNS[task].items() if name in values}
    first = next(iter(columns))
    samples = values["samples"]
    remarks = _remarks(found)
    # Of classes that tie, the one with more images is more surely bad. NaN sorts last.
    order = np.lexsort((-samples, values[first], samples == 0))
    rows = []
    for number in order.tolist():
        cells = [results.format_cell(task, values[name][number].item()) for name in columns]
        blanks = ["-"] * (len(columns) - 1) + ["0"]
        rows.append(Row(name_of(found, number), remarks.get(number, ""), cells if samples[number] else blanks))
    summary = f"All are listed, with the lowest {columns[first]} first."
    if task == CLASSIFICATION and (missed := int(np.count_nonzero(values["recall"][samples > 0] == 0))):
        summary += f" The model found no image of {counted(missed, 'class', 'classes')}."
    return Table([capitalised(heading) for heading in columns.values()], rows, summary, KEYS[task])


def confusions(found: Evaluation) -> Confused | None:
    totals = found.totals
    if not isinstance(totals, ClassTotals):
        return None
    counts = found.confusions.pairs
    commonest = found.confusions.commonest()
    pairs = [
        Pair(name_of(found, label), name_of(found, guess), counts[label, guess], int(totals.samples[label]))
        for label, guess in commonest[:SHOWN_PAIRS]
    ]
    cut = ""
    if left_out := commonest[SHOWN_PAIRS:]:
        cut = f"These are the {SHOWN_PAIRS} commonest of {len(commonest):,} pairs."
        if tied := sum(counts[pair] == pairs[-1].mistakes for pair in left_out):
            cut += f" The last of them ties with {tied:,} more."
    # A head may have more outputs than the data has classes. Those that it predicted get a column too.
    shown = sorted({*totals.samples.nonzero()[0].tolist(), *(guess for _, guess in counts)})
    if len(shown) > MAX_MATRIX_CLASSES:
        return Confused(pairs, cut, [], [], _recalls(totals))
    matrix = [_matrix_row(found, totals, label, shown) for label in shown]
    return Confused(pairs, cut, [name_of(found, number) for number in shown], matrix, [])


def _remarks(found: Evaluation) -> dict[int, str]:
    """What each class was taken for."""
    totals = found.totals
    if not isinstance(totals, ClassTotals):
        return {}
    taken_for = defaultdict(list)
    for label, guess in found.confusions.commonest():
        taken_for[label].append((found.confusions.pairs[label, guess], guess))
    remarks = {}
    for label, guesses in taken_for.items():
        parts = [f"{count:,} for {name_of(found, guess)}" for count, guess in guesses[:NAMED_GUESSES]]
        if others := sum(count for count, _ in guesses[NAMED_GUESSES:]):
            parts.append(f"{others:,} for others")
        remarks[label] = f"Mistaken: {', '.join(parts)}"
    for number in np.flatnonzero((totals.samples == 0) & (totals.guessed > 0)).tolist():
        remarks[number] = f"Wrongly predicted for {counted(int(totals.guessed[number]), 'image')}"
    return remarks


def _matrix_row(found: Evaluation, totals: ClassTotals, label: int, shown: list[int]) -> list[Cell]:
    """Empty for a class with no images."""
    if label >= len(totals.samples) or not totals.samples[label]:
        return []
    counts = [int(totals.correct[label]) if guess == label else found.confusions.pairs[label, guess] for guess in shown]
    return [Cell(count, round(MAX_SHADE * float(count / totals.samples[label]) ** 0.5, 2)) for count in counts]


def _recalls(totals: ClassTotals) -> list[Bin]:
    counts, edges = np.histogram(totals.per_class()["recall"][totals.samples > 0], RECALL_BINS, (0, 100))
    spans = [f"{low:.0f}% to {'under ' * int(high < 100)}{high:.0f}%" for low, high in pairwise(edges)]
    return [Bin(span, int(count), count / counts.max()) for span, count in zip(spans, counts, strict=True)]
