"""How a step combines the ranks' work. `Sync` is the interface, and is enough for a single process."""

import hashlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from hvdtrain.errors import FailureReason, JobError
from hvdtrain.runtime.devices import mark
from hvdtrain.runtime.gradients.buckets import BUCKET_BYTES, Bucket, GradientSum, WireFormat, divide
from hvdtrain.runtime.gradients.buffers import infinite_by_design
from hvdtrain.runtime.ranks.world import World
from hvdtrain.runtime.state.checkpoints import Checkpoint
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

    def metrics(self) -> dict[str, float]:
        return {} if self.distance is None else {"gossip_distance": self.distance}

    def summary_fields(self) -> dict[str, Any]:
        return self.metrics() or {"checksum": self.checksum}

    def describe(self, ranks: int) -> str:
        if self.distance is not None:
            return f"The ranks' weights lie {self.distance:.3%} from their average, which was saved."
        who = f"All {ranks} ranks hold the same weights" if ranks > 1 else "Weights"
        return f"{who}: checksum {self.checksum}."


class Sync:
    overlaps_backward = False
    shares_buffers = False  # in every step
    is_exact = False  # its sums have the same bits in any order
    survivor_note = ""  # on what a rank that saves alone cannot save

    def __init__(self, world: World, model: nn.Module, trained: Sequence[nn.Parameter]) -> None:
        """`trained` are all the parameters that an optimizer has, also those outside the model."""
        self.world = world
        self.model = model
        self.device = next(model.parameters()).device
        self.trained = list(trained)
        self.infinite_by_design = infinite_by_design(model)

    @classmethod
    def reserve_bytes(cls, weight_bytes: int) -> int:
        """The memory that it needs beyond that of a lone step."""
        return 0

    @classmethod
    def resume_note(cls, checkpoint: Checkpoint, ranks: int) -> str:
        """What the user should know, if the resume is not exact."""
        return ""

    def all_parameters(self) -> list[nn.Parameter]:
        return list(dict.fromkeys([*self.model.parameters(), *self.trained]))

    def set_trained(self, trained: Sequence[nn.Parameter]) -> None:
        """Every rank must call it, between two steps."""
        self.trained = list(trained)

    def loss_divisor(self, own_samples: int, global_samples: int) -> int:
        return global_samples

    def before_backward(self, is_last: bool) -> None:
        """Before each backward of a step."""

    def finish(self, own: Votes) -> Votes:
        """After the last backward, even if it failed. The gradients are then ready for the optimizer."""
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
        return state | from_text(text, self.device)

    def check_weights(self, step: int) -> Agreement:
        """Raises on every rank unless the weights are fit to replace the last checkpoint."""
        of_model = set(self.model.parameters())
        others = [parameter.detach() for parameter in self.trained if parameter not in of_model]
        norms = torch._foreach_norm(list(self._must_be_finite([self.model.state_dict(), others])))
        is_finite = torch.stack(norms).isfinite().all()
        if self.world.sum(torch.tensor([int(not is_finite)]), "non-finite"):
            raise diverged(step)
        return self._agreement()

    def is_finite(self, state: Any) -> bool:
        return all(tensor.isfinite().all() for tensor in self._must_be_finite(state))

    def gather_replicas(self, own: State) -> list[State]:
        """On rank 0, every rank's trained state, where a checkpoint needs them because they differ."""
        return []

    def _must_be_finite(self, state: Any) -> Iterator[torch.Tensor]:
        """The tensors of a state, at any depth, in which divergence shows."""
        if isinstance(state, torch.Tensor) and state.is_floating_point():
            yield state
        elif isinstance(state, list | tuple):
            for item in state:
                yield from self._must_be_finite(item)
        elif isinstance(state, Mapping):
            for name, item in state.items():
                if name not in self.infinite_by_design:
                    yield from self._must_be_finite(item)

    def _agreement(self) -> Agreement:
        checksums = self.world.gather(checksum(self.all_parameters()), "checksums")
        if len(set(checksums)) > 1:
            usual = max(checksums, key=checksums.count)
            odd = [str(rank) for rank, each in enumerate(checksums) if each != usual]
            raise JobError(
                f"The ranks' weights have drifted apart: rank {', '.join(odd[:8])} differs from rank "
                f"{checksums.index(usual)}. Nothing was saved, so the same command resumes from the last good "
                "checkpoint. Suspect faulty hardware, nodes that differ, or a model that changes its own weights.",
                FailureReason.DRIFT,
            )
        return Agreement(checksum=checksums[0])


