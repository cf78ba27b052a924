"""The seam where a step combines the ranks' work. `Sync` is the contract, and all that one process needs."""

import hashlib
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hvdtrain.config import Config
from hvdtrain.errors import FailureReason, JobError
from hvdtrain.runtime.devices import mark
from hvdtrain.runtime.gradients.buckets import GradientSum, WireFormat
from hvdtrain.runtime.gradients.buffers import SharedStatistics
from hvdtrain.runtime.ranks.world import World
from hvdtrain.runtime.state.checkpoints import LearnerState
from hvdtrain.runtime.state.modules import EXTRA_STATE, State, from_text, to_text
from hvdtrain.runtime.supervision import votes
from hvdtrain.runtime.supervision.heartbeat import Phase
from hvdtrain.runtime.supervision.votes import Votes

POLL_SECONDS = 2e-4


@dataclass(frozen=True)
class Agreement:
    """Evidence of how well the ranks' weights agree: one checksum where they are equal, and otherwise a distance."""

    checksum: str | None = None
    distance: float | None = None

    def figures(self) -> dict[str, float]:
        return {} if self.distance is None else {"gossip_distance": self.distance}

    def summary_fields(self) -> dict[str, Any]:
        return self.figures() or {"checksum": self.checksum}

    def describe(self, ranks: int) -> str:
        if self.distance is not None:
            return f"The ranks' weights lie {self.distance:.3%} from their average, which was saved."
        who = f"All {ranks} ranks hold the same weights" if ranks > 1 else "Weights"
        return f"{who}: checksum {self.checksum}."


class Sync:
    overlaps_backward = False

    def __init__(self, world: World, model: nn.Module) -> None:
        self.world = world
        self.model = model

    def loss_divisor(self, own_samples: int, global_samples: int) -> int:
        return global_samples

    def begin_micro_batch(self, is_last: bool) -> None:
        """Before each pass of a step."""

    def finish(self, own: Votes) -> Votes:
        """After the last, even if it failed. The gradients are then ready for the optimizer."""
        return votes.count(self.world, own).votes

    def after_update(self, step: int) -> None:
        """After the optimizer has stepped."""

    def agreed(self, state: State) -> State:
        """The state to validate and save, the same on every rank. Rank 0's buffers and extra state are the run's."""
        buffers = [state[name] for name, _ in self.model.named_buffers(remove_duplicate=False) if name in state]
        self.world.broadcast_tensors(buffers, "buffers")
        extra_state = {name: value for name, value in state.items() if name.endswith(EXTRA_STATE)}
        if not extra_state or self.world.size == 1:
            return state
        text = self.world.broadcast(to_text(extra_state), "extra-state")
        return state | from_text(text, next(self.model.parameters()).device)

    def agreement(self) -> Agreement:
        """Every rank must call it."""
        checksums = self.world.gather(checksum(self.model), "checksums")
        if len(set(checksums)) > 1:
            usual = max(checksums, key=checksums.count)
            odd = [str(rank) for rank, each in enumerate(checksums) if each != usual]
            raise JobError(
                f"The ranks' weights have drifted apart: rank {', '.join(odd[:8])} differs from rank "
                f"{checksums.index(usual)}. Nothing was saved, so the same command resumes from the last good "
                "checkpoint. Suspect faulty hardware, unlike nodes, or a model that changes its own weights.",
                FailureReason.DRIFT,
            )
        return Agreement(checksum=checksums[0])

    def states_of_ranks(self, own: LearnerState) -> list[LearnerState]:
        """On rank 0, every rank's state, where a checkpoint needs them because they differ."""
        return []


class Allreduce(Sync):
    """Gradients are summed by Horovod's DistributedOptimizer while backward runs."""

    overlaps_backward = True

    def __init__(self, world: World, model: nn.Module, config: Config, wire: torch.device) -> None:
        super().__init__(world, model)
        self._device = next(model.parameters()).device
        self._gradients = GradientSum(world, model, WireFormat(config.fp16_allreduce, wire))
        self._statistics = SharedStatistics(world, model, wire)

    def begin_micro_batch(self, is_last: bool) -> None:
        self._gradients.begin_micro_batch(is_last)

    def finish(self, own: Votes) -> Votes:
        used_here = self._gradients.send_rest()
        backward = mark(self._device)
        own.reshaped_buffers = int(self._statistics.send())
        total, used_anywhere = votes.count(self.world, own, used_here)
        # The sums cannot come sooner than this. Counting it as work tells a slow or stuck GPU from a slow network.
        with self.world.heartbeat.doing(Phase.COMPUTING):
            while not backward.query():
                time.sleep(POLL_SECONDS)
        self._gradients.receive(used_anywhere)
        self._statistics.receive(reshaped_anywhere=bool(total.reshaped_buffers))
        return total


@torch.no_grad()
def checksum(model: nn.Module) -> str:
    """Of the parameters' bits, summed where they lie, so that it is quick and the same in either memory format."""
    sums = [parameter.float().view(torch.int32).sum(dtype=torch.int64) for parameter in model.parameters()]
    return hashlib.sha256(torch.stack(sums).cpu().numpy().tobytes()).hexdigest()[:16]
