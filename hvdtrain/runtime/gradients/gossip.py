"""Push-pull parameter averaging: ranks step on their own, and now and then average with a few others."""

import io
from collections.abc import Iterable

import numpy as np
import torch
from torch import nn

from hvdtrain.config import Config
from hvdtrain.runtime.gradients.sync import Agreement, Sync
from hvdtrain.runtime.ranks.world import World
from hvdtrain.runtime.state.checkpoints import LearnerState
from hvdtrain.runtime.state.modules import State, cloned
from hvdtrain.runtime.supervision.heartbeat import Phase

MAX_RANKS_IN_CHECKPOINT = 16


def peers(seed: int, step: int, rank: int, size: int) -> list[int]:
    """The rank that this one picked, and all that picked it. Every rank works out every pick."""
    picks = (np.arange(size) + np.random.RandomState([seed, step, 2]).randint(1, size, size)) % size
    return sorted({int(picks[rank]), *np.flatnonzero(picks == rank).tolist()})


class Gossip(Sync):
    def __init__(self, world: World, model: nn.Module, config: Config, wire: torch.device) -> None:
        super().__init__(world, model)
        self._seed = config.seed
        self._period = config.gossip_period
        self._wire = wire

    def loss_divisor(self, own_samples: int, global_samples: int) -> int:
        return own_samples

    @torch.no_grad()
    def after_update(self, step: int) -> None:
        if (step + 1) % self._period == 0:
            own = self._flatten(_trained(self.model))
            with self.world.heartbeat.doing(Phase.WAITING):
                received = self.world.exchange(own, peers(self._seed, step, self.world.rank, self.world.size), "gossip")
            for other in received:
                own += other
            _unflatten(own.div_(len(received) + 1), _trained(self.model))

    @torch.no_grad()
    def agreed(self, state: State) -> State:
        average = cloned(state)
        named = [(name, each) for name, each in self.model.named_parameters(remove_duplicate=False) if name in average]
        moving = [average[name] for name, parameter in named if parameter.requires_grad]
        _unflatten(self._average(moving), moving)
        # Averaging could only round frozen parameters. The model itself may move them, as it does a mean teacher's.
        self.world.broadcast_tensors([average[name] for name, each in named if not each.requires_grad], "frozen")
        return super().agreed(average)

    @torch.no_grad()
    def agreement(self) -> Agreement:
        average = self._average(_trained(self.model))
        distance = (self._flatten(_trained(self.model)) - average).norm() / average.norm()
        return Agreement(distance=float(self.world.sum(distance.cpu().view(1), "distance")) / self.world.size)

    def states_of_ranks(self, own: LearnerState) -> list[LearnerState]:
        if self.world.size > MAX_RANKS_IN_CHECKPOINT:
            return []
        packed = io.BytesIO()
        torch.save(own, packed)
        raw = torch.frombuffer(packed.getbuffer(), dtype=torch.uint8)
        states = []
        for rank in range(self.world.size):  # one at a time: MPI counts a message's bytes in 31 bits
            for part in self.world.exchange(raw, [0] if rank == self.world.rank else [], "states"):
                states.append(torch.load(io.BytesIO(part.numpy().data), map_location="cpu", weights_only=True))
        return states

    def _average(self, parameters: Iterable[torch.Tensor]) -> torch.Tensor:
        return self.world.sum(self._flatten(parameters), "average") / self.world.size

    def _flatten(self, parameters: Iterable[torch.Tensor]) -> torch.Tensor:
        return torch.cat([parameter.reshape(-1) for parameter in parameters]).to(self._wire)


def _trained(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _unflatten(flat: torch.Tensor, parameters: list[nn.Parameter]) -> None:
    for parameter, values in zip(parameters, flat.split([each.numel() for each in parameters]), strict=True):
        parameter.copy_(values.view(parameter.shape))
