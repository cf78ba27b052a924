"""The metrics against scikit-learn and SciPy, and test-time augmentation against NumPy."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
from PIL import Image
from sklearn import calibration, metrics

from hvdtrain import load_config, train
from hvdtrain.tasks.classification.answers import NO_ANSWER, Answers
from hvdtrain.tasks.classification.metrics import ClassTotals
from hvdtrain.tasks.outputs import Head
from hvdtrain.tasks.tta import WithTta
from tests.support import models, samples
from tests.support.jobs import summary, weights
from tests.support.using import evaluation, predict


def totals_of(classes, labels, guesses, confidence, rounds=3):
    totals = ClassTotals(Head("classification", [""] * classes), ranks_images=False)
    for rows in np.array_split(np.arange(len(labels)), rounds):
        zeros = np.zeros(len(rows))
        totals.add(Answers(labels[rows], zeros, zeros, guesses[rows], confidence[rows], zeros))
    return totals


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("classes", [2, 12, 21_000])
def test_metrics_are_scikit_learn_s_on_a_long_tail(classes):
    random = np.random.RandomState(classes)
    labels, confidence = random.zipf(1.6, 900) % max(2, classes - 2), random.uniform(0.05, 1, 900)
    guesses = np.where(random.rand(900) < confidence**0.5 - 0.2, labels, random.randint(classes, size=900))
    totals, is_right = totals_of(classes, labels, guesses, confidence), guesses == labels
    expected = metrics.precision_recall_fscore_support(labels, guesses, labels=range(classes), zero_division=0)
    np.testing.assert_allclose(
        [totals.per_class()[name] for name in ("precision", "recall", "f1")], 100 * np.array(expected[:3])
    )
    accuracy, mean_confidence = calibration.calibration_curve(is_right, confidence, n_bins=15)
    counts = np.histogram(confidence, 15, (0, 1))[0]
    fractions = {
        "val_top1": metrics.accuracy_score(labels, guesses),
        "val_balanced_accuracy": metrics.balanced_accuracy_score(labels, guesses),
        "val_macro_f1": metrics.f1_score(labels, guesses, average="macro"),
        "val_calibration_error": np.average(abs(accuracy - mean_confidence), weights=counts[counts > 0]),
    }
    assert {name: totals.metrics()[name] / 100 for name in fractions} == pytest.approx(fractions)
    interval = scipy.stats.binomtest(is_right.sum(), 900).proportion_ci(method="wilson")
    assert totals.plain_interval() == pytest.approx([100 * interval.low, 100 * interval.high])


def test_an_image_without_an_answer_is_wrong():
    labels, guesses = np.array([0, 0, 1, 1]), np.array([0, NO_ANSWER, 1, 2])
    totals = totals_of(2, labels, guesses, np.array([1, np.nan, 1, 0.5]))
    assert (totals.count, totals.non_finite, totals.per_class()["precision"].tolist()) == (4, 1, [100, 100])
    assert (totals.metrics()["val_balanced_accuracy"], totals.metrics()["val_calibration_error"]) == (50, 12.5)


def averaged(model, images, views):
    padded = np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)], "reflect")
    crops = {"one": [images], "mirror": [images, images[..., ::-1]]}
    shifted = [images, images, padded[..., :-2, :-2], padded[..., 2:, 2:]]
    crops["mirror_shift"] = shifted + [each[..., ::-1] for each in shifted]
    return np.mean([model(torch.from_numpy(each.copy())).detach().numpy() for each in crops[views]], axis=0)


@pytest.mark.parametrize("views", ["one", "mirror", "mirror_shift"])
def test_views_average_the_logits(views):
    model, images = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(60, 4)), torch.rand(2, 3, 4, 5)
    np.testing.assert_allclose(
        WithTta(model, views)(images).detach(), averaged(model, images.numpy(), views), atol=1e-6
    )


def test_training_evaluate_and_predict_take_the_same_views(digits):
    small = {"model": "tests.support.models:tiny", "global_batch_size": 64, "batch_size": 64, "mean": 0, "std": 1}
    train(load_config("mnist.yaml", data_dir=digits, test_views="mirror_shift", max_steps=9, run_dir="run", **small))
    model, (images, labels) = models.tiny(10).eval(), samples.digit_arrays(101, seed=101)
    model.load_state_dict(weights())

    def probabilities(views):
        return scipy.special.softmax(averaged(model, images[:, None].astype(np.float32) / 255, views), axis=1)

    def loss(*flags):
        return evaluation("run", *flags).facts["val_loss"]

    six, one = (metrics.log_loss(labels, probabilities(views)) for views in ("mirror_shift", "one"))
    assert six != pytest.approx(one, rel=1e-4)
    assert [summary()["val_loss"], loss(), loss("--test-views", "one")] == pytest.approx([six, six, one], rel=1e-5)
    Image.fromarray(images[0]).save("digit.png")
    (predicted,) = predict("run", ["digit.png"], load_config(), 1)
    assert predicted["predictions"][0]["probability"] == pytest.approx(probabilities("mirror_shift")[0].max(), rel=1e-5)
