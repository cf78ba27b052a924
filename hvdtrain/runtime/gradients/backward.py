"""The gradient of one step: accumulated over micro-batches, summed over the ranks, and voted on before any update.

for attempt in backward.tries(vote):  # again after running out of memory
    with attempt:
        for micro_batch in backward.micro_batches():
            for rows in micro_batch.calls:
                backward.add({"loss": a_loss_for_each(batch[micro_batch.rows][rows])})
with backward.updating():
    optimizer.step()
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from hvdtrain.runtime.accumulator import LOSS, MetricAccumulator
from hvdtrain.runtime.devices import OutOfMemoryTrap
from hvdtrain.runtime.exact import METRIC_BITS, on_grid
from hvdtrain.runtime.gradients.merging import BufferMerge
from hvdtrain.runtime.gradients.micro_batches import MicroBatch, MicroBatching
from hvdtrain.runtime.gradients.sync import Sync
from hvdtrain.runtime.out_of_memory import until_it_fits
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
        buffers: BufferMerge,
        scaler: torch.amp.GradScaler,
        loss_wire: torch.device | None = None,
    ) -> None:
        """With a `loss_wire`, from which it is sent, the ranks also sum the loss of each step."""
        self.sync = sync
        self.micro_batching = micro_batching
        self.rank_metrics = MetricAccumulator(sync.device)  # of this rank's samples, a step late
        self.votes = Votes()  # of the latest step
        self.total_loss = torch.zeros(())  # of all ranks' samples, if it is summed
        self._loss_wire = loss_wire
        self._state = state
        self._buffers = buffers
        self._scaler = scaler
        self._heartbeat = sync.world.heartbeat
        self._parameters = sync.all_parameters()  # walking the modules would cost half a millisecond a step
        self._no_sums = {LOSS: torch.zeros((), device=sync.device)}  # of a rank that is idle
        self._samples_done = 0
        self._sums: dict[str, torch.Tensor] = {}
        self._has_reshaped_buffers = False

    def tries(self, vote: Callable[[], Votes]) -> Iterator[OutOfMemoryTrap]:
        """Once it ends, every rank has the step's gradients and `votes`. Nothing has waited for the device."""
        step = self._state.step
        make_room = partial(self.micro_batching.make_room, step=step)
        for attempt in until_it_fits(self.sync.world, f"in step {step + 1}", partial(self._end, vote), make_room):
            self._samples_done = 0
            self._sums = {}
            with self._heartbeat.doing(Phase.COMPUTING):
                with self._state.changing():
                    self._buffers.begin(self.micro_batching.cut, self.micro_batching.numbers)
                yield attempt
                self._sums = self._sums or self._no_sums
                overflowed = ~self._sums[LOSS].isfinite() if self._scaler.is_enabled() else None
                self._has_reshaped_buffers = self._buffers.send(overflowed)
                self.rank_metrics.settle()  # the step's one wait, for the step before it

    def micro_batches(self) -> Iterator[MicroBatch]:
        """This rank's micro-batches. An idle rank has none."""
        for micro_batch in self.micro_batching.own():
            yield micro_batch
            self._buffers.after_micro_batch(micro_batch.number)

    def add(self, values: Mapping[str, torch.Tensor], only: Sequence[torch.Tensor] | None = None) -> None:
        """Runs backward for one forward call, to all parameters or `only` to those.

        Each tensor has a value for each sample, and is summed as a metric.
        """
        losses = values[LOSS]
        own_samples = self.micro_batching.samples
        self._samples_done += len(losses)
        self.sync.before_backward(is_last=self._samples_done == own_samples)
        divisor = self.sync.loss_divisor(own_samples, self.micro_batching.cut.samples)
        self._scaler.scale(losses.sum() / divisor).backward(inputs=only)
        for name, each in values.items():
            total = each.detach().sum(dtype=torch.float32)
            if self.sync.is_exact:
                total = on_grid(total.double(), METRIC_BITS)
            self._sums[name] = self._sums[name] + total if name in self._sums else total
        self._heartbeat.beat()

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Around all that changes the weights. When it ends, the step counts."""
        with self._heartbeat.doing(Phase.COMPUTING), self._state.changing():
            yield
            self.drop_gradients()
            self.accept()
            self._state.step += 1

    def accept(self) -> None:
        """Inside `state.changing()`. The buffers that the micro-batches have left, and their metrics, now count."""
        self._buffers.start.forget()
        self.rank_metrics.add(self._sums, self.micro_batching.samples)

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
        own.reshaped_buffers = int(self._has_reshaped_buffers)
        own.diverged = int(self.rank_metrics.non_finite_steps >= DIVERGED_AFTER_STEPS)
        with self._heartbeat.doing(Phase.WAITING):
            summed_loss = self._begin_sum_of_loss()
            self.votes = self.sync.finish(own)
            if summed_loss:
                self.total_loss = summed_loss()
            self._buffers.receive(reshaped_anywhere=bool(self.votes.reshaped_buffers))
        if self.votes.out_of_memory:
            self._buffers.start.restore()
            self.drop_gradients()
        return bool(self.votes.out_of_memory)

    def _begin_sum_of_loss(self) -> Callable[[], torch.Tensor] | None:
        if self._loss_wire is None:
            return None
        return self.sync.world.begin_sum(self._sums[LOSS].to(self._loss_wire, torch.float64, copy=True), "loss")

    def drop_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
