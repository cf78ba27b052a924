"""From answers to figures, in percent. All rest on sums that grow with the classes, and not with their square."""

import math
from statistics import NormalDist

import numpy as np
import torch

from hvdtrain.data.loading.reader import LEFT_OUT
from hvdtrain.evaluation.scoring import NO_ANSWER, Answers
from hvdtrain.runtime.ranks.world import World

CALIBRATION_BINS = 15
NAMES = ("val_loss", "val_top1", "val_top5", "val_balanced_accuracy", "val_macro_f1", "val_calibration_error")


class Totals:
    def __init__(self, classes: int) -> None:
        self._all = np.zeros(3 * classes + CALIBRATION_BINS + 3)  # so that the ranks need one sum
        by_class, self._overconfidence, self._others = np.split(self._all, [3 * classes, -3])
        self.samples, self.guessed, self.correct = by_class.reshape(3, classes)

    def add(self, answers: Answers) -> None:
        readable = answers.labels != LEFT_OUT
        answered = answers.guesses[:, 0] != NO_ANSWER
        guesses = answers.guesses[answered, 0]
        confidence = answers.probabilities[answered, 0]
        is_right = guesses == answers.labels[answered]
        np.add.at(self.samples, answers.labels[readable], 1)
        np.add.at(self.guessed, guesses[guesses < len(self.guessed)], 1)  # a head may have outputs to spare
        np.add.at(self.correct, guesses[is_right], 1)
        bins = np.ceil(confidence * CALIBRATION_BINS).astype(int).clip(1, CALIBRATION_BINS) - 1
        np.add.at(self._overconfidence, bins, confidence - is_right)
        self._others += answers.losses[readable].sum(), answers.in_top5.sum(), (readable & ~answered).sum()

    def add_other_ranks(self, world: World) -> None:
        self._all[:] = world.sum(torch.from_numpy(self._all), "validation").numpy()

    @property
    def count(self) -> int:
        return int(self.samples.sum())

    @property
    def non_finite(self) -> int:
        return int(self._others[2])

    @property
    def precision(self) -> np.ndarray:
        return _percent(self.correct, self.guessed)

    @property
    def recall(self) -> np.ndarray:
        return _percent(self.correct, self.samples)

    @property
    def f1(self) -> np.ndarray:
        return _percent(2 * self.correct, self.samples + self.guessed)

    def figures(self) -> dict[str, float]:
        """As in scikit-learn, recall is averaged over the classes with images, and F1 also over those only guessed."""
        loss, in_top5, _ = self._others
        figures = {
            "val_loss": loss / self.count,
            "val_top1": 100 * self.correct.sum() / self.count,
            "val_top5": 100 * in_top5 / self.count,
            "val_balanced_accuracy": self.recall[self.samples > 0].mean(),
            "val_macro_f1": self.f1[self.samples + self.guessed > 0].mean(),
            "val_calibration_error": 100 * np.abs(self._overconfidence).sum() / self.count,
        }
        return {name: float(value) for name, value in figures.items()}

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
