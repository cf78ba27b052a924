"""From a model's logits to its answer for each image, and from those to the validation metrics."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from hvdtrain.config import Config
from hvdtrain.data.loading.loader import Batch
from hvdtrain.data.loading.reader import LEFT_OUT
from hvdtrain.data.loading.transfer import in_memory_format
from hvdtrain.models.card import Card
from hvdtrain.runtime.devices import autocast, resolve_precision
from hvdtrain.runtime.ranks.world import World
from hvdtrain.tasks.classification.answers import NO_ANSWER, Answers
from hvdtrain.tasks.classification.metrics import Totals
from hvdtrain.tasks.classification.names import MAIN_METRIC
from hvdtrain.tasks.classification.tta import WithTta

SINGLE_COLUMNS = 3  # the fields of Answers with one number for each image. The guesses and probabilities follow them
NO_ROWS = np.empty(0, np.int64)


class ClassEvaluator:
    """Its loss is plain cross-entropy, by which any two runs compare."""

    def __init__(
        self,
        config: Config,
        card: Card,
        device: torch.device,
        excluded_rows: np.ndarray = NO_ROWS,
        label_map: torch.Tensor | None = None,  # from the data's classes to the model's, where they differ
        outputs: list[int] | slice = slice(None),  # those to choose among; classes then count among them
        top: int = 1,  # at most the number of classes
    ) -> None:
        self.columns = SINGLE_COLUMNS + 2 * top
        self.totals = Totals(len(card.classes))
        self._with_leakage = Totals(len(card.classes))
        self._card = card
        self._device = device
        self._precision = resolve_precision(config.precision, device)
        self._channels_last = config.channels_last
        self._excluded_rows = excluded_rows
        self._label_map = label_map
        self._outputs = outputs
        self._top = top

    def forward(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        """The columns of Answers in one tensor, so that a round waits for the device once."""
        labels = batch.labels.to(self._device)
        is_readable = labels != LEFT_OUT
        labels = labels * is_readable  # any class will do for the others
        if self._label_map is not None:
            labels = self._label_map.to(self._device)[labels]
        images = in_memory_format(self._card.normalise(batch.images.to(self._device)), self._channels_last)
        with autocast(self._precision, self._device):
            logits = WithTta(model, self._card.test_views, self._outputs)(images)
        largest, guesses = _largest(logits, self._top)
        has_answer = is_readable & largest[:, 0].isfinite()  # NaN counts as the largest
        columns = [
            labels.where(is_readable, LEFT_OUT),
            cross_entropy(logits, labels, reduction="none"),
            _label_ranks(logits, labels).float().where(has_answer, torch.inf),
            guesses.where(has_answer[:, None], NO_ANSWER),
            logits.softmax(1).gather(1, guesses),
        ]
        return torch.column_stack([column.float() for column in columns])

    def decode(self, rows: np.ndarray, outputs: np.ndarray, unreadable: dict[int, str]) -> Answers:
        labels, losses, label_ranks = outputs[:, :SINGLE_COLUMNS].T
        guesses, probabilities = np.hsplit(outputs[:, SINGLE_COLUMNS:], 2)
        return Answers(
            rows=rows,
            labels=labels.astype(int),
            losses=losses,
            label_ranks=label_ranks,
            guesses=guesses.astype(int),
            probabilities=probabilities,
            unreadable=unreadable,
        )

    def update(self, rows: np.ndarray, outputs: np.ndarray, unreadable: dict[int, str]) -> Answers:
        answers = self.decode(rows, outputs, unreadable)
        self.totals.add(answers.without(self._excluded_rows))
        self._with_leakage.add(answers)
        return answers

    def compute(self, world: World) -> dict[str, Any]:
        self.totals.add_other_ranks(world)
        self._with_leakage.add_other_ranks(world)
        counts = {"val_samples": self.totals.count, "val_skipped": self._with_leakage.unreadable}
        if not self.totals.count:
            return counts
        metrics = self.totals.metrics() | counts
        if len(self._excluded_rows):
            metrics[MAIN_METRIC.name_with_leakage] = self._with_leakage.metrics()[MAIN_METRIC.name]
        return metrics

    def warnings(self) -> Iterator[str]:
        if self.totals.non_finite:
            yield (
                f"WARNING: The logits for {self.totals.non_finite:,} of {self.totals.count:,} images are not finite, "
                "and count as wrong."
            )


def _label_ranks(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    of_label = logits.gather(1, labels[:, None])
    is_earlier = torch.arange(logits.shape[1], device=logits.device) < labels[:, None]
    return ((logits > of_label) | ((logits == of_label) & is_earlier)).sum(1)


def _largest(logits: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Of equal logits the first class wins, which topk does not promise."""
    if count == 1:
        return logits.max(1, keepdim=True)
    values, classes = logits.sort(dim=1, descending=True, stable=True)
    return values[:, :count], classes[:, :count]
