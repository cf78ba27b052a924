"""All that is settled before a run is built. `resolve` makes it, and nothing changes it afterwards."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from hvdtrain.config import Config
from hvdtrain.data import loader_setup
from hvdtrain.data.augment.transform import Transform
from hvdtrain.data.loading.reader import Reader
from hvdtrain.data.sources import Dataset
from hvdtrain.data.splits.leakage import Leakage
from hvdtrain.models import building, model_names
from hvdtrain.models.card import Card
from hvdtrain.models.weights import Pretrained
from hvdtrain.optim.schedule import Schedule
from hvdtrain.optim.scheduled import ScheduledOptimizer
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.gradients.cut import Cut
from hvdtrain.runtime.state.checkpoints import Checkpoint
from hvdtrain.tasks.choosing import make_task
from hvdtrain.tasks.evaluator import Evaluator
from hvdtrain.tasks.outputs import Head
from hvdtrain.tasks.own_metric import find_own_metric
from hvdtrain.tasks.task import Task
from hvdtrain.training.own_code import CodeRecord
from hvdtrain.training.supplied import Supplied


@dataclass(frozen=True, kw_only=True)
class Plan:
    config: Config
    supplied: Supplied
    dataset: Dataset  # with its splits
    card: Card
    leakage: Leakage = field(default_factory=Leakage)
    code: CodeRecord = field(default_factory=CodeRecord)
    # Where the run starts: from one of these, or else from its seed.
    checkpoint: Checkpoint | None = None
    pretrained: Pretrained | None = None
    parents: list[dict[str, Any]] = field(default_factory=list)  # of a branch, from the furthest
    branches_from: RunFolder | None = None  # in a branch's first attempt, the run that saved the checkpoint
    finished_summary: dict[str, Any] | None = None  # of a run that has nothing left to do
    # What the trials of the user's components have found.
    transform: Transform | None = None
    trained_loss_parameters: tuple[str, ...] = ()
    fails_on_channels_last: bool = False
    cut: Cut = field(default_factory=lambda: Cut.at(1, 1))  # before memory has been probed

    @property
    def may_recompute(self) -> bool:
        """Whether the run may turn on activation checkpointing by itself.

        A user's own block may do something that cannot be repeated, and compiled code rounds differently.
        """
        is_known = not model_names.is_users(self.card.model)
        return is_known and not (self.config.deterministic and self.config.compile)

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.config, len(self.dataset.train_rows))

    def new_reader(self) -> Reader:
        return loader_setup.make_reader(self.config, self.dataset, self.card, self.transform)

    def new_model_on_cpu(self) -> nn.Module:
        return building.build(self.card, self.config, self.supplied.model)

    def new_model(self, device: torch.device) -> nn.Module:
        return building.place(self.new_model_on_cpu(), device, self.config.channels_last)

    def new_task(self, device: torch.device) -> Task:
        return make_task(self.config, self.card, self.dataset, device, self.supplied.loss, self.trained_loss_parameters)

    def evaluators(self) -> Callable[[], Evaluator]:
        """Makes one for each validation. It holds nothing of the plan, which may have a checkpoint."""
        metric = find_own_metric(self.config, self.supplied.metric)
        return partial(Evaluator, Head.of(self.card), len(self.dataset.val_rows), self.leakage.excluded_rows, metric)

    def new_optimizer(self, model: nn.Module, task: Task) -> ScheduledOptimizer:
        return ScheduledOptimizer(model, self.schedule, self.supplied.optimizer, task.loss.module)
