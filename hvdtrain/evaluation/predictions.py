"""A model's answer for each image, in words, and the CSV file that holds them."""

import codecs
import csv
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from scipy.special import expit

from hvdtrain.config.tasks import CLASSIFICATION, MULTILABEL
from hvdtrain.data.sources import Source
from hvdtrain.files import atomic_write, writing
from hvdtrain.runtime.ranks.world import World
from hvdtrain.spreadsheet import as_text
from hvdtrain.tasks.classification.answers import likeliest
from hvdtrain.tasks.classification.confusions import class_name
from hvdtrain.tasks.outputs import Head, Outputs

FLAG = "--predictions"


class Prediction(NamedTuple):
    path: str
    label: str  # its class. It is empty where that is not known, and in other tasks
    # The likeliest classes with their probabilities; or every label with its probability, or target with its value.
    guesses: list[tuple[str, float]]  # none after an error
    error: str
    targets: Sequence[float] = ()


def in_words(outputs: Outputs, head: Head, source: Source, labels: list[str], top: int = 1) -> Iterator[Prediction]:
    """`labels` name the source's classes."""
    for position, guesses in enumerate(_guesses(outputs, head, top)):
        row = int(outputs.rows[position])
        label = ""
        if head.task == CLASSIFICATION:
            label = labels[source.labels[row] if len(source.labels) else outputs.labels[position]]
        error = outputs.errors[position]
        targets = outputs.targets[position].tolist() if outputs.is_readable[position] else []
        yield Prediction(source.name(row), label, [] if error else guesses, error, targets)


def _guesses(outputs: Outputs, head: Head, top: int) -> Iterator[list[tuple[str, float]]]:
    if head.task == CLASSIFICATION:
        for numbers, probabilities in zip(*(each.tolist() for each in likeliest(outputs, top)), strict=True):
            yield [(class_name(number, head.names), each) for number, each in zip(numbers, probabilities, strict=True)]
    else:
        for values in expit(outputs.logits) if head.task == MULTILABEL else outputs.logits:
            yield list(zip(head.names, values.tolist(), strict=True))


class CsvFile:
    """Every rank enters it, and rank 0 adds the rows. It takes its name once it is whole; without one, it is idle."""

    def __init__(self, world: World, path: Path | None, head: Head, top: int = 1, split: str = "") -> None:
        """With a `split`, the images have labels."""
        self._world = world
        self._path = path
        self._head = head
        self._top = top
        self._split = [split] if split else []
        self._unfinished = ExitStack()

    def __enter__(self) -> "CsvFile":
        self._world.on_root(self._begin, "predictions.begun")
        return self

    def __exit__(self, *error: Any) -> None:
        if error[0]:
            self._unfinished.__exit__(*error)
        else:
            self._world.on_root(self._finish, "predictions.finished")

    def add(self, predictions: Iterable[Prediction]) -> None:
        if self._path:
            with writing(self._path, FLAG):
                for each in predictions:
                    self._rows.writerow([as_text(each.path), *self._cells(each), as_text(each.error), *self._split])

    def _begin(self) -> None:
        if not self._path:
            return
        with writing(self._path, FLAG):
            file = self._unfinished.enter_context(atomic_write(self._path))
            self._rows = csv.writer(codecs.getwriter("utf-8")(file, "backslashreplace"))
            self._rows.writerow(["path", *self._headings(), "error", *("split" for _ in self._split)])

    def _finish(self) -> None:
        if self._path:
            with writing(self._path, FLAG):
                self._unfinished.close()

    def _headings(self) -> list[str]:
        if self._head.task == CLASSIFICATION:
            others = [f"{name}_{place}" for place in range(2, self._top + 1) for name in ("predicted", "probability")]
            return ["label", "predicted", "probability", *others]
        kinds = ["probability" if self._head.task == MULTILABEL else "predicted", *("true" for _ in self._split)]
        return [f"{kind}_{name}" for kind in kinds for name in self._head.names]

    def _cells(self, prediction: Prediction) -> list[str]:
        if self._head.task == CLASSIFICATION:
            likeliest = prediction.guesses[: self._top]
            cells = [cell for name, probability in likeliest for cell in (as_text(name), f"{probability:.6g}")]
            return [as_text(prediction.label), *(cells or [""] * 2 * self._top)]
        nothing = [math.nan] * len(self._head.names)
        values = [value for _, value in prediction.guesses] or nothing
        true = (prediction.targets or nothing) if self._split else []
        return ["" if math.isnan(value) else f"{value:.10g}" for value in (*values, *true)]
