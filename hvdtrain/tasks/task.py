"""The interface between the trainer and what it learns. The trainer reads no label and no output of the model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar, Protocol

import numpy as np
import torch

from hvdtrain.components.factories import Factory
from hvdtrain.config import Config
from hvdtrain.data.loading.loader import NUMBER, VALUES, Batch
from hvdtrain.data.loading.transfer import ImageFormat, in_memory_format
from hvdtrain.data.sources import Dataset
from hvdtrain.models.card import Card
from hvdtrain.models.outputs import in_fp32, logits_of
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.accumulator import LOSS, TERM, MetricAccumulator, Sums
from hvdtrain.runtime.devices import autocast, resolve_precision
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.state.run_state import Stateful
from hvdtrain.tasks.loss import WHOLE, Loss, Terms
from hvdtrain.tasks.mixing import MixedBatch, draw_mix
from hvdtrain.tasks.outputs import Outputs
from hvdtrain.tasks.totals import Totals

SURE_LOGIT = 10  # what a model that makes no mistake gives for the right label

WeightedLabels = tuple[float, torch.Tensor, torch.Tensor]  # a weight, labels, and the records that they are from


class LearningMonitor(Stateful, Protocol):
    """Warns when a run does not learn. Every rank must make the same calls."""

    warning: str | None  # while it holds

    def after_step(self, step: int) -> None: ...

    def after_validation(self, step: int, is_last: bool, totals: Any) -> None: ...


@dataclass(frozen=True)
class Sampled:
    """What the samples of one forward call are to give, on the device."""

    own: torch.Tensor  # their records
    partners: torch.Tensor  # those of the samples that they are mixed with
    weight: float | None  # of their own, under mixing


class Task:
    """From a batch to each sample's loss. A subclass says what a label is."""

    shipped_losses: ClassVar[Mapping[str, Factory]]
    totals: ClassVar[type[Totals]]
    statistics: ClassVar[tuple[str, ...]] = ()  # the names that `forward` always gives, besides the loss

    def __init__(self, config: Config, card: Card, dataset: Dataset, device: torch.device, loss: Loss) -> None:
        self.config = config
        self.card = card
        self.dataset = dataset
        self.device = device
        self.loss = loss
        self.precision = resolve_precision(config.precision, device)

    @classmethod
    def counts_for_loss(cls, dataset: Dataset) -> dict[str, list[int]]:
        """What a loss's factory may ask about the training images."""
        raise NotImplementedError

    @classmethod
    def perfect_logits(cls, outputs: Outputs) -> np.ndarray:
        """Those of a model that makes no mistake."""
        raise NotImplementedError

    def labels(self, records: torch.Tensor) -> torch.Tensor:
        """As a loss gets them."""
        return self._targets(records).float()

    def monitor(self, job: Job, schedule: Schedule, metrics: MetricAccumulator) -> LearningMonitor:
        raise NotImplementedError

    def training_metrics(self, sums: Sums) -> dict[str, float]:
        """To log beside the loss, from the sums of what `forward` gave."""
        return {}

    def prepare(self, batch: Batch, number: int, seed: list[int]) -> MixedBatch:
        """Draws what all forward calls of one micro-batch share."""
        height, width = batch.images.shape[1:3]
        return MixedBatch(batch, draw_mix(self.config.mixup, self.config.cutmix, height, width, seed))

    def forward(self, model: Callable[..., Any], prepared: MixedBatch, rows: slice) -> dict[str, torch.Tensor]:
        """For each of those samples: its `loss`, any terms of that as loss_NAME, and `statistics`."""
        images = in_memory_format(prepared.inputs(rows, self.card, self.device), self.config.channels_last)
        sampled = Sampled(*prepared.records(rows, self.device), prepared.mix.weight if prepared.mix else None)
        with autocast(self.precision, self.device):
            outputs = in_fp32(model(images))
            terms: Terms = {}
            for weight, labels, records in self._weighted_labels(logits_of(outputs), sampled):
                given = self.loss.function(outputs, labels, images, **self.asked_for(records))
                for name, term in self.loss.terms(given, len(images)).items():
                    weighted = term if weight == 1 else weight * term
                    terms[name] = terms[name] + weighted if name in terms else weighted
        return {
            LOSS: reduce(torch.add, terms.values()),
            **self._statistics(logits_of(outputs), sampled, prepared, rows),
            **{TERM + name: term for name, term in terms.items() if name != WHOLE},
        }

    def asked_for(self, records: torch.Tensor) -> dict[str, Any]:
        """The further arguments that the loss names."""
        asked_for: dict[str, Any] = {}
        if "numbers" in self.loss.arguments:
            asked_for["numbers"] = records[:, NUMBER].long()
        if "columns" in self.loss.arguments:
            values = records[:, VALUES + self.dataset.num_targets :].float().unbind(1)
            asked_for["columns"] = dict(zip(self.dataset.extra_columns, values, strict=True))
        return asked_for

    def blank_batch(self, samples: int, image_format: ImageFormat) -> Batch:
        """For trials and probes: black images with made-up labels, which come in pairs."""
        shape, dtype = image_format
        labels = torch.arange(samples) % min(2, len(self.card.classes))
        values = torch.ones(samples, self.dataset.source.label_width - 1, dtype=torch.float64)
        if self.dataset.num_targets:
            values[:, : self.dataset.num_targets] = self._made_up_targets(labels)
        batch = Batch.of(torch.zeros((samples, *shape), dtype=getattr(torch, dtype)), labels, values)
        batch.records[:, NUMBER] %= len(self.dataset.train_rows)
        return batch

    def _made_up_targets(self, labels: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.one_hot(labels, self.dataset.num_targets)

    def _targets(self, records: torch.Tensor) -> torch.Tensor:
        return records[:, VALUES : VALUES + self.dataset.num_targets]

    def _weighted_labels(self, logits: torch.Tensor, sampled: Sampled) -> list[WeightedLabels]:
        """Under mixing, the loss is taken for each of a sample's two labels."""
        if sampled.weight is None:
            return [(1, self.labels(sampled.own), sampled.own)]
        weighted = [(sampled.weight, sampled.own), (1 - sampled.weight, sampled.partners)]
        return [(weight, self.labels(records), records) for weight, records in weighted]

    def _statistics(self, logits: torch.Tensor, sampled: Sampled, prepared: MixedBatch, rows: slice) -> Terms:
        return {}
