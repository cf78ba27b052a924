"""Makes the task that a run learns."""

from collections.abc import Sequence
from typing import Any

import torch

from hvdtrain.components import factories
from hvdtrain.components.factories import Component
from hvdtrain.config import Config
from hvdtrain.config.tasks import CLASSIFICATION, MULTILABEL, REGRESSION
from hvdtrain.data.sources import Dataset
from hvdtrain.models.card import Card
from hvdtrain.tasks.classification.task import Classification
from hvdtrain.tasks.loss import Loss
from hvdtrain.tasks.multilabel import MultiLabel
from hvdtrain.tasks.regression import Regression
from hvdtrain.tasks.task import Task

TASKS: dict[str, type[Task]] = {CLASSIFICATION: Classification, MULTILABEL: MultiLabel, REGRESSION: Regression}


def find_loss(config: Config, given: Any = None) -> Component:
    return factories.resolve("loss", config.loss, config.loss_options, TASKS[config.task].shipped_losses, given)


def make_task(
    config: Config,
    card: Card,
    dataset: Dataset,
    device: torch.device,
    given_loss: Any = None,
    trained_loss_parameters: Sequence[str] | None = (),
) -> Task:
    kind = TASKS[config.task]
    offered = {  # a loss's factory gets what it names
        **kind.counts_for_loss(dataset),
        "num_samples": len(dataset.train_labels) or len(dataset.train_rows),
        "label_smoothing": config.label_smoothing,
        "config": config,
    }
    loss = Loss(find_loss(config, given_loss), config, len(card.classes), offered, device, trained_loss_parameters)
    return kind(config, card, dataset, device, loss)
