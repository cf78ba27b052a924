"""One class for each image, or a probability for each class."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from hvdtrain.data.loading.loader import LABEL, Batch
from hvdtrain.data.sources import Dataset
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.accumulator import SAMPLES, MetricAccumulator, Sums
from hvdtrain.runtime.job import Job
from hvdtrain.tasks.classification import losses
from hvdtrain.tasks.classification.chance import CORRECT, LUCKY, ChanceWatch
from hvdtrain.tasks.classification.metrics import ClassTotals
from hvdtrain.tasks.loss import Terms
from hvdtrain.tasks.mixing import MixedBatch
from hvdtrain.tasks.outputs import Outputs
from hvdtrain.tasks.task import SURE_LOGIT, Sampled, Task, WeightedLabels


class Classification(Task):
    shipped_losses = losses.SHIPPED
    totals = ClassTotals
    statistics = (CORRECT,)

    @classmethod
    def counts_for_loss(cls, dataset: Dataset) -> dict[str, list[int]]:
        if not len(dataset.train_labels):  # noise has no labels
            return {"class_counts": [1] * len(dataset.classes)}
        labels = dataset.train_labels[np.asarray(dataset.train_rows)]
        return {"class_counts": np.bincount(labels, minlength=len(dataset.classes)).tolist()}

    @classmethod
    def perfect_logits(cls, outputs: Outputs) -> np.ndarray:
        return SURE_LOGIT * (outputs.labels[:, None] == np.arange(outputs.logits.shape[1])).astype(np.float32)

    def labels(self, records: torch.Tensor) -> torch.Tensor:
        return super().labels(records) if self.dataset.num_targets else records[:, LABEL].long()

    def monitor(self, job: Job, schedule: Schedule, metrics: MetricAccumulator) -> ChanceWatch:
        return ChanceWatch(job, schedule, metrics, len(self.card.classes))

    def training_metrics(self, sums: Sums) -> dict[str, float]:
        return {"train_top1": 100 * sums[CORRECT] / sums[SAMPLES]}

    def prepare(self, batch: Batch, number: int, seed: list[int]) -> MixedBatch:
        labels = batch.labels
        earlier = self._last_labels.get(number, labels)
        self._last_labels[number] = labels
        unrelated = earlier if len(earlier) == len(batch) else labels
        return replace(super().prepare(batch, number, seed), other_labels=unrelated)

    @cached_property
    def _last_labels(self) -> dict[int, torch.Tensor]:
        """By the number of the micro-batch."""
        return {}

    def _weighted_labels(self, logits: torch.Tensor, sampled: Sampled) -> list[WeightedLabels]:
        """Soft labels and mixed ones are probabilities."""
        takes_class_numbers = getattr(self.loss.function, "takes_class_numbers", False)
        if not self.dataset.num_targets and (sampled.weight is None or takes_class_numbers):
            return super()._weighted_labels(logits, sampled)
        probabilities = self._probabilities(sampled.own, logits)
        if sampled.weight is not None:
            probabilities = self._probabilities(sampled.partners, logits).lerp(probabilities, sampled.weight)
        return [(1, probabilities, sampled.own)]

    def _probabilities(self, records: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        labels = self.labels(records)
        return losses.padded(labels, logits) if self.dataset.num_targets else losses.one_hot(labels, logits)

    def _statistics(self, logits: torch.Tensor, sampled: Sampled, prepared: MixedBatch, rows: slice) -> Terms:
        predictions = logits.argmax(1)
        main = sampled.partners if sampled.weight is not None and sampled.weight < 0.5 else sampled.own
        unrelated = prepared.batch.labels if prepared.other_labels is None else prepared.other_labels
        return {CORRECT: predictions == main[:, LABEL], LUCKY: predictions == unrelated[rows].to(self.device)}
