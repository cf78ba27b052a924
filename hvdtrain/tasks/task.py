"""The seam between the trainer and what it learns. The trainer reads no label and no output of the model."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from hvdtrain.data.loading.loader import Batch
from hvdtrain.data.loading.transfer import ImageFormat
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.accumulator import MetricAccumulator, Sums
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.ranks.world import World
from hvdtrain.runtime.state.run_state import Stateful
from hvdtrain.tasks.loss import Loss


class Evaluator(Protocol):
    """Computes the metrics of one validation."""

    columns: int  # of what `forward` gives

    def forward(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        """A row for each sample of a micro-batch, on the device."""

    def update(self, rows: np.ndarray, outputs: np.ndarray, unreadable: dict[int, str]) -> Any:
        """Counts those rows of the data set, and returns the model's answers for them."""

    def compute(self, world: World) -> dict[str, Any]:
        """Each of METRICS, with val_samples and val_skipped. Every rank must call it, once."""

    def warnings(self) -> Iterator[str]: ...


class LearningMonitor(Stateful, Protocol):
    """Warns when a run does not learn. Every rank must make the same calls."""

    warning: str | None  # while it holds

    def after_step(self, step: int) -> None: ...

    def after_validation(self, step: int, is_last: bool, evaluator: Any) -> None: ...


class Task(Protocol):
    loss: Loss
    precision: str
    statistics: tuple[str, ...]  # the names that `forward` always gives, besides the loss

    def prepare(self, batch: Batch, number: int, seed: list[int]) -> Any:
        """Draws what all forward calls of one micro-batch share, such as the mixing."""

    def forward(self, model: Callable[..., Any], prepared: Any, rows: slice) -> dict[str, torch.Tensor]:
        """For each of those samples: its `loss`, any terms of that as loss_NAME, and `statistics`."""

    def training_metrics(self, sums: Sums) -> dict[str, float]:
        """To log beside the loss, from the sums of what `forward` gave."""

    def evaluator(self, excluded_rows: np.ndarray) -> Evaluator: ...

    def monitor(self, job: Job, schedule: Schedule, metrics: MetricAccumulator) -> LearningMonitor: ...

    def check_loss(self, model: nn.Module, image_format: ImageFormat) -> tuple[list[str], list[str]]:
        """Tries it on noise. Returns warnings, and the names of the loss's own parameters that are to learn."""
