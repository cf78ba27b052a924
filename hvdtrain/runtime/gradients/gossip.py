"""Push-pull parameter averaging: ranks step on their own, and now and then average with a few others."""

import io
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import nn

from hvdtrain.runtime.gradients.sync import Agreement, Sync
from hvdtrain.runtime.ranks.world import World
from hvdtrain.runtime.state.checkpoints import Checkpoint
from hvdtrain.runtime.state.modules import State, cloned
from hvdtrain.runtime.supervision.heartbeat import Phase

MAX_RANKS_IN_CHECKPOINT = 16
COPIES_IN_EXCHANGE = 8  # its own, and one sent to and one received from each of a few peers


def peers(seed: int, step: int, rank: int, size: int) -> list[int]:
    """The rank that this one picked, and all that picked it. Every rank works out every pick."""
    picks = (np.arange(size) + np.random.RandomState([seed, step, 2]).randint(1, size, size)) % size
    return sorted({int(picks[rank]), *np.flatnonzero(picks == rank).tolist()})


class Gossip(Sync):
    survivor_note = "It is that rank's own replica: what the others had not yet passed on to it is lost."

    def __init__(
        self,
        world: World,
        model: nn.Module,
        trained: Sequence[nn.Parameter],
        wire: torch.device,
        seed: int,
        period: int,
    ) -> None:
        super().__init__(world, model, trained)
        self._wire = wire
        self._seed = seed
        self._period = period

    @classmethod
    def reserve_bytes(cls, weight_bytes: int) -> int:
        return COPIES_IN_EXCHANGE * weight_bytes

    @classmethod
    def resume_note(cls, checkpoint: Checkpoint, ranks: int) -> str:
        saved_by = checkpoint["world_size"]
        if len(checkpoint.get("ranks", [])) == ranks or max(saved_by, ranks) == 1:
            return ""
        if "survivor" in checkpoint:
            return f"Every rank resumes from the replica of rank {checkpoint['survivor']}."
        return f"Every rank resumes from the average of the {saved_by} ranks that saved."

    def loss_divisor(self, own_samples: int, global_samples: int) -> int:
        return own_samples

    @torch.no_grad()
    def after_update(self, step: int) -> None:
        if (step + 1) % self._period == 0:
            own = self._flatten(self._moving())
            with self.world.heartbeat.doing(Phase.WAITING):
                received = self.world.exchange(own, peers(self._seed, step, self.world.rank, self.world.size), "gossip")
            for other in received:
                own += other
            _unflatten(own.div_(len(received) + 1), self._moving())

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
    def _agreement(self) -> Agreement:
        average = self._average(self._moving())
        distance = (self._flatten(self._moving()) - average).norm() / average.norm()
        return Agreement(distance=float(self.world.sum(distance.cpu().view(1), "distance")) / self.world.size)

    def gather_replicas(self, own: State) -> list[State]:
        if self.world.size > MAX_RANKS_IN_CHECKPOINT:
            return []
        packed = io.BytesIO()
        torch.save(own, packed)
        raw = torch.frombuffer(packed.getbuffer(), dtype=torch.uint8)
        states = []
        for rank in range(self.world.size):  # one at a time: MPI counts a message's bytes in 31 bits
            for received in self.world.exchange(raw, [0] if rank == self.world.rank else [], "states"):
                states.append(torch.load(io.BytesIO(received.numpy().data), map_location="cpu", weights_only=True))
        return states

    def _moving(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.trained if parameter.requires_grad]

    def _average(self, parameters: Iterable[torch.Tensor]) -> torch.Tensor:
        return self.world.sum(self._flatten(parameters), "average") / self.world.size

    def _flatten(self, parameters: Iterable[torch.Tensor]) -> torch.Tensor:
        return torch.cat([parameter.reshape(-1) for parameter in parameters]).to(self._wire)


def _unflatten(flat: torch.Tensor, parameters: list[nn.Parameter]) -> None:
    for parameter, values in zip(parameters, flat.split([each.numel() for each in parameters]), strict=True):
        parameter.copy_(values.view(parameter.shape))
