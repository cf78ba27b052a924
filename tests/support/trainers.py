"""The run's own Trainer in one process, for tests that hand it batches."""

import torch

from hvdtrain.data.sources import Dataset, Noise
from hvdtrain.runtime.ranks.world import World
from hvdtrain.runtime.state.run_state import RunState
from hvdtrain.runtime.supervision.heartbeat import Heartbeat
from hvdtrain.training.plan import Plan
from hvdtrain.training.supplied import Supplied
from hvdtrain.training.trainer_setup import make_trainer


def lone_trainer(model, card, config, train_samples, cut, recomputes=False):
    dataset = Dataset("", "", card.classes, Noise(1, 1, 1), range(train_samples), range(0))
    plan = Plan(config=config, supplied=Supplied(), dataset=dataset, card=card)
    world = World(Heartbeat())
    return make_trainer(plan, world, RunState(), model, cut, recomputes, torch.device("cpu"), print)


def take_step(trainer, batch, step):
    trainer.state.step = step
    trainer.step(batch)
