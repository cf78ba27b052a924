"""A model's answer for each image, in words, and the CSV file that holds them."""

import codecs
import csv
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from hvdtrain.data.sources import Source
from hvdtrain.files import atomic_write, writing
from hvdtrain.runtime.ranks.world import World
from hvdtrain.spreadsheet import as_text
from hvdtrain.tasks.classification.answers import Answers
from hvdtrain.tasks.classification.results import class_name

FLAG = "--predictions"


class Prediction(NamedTuple):
    path: str
    label: str  # empty where it is not known
    guesses: list[tuple[str, float]]  # the likeliest classes and their probabilities; none after an error
    error: str


def in_words(
    of_all_ranks: list[Answers], source: Source, labels: list[str], classes: list[str]
) -> Iterator[Prediction]:
    """`labels` name the source's classes, and `classes` the model's."""
    for answers in of_all_ranks:
        for place, row in enumerate(answers.rows.tolist()):
            label = labels[source.labels[row] if len(source.labels) else source.load(row)[1]]
            names = [class_name(number, classes) for number in answers.guesses[place].tolist()]
            guesses = list(zip(names, answers.probabilities[place].tolist(), strict=True))
            error = answers.error(place)
            yield Prediction(source.name(row), label, [] if error else guesses, error)


class CsvFile:
    """Every rank enters it, and rank 0 adds the rows. It takes its name once it is whole; without one, it is idle."""

    def __init__(self, world: World, path: Path | None, top: int = 1) -> None:
        self._world = world
        self._path = path
        self._top = top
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
                self._rows.writerows(_cells(prediction, self._top) for prediction in predictions)

    def _begin(self) -> None:
        if not self._path:
            return
        others = [f"{name}_{number}" for number in range(2, self._top + 1) for name in ("predicted", "probability")]
        with writing(self._path, FLAG):
            file = self._unfinished.enter_context(atomic_write(self._path))
            self._rows = csv.writer(codecs.getwriter("utf-8")(file, "backslashreplace"))
            self._rows.writerow(["path", "label", "predicted", "probability", *others, "error"])

    def _finish(self) -> None:
        if self._path:
            with writing(self._path, FLAG):
                self._unfinished.close()


def _cells(prediction: Prediction, top: int) -> list[str]:
    guesses = [cell for name, probability in prediction.guesses[:top] for cell in (name, f"{probability:.6g}")]
    return list(map(as_text, [prediction.path, prediction.label, *(guesses or [""] * 2 * top), prediction.error]))
