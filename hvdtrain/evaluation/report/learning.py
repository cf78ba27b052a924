"""The learning curves, with training beside validation, and what they say about over-fitting."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.config.schema import DEFAULTS
from hvdtrain.config.tasks import TASK_DEFAULTS
from hvdtrain.evaluation.evaluate import Evaluation
from hvdtrain.evaluation.report.charts import Chart, Series, chart
from hvdtrain.evaluation.report.recorded import Recorded
from hvdtrain.evaluation.report.wording import capitalised
from hvdtrain.runs.evaluations import TEST, VALIDATION
from hvdtrain.runs.history import curve, validates_on_test
from hvdtrain.tasks.metric import VAL_LOSS
from hvdtrain.tasks.names import MAIN_METRIC

MIN_VALIDATIONS = 3
NOTABLE_RISE = 0.05  # of the lowest validation loss
AUGMENTATIONS = ("random_crop", "flip", "shift", "trivial_augment", "rand_augment", "transform", "random_erasing")


class Learning(NamedTuple):
    verdicts: list[str]  # one for each run
    charts: list[Chart]
    caveat: str


def describe(found: Evaluation, runs: list[Recorded]) -> Learning | None:
    if not any(run.lines for run in runs):
        return None
    main = MAIN_METRIC[found.facts["task"]]
    split = TEST if validates_on_test(runs[0].lines) else VALIDATION
    mark = runs[0].validation_at(found.facts["step"]).get("epoch")

    def both(name: str) -> list[Series]:
        training = [Series("training", "first", *curve(run.lines, f"train_{name}")) for run in runs]
        return training + [Series(split, "second", *curve(run.lines, f"val_{name}")) for run in runs]

    charts = [
        chart("Loss", "epoch", both("loss"), mark),
        chart(capitalised(main.label) + (", %" if main.is_percentage else ""), "epoch", both(main.short_name), mark),
        chart("Learning rate", "epoch", [Series("", "first", *curve(run.lines, "lr")) for run in runs]),
    ]
    verdicts = [(f"Fold {run.settings['fold']}: " if len(runs) > 1 else "") + _verdict(run, split) for run in runs]
    return Learning(verdicts, list(filter(None, charts)), _caveat(runs[0].settings, split))


def _verdict(run: Recorded, split: str) -> str:
    validations = run.validations
    if len(validations) < MIN_VALIDATIONS:
        return f"The run has fewer than {MIN_VALIDATIONS} validations, which is too few to judge over-fitting."
    last = validations[-1]
    lowest = min(reversed(validations), key=lambda line: line["val_loss"])
    at_end = VAL_LOSS.format(last["val_loss"])
    if lowest is last:
        return f"There is no sign of over-fitting: the {split} loss was lowest at the end, at {at_end}."
    course = (
        f"the {split} loss was lowest at epoch {lowest['epoch']:.4g}, at {VAL_LOSS.format(lowest['val_loss'])}, "
        f"and ended at {at_end}"
    )
    if last["val_loss"] <= (1 + NOTABLE_RISE) * lowest["val_loss"]:
        return f"There is no clear sign of over-fitting: {course}."
    if not _training_loss(run, last) < _training_loss(run, lowest):
        return f"This looks like unstable training, and not over-fitting: {course}, and the training loss did not fall."
    main = MAIN_METRIC[run.settings["task"]]
    ends = [main.format(line[main.name]) for line in (lowest, last) if main.name in line]
    meanwhile = f" Over the same epochs, {main.label} went from {ends[0]} to {ends[1]}." if len(ends) == 2 else ""
    return f"There are signs of over-fitting: {course}, while the training loss fell.{meanwhile}"


def _training_loss(run: Recorded, validation: dict[str, float]) -> float:
    """The mean over the epoch before that validation, since one point is noisy."""
    epochs, losses = map(np.array, curve(run.lines, "train_loss"))
    within = losses[(epochs > validation["epoch"] - 1) & (epochs <= validation["epoch"])]
    return float(within.mean()) if len(within) else np.nan


def _caveat(settings: dict[str, Any], split: str) -> str:
    text = "The training curves are measured while the weights change."
    if differences := list(_only_in_training(settings)):
        text += f" The {split} curves do not include {' or '.join(differences)}, so compare trends, and not heights."
    if settings["ema_decay"] is not None or settings["ema_half_life"] is not None:
        text += f" The {split} curves are of the EMA of the weights."
    return text


def _only_in_training(settings: dict[str, Any]) -> Iterator[str]:
    plain_loss = (DEFAULTS | TASK_DEFAULTS[settings["task"]])["loss"]
    applies = {
        "label smoothing": settings["label_smoothing"],
        "mixup": settings["mixup"],
        "CutMix": settings["cutmix"],
        "augmentation": any(settings[name] for name in AUGMENTATIONS),
        "dropout": settings["dropout"] or settings["drop_path"],
        "balanced sampling": settings["balanced_sampling"],
        "the run's own choice of loss": settings["loss"] != plain_loss or settings["loss_options"],
    }
    return (name for name, is_used in applies.items() if is_used)
