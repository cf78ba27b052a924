"""The worst mistakes and the suspect labels, each with its image."""

import base64
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from hvdtrain.config.tasks import CLASSIFICATION, MULTILABEL, REGRESSION
from hvdtrain.data.index import Index
from hvdtrain.data.loading.decoding import Picture, UnreadableImage, to_pil
from hvdtrain.data.targets import POSITIVE
from hvdtrain.evaluation.anonymous import anonymous_name
from hvdtrain.evaluation.evaluate import Evaluation
from hvdtrain.evaluation.report.wording import name_of, readable
from hvdtrain.evaluation.suspects import Suspect
from hvdtrain.tasks.classification.answers import likeliest
from hvdtrain.tasks.outputs import Outputs

SHOWN = 24
THUMBNAIL_SIDE = 192
MAX_PATH_PARTS = 3  # the split, the class and the file; a tar's member may have a whole path as its name
Caption = dict[str, str]


class Figure(NamedTuple):
    picture: str  # a data URL. It is empty if the file has changed since it was scored
    path: str
    caption: Caption


class Gallery(NamedTuple):
    figures: list[Figure]
    total: int


class Mistakes(NamedTuple):
    badness: np.ndarray  # of each image. It is NaN where there is no mistake
    caption: Callable[[int], Caption]  # for an image's position


def of_mistakes(found: Evaluation) -> Gallery | None:
    """None where the images' outputs were not kept."""
    if not found.scored:
        return None
    outputs = found.scored.outputs
    finder = {CLASSIFICATION: _wrong_classes, MULTILABEL: _wrong_labels, REGRESSION: _errors}[found.facts["task"]]
    badness, caption = finder(found, outputs)
    wrong = np.flatnonzero(outputs.has_answer & ~np.isnan(badness))
    worst = wrong[np.lexsort((outputs.rows[wrong], -badness[wrong]))][:SHOWN]
    return Gallery([_figure(found, int(outputs.rows[at]), caption(at)) for at in worst], len(wrong))


def of_suspects(found: Evaluation, suspects: list[Suspect]) -> Gallery:
    figures = [_figure(found, each.row, _about_suspect(each, found.facts["task"])) for each in suspects[:SHOWN]]
    return Gallery(figures, len(suspects))


def _wrong_classes(found: Evaluation, outputs: Outputs) -> Mistakes:
    guesses, probabilities = (each[:, 0] for each in likeliest(outputs, 1))

    def caption(at: int) -> Caption:
        predicted = f"{name_of(found, guesses[at])}, {probabilities[at]:.1%}"
        return {"Label": name_of(found, outputs.labels[at]), "Predicted": predicted}

    return Mistakes(np.where(guesses != outputs.labels, probabilities, np.nan), caption)


def _wrong_labels(found: Evaluation, outputs: Outputs) -> Mistakes:
    is_positive = outputs.targets >= POSITIVE
    is_wrong = ~np.isnan(outputs.targets) & ((outputs.logits > 0) != is_positive)
    columns, badness = _worst_columns(np.abs(outputs.logits), is_wrong)

    def caption(at: int) -> Caption:
        column = columns[at]
        kind = "Missed" if is_positive[at, column] else "Wrongly predicted"
        return {kind: name_of(found, column), "Probability": f"{expit(outputs.logits[at, column]):.1%}"}

    return Mistakes(badness, caption)


def _errors(found: Evaluation, outputs: Outputs) -> Mistakes:
    """In standard deviations, so that targets in different units are comparable."""
    errors = np.abs(outputs.logits - outputs.targets) / found.totals.head.std
    columns, badness = _worst_columns(errors, errors > 0)

    def caption(at: int) -> Caption:
        column = columns[at]
        return _about_number(found.totals.head.names[column], outputs.targets[at, column], outputs.logits[at, column])

    return Mistakes(badness, caption)


def _worst_columns(badness: np.ndarray, is_wrong: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each image: the column of its worst mistake, and how bad that is."""
    of_wrong = np.where(is_wrong, badness, -np.inf)
    return of_wrong.argmax(1), np.where(is_wrong.any(1), of_wrong.max(1), np.nan)


def _about_number(target: str, true: str | float, predicted: str | float) -> Caption:
    return {"Target": target, "True": f"{true:.6g}", "Predicted": f"{predicted:.6g}"}


def _about_suspect(suspect: Suspect, task: str) -> Caption:
    if task == REGRESSION:
        return _about_number(suspect.column, suspect.given, suspect.predicted)
    doubt = {"Doubt": f"{suspect.doubt:.1%}"}
    if task == MULTILABEL:
        return {"Label": readable(suspect.column), "Given as": "present" if suspect.given else "absent"} | doubt
    return {"Label": readable(str(suspect.given)), "Predicted": readable(str(suspect.predicted))} | doubt


def _figure(found: Evaluation, row: int, caption: Caption) -> Figure:
    return Figure(_thumbnail(found, row), _path_in_data(found, row), caption)


def _thumbnail(found: Evaluation, row: int) -> str:
    """Made from the pixels alone, so it has none of the file's metadata."""
    try:
        pixels = Picture(found.source.load(row)[0]).exact()
    except UnreadableImage:
        return ""
    image = to_pil(pixels)
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=90, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _path_in_data(found: Evaluation, row: int) -> str:
    """From the data set's root. Where its splits lie apart and it has none, from the image's folder."""
    path = Path(found.source.name(row))
    containers = found.source.facts["containers"] if isinstance(found.source, Index) else []
    root = Path(os.path.commonpath(containers or ["/"]))
    parts = path.parts[len(root.parts) :] if root.name == found.facts["dataset"] else path.parts[-2:]
    return anonymous_name("/".join(parts[-MAX_PATH_PARTS:]))
