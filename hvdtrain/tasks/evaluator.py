"""From a model's outputs to the metrics of one validation, for any task."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hvdtrain.components.factories import Component
from hvdtrain.config.tasks import CLASSIFICATION, REGRESSION
from hvdtrain.data.splits.identities import among
from hvdtrain.runtime.ranks.world import World
from hvdtrain.tasks import own_metric
from hvdtrain.tasks.choosing import TASKS
from hvdtrain.tasks.names import MAIN_METRIC
from hvdtrain.tasks.outputs import Head, Outputs, joined, take
from hvdtrain.tasks.totals import Totals

NO_ROWS = np.empty(0, np.int64)
MAX_RANKED_LOGITS = 2**26  # of a classifier, whose AUROC is left out beyond that. ImageNet has 50 million


class Evaluator:
    def __init__(
        self, head: Head, images: int, excluded_rows: np.ndarray = NO_ROWS, metric: Component | None = None
    ) -> None:
        """`images` is the number of validation images on all ranks together."""
        make = TASKS[head.task].totals
        is_main_ranked = MAIN_METRIC[head.task].ranks_images
        is_affordable = head.task == CLASSIFICATION and images * len(head.names) <= MAX_RANKED_LOGITS
        self.totals = make(head, is_main_ranked or is_affordable)
        self._with_leakage = make(head, is_main_ranked) if len(excluded_rows) else None
        self._head = head
        self._excluded_rows = excluded_rows
        self._metric = metric
        self._for_metric: list[Outputs] = []
        self._unreadable = 0

    def counted(self, outputs: Outputs) -> Outputs:
        """Without the images that are unreadable, or were trained on."""
        return take(outputs, outputs.is_readable & ~among(outputs.rows, self._excluded_rows))

    def update(self, outputs: Outputs) -> None:
        counted = self.counted(outputs)
        _add(self.totals, counted)
        if self._with_leakage:
            _add(self._with_leakage, take(outputs, outputs.is_readable))
        if self._metric:
            self._for_metric.append(counted._replace(embeddings=counted.embeddings[:, :0].copy()))
        self._unreadable += int((~outputs.is_readable).sum())

    def compute(self, world: World) -> dict[str, Any]:
        """The task's metrics, with val_samples and val_skipped. Every rank must call it, once."""
        self.totals.finish(world)
        counts = {"val_samples": self.totals.count, "val_skipped": sum(world.gather(self._unreadable, "unreadable"))}
        if not self.totals.count:
            return counts
        metrics = self.totals.metrics() | self._own_metrics(world) | counts
        if self._with_leakage:
            main = MAIN_METRIC[self._head.task]
            self._with_leakage.finish(world)
            metrics[main.name_with_leakage] = self._with_leakage.metrics()[main.name]
        return metrics

    def warnings(self) -> Iterator[str]:
        totals = self.totals
        if totals.non_finite:
            effect = "so the metrics are not finite either" if self._head.task == REGRESSION else "and count as wrong"
            yield f"WARNING: The logits for {totals.non_finite:,} of {totals.count:,} images are not finite, {effect}."

    def _own_metrics(self, world: World) -> dict[str, float]:
        if not (metric := self._metric):
            return {}
        of_ranks = world.gather(joined(self._for_metric), "validation.outputs")

        def compute() -> dict[str, float]:
            outputs = joined(of_ranks)
            return own_metric.compute(metric, self._head.task, take(outputs, outputs.rows.argsort()))

        return world.on_root(compute, "validation.metric")


def _add(totals: Totals, outputs: Outputs) -> None:
    if len(outputs.rows):
        totals.add(totals.judge(outputs))