class ExactSum(Sync):
    """One process sums its micro-batches' gradients to the bits that any number of ranks would get."""

    is_exact = True

    def __init__(self, world: World, model: nn.Module, trained: Sequence[nn.Parameter]) -> None:
        super().__init__(world, model, trained)
        self.set_trained(trained)

    def set_trained(self, trained: Sequence[nn.Parameter]) -> None:
        super().set_trained(trained)
        self._buckets = [Bucket(parameters, is_exact=True) for parameters in divide(self.trained)]

    def before_backward(self, is_last: bool) -> None:
        for bucket in self._buckets:
            bucket.collect()

    def finish(self, own: Votes) -> Votes:
        for bucket in self._buckets:
            bucket.collect()
            bucket.hand_out(iter(bucket.used))
            bucket.finish()
        return super().finish(own)


class Allreduce(Sync):
    """Gradients are summed by Horovod's DistributedOptimizer while backward runs."""

    overlaps_backward = True
    shares_buffers = True

    def __init__(
        self,
        world: World,
        model: nn.Module,
        trained: Sequence[nn.Parameter],
        wire: WireFormat,
        is_exact: bool,
        name: str,
    ) -> None:
        """Each sum of a job needs a `name` of its own."""
        super().__init__(world, model, trained)
        self.is_exact = is_exact
        self._new_sum = partial(GradientSum, world, wire=wire, is_exact=is_exact, name=name)
        self._gradients = self._new_sum(self.trained)

    @classmethod
    def reserve_bytes(cls, weight_bytes: int) -> int:
        return 2 * min(weight_bytes, BUCKET_BYTES)  # gradients on their way into a bucket, and its copy on the wire

    def set_trained(self, trained: Sequence[nn.Parameter]) -> None:
        super().set_trained(trained)
        self._gradients.close()
        self._gradients = self._new_sum(self.trained)

    def before_backward(self, is_last: bool) -> None:
        self._gradients.before_backward(is_last)

    def finish(self, own: Votes) -> Votes:
        used_here = self._gradients.send_rest()
        backward = mark(self.device)
        total, used_anywhere = votes.count(self.world, own, used_here)
        # The sums cannot come sooner than this. Counting it as work tells a slow or stuck GPU from a slow network.
        with self.world.heartbeat.doing(Phase.COMPUTING):
            while not backward.query():
                time.sleep(POLL_SECONDS)
        self._gradients.receive(used_anywhere)
        return total


def summing_sync(
    world: World,
    model: nn.Module,
    trained: Sequence[nn.Parameter],
    wire: WireFormat,
    is_deterministic: bool,
    name: str = "bucket",
) -> Sync:
    """The way to sum the gradients that suits this number of ranks."""
    if world.size == 1:
        return (ExactSum if is_deterministic else Sync)(world, model, trained)
    return Allreduce(world, model, trained, wire, is_exact=is_deterministic and not wire.half, name=name)


def diverged(step: int) -> JobError:
    return JobError(
        f"The loss or the weights are not finite at step {step}, so training has diverged; no checkpoint was replaced. "
        "In a new run folder, lower the learning rate (--lr), clip the gradients (--clip-grad-norm), "
        "or warm up for longer (--warmup-epochs).",
        FailureReason.DIVERGED,
    )


@torch.no_grad()
def checksum(parameters: Iterable[nn.Parameter]) -> str:
    """Sums the parameters' bits on their device, which is quick and gives the same in either memory format."""
    sums = [parameter.float().view(torch.int32).sum(dtype=torch.int64) for parameter in parameters]
    return hashlib.sha256(torch.stack(sums).cpu().numpy().tobytes()).hexdigest()[:16]
