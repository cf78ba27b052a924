"""Notices a run that stays at chance, or falls back to it, and names the likely cause."""

import math
import operator
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.accumulator import LOSS, SAMPLES, MetricAccumulator, Sums
from hvdtrain.runtime.job import Job
from hvdtrain.tasks.classification.metrics import ClassTotals

CORRECT = "correct"
LUCKY = "lucky"  # predictions that are right for another image
LATEST_STEPS = 10
CHECK_EVERY_STEPS = 50
SAMPLES_PER_CLASS = 500  # in a window, which lasts for one check or more
WINDOWS = 2  # at chance in a row: one may be a slow start
CLEAR_FRACTION = 0.1  # of the way from chance to no mistakes
LOSS_JUMP = 1.5
LOWER_THE_LR = "Lower --lr, or add --warmup-epochs or --clip-grad-norm, in a new --run-dir."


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
        return self.correct - self.lucky >= CLEAR_FRACTION * (self.samples - self.lucky)

    @property
    def is_at_chance(self) -> bool:
        return not self.beats_luck(3) and not self.is_far_above_luck

    @property
    def has_learned(self) -> bool:
        return self.beats_luck(5) and self.is_far_above_luck

    def __str__(self) -> str:
        return f"top-1 is {self.correct / self.samples:.2%}, and {self.lucky / self.samples:.2%} on shuffled labels"


class ChanceWatch:
    """Every rank calls it, and all come to the same verdict. It reads only what is on the host already."""

    def __init__(self, job: Job, schedule: Schedule, metrics: MetricAccumulator, classes: int) -> None:
        self.warning: str | None = None
        self._has_learned = False  # it was clearly above chance at some time
        self._job = job
        self._schedule = schedule
        self._classes = classes
        self._window = Hits()
        self._windows_at_chance = 0
        self._latest: deque[Hits] = deque(maxlen=LATEST_STEPS)
        self._first_loss = 0.0
        self._highest_loss = 0.0
        metrics.subscribe(self._count)

    def state_dict(self) -> dict[str, Any]:
        return {"has_learned": self._has_learned, "warning": self.warning}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._has_learned = state["has_learned"]
        self.warning = state["warning"]

    def summary_fields(self) -> dict[str, Any]:
        return {"at_chance": self.warning}

    def after_step(self, step: int) -> None:
        if step % CHECK_EVERY_STEPS:
            return
        window = self._on_all_ranks([self._window])
        # Where one class has nearly all the images, it takes longer to see enough of the others.
        if window.samples < SAMPLES_PER_CLASS * self._classes or window.samples - window.lucky < SAMPLES_PER_CLASS:
            return
        self._window = Hits()
        self._has_learned |= window.has_learned
        self._windows_at_chance = self._windows_at_chance + 1 if window.is_at_chance else 0
        if self._windows_at_chance >= WINDOWS and self._has_had_time(step) and not self.warning:
            self._warn(step, f"in training, {window}", self._why_nothing_is_learned(step))

    def after_validation(self, step: int, is_last: bool, totals: ClassTotals) -> None:
        hits = Hits(totals.correct.sum(), float(totals.samples @ totals.guessed) / totals.count, totals.count)
        if (totals.samples > 0).sum() < 2:  # no answer could show that it depends on the image
            return
        if not hits.is_at_chance:
            self._has_learned |= bool(hits.has_learned)
            if self.warning:
                self._job.console.say("The run is no longer at chance.")
            self.warning = None
            return
        if not self._has_had_time(step) or (not is_last and step < WINDOWS * CHECK_EVERY_STEPS):
            return
        if self._on_all_ranks(self._latest).has_learned:
            self._warn(step, f"in validation, {hits}", self._why_only_training_is_learned(), may_have_fallen=False)
        elif is_last and not self.warning:
            self._warn(step, f"in validation, {hits}", self._why_nothing_is_learned(step))

    def _count(self, sums: Sums) -> None:
        if not sums[SAMPLES]:  # this rank is idle
            return
        hits = Hits(sums[CORRECT], sums[LUCKY], sums[SAMPLES])
        self._window = Hits(*map(operator.add, self._window, hits))
        self._latest.append(hits)
        loss = sums[LOSS] / sums[SAMPLES]
        if math.isfinite(loss):
            self._first_loss = self._first_loss or loss
            self._highest_loss = max(self._highest_loss, loss)

    def _has_had_time(self, step: int) -> bool:
        """A trial of a few steps shows nothing, and nor do the low learning rates early in a warm-up."""
        schedule = self._schedule
        enough = max(min(CHECK_EVERY_STEPS, schedule.total_steps), schedule.warmup_steps / 2)
        return step >= enough and not schedule.config.synthetic

    def _warn(self, step: int, evidence: str, cause: str, may_have_fallen: bool = True) -> None:
        verdict = "has fallen back to" if self._has_learned and may_have_fallen else "is at"
        self.warning = f"WARNING: The run {verdict} chance at step {step}: {evidence}. {cause}"
        self._job.console.say(self.warning)

    def _why_nothing_is_learned(self, step: int) -> str:
        world = self._job.world
        losses = torch.tensor([self._first_loss, self._highest_loss])
        first, highest = (world.sum(losses, "chance.losses") / world.size).tolist()
        if not self._schedule.peak_lr:
            return "The learning rate is zero. Raise --lr, in a new --run-dir."
        if highest > LOSS_JUMP * first > 0:
            rise = f"The loss rose from {first:.3g} to {highest:.3g}"
            return f"{rise}, so the learning rate is likely too high. {LOWER_THE_LR}"
        if self._has_learned:
            return f"The learning rate is likely too high. {LOWER_THE_LR}"
        window_steps = max(CHECK_EVERY_STEPS, SAMPLES_PER_CLASS * self._classes / self._schedule.global_batch_size)
        if step < WINDOWS * window_steps:
            return "So few steps may not be enough. If more do not help, try another --lr."
        return (
            f"Likely the learning rate of {self._schedule.peak_lr:.3g} is far too low or too high: try another --lr. "
            "Or the labels do not belong to the images: look at them with `hvdtrain inspect`."
        )

    def _why_only_training_is_learned(self) -> str:
        averaged = self._schedule.config.averages_weights
        return (
            "The training images are being learned, so likely the validation labels are not those of their images: "
            "look at them with `hvdtrain inspect`. Or the model only memorises, or its BatchNorm statistics "
            f"{'or the EMA ' if averaged else ''}lag behind."
        )

    def _on_all_ranks(self, hits: Iterable[Hits]) -> Hits:
        own = torch.tensor([Hits(), *hits], dtype=torch.float64).sum(0)
        return Hits(*self._job.world.sum(own, "chance").tolist())
