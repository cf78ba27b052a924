"""From a batch to each sample's loss, for one class an image."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import nn

from hvdtrain.config import Config
from hvdtrain.data.loading.loader import Batch
from hvdtrain.data.loading.transfer import ImageFormat, in_memory_format
from hvdtrain.data.sources import Dataset
from hvdtrain.models.card import Card
from hvdtrain.models.outputs import in_fp32, logits_of
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.accumulator import LOSS, SAMPLES, TERM, MetricAccumulator, Sums
from hvdtrain.runtime.devices import autocast, resolve_precision
from hvdtrain.runtime.job import Job
from hvdtrain.tasks.classification import loss_checks
from hvdtrain.tasks.classification.chance import CORRECT, LUCKY, ChanceWatch
from hvdtrain.tasks.classification.evaluator import ClassEvaluator
from hvdtrain.tasks.classification.losses import one_hot
from hvdtrain.tasks.classification.mixing import MixedBatch, draw_mix
from hvdtrain.tasks.loss import WHOLE, Loss


class Classification:
    statistics: tuple[str, ...] = (CORRECT,)

    def __init__(self, config: Config, card: Card, device: torch.device, loss: Loss) -> None:
        self.config = config
        self.card = card
        self.device = device
        self.loss = loss
        self.precision = resolve_precision(config.precision, device)
        self._takes_class_numbers = getattr(loss.function, "takes_class_numbers", False)
        self._last_labels: dict[int, torch.Tensor] = {}  # by the number of the micro-batch

    def prepare(self, batch: Batch, number: int, seed: list[int]) -> MixedBatch:
        height, width = batch.images.shape[1:3]
        mix = draw_mix(self.config.mixup, self.config.cutmix, height, width, seed)
        earlier = self._last_labels.get(number, batch.labels)
        self._last_labels[number] = batch.labels
        return MixedBatch(batch, mix, earlier if len(earlier) == len(batch) else batch.labels)

    def forward(self, model: Callable[..., Any], prepared: MixedBatch, rows: slice) -> dict[str, torch.Tensor]:
        images = in_memory_format(prepared.inputs(rows, self.card, self.device), self.config.channels_last)
        labels, partners = prepared.labels(rows, self.device)
        mix = prepared.mix
        loss = self.loss
        with autocast(self.precision, self.device):
            outputs = in_fp32(model(images))
            logits = logits_of(outputs)
            if mix is None:
                terms = loss.terms(loss.function(outputs, labels, images), len(labels))
            elif self._takes_class_numbers:
                own = loss.terms(loss.function(outputs, labels, images), len(labels))
                other = loss.terms(loss.function(outputs, partners, images), len(labels))
                terms = {name: mix.weight * own[name] + (1 - mix.weight) * other[name] for name in own}
            else:
                probabilities = one_hot(partners, logits).lerp_(one_hot(labels, logits), mix.weight)
                terms = loss.terms(loss.function(outputs, probabilities, images), len(labels))
        predictions = logits.argmax(1)
        main_labels = partners if mix and mix.weight < 0.5 else labels
        return {
            LOSS: reduce(torch.add, terms.values()),
            CORRECT: predictions == main_labels,
            LUCKY: predictions == prepared.other_labels[rows].to(self.device),
            **{TERM + name: term for name, term in terms.items() if name != WHOLE},
        }

    def training_metrics(self, sums: Sums) -> dict[str, float]:
        return {"train_top1": 100 * sums[CORRECT] / sums[SAMPLES]}

    def evaluator(self, excluded_rows: np.ndarray) -> ClassEvaluator:
        return ClassEvaluator(self.config, self.card, self.device, excluded_rows)

    def monitor(self, job: Job, schedule: Schedule, metrics: MetricAccumulator) -> ChanceWatch:
        return ChanceWatch(job, schedule, metrics, len(self.card.classes))

    def check_loss(self, model: nn.Module, image_format: ImageFormat) -> tuple[list[str], list[str]]:
        return loss_checks.check(self, model, image_format)


def offered_to_loss(config: Config, dataset: Dataset) -> dict[str, Any]:
    """What a loss's factory gets, if it names it."""
    class_counts = [1] * len(dataset.classes)  # noise has no labels
    if len(dataset.train_labels):
        labels = dataset.train_labels[np.asarray(dataset.train_rows)]
        class_counts = np.bincount(labels, minlength=len(dataset.classes)).tolist()
    return {"class_counts": class_counts, "label_smoothing": config.label_smoothing, "config": config}
