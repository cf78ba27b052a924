"""The EMA of the weights. As in torchvision's reference, its decay follows the batch and the epochs."""

import math
from typing import Any

import torch
from torch import nn

from hvdtrain.errors import JobError
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.state.copying import copied
from hvdtrain.runtime.state.modules import EXTRA_STATE, State, buffer_names, cloned

RUNNING_STATISTICS = ("running_mean", "running_var")
LEAST_PROGRESS = 1 / 3  # at its worst, the EMA of torchvision's ResNet-50 V2 stands at 45% of the steps
USUAL_INTERVAL = 32
LEAST_UPDATES = 40  # in a short run


class EmaSchedule:
    """When the EMA is updated, and by how much. During warm-up it is a copy of the weights."""

    def __init__(self, schedule: Schedule) -> None:
        config = schedule.config
        self._warmup_steps = schedule.warmup_steps
        self._last_step = schedule.total_steps
        self.interval = USUAL_INTERVAL if config.ema_steps == "auto" else config.ema_steps
        if config.ema_steps == "auto" or config.ema_max_lag:
            self.interval = min(self.interval, max(1, schedule.scheduled_steps // LEAST_UPDATES))
        if config.ema_half_life:
            self._weight = 1 - 0.5 ** (self.interval / config.ema_half_life)
        else:
            assert config.ema_decay is not None
            adjustment = schedule.global_batch_size * self.interval / (config.schedule_epochs or config.epochs)
            self._weight = (1 - config.ema_decay) * adjustment
        if config.ema_max_lag:
            self._weight = max(self._weight, self.interval / (config.ema_max_lag * schedule.scheduled_steps))
        self._weight = min(1.0, self._weight)
        if schedule.total_steps <= self.interval:  # it would never get past the first step, so it follows the weights
            self.interval = 1
            self._weight = 1.0

    @property
    def is_a_copy(self) -> bool:
        """At the end of the run. A trial of a few steps is let through."""
        last_update = (self._last_step - 1) // self.interval * self.interval
        return self._last_step > USUAL_INTERVAL and self.weight(last_update) == 1

    def weight(self, step: int) -> float:
        """That of the latest weights in the update that follows `step` finished ones."""
        return 1.0 if step < self._warmup_steps + self.interval else self._weight

    def mean_step(self, steps: int) -> int:
        """The mean step of the weights that the EMA holds after so many."""
        updates = range(0, steps, self.interval)
        blends = len(updates[math.ceil(self._warmup_steps / self.interval) + 1 :])  # the others are copies
        keep = 1 - self._weight
        lag = keep * (1 - keep**blends) / self._weight if self._weight else blends
        return round(updates[-1] + 1 - lag * self.interval) if updates else 0

    def lags_at(self, steps: int) -> bool:
        return self.mean_step(steps) < LEAST_PROGRESS * steps

    def check(self) -> None:
        """A trial of a few steps is let through, and publishes the latest weights."""
        if self._last_step > USUAL_INTERVAL and self.lags_at(self._last_step):
            raise JobError(
                f"The EMA is too slow for this run: after all {self._last_step:,} steps, it would reach about step "
                f"{self.mean_step(self._last_step):,}. Lower --ema-decay, --ema-half-life or --ema-steps, or pass "
                "--ema-max-lag 0.05 to fit the EMA to the run."
            )


class Ema:
    """Averages the parameters and the statistics of normalisation layers.

    Other state is copied, since a blend of it need not be valid: spectral norm's unit vectors would shrink.
    """

    def __init__(self, model: nn.Module, schedule: Schedule) -> None:
        self.schedule = EmaSchedule(schedule)
        self.state = cloned(model.state_dict())
        self._model = model
        self._copied = {
            f"{prefix}.{name}" if prefix else name
            for prefix, module in model.named_modules(remove_duplicate=False)
            for name in (*buffer_names(module), EXTRA_STATE)
            if name not in RUNNING_STATISTICS
        }

    @torch.no_grad()
    def update(self, step: int) -> None:
        if step % self.schedule.interval:
            return
        weight = self.schedule.weight(step)
        for name, current in self._model.state_dict().items():
            if self._is_averaged(name, current):
                self.state[name].lerp_(current, weight)
            else:
                self.state[name] = copied(current)

    def state_dict(self) -> State:
        return dict(self.state)

    def load_state_dict(self, saved: State) -> None:
        for name, value in saved.items():
            if self._is_averaged(name, value):
                self.state[name].copy_(value)  # onto the device, and into the model's memory format
            else:
                self.state[name] = copied(value)

    def _is_averaged(self, name: str, value: Any) -> bool:
        if name in self._copied or name not in self.state or not isinstance(value, torch.Tensor):
            return False
        return (value.is_floating_point() or value.is_complex()) and value.shape == self.state[name].shape
