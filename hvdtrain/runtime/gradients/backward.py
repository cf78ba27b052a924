"""The gradient of one step: accumulated over micro-batches, summed over the ranks, and voted on before any update.

for micro_batches in backward.tries(len(batch), vote):  # again after running out of memory
    with micro_batches:
        for rows in micro_batches:
            backward.add({"loss": a_loss_for_each(batch[rows])})
with backward.updating():
    optimizer.step()
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch

from hvdtrain.runtime.accumulator import LOSS, MetricAccumulator
from hvdtrain.runtime.gradients.buffers import BufferSnapshot
from hvdtrain.runtime.gradients.micro_batches import MicroBatches, MicroBatching
from hvdtrain.runtime.gradients.sync import Sync
from hvdtrain.runtime.state.run_state import RunState
from hvdtrain.runtime.supervision.heartbeat import Phase
from hvdtrain.runtime.supervision.votes import Votes

DIVERGED_AFTER_STEPS = 10  # whose loss is not finite, in a row


class Backward:
    def __init__(
        self,
        state: RunState,
        sync: Sync,
        micro_batching: MicroBatching,
        buffers: BufferSnapshot,
        scaler: torch.amp.GradScaler,
        global_batch_size: int,
    ) -> None:
        self.sync = sync
        self.micro_batching = micro_batching
        self.rank_metrics = MetricAccumulator(sync.device)  # of this rank's samples, a step late
        self.votes = Votes()  # of the latest step
        self._state = state
        self._buffers = buffers
        self._scaler = scaler
        self._global_batch_size = global_batch_size
        self._heartbeat = sync.world.heartbeat
        self._parameters = sync.all_parameters()  # walking the modules would cost half a millisecond a step
        self._samples = 0
        self._samples_done = 0
        self._sums: dict[str, torch.Tensor] = {}

    def tries(self, samples: int, vote: Callable[[], Votes]) -> Iterator[MicroBatches]:
        """Once it ends, every rank has the step's gradients and `votes`. Nothing has waited for the device."""
        self._samples = samples
        most_samples = -(-self._global_batch_size // self.sync.world.size)
        where = f"in step {self._state.step + 1}"
        for micro_batches in self.micro_batching.until_they_fit(samples, most_samples, where, partial(self._end, vote)):
            self._samples_done = 0
            self._sums = {}
            with self._heartbeat.doing(Phase.COMPUTING):
                with self._state.changing():
                    self._buffers.remember()
                yield micro_batches
                if self._scaler.is_enabled() and not micro_batches.error:
                    # The weights survive an overflow, so the buffers must too.
                    self._buffers.restore_unless(self._sums[LOSS].isfinite())
                self.rank_metrics.settle()  # the step's one wait, for the step before it

    def add(self, values: Mapping[str, torch.Tensor]) -> None:
        """Runs backward for one micro-batch. Each tensor has a value for each sample, and all are summed as metrics."""
        losses = values[LOSS]
        self._samples_done += len(losses)
        self.sync.begin_micro_batch(is_last=self._samples_done == self._samples)
        divisor = self.sync.loss_divisor(self._samples, self._global_batch_size)
        self._scaler.scale(losses.sum() / divisor).backward()
        for name, each in values.items():
            total = each.detach().sum(dtype=torch.float32)
            self._sums[name] = self._sums[name] + total if name in self._sums else total
        self._heartbeat.beat()

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Around all that changes the weights. When it ends, the step counts."""
        with self._heartbeat.doing(Phase.COMPUTING), self._state.changing():
            yield
            self._drop_gradients()
            self._buffers.forget()
            self.rank_metrics.add(self._sums, self._samples)
            self._state.step += 1

    def non_finite_steps(self) -> int:
        """For how many of the latest steps in a row the loss of some rank was not finite. Every rank must call it."""
        with self._heartbeat.doing(Phase.COMPUTING):
            self.rank_metrics.settle()
        steps, _ = self.sync.world.largest(self.rank_metrics.non_finite_steps, "non-finite.steps")
        return round(steps)

    def _end(self, vote: Callable[[], Votes], ran_out_here: bool) -> bool:
        """Returns whether any rank ran out of memory. Then the try has left no trace."""
        own = vote()
        own.out_of_memory = int(ran_out_here)
        own.diverged = int(self.rank_metrics.non_finite_steps >= DIVERGED_AFTER_STEPS)
        with self._heartbeat.doing(Phase.WAITING):
            self.votes = self.sync.finish(own)
        if self.votes.out_of_memory:
            self._buffers.restore()
            self._drop_gradients()
        return bool(self.votes.out_of_memory)

    def _drop_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
