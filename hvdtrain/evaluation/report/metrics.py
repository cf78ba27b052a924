"""How good the model is, what each metric means, and how sure the result is."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hvdtrain.config.tasks import CLASSIFICATION, MULTILABEL, REGRESSION
from hvdtrain.evaluation import results
from hvdtrain.evaluation.as_reported import OTHER_IMAGES
from hvdtrain.evaluation.evaluate import Evaluation
from hvdtrain.evaluation.report.recorded import Recorded
from hvdtrain.evaluation.report.wording import capitalised, counted, is_pooled
from hvdtrain.runs import history
from hvdtrain.runs.evaluations import TEST
from hvdtrain.tasks.classification.metrics import ClassTotals
from hvdtrain.tasks.metric import LATEST, Metric
from hvdtrain.tasks.names import MAIN_METRIC

MEANINGS = {
    CLASSIFICATION: {
        "val_top1": "The fraction of images whose most likely class is their label.",
        "val_top5": "The fraction of images whose label is among the five most likely classes.",
        "val_loss": "Cross-entropy, without smoothing or class weights. Confident mistakes raise it most.",
        "val_balanced_accuracy": "The mean recall of the classes that have images, so a rare class counts as much "
        "as a common one.",
        "val_macro_f1": "The mean F1 of the classes that have images or were predicted.",
        "val_calibration_error": "The mean gap between the model's confidence and its accuracy at that confidence.",
        "val_auroc": "How often an image of a class is ranked above an image of another, averaged over the classes. "
        "Guessing gives 50%.",
    },
    MULTILABEL: {
        "val_map": "The mean over the labels of average precision (AP), which is 100% when all images with the label "
        "are ranked above all without it.",
        "val_auroc": "How often an image with a label is ranked above one without it, averaged over the labels. "
        "Guessing gives 50%.",
        "val_loss": "Binary cross-entropy over all known labels. Confident mistakes raise it most.",
        "val_macro_f1": "The mean F1 of the labels that occur or were predicted, so a rare label counts as much as "
        "a common one.",
        "val_micro_f1": "The F1 of all decisions together, so common labels count most.",
    },
    REGRESSION: {
        "val_mae": "The mean absolute error, in the target's own unit.",
        "val_rmse": "The root of the mean squared error, in the same unit. Large errors raise it most.",
        "val_r2": "The fraction of the target's variance that the model explains: 1 is perfect, and always "
        "predicting the mean gives 0.",
        "val_loss": "The mean squared error, after each target is divided by its standard deviation in training.",
    },
}
OWN_MEANING = "A metric from your own code."
SAME_LOSS = 1e-3  # another device or batch size changes the last digits


class Result(NamedTuple):
    label: str
    value: str
    meaning: str
    is_lower_better: bool


class Metrics(NamedTuple):
    results: list[Result]  # the main one first
    interval: str
    caveats: list[str]


def describe(found: Evaluation, runs: list[Recorded]) -> Metrics:
    facts = found.facts
    shown = results.shown_metrics(facts, found.totals)
    caveats = [_choice_of_weights(found, runs), _meaning_of_interval(found), _about_task(found)]
    return Metrics(
        [_result(metric, found) for metric in shown], results.describe_interval(facts), list(filter(None, caveats))
    )


def _result(metric: Metric, found: Evaluation) -> Result:
    value = found.facts[metric.name]
    meaning = MEANINGS[found.facts["task"]].get(metric.name, OWN_MEANING)
    if isinstance(found.totals, ClassTotals):
        meaning += _context(metric, found.totals)
    text = "undefined" if math.isnan(value) else metric.format(value)
    return Result(capitalised(metric.label), text, meaning, metric.is_lower_better)


def _context(metric: Metric, totals: ClassTotals) -> str:
    has_images = totals.samples > 0
    if metric.name == "val_top1":
        return f" Always answering the commonest class would give {totals.samples.max() / totals.count:.2%}."
    only_predicted = np.count_nonzero(totals.guessed[~has_images])
    if metric.name == "val_macro_f1" and only_predicted:
        over_present = metric.format(totals.per_class()["f1"][has_images].mean())
        return (
            f" It includes a zero for {counted(int(only_predicted), 'predicted class', 'predicted classes')} with no "
            f"images. Over the {has_images.sum():,} with images, it is {over_present}."
        )
    return ""


def _choice_of_weights(found: Evaluation, runs: list[Recorded]) -> str:
    split = found.facts["val_split"]
    if not runs:
        return f"It is not known here whether these {split} images were used to train or choose the weights."
    run = runs[0]
    if not (is_pooled(found) or _validated_on_these(found, run)):
        return (
            "The run validated on another set of images. "
            f"Unless the two overlap, these {split} images were not used to choose the weights."
        )
    if _are_best_weights(found, run):
        return (
            f"These {split} images also chose the weights, as the best of "
            f"{counted(len(run.validations), 'validation')}, so the result is optimistic. "
            "Score a separate test split for a result to publish."
        )
    if run.settings["patience"]:
        return f"These {split} images also decided when to stop early, so the result is optimistic."
    return (
        f"These {'out-of-fold' if is_pooled(found) else split} images were not used to choose the weights, though "
        "they were scored during training. If you chose settings by those results, this one is optimistic."
    )


def _validated_on_these(found: Evaluation, run: Recorded) -> bool:
    facts = found.facts
    if any(OTHER_IMAGES in note for note in facts["notes"]):
        return False
    if facts["val_split"] != TEST or history.validates_on_test(run.lines):
        return True
    # Images that are now called a test split may be those that the run had for validation.
    logged = run.validation_at(facts["step"]).get("val_loss", math.nan)
    return math.isclose(logged, facts["val_loss"], rel_tol=SAME_LOSS)


def _are_best_weights(found: Evaluation, run: Recorded) -> bool:
    """The last weights were not chosen, even where they happen to be the best."""
    if is_pooled(found) or history.best_by(run.folder) == LATEST:
        return False
    is_best_file = Path(found.facts["model"]).name == run.folder.best_weights.name
    return is_best_file or found.facts["step"] == run.summary.get("best_step") != run.summary.get("step")


def _meaning_of_interval(found: Evaluation) -> str:
    if MAIN_METRIC[found.facts["task"]].name_of_interval not in found.facts:
        return ""
    return (
        "The confidence interval shows how much the result depends on which images happened to be scored. "
        "It does not cover another seed, or images from another source."
    )


def _about_task(found: Evaluation) -> str:
    head = found.totals.head
    if head.task == MULTILABEL:
        return "For F1, a label counts as predicted when its probability is over 50%. Missing labels are left out."
    if head.task == REGRESSION and len(head.names) > 1:
        return "Each metric is the plain mean over the targets. If their units differ, read the table of targets."
    if head.task == CLASSIFICATION and found.scored and found.scored.outputs.targets.shape[1]:
        return "The labels are soft. The loss uses their probabilities, and all else uses each image's largest one."
    return ""
