"""One step: passes, one meeting of the ranks, and an update that happens on all of them or on none."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from hvdtrain.data.loading.loader import Batch
from hvdtrain.data.loading.plan import split_evenly
from hvdtrain.models.building import smallest_micro_batch
from hvdtrain.models.card import Card
from hvdtrain.optim.ema import Ema
from hvdtrain.optim.optimizers import ScheduledOptimizer
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.accumulator import Figures, MetricAccumulator, add_pass
from hvdtrain.runtime.devices import surviving_out_of_memory
from hvdtrain.runtime.gradients.buffers import Statistics, infinite_by_design
from hvdtrain.runtime.gradients.sync import Sync
from hvdtrain.runtime.seeding import seed_generators
from hvdtrain.runtime.state.checkpoints import LearnerState
from hvdtrain.runtime.state.lock import StateLock
from hvdtrain.runtime.state.modules import Modes, State, cloned, load_state
from hvdtrain.runtime.supervision.heartbeat import Phase
from hvdtrain.runtime.supervision.votes import Votes
from hvdtrain.tasks.classification.losses import Loss
from hvdtrain.tasks.classification.mixing import draw_mix
from hvdtrain.tasks.classification.objective import Objective
from hvdtrain.training.compiling import compiled

NON_FINITE_STEPS = 10


@dataclass(frozen=True)
class Outcome:
    """A step that `votes.out_of_memory` changed nothing, and is to be repeated."""

    votes: Votes
    ran_out_here: str = ""  # the error's own words


@dataclass(frozen=True)
class Ingredients:
    """What no setting holds: the objects that a caller gave in place of names, and the size of each class."""

    loss: Any = None
    optimizer: Any = None
    class_counts: Sequence[int] = ()


class Learner:
    def __init__(
        self, model: nn.Module, card: Card, schedule: Schedule, sync: Sync, ingredients: Ingredients | None = None
    ) -> None:
        given = ingredients or Ingredients()
        self.model = model
        self.card = card
        self.schedule = schedule
        self.sync = sync
        self.config = schedule.config
        self.device = next(model.parameters()).device
        self.loss = Loss(self.config, len(card.classes), self.device, given.loss, given.class_counts)
        self.objective = Objective(self.config, card, self.device, self.loss)
        self.optimizer = ScheduledOptimizer(model, schedule, given.optimizer)
        # fp16 on the wire loses small gradients and overflows just as fp16 arithmetic does.
        uses_fp16 = self.objective.precision == "fp16" or self.config.fp16_allreduce
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=uses_fp16)
        self.scaler.scale(torch.zeros((), device=self.device))  # on every rank, even one whose first pass fails
        self.ema = Ema(model, schedule) if self.config.averages_weights else None
        self._modes = Modes(model)
        self._set_aside: State | None = None  # the model's own state, while it is validated
        self.floor = smallest_micro_batch(model)
        self.tally = MetricAccumulator(self.device)
        self.gate = StateLock()
        self.finished_step: int | None = None  # by this learner
        self._last_labels = torch.empty(0)  # on which a step's guesses score what chance would
        self._forward = compiled(model, by_block=sync.overlaps_backward) if self.config.compile else model
        self._parameters = list(model.parameters())  # walking the modules would cost half a millisecond a step
        self._statistics = Statistics(nn.ModuleList([model, self.loss.module]))
        self._infinite = infinite_by_design(model)

    def step(self, batch: Batch, step: int, batch_size: int, voter: Callable[[], Votes] = Votes) -> Outcome:
        """Queues the step's work on the device, and returns without waiting for it."""
        heartbeat = self.sync.world.heartbeat
        with heartbeat.doing(Phase.COMPUTING):
            with self.gate.changing():
                self._statistics.remember()
            sums, ran_out = surviving_out_of_memory(lambda: self._passes(batch, step, batch_size))
            if sums is not None and self.scaler.is_enabled():  # the weights survive an overflow, so these must too
                self._statistics.restore_unless(sums["loss"].isfinite())
            self.tally.settle()  # the step's one wait, for the step before it
        own = voter()
        own.out_of_memory = int(sums is None)
        own.diverged = int(self.tally.non_finite_steps >= NON_FINITE_STEPS)
        with heartbeat.doing(Phase.WAITING):
            votes = self.sync.finish(own)
        if sums is None or votes.out_of_memory:
            self._statistics.restore()
            self._drop_gradients()
            return Outcome(votes, ran_out)
        with heartbeat.doing(Phase.COMPUTING), self.gate.changing():
            self._update(step)
            self._statistics.forget()
            self.finished_step = step + 1
            self.tally.add(sums, len(batch.labels))
        self._last_labels = batch.labels
        return Outcome(votes)

    def _passes(self, batch: Batch, step: int, batch_size: int) -> Figures:
        passes = split_evenly(len(batch.labels), batch_size, self.floor)
        seed = [self.config.seed, step, self.sync.world.rank]
        seed_generators(seed, self.device)
        mix = draw_mix(self.config.mixup, self.config.cutmix, batch.images.shape[1], batch.images.shape[2], seed)
        divisor = self.sync.loss_divisor(len(batch.labels), self.schedule.global_batch_size)
        other_labels = self._last_labels if len(self._last_labels) == len(batch.labels) else batch.labels
        sums: Figures = {}
        for part in passes:
            self.sync.begin_micro_batch(is_last=part is passes[-1])
            scored = self.objective.score(self._forward, batch, part, mix)
            self.scaler.scale(scored.losses.sum() / divisor).backward()
            add_pass(sums, scored, other_labels[part])
            self.sync.world.heartbeat.beat()
        return sums

    def _update(self, step: int) -> None:
        self.optimizer.prepare(step)
        self.scaler.unscale_(self.optimizer.inner)
        if self.config.clip_grad_norm:
            nn.utils.clip_grad_norm_(self._parameters, self.config.clip_grad_norm)
        self.scaler.step(self.optimizer.inner)
        self.scaler.update()
        if self.optimizer.part.is_own:
            self.optimizer.inner.zero_grad()  # it may do more than drop them
        self._drop_gradients()
        self.sync.after_update(step)
        if self.ema:
            self.ema.update(step)

    def _drop_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def published(self, step: int) -> State:
        """The weights that are validated and exported. Every rank must call it."""
        if self.ema and self.publishes_ema(step):
            return self.sync.agreed(self.ema.state)
        if self.needs_eval_mode(step):
            with self.gate.changing():
                state = self.optimizer.state_in_eval_mode(self.model)
            return self.sync.agreed(state)
        return self.sync.agreed(dict(self.model.state_dict()))

    def publishes_ema(self, step: int) -> bool:
        """Early in a run, the EMA may still be little more than the initial weights."""
        return self.ema is not None and not self.ema.schedule.lags_at(step)

    def needs_eval_mode(self, step: int) -> bool:
        """Whether only the optimizer's eval() gives the published weights."""
        return self.optimizer.has_eval_mode and not self.publishes_ema(step)

    def card_at(self, step: int) -> Card:
        """That of the published weights."""
        mean_step = self.ema.schedule.mean_step(step) if self.ema and self.publishes_ema(step) else None
        return replace(self.card, average_step=mean_step)

    def for_validation(self, step: int) -> nn.Module:
        """The model, holding the published weights until `resume_training`. Every rank must call it."""
        published = self.published(step)
        own = cloned(self.model.state_dict())
        with self.gate.changing():
            self._set_aside = own
        load_state(self.model, published)
        return self.model

    def resume_training(self) -> None:
        """Undoes all that validation did to the model, such as folding an adapter or calibrating a layer."""
        with self.gate.changing():
            self._modes.restore()
            if self._set_aside is not None:
                load_state(self.model, self._set_aside)
                self._set_aside = None

    def must_be_finite(self, state: Any) -> Iterator[torch.Tensor]:
        """The tensors of a state, at any depth, in which divergence shows."""
        if isinstance(state, torch.Tensor) and state.is_floating_point():
            yield state
        elif isinstance(state, Mapping | list | tuple):
            for name, item in state.items() if isinstance(state, Mapping) else enumerate(state):
                yield from () if name in self._infinite else self.must_be_finite(item)

    def state_dict(self) -> LearnerState:
        """That of the last finished step, even while the passes of the next are running."""
        return {
            "model": self._set_aside or self._statistics.as_remembered(self.model, self.model.state_dict()),
            "ema": dict(self.ema.state) if self.ema else None,
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "loss": self._statistics.as_remembered(self.loss.module, self.loss.changed_buffers()),
        }

    def load_state_dict(self, state: LearnerState) -> None:
        load_state(self.model, state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.loss.load_buffers(state.get("loss", {}), self.device)
        if self.ema:
            assert state["ema"] is not None
            self.ema.load_state_dict(state["ema"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
