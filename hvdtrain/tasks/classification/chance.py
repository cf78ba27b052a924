"""Notices a run that stays at chance, or falls back to it, and names the likely cause."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.accumulator import MetricAccumulator, Sums
from hvdtrain.runtime.job import Job
from hvdtrain.tasks.classification.metrics import Totals
from hvdtrain.training.state import RunState

LOOK_STEPS = 50
SAMPLES_A_CLASS = 500  # in a window, which is one look or more
WINDOWS = 2  # at chance in a row: one may be a slow start
CLEAR_SHARE = 0.1  # of the way from chance to no mistakes
LOSS_JUMP = 1.5
LOWER_THE_RATE = "Lower --lr, or add --warmup-epochs or --clip-grad-norm, in a new --run-dir."


class Hits(NamedTuple):
    """`lucky` is what the same answers score on other images' labels. So chance holds for any balance of classes."""

    correct: float = 0
    lucky: float = 0
    samples: float = 0

    def beats_luck(self, deviations: float) -> bool:
        hits = self.correct + self.lucky
        return self.correct - self.lucky > deviations * math.sqrt(min(hits, 2 * self.samples - hits))

    @property
    def is_far_above_luck(self) -> bool:
        return self.correct - self.lucky >= CLEAR_SHARE * (self.samples - self.lucky)

    @property
    def is_at_chance(self) -> bool:
        return not self.beats_luck(3) and not self.is_far_above_luck

    @property
    def has_learned(self) -> bool:
        return self.beats_luck(5) and self.is_far_above_luck

    def __str__(self) -> str:
        return f"top-1 is {self.correct / self.samples:.2%}, and {self.lucky / self.samples:.2%} on shuffled labels"


class ChanceWatch:
    """Every rank calls it, and all come to the same verdict. It reads only what the tally has on the host already."""

    def __init__(self, job: Job, schedule: Schedule, state: RunState, tally: MetricAccumulator, classes: int) -> None:
        self._job = job
        self._schedule = schedule
        self._state = state
        self._tally = tally
        self._classes = classes
        self._windows_at_chance = 0

    def after_step(self) -> None:
        state = self._state
        if state.step % LOOK_STEPS:
            return
        window = self._on_all_ranks([self._tally.window])
        # Where one class has nearly all the images, it takes longer to see enough of the others.
        if window.samples < SAMPLES_A_CLASS * self._classes or window.samples - window.lucky < SAMPLES_A_CLASS:
            return
        self._tally.window = Sums()
        state.has_learned |= window.has_learned
        self._windows_at_chance = self._windows_at_chance + 1 if window.is_at_chance else 0
        if self._windows_at_chance >= WINDOWS and self._has_had_time() and not state.at_chance:
            self._warn(f"in training, {window}", self._why_nothing_is_learned())

    def after_validation(self, totals: Totals) -> None:
        state = self._state
        hits = Hits(totals.correct.sum(), float(totals.samples @ totals.guessed) / totals.count, totals.count)
        if (totals.samples > 0).sum() < 2:  # no answer could show that it depends on the image
            return
        if not hits.is_at_chance:
            state.has_learned |= bool(hits.has_learned)
            if state.at_chance:
                self._job.console.say("The run is no longer at chance.")
            state.at_chance = None
            return
        is_last = state.is_finished(self._schedule.last_step)
        if not self._has_had_time() or (not is_last and state.step < WINDOWS * LOOK_STEPS):
            return
        if self._on_all_ranks(self._tally.latest).has_learned:
            self._warn(f"in validation, {hits}", self._why_only_training_is_learned(), may_have_fallen=False)
        elif is_last and not state.at_chance:
            self._warn(f"in validation, {hits}", self._why_nothing_is_learned())

    def _has_had_time(self) -> bool:
        """Neither a trial of a few steps shows anything, nor the low rates early in a warm-up."""
        schedule = self._schedule
        enough = max(min(LOOK_STEPS, schedule.total_steps), schedule.warmup_steps / 2)
        return self._state.step >= enough and not schedule.config.synthetic

    def _warn(self, evidence: str, cause: str, may_have_fallen: bool = True) -> None:
        state = self._state
        verdict = "has fallen back to" if state.has_learned and may_have_fallen else "is at"
        state.at_chance = f"WARNING: The run {verdict} chance at step {state.step}: {evidence}. {cause}"
        self._job.console.say(state.at_chance)

    def _why_nothing_is_learned(self) -> str:
        losses = torch.tensor([self._tally.first_loss, self._tally.highest_loss])
        first, highest = (self._job.world.sum(losses, "chance.losses") / self._job.world.size).tolist()
        if not self._schedule.peak_lr:
            return "The learning rate is zero. Raise --lr, in a new --run-dir."
        if highest > LOSS_JUMP * first > 0:
            return f"The loss rose from {first:.3g} to {highest:.3g}, so the rate is likely too high. {LOWER_THE_RATE}"
        if self._state.has_learned:
            return f"The rate is likely too high. {LOWER_THE_RATE}"
        window_steps = max(LOOK_STEPS, SAMPLES_A_CLASS * self._classes / self._schedule.global_batch_size)
        if self._state.step < WINDOWS * window_steps:
            return "So few steps may not be enough. If more do not help, try another --lr."
        return (
            f"Likely the rate of {self._schedule.peak_lr:.3g} is far too low or too high: try another --lr. "
            "Or the labels do not belong to the images: look at them with `hvdtrain inspect`."
        )

    def _why_only_training_is_learned(self) -> str:
        averaged = self._schedule.config.averages_weights
        return (
            "The training images are being learned, so likely the validation labels are not those of their images: "
            "look at them with `hvdtrain inspect`. Or the model only memorises, or its BatchNorm statistics "
            f"{'or the moving average ' if averaged else ''}lag behind."
        )

    def _on_all_ranks(self, sums: Iterable[Sums]) -> Hits:
        own = torch.tensor(
            [Hits(), *(Hits(each.correct, each.lucky, each.samples) for each in sums)], dtype=torch.float64
        )
        return Hits(*self._job.world.sum(own.sum(0), "chance").tolist())
