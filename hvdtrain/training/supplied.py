"""What a user brings to a run besides settings: objects from Python, and factories by name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from hvdtrain.components.factories import GIVEN_IN_PYTHON, Component
from hvdtrain.config import Config
from hvdtrain.data.augment.transform import find_transform
from hvdtrain.models.model_names import OwnModel
from hvdtrain.optim.optimizers import find_optimizer
from hvdtrain.tasks.choosing import find_loss
from hvdtrain.tasks.own_metric import find_own_metric


@dataclass(frozen=True)
class Supplied:
    """What a caller of the Python API brings in place of settings."""

    model: OwnModel | None = None
    train_data: Any = None
    val_data: Any = None
    loss: Any = None
    optimizer: Any = None
    transform: Any = None
    hooks: Sequence[Any] = ()
    metric: Any = None

    def named_in(self, config: Config) -> Config:
        """So that the run's config does not claim a shipped component, and a resume without the object is refused."""
        given = {"loss": self.loss, "optimizer": self.optimizer, "transform": self.transform, "metric": self.metric}
        names: dict[str, Any] = {kind: GIVEN_IN_PYTHON for kind, own in given.items() if own is not None}
        return replace(config, **names)

    def components(self, config: Config) -> list[Component]:
        """The loss, the optimizer and any transform and metric: found, and not yet made."""
        optional = [find_transform(config, self.transform), find_own_metric(config, self.metric)]
        return [find_loss(config, self.loss), find_optimizer(config, self.optimizer), *filter(None, optional)]
