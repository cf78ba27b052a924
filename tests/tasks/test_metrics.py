"""The metrics of each task against scikit-learn's, and the coverage of the confidence intervals."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

from benchmarks import coverage as simulation
from hvdtrain.evaluation import intervals
from hvdtrain.evaluation.scored import Scored
from hvdtrain.tasks.choosing import TASKS
from hvdtrain.tasks.names import MAIN_METRIC
from hvdtrain.tasks.outputs import Head, Outputs, take

IMAGES = 300


def totals_of(head, labels, targets, logits, order=None):
    outputs = Outputs.of(labels, targets, logits)
    totals = TASKS[head.task].totals(head, ranks_images=True)
    for rows in np.array_split(np.arange(len(labels)) if order is None else order, 4):
        totals.add(totals.judge(take(outputs, rows)))
    totals.finish()
    return totals


def of_known(score, targets, values):
    return [score(true[~np.isnan(true)], own[~np.isnan(true)]) for true, own in zip(targets.T, values.T, strict=True)]


@pytest.mark.parametrize("labels", [1, 5, 40])
def test_multilabel_metrics_with_ties_and_missing_labels(labels):
    random = np.random.RandomState(labels)
    targets = (random.rand(IMAGES, labels) < random.uniform(0.1, 0.6, labels)).astype(float)
    logits = (random.randn(IMAGES, labels) + targets).round(1).astype(np.float32)
    targets[random.rand(IMAGES, labels) < 0.2] = np.nan
    head = Head("multilabel", [""] * labels)
    totals = totals_of(head, np.zeros(IMAGES, int), targets, logits)
    expected = {
        "ap": of_known(metrics.average_precision_score, targets, logits),
        "auroc": of_known(metrics.roc_auc_score, targets, logits),
        "f1": of_known(metrics.f1_score, targets, logits > 0),
        "precision": of_known(metrics.precision_score, targets, logits > 0),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(totals.per_class()[name], 100 * np.array(values))
    known = ~np.isnan(targets)
    assert totals.metrics() == pytest.approx(
        {
            "val_map": 100 * np.mean(expected["ap"]),
            "val_auroc": 100 * np.mean(expected["auroc"]),
            "val_macro_f1": 100 * np.mean(expected["f1"]),
            "val_micro_f1": 100 * metrics.f1_score(targets[known], logits[known] > 0),
            "val_loss": metrics.log_loss(targets[known], expit(logits[known].astype(float))),
        }
    )
    shuffled = totals_of(head, np.zeros(IMAGES, int), targets, logits, random.permutation(IMAGES))
    assert shuffled.metrics() == totals.metrics()


def test_a_label_without_positives_is_in_no_mean_and_an_image_without_an_answer_is_wrong():
    targets = np.array([[1, 0], [0, 0], [1, 0], [0, 0]], float)
    outputs = Outputs.of(np.zeros(4, int), targets, np.float32([[2, -1], [-2, -1], [np.nan, -1], [-1, -1]]))
    outputs.errors[2] = "not finite"
    totals = TASKS["multilabel"].totals(Head("multilabel", ["a", "b"]), ranks_images=True)
    totals.add(outputs)
    totals.finish()
    assert (totals.metrics()["val_map"], totals.metrics()["val_auroc"], totals.non_finite) == (75, 50, 1)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_regression_metrics_in_any_unit(unit):
    random = np.random.RandomState(0)
    targets = (1000 + random.randn(IMAGES, 3) * [1, 10, 100]) * unit
    predictions = targets + random.randn(IMAGES, 3) * unit
    head = Head("regression", list("abc"), targets.mean(0) + unit, targets.std(0) * 1.2)
    targets[::9, 1] = np.nan
    totals = totals_of(head, np.zeros(IMAGES, int), targets, predictions)
    scores = {"mae": metrics.mean_absolute_error, "rmse": metrics.root_mean_squared_error, "r2": metrics.r2_score}
    for name, score in scores.items():
        expected = of_known(score, targets, predictions)
        np.testing.assert_allclose(totals.per_class()[name], expected, rtol=1e-6)
        np.testing.assert_allclose(totals.metrics()[f"val_{name}"], np.mean(expected), rtol=1e-6)


@pytest.mark.parametrize(("classes", "sharpness"), [(2, 1), (7, 1), (7, 6)])
def test_the_auroc_of_classes_is_that_of_one_against_the_rest(classes, sharpness):
    random = np.random.RandomState(classes)
    labels = random.randint(classes, size=IMAGES)
    logits = sharpness * np.float32(random.randn(IMAGES, classes) + np.eye(classes)[labels])
    totals = totals_of(Head("classification", [""] * classes), labels, np.empty((IMAGES, 0)), logits)
    probabilities = softmax(logits.astype(float), 1)
    expected = metrics.roc_auc_score(labels, probabilities[:, 1] if classes == 2 else probabilities, multi_class="ovr")
    assert totals.metrics()["val_auroc"] == pytest.approx(100 * expected, abs=1e-9)


@pytest.mark.ci
@pytest.mark.parametrize("case", simulation.CASES)
def test_a_95_percent_interval_covers_the_truth_about_that_often(case, monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 60)
    assert 0.89 <= simulation.coverage(simulation.CASES[case], trials=150) <= 0.995


@pytest.mark.ci
def test_an_interval_that_ignores_the_groups_would_not(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 60)
    monkeypatch.setattr(Scored, "units", property(lambda scored: scored.images))
    assert simulation.coverage(simulation.CASES["top-1, 30 groups of 10"], trials=100) < 0.85


def test_runs_on_other_images_get_no_paired_interval():
    case = simulation.CASES["top-1, 300 images"]
    first, second = case.draw(np.random.RandomState(0))
    other = [run._replace(images=run.images + np.uint64(1)) for run in second]
    with pytest.raises(intervals.NoInterval, match="not scored on the same images"):
        intervals.of_difference(first, other, MAIN_METRIC["classification"])
