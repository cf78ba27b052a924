"""An evaluation and its run as one page, which loads nothing and runs nothing. report.html is its template."""

import base64
import io
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from hvdtrain import extras
from hvdtrain.config import Config
from hvdtrain.config.values import as_written
from hvdtrain.data.index import Index
from hvdtrain.data.loading.decoding import Picture, UnreadableImage
from hvdtrain.errors import Status
from hvdtrain.evaluation.anonymous import anonymous_name, anonymous_text, anonymous_value
from hvdtrain.evaluation.evaluate import Evaluation
from hvdtrain.files import read_json
from hvdtrain.models.class_names import imagenet_names
from hvdtrain.runs import curves, history
from hvdtrain.runs.settings import read_settings
from hvdtrain.runs.time_spent import PHASES, WORDS
from hvdtrain.runtime.console import format_duration
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.tasks import METRICS
from hvdtrain.tasks.classification.mistakes import Mistake
from hvdtrain.tasks.classification.results import INTERVAL, class_name

FLAG = "--report"
TEMPLATE = Path(__file__).with_name("report.html")
MATRIX_CLASSES = WORST_CLASSES = 20
THUMBNAIL_SIDE = 192
MAX_PATH_PARTS = 3  # the split, the class and the file; a tar's member may have a whole path as its name
ABOUT_THE_SITE = ("stage_dir", "interface", "mnist_mirror", "cifar10_mirror")


def render(found: Evaluation) -> str:
    jinja2 = extras.load("jinja2", FLAG)
    facts = found.facts
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    run = None if facts["step"] is None else RunFolder.holding(Path(facts["model"]))
    found = replace(found, classes=[imagenet_names().get(name, name) for name in found.classes])
    known_paths = [facts["model"], *([str(run.path)] if run else [])]
    texts = {
        "model": anonymous_value(facts["model"]),
        "dataset": anonymous_name(facts["dataset"]),
        "val_warning": anonymous_text(facts.get("val_warning", ""), known_paths),
        "notes": [anonymous_text(note, known_paths) for note in facts["notes"]],
    }
    return environment.from_string(TEMPLATE.read_text("utf-8")).render(
        title=anonymous_name(run.path.name if run else os.path.basename(facts["model"])),
        facts=facts | texts,
        metrics=METRICS,
        interval=facts[INTERVAL],
        classes=len(found.classes),
        matrix=_matrix(found),
        overview=_overview(found) if len(found.classes) > MATRIX_CLASSES else None,
        worst=_worst_classes(found),
        mistakes=[_pictured(mistake, found) for mistake in found.mistakes.surest],
        run=_about(run) if run else None,
    )


def _matrix(found: Evaluation) -> list[dict[str, Any]]:
    """Of all classes; or of those in the commonest confusions, each beside the one that it is taken for."""
    totals = found.totals
    pairs = found.mistakes.pairs
    count = len(found.classes)
    shown = list(range(count))
    if count > MATRIX_CLASSES:
        confused = (number for pair in found.mistakes.commonest() for number in pair if number < count)
        shown = list(dict.fromkeys(confused))[:MATRIX_CLASSES]
    rows = []
    for label in shown:
        cells = [int(totals.correct[label]) if guess == label else pairs[label, guess] for guess in shown]
        others = int(totals.samples[label]) - sum(cells)
        rows.append({"name": found.classes[label], "cells": cells, "others": others, "samples": sum(cells) + others})
    return rows


def _overview(found: Evaluation) -> str:
    """A dot for each confusion: as pixels, most cells of a large matrix would be too small to see."""
    figure = extras.load("matplotlib.figure", FLAG).Figure((5.2, 4.4), layout="constrained")
    pairs = found.mistakes.commonest()[::-1]
    last = len(found.classes) - 1
    labels, guesses = np.array(pairs, int).reshape(-1, 2).T
    shares = 100 * np.array([found.mistakes.pairs[pair] for pair in pairs]) / found.totals.samples[labels]
    axes = figure.subplots()
    largest = shares.max(initial=1)
    dots = axes.scatter(guesses, labels, 1 + 40 * shares / largest, shares, cmap="plasma_r", vmin=0, linewidths=0)
    ends = -0.02 * last, 1.02 * last
    axes.set(xlim=ends, ylim=ends[::-1], xlabel="predicted class, by number", ylabel="true class", aspect=1)
    figure.colorbar(dots, label="% of the true class's images", shrink=0.8)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=160)
    return _embedded(picture.getvalue(), "png")


