"""From answers to metrics, in percent. All rest on sums that grow with the classes, and not with their square."""

import math
from statistics import NormalDist

import numpy as np
import torch

from hvdtrain.data.loading.reader import LEFT_OUT
from hvdtrain.runtime.exact import METRIC_BITS, on_grid
from hvdtrain.runtime.ranks.world import World
from hvdtrain.tasks.classification.answers import NO_ANSWER, Answers

CALIBRATION_BINS = 15


class Totals:
    """Sums over images. Each attribute is an array, and all are summed over the ranks, to the same bits on any."""

    def __init__(self, classes: int) -> None:
        self.samples = np.zeros(classes)  # by label
        self.guessed = np.zeros(classes)
        self.correct = np.zeros(classes)
        self._overconfidence = np.zeros(CALIBRATION_BINS)
        self._loss = np.zeros(())
        self._in_top5 = np.zeros(())
        self._non_finite = np.zeros(())
        self._unreadable = np.zeros(())

    def add(self, answers: Answers) -> None:
        is_readable = answers.labels != LEFT_OUT
        has_answer = answers.guesses[:, 0] != NO_ANSWER
        guesses = answers.guesses[has_answer, 0]
        confidence = on_grid(answers.probabilities[has_answer, 0], METRIC_BITS)
        is_right = guesses == answers.labels[has_answer]
        np.add.at(self.samples, answers.labels[is_readable], 1)
        np.add.at(self.guessed, guesses[guesses < len(self.guessed)], 1)  # a head may have outputs to spare
        np.add.at(self.correct, guesses[is_right], 1)
        bins = np.ceil(confidence * CALIBRATION_BINS).astype(int).clip(1, CALIBRATION_BINS) - 1
        np.add.at(self._overconfidence, bins, confidence - is_right)
        self._loss += on_grid(answers.losses[is_readable], METRIC_BITS).sum()
        self._in_top5 += (answers.label_ranks < 5).sum()
        self._non_finite += (is_readable & ~has_answer).sum()
        self._unreadable += (~is_readable).sum()

    def add_other_ranks(self, world: World) -> None:
        arrays = list(vars(self).values())
        summed = world.sum(torch.from_numpy(np.concatenate(arrays, axis=None)), "validation")
        for array, total in zip(arrays, summed.split([array.size for array in arrays]), strict=True):
            array[...] = total.numpy().reshape(array.shape)

    @property
    def count(self) -> int:
        return int(self.samples.sum())

    @property
    def non_finite(self) -> int:
        return int(self._non_finite)

    @property
    def unreadable(self) -> int:
        return int(self._unreadable)

    @property
    def precision(self) -> np.ndarray:
        return _percent(self.correct, self.guessed)

    @property
    def recall(self) -> np.ndarray:
        return _percent(self.correct, self.samples)

    @property
    def f1(self) -> np.ndarray:
        return _percent(2 * self.correct, self.samples + self.guessed)

    def metrics(self) -> dict[str, float]:
        """As in scikit-learn, recall is averaged over the classes with images, and F1 also over those only guessed."""
        metrics = {
            "val_loss": self._loss / self.count,
            "val_top1": 100 * self.correct.sum() / self.count,
            "val_top5": 100 * self._in_top5 / self.count,
            "val_balanced_accuracy": self.recall[self.samples > 0].mean(),
            "val_macro_f1": self.f1[self.samples + self.guessed > 0].mean(),
            "val_calibration_error": 100 * np.abs(self._overconfidence).sum() / self.count,
        }
        return {name: float(value) for name, value in metrics.items()}

    def top1_interval(self) -> list[float]:
        """Wilson's, at 95%. It is about the choice of images, and says nothing of other seeds."""
        z = NormalDist().inv_cdf(0.975)
        count = self.count
        correct = float(self.correct.sum())
        centre = correct + z**2 / 2
        reach = z * math.sqrt(correct * (count - correct) / count + z**2 / 4)
        return [min(100.0, max(0.0, 100 * end / (count + z**2))) for end in (centre - reach, centre + reach)]


def _percent(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Zero where there is no whole."""
    return 100 * part / np.maximum(whole, 1)
