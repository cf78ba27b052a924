"""One or several numbers for each image. The model learns them standardised, and all results are in their own unit."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch.nn import functional

from hvdtrain.components.factories import Factory
from hvdtrain.data import targets
from hvdtrain.data.sources import Dataset
from hvdtrain.models.outputs import logits_of
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.accumulator import MetricAccumulator
from hvdtrain.runtime.exact import STATISTIC_BITS, on_grid
from hvdtrain.runtime.job import Job
from hvdtrain.tasks.final_check import FinalCheck
from hvdtrain.tasks.outputs import Head, Outputs
from hvdtrain.tasks.task import Task
from hvdtrain.tasks.totals import Totals, mean_where_defined

LossFunction = Callable[[Any, torch.Tensor, torch.Tensor], torch.Tensor]
LEAST_VARIANCE = 1e-8  # of the standardised targets. Below it, the sums show only their rounding


def mse(num_classes: int) -> LossFunction:
    return partial(_mean_over_targets, functional.mse_loss)


def mae(num_classes: int) -> LossFunction:
    return partial(_mean_over_targets, functional.l1_loss)


def huber(num_classes: int, delta: float = 1) -> LossFunction:
    return partial(_mean_over_targets, partial(functional.huber_loss, delta=delta))


def _mean_over_targets(
    distance: Callable[..., torch.Tensor], outputs: Any, labels: torch.Tensor, images: torch.Tensor
) -> torch.Tensor:
    predictions = logits_of(outputs)[:, : labels.shape[1]]
    return distance(predictions, labels.nan_to_num(), reduction="none").masked_fill(labels.isnan(), 0).mean(1)


class ErrorTotals(Totals):
    """The sums are of standardised values, so that one grid suits any unit."""

    def __init__(self, head: Head, ranks_images: bool) -> None:
        super().__init__(head, ranks_images=False)
        self.known = np.zeros(len(head.names))
        self._sums = np.zeros((4, len(head.names)))  # of errors and of targets: plain, and squared

    def add(self, judged: Outputs) -> None:
        super().add(judged)
        is_known = ~np.isnan(judged.targets)
        errors = np.abs(judged.logits - judged.targets) / self.head.std
        values = (judged.targets - self.head.mean) / self.head.std
        self.known += is_known.sum(0)
        self._sums += on_grid(np.where(is_known, [errors, errors**2, values, values**2], 0), STATISTIC_BITS).sum(1)

    def per_class(self) -> dict[str, np.ndarray]:
        error, squared_error, mean, mean_square = self._means()
        variance = mean_square - mean**2
        return {
            "samples": self.known.astype(int),
            "mae": error * self.head.std,
            "rmse": np.sqrt(squared_error) * self.head.std,
            "r2": 1 - squared_error / np.where(variance > LEAST_VARIANCE, variance, np.nan),
        }

    def metrics(self) -> dict[str, float]:
        """As in scikit-learn, each is the plain mean over the targets."""
        of_targets = self.per_class()
        is_scored = self.known > 0
        return {
            "val_loss": float(self._means()[1, is_scored].mean()),
            "val_mae": float(of_targets["mae"][is_scored].mean()),
            "val_rmse": float(of_targets["rmse"][is_scored].mean()),
            "val_r2": mean_where_defined(of_targets["r2"]),
        }

    def _means(self) -> np.ndarray:
        return self._sums / np.where(self.known, self.known, np.nan)


class Regression(Task):
    shipped_losses: ClassVar[Mapping[str, Factory]] = {"mse": mse, "mae": mae, "huber": huber}
    totals = ErrorTotals

    @classmethod
    def counts_for_loss(cls, dataset: Dataset) -> dict[str, list[int]]:
        return {"class_counts": targets.count_known(dataset.source.targets, np.asarray(dataset.train_rows)).tolist()}

    @classmethod
    def perfect_logits(cls, outputs: Outputs) -> np.ndarray:
        return np.nan_to_num(outputs.targets)

    def labels(self, records: torch.Tensor) -> torch.Tensor:
        mean, std = self._scale
        return ((self._targets(records) - mean) / std).float()

    def monitor(self, job: Job, schedule: Schedule, metrics: MetricAccumulator) -> FinalCheck:
        return FinalCheck(job, schedule, _evidence_of_chance)

    @cached_property
    def _scale(self) -> torch.Tensor:
        return torch.tensor([self.card.target_mean, self.card.target_std], dtype=torch.float64, device=self.device)

    def _made_up_targets(self, labels: torch.Tensor) -> torch.Tensor:
        mean, std = self._scale.cpu()
        return mean + std * (labels[:, None] - 0.5)


def _evidence_of_chance(metrics: Mapping[str, float]) -> str:
    r2 = metrics["val_r2"]
    return f"R\u00b2 is {r2:.3g}, which is no better than a constant" if r2 <= 0 else ""
