"""Makes the task that a run learns."""

from collections.abc import Sequence
from typing import Any

import torch

from hvdtrain.components import factories
from hvdtrain.components.factories import Component
from hvdtrain.config import Config
from hvdtrain.data.sources import Dataset
from hvdtrain.models.card import Card
from hvdtrain.tasks.classification import losses
from hvdtrain.tasks.classification.task import Classification, offered_to_loss
from hvdtrain.tasks.loss import Loss
from hvdtrain.tasks.task import Task


def find_loss(config: Config, given: Any = None) -> Component:
    return factories.resolve("loss", config.loss, config.loss_options, losses.SHIPPED, given)


def make_task(
    config: Config,
    card: Card,
    dataset: Dataset,
    device: torch.device,
    given_loss: Any = None,
    trained_loss_parameters: Sequence[str] | None = (),
) -> Task:
    offered = offered_to_loss(config, dataset)
    loss = Loss(find_loss(config, given_loss), config, len(card.classes), offered, device, trained_loss_parameters)
    return Classification(config, card, device, loss)
