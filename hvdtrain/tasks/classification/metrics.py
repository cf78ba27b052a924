"""From answers to metrics, in percent. The sums grow with the classes, and not with their square."""

import math
from statistics import NormalDist

import numpy as np

from hvdtrain.runtime.exact import METRIC_BITS, on_grid
from hvdtrain.tasks.classification.answers import Answers
from hvdtrain.tasks.outputs import Head, Outputs
from hvdtrain.tasks.totals import Totals, mean_where_defined, percent

CALIBRATION_BINS = 15


class ClassTotals(Totals):
    def __init__(self, head: Head, ranks_images: bool) -> None:
        super().__init__(head, ranks_images)
        self.samples = np.zeros(len(head.names))  # by label
        self.guessed = np.zeros_like(self.samples)
        self.correct = np.zeros_like(self.samples)
        self._overconfidence = np.zeros(CALIBRATION_BINS)
        self._loss = np.zeros(())
        self._in_top5 = np.zeros(())

    def judge(self, outputs: Outputs) -> Answers:
        return Answers.of(outputs, with_log_odds=bool(self.ranking))

    def add(self, judged: Answers) -> None:
        super().add(judged)
        classes = len(self.samples)
        has_answer = judged.has_answer
        guesses = judged.guesses[has_answer]
        confidence = on_grid(judged.confidences[has_answer], METRIC_BITS)
        is_right = guesses == judged.labels[has_answer]
        np.add.at(self.samples, judged.labels, 1)
        np.add.at(self.guessed, guesses[guesses < classes], 1)  # a head may have more outputs than classes
        np.add.at(self.correct, guesses[is_right], 1)
        bins = np.ceil(confidence * CALIBRATION_BINS).astype(int).clip(1, CALIBRATION_BINS) - 1
        np.add.at(self._overconfidence, bins, confidence - is_right)
        self._loss += on_grid(judged.losses, METRIC_BITS).sum()
        self._in_top5 += (judged.label_ranks < 5).sum()
        if self.ranking:
            is_label = judged.labels[:, None] == np.arange(classes)
            self.ranking.add(judged.log_odds[:, :classes], is_label, ~is_label)

    def per_class(self) -> dict[str, np.ndarray]:
        recall = percent(self.correct, self.samples)
        columns = {
            "samples": self.samples.astype(int),
            "top1": recall,
            "precision": percent(self.correct, self.guessed),
            "recall": recall,
            "f1": percent(2 * self.correct, self.samples + self.guessed),
        }
        return columns | ({"auroc": self.areas.auroc} if self.areas else {})

    def metrics(self) -> dict[str, float]:
        """As in scikit-learn, recall is averaged over the classes with images, and F1 also over those only guessed."""
        of_classes = self.per_class()
        metrics = {
            "val_loss": self._loss / self.count,
            "val_top1": 100 * self.correct.sum() / self.count,
            "val_top5": 100 * self._in_top5 / self.count,
            "val_balanced_accuracy": of_classes["recall"][self.samples > 0].mean(),
            "val_macro_f1": of_classes["f1"][self.samples + self.guessed > 0].mean(),
            "val_calibration_error": 100 * np.abs(self._overconfidence).sum() / self.count,
        }
        if self.areas and np.count_nonzero(self.samples) > 1:
            metrics["val_auroc"] = mean_where_defined(self.areas.auroc)
        return {name: float(value) for name, value in metrics.items()}

    def plain_interval(self) -> list[float]:
        """The 95% Wilson interval of top-1. It is about the choice of images, and says nothing of other seeds."""
        z = NormalDist().inv_cdf(0.975)
        count = self.count
        correct = float(self.correct.sum())
        centre = correct + z**2 / 2
        reach = z * math.sqrt(correct * (count - correct) / count + z**2 / 4)
        return [min(100.0, max(0.0, 100 * end / (count + z**2))) for end in (centre - reach, centre + reach)]