def _worst_classes(found: Evaluation) -> list[dict[str, Any]]:
    taken_for = {
        label: f"{class_name(guess, found.classes)} ({found.mistakes.pairs[label, guess]:,})"
        for label, guess in reversed(found.mistakes.commonest())
    }
    scored = zip(found.totals.samples.nonzero()[0].tolist(), found.facts["per_class"], strict=True)
    worst = sorted(scored, key=lambda pair: pair[1]["f1"])[:WORST_CLASSES]
    return [each | {"class": found.classes[label], "taken_for": taken_for.get(label, "")} for label, each in worst]


def _pictured(mistake: Mistake, found: Evaluation) -> dict[str, Any]:
    picture = io.BytesIO()
    with suppress(UnreadableImage):  # it has changed since it was scored
        pixels = Picture(found.source.load(mistake.row)[0]).exact()
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        image.save(picture, "JPEG", quality=90, subsampling=0)
    return {
        "picture": _embedded(picture.getvalue(), "jpeg"),
        "path": _path_in_data(found, mistake.row),
        "label": found.classes[mistake.label],
        "guess": class_name(mistake.guess, found.classes),
        "probability": mistake.probability,
    }


def _path_in_data(found: Evaluation, row: int) -> str:
    """From the data set's root. Where its splits lie apart and it has none, from the image's folder."""
    path = Path(found.source.name(row))
    containers = found.source.facts["containers"] if isinstance(found.source, Index) else []
    root = Path(os.path.commonpath(containers or ["/"]))
    parts = path.parts[len(root.parts) :] if root.name == found.facts["dataset"] else path.parts[-2:]
    return anonymous_name("/".join(parts[-MAX_PATH_PARTS:]))


def _ending(summary: dict[str, Any]) -> str:
    """The message of a run that stopped or failed is for its user, and names paths and hosts."""
    if summary.get("status") == Status.FINISHED:
        name = str(summary.get("dataset"))
        return anonymous_text(str(summary.get("message")).replace(name, anonymous_name(name)), [])
    if not summary.get("status"):
        return ""
    return f"It {summary['status']} at step {summary.get('step') or 0}, with the reason {summary.get('stop_reason')}."


def _about(run: RunFolder) -> dict[str, Any]:
    lines = history.read_metrics(run)
    summary = read_json(run.summary)
    defaults = Config().as_dict()
    settings = read_settings(run)
    written = {
        name: anonymous_value(as_written(value)) for name, value in settings.items() if name not in ABOUT_THE_SITE
    }
    drawn = [curves.draw_curves({"": lines}, "svg", FLAG, columns) for columns in (2, 1)] if lines else []
    numbers = history.numbers(summary)
    return {
        "curves": [_embedded(picture, "svg+xml") for picture in drawn],
        "chosen": {name: value for name, value in written.items() if value != defaults[name]},
        "others": {name: value for name, value in written.items() if value == defaults[name]},
        "shares": _shares_of_time(lines),
        "duration": format_duration(numbers["elapsed_seconds"]) if "elapsed_seconds" in numbers else None,
        "numbers": numbers,
        "message": _ending(summary),
    }


def _shares_of_time(lines: list[history.Line]) -> dict[str, float]:
    """Each validation logs those of the steps since the last."""
    timed = [line for line in map(history.numbers, lines) if all(f"share_{phase}" in line for phase in PHASES)]
    steps = np.diff([0, *(line["step"] for line in timed)])
    if not steps.sum():
        return {}
    shares = np.average([[line[f"share_{phase}"] for phase in PHASES] for line in timed], axis=0, weights=steps)
    return {WORDS[phase]: share for phase, share in zip(PHASES, shares.tolist(), strict=True)}


def _embedded(picture: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"
