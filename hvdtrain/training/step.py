"""One step: the gradient of the global batch, and an update that happens on all ranks or on none."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.amp import GradScaler

from hvdtrain.data.loading.loader import Batch
from hvdtrain.optim.ema import Ema
from hvdtrain.optim.scheduled import ScheduledOptimizer
from hvdtrain.runtime.gradients.backward import Backward
from hvdtrain.runtime.seeding import seed_generators
from hvdtrain.runtime.state.run_state import RunState
from hvdtrain.runtime.supervision.votes import Votes
from hvdtrain.tasks.task import Task


@dataclass(frozen=True)
class Trainer:
    seed: int
    state: RunState
    model: nn.Module
    call_model: Callable[..., Any]  # compiled, or recomputing its activations, where the run does that
    task: Task
    optimizer: ScheduledOptimizer
    scaler: GradScaler
    ema: Ema | None
    backward: Backward

    def step(self, batch: Batch, vote: Callable[[], Votes] = Votes) -> Votes:
        """`batch` is this rank's. The work is queued on the device, and not waited for."""
        step = self.state.step
        sync = self.backward.sync
        self._take_on_unfrozen_parameters()
        for attempt in self.backward.tries(vote):  # again, if any rank runs out of memory
            with attempt:
                for micro_batch in self.backward.micro_batches():
                    seed = [self.seed, step, micro_batch.number]
                    prepared = self.task.prepare(batch[micro_batch.rows], micro_batch.number, seed)
                    seed_generators(seed, sync.device)
                    for rows in micro_batch.calls:
                        self.backward.add(self.task.forward(self.call_model, prepared, rows))  # runs backward
        with self.backward.updating():  # at its end, the gradients are dropped and the step is counted
            self.optimizer.step(step, self.scaler)
            sync.after_update(step)
            if self.ema:
                self.ema.update(step)
        return self.backward.votes

    def _take_on_unfrozen_parameters(self) -> None:
        names = self.optimizer.newly_unfrozen()
        if names:
            with self.state.changing():
                self.optimizer.take_on(names)
            self.backward.sync.set_trained(self.optimizer.trained)
