"""Any number of labels for each image. A missing label is masked in the loss and in the metrics."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from hvdtrain.components.factories import Factory
from hvdtrain.data import targets
from hvdtrain.data.sources import Dataset
from hvdtrain.models.outputs import logits_of
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.accumulator import MetricAccumulator
from hvdtrain.runtime.exact import METRIC_BITS, on_grid
from hvdtrain.runtime.job import Job
from hvdtrain.tasks.classification.losses import ClassWeights, listed_weights
from hvdtrain.tasks.final_check import FinalCheck
from hvdtrain.tasks.outputs import Head, Outputs
from hvdtrain.tasks.task import SURE_LOGIT, Task
from hvdtrain.tasks.totals import Totals, mean_where_defined, percent

CHANCE_AUROC = 55


class MaskedBinaryCrossEntropy(nn.Module):
    """The mean over the labels, or their sum. A class weight is that of the label's positive images."""

    weights: torch.Tensor | None

    def __init__(
        self,
        num_classes: int,
        class_counts: Sequence[int] = (),
        negative_counts: Sequence[int] = (),
        label_smoothing: float = 0,
        class_weights: ClassWeights = None,
        sum_classes: bool = False,
    ) -> None:
        super().__init__()
        self.smoothing = label_smoothing
        self.sum_classes = sum_classes
        weights = None
        if class_weights == "balanced":
            weights = torch.tensor(negative_counts).clamp(min=1) / torch.tensor(class_counts).clamp(min=1)
        elif class_weights is not None:
            weights = listed_weights(class_weights, num_classes)
        self.register_buffer("weights", weights)

    def forward(self, outputs: Any, labels: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
        logits = logits_of(outputs)[:, : labels.shape[1]]
        known = labels.nan_to_num()
        smoothed = known * (1 - self.smoothing) + self.smoothing / 2
        losses = nn.functional.binary_cross_entropy_with_logits(logits, smoothed, reduction="none")
        if self.weights is not None:  # by the label as it was given, or smoothing would weigh on the negatives too
            losses = losses * (1 + known * (self.weights - 1))
        losses = losses.masked_fill(labels.isnan(), 0)
        return losses.sum(1) if self.sum_classes else losses.mean(1)


class LabelTotals(Totals):
    """A label is predicted where its probability is over one half."""

    def __init__(self, head: Head, ranks_images: bool) -> None:
        super().__init__(head, ranks_images)
        self.known = np.zeros(len(head.names))
        self.positives = np.zeros_like(self.known)
        self.predicted = np.zeros_like(self.known)
        self.hits = np.zeros_like(self.known)
        self._loss = np.zeros_like(self.known)

    def add(self, judged: Outputs) -> None:
        super().add(judged)
        is_positive = judged.targets >= targets.POSITIVE
        is_negative = judged.targets < targets.POSITIVE
        is_known = is_positive | is_negative
        logits = np.where(judged.has_answer[:, None], judged.logits, np.nan)
        is_predicted = np.where(judged.has_answer[:, None], logits > 0, is_negative) & is_known
        self.known += is_known.sum(0)
        self.positives += is_positive.sum(0)
        self.predicted += is_predicted.sum(0)
        self.hits += (is_predicted & is_positive).sum(0)
        self._loss += on_grid(label_losses(judged), METRIC_BITS).sum(0)
        if self.ranking:
            self.ranking.add(logits, is_positive, is_negative)

    def per_class(self) -> dict[str, np.ndarray]:
        areas = {"ap": self.areas.average_precision, "auroc": self.areas.auroc} if self.areas else {}
        return {
            "samples": self.known.astype(int),
            "positives": self.positives.astype(int),
            **areas,
            "precision": percent(self.hits, self.predicted),
            "recall": percent(self.hits, self.positives),
            "f1": percent(2 * self.hits, self.positives + self.predicted),
        }

    def metrics(self) -> dict[str, float]:
        """Each mean is over the labels for which the metric is defined."""
        occurrences = self.positives + self.predicted
        metrics = {
            "val_loss": float(self._loss.sum() / self.known.sum()),
            "val_macro_f1": mean_where_defined(self.per_class()["f1"][occurrences > 0]),
            "val_micro_f1": float(percent(2 * self.hits.sum(), occurrences.sum())),
        }
        if self.areas:
            metrics["val_map"] = mean_where_defined(self.areas.average_precision)
            metrics["val_auroc"] = mean_where_defined(self.areas.auroc)
        return metrics


def label_losses(outputs: Outputs) -> np.ndarray:
    """Plain binary cross-entropy, and 0 for a missing label."""
    logits = outputs.logits.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return np.where(np.isnan(outputs.targets), 0, np.logaddexp(0, logits) - logits * outputs.targets)


class MultiLabel(Task):
    shipped_losses: ClassVar[Mapping[str, Factory]] = {"bce": MaskedBinaryCrossEntropy}
    totals = LabelTotals

    @classmethod
    def counts_for_loss(cls, dataset: Dataset) -> dict[str, list[int]]:
        rows = np.asarray(dataset.train_rows)
        positives = targets.count_positives(dataset.source.targets, rows)
        negatives = targets.count_known(dataset.source.targets, rows) - positives
        return {"class_counts": positives.tolist(), "negative_counts": negatives.tolist()}

    @classmethod
    def perfect_logits(cls, outputs: Outputs) -> np.ndarray:
        return np.where(outputs.targets >= targets.POSITIVE, SURE_LOGIT, -SURE_LOGIT).astype(np.float32)

    def monitor(self, job: Job, schedule: Schedule, metrics: MetricAccumulator) -> FinalCheck:
        return FinalCheck(job, schedule, _evidence_of_chance)


def _evidence_of_chance(metrics: Mapping[str, float]) -> str:
    auroc = metrics["val_auroc"]
    return f"AUROC is {auroc:.2f}%, and guessing gives 50%" if auroc < CHANCE_AUROC else ""
