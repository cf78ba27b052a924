"""The EMA of the weights. As in torchvision's reference, its decay follows the batch and the epochs."""

import math

import torch
from torch import nn

from hvdtrain.errors import JobError
from hvdtrain.models.card import LEAST_AVERAGE_PROGRESS
from hvdtrain.models.state import EXTRA_STATE, State, clone, cloned
from hvdtrain.training.schedule import Schedule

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
        return self.mean_step(steps) < LEAST_AVERAGE_PROGRESS * steps

    def check(self) -> None:
        """A trial of a few steps is let through, and publishes the latest weights."""
        if self._last_step > USUAL_INTERVAL and self.lags_at(self._last_step):
            raise JobError(
                f"The EMA is too slow for this run: after all {self._last_step:,} steps, it would stand at about step "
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
            if not isinstance(module, nn.modules.batchnorm._NormBase)
            for name in (*module._buffers, EXTRA_STATE)
        }

    @torch.no_grad()
    def update(self, step: int) -> None:
        if step % self.schedule.interval:
            return
        weight = self.schedule.weight(step)
        for name, current in self._model.state_dict().items():
            is_real = isinstance(current, torch.Tensor) and (current.is_floating_point() or current.is_complex())
            if is_real and name not in self._copied:
                self.state[name].lerp_(current, weight)
            else:
                self.state[name] = clone(current)

    def load_state_dict(self, saved: State) -> None:
        for name, value in saved.items():
            if isinstance(value, torch.Tensor) and name not in self._copied:
                self.state[name].copy_(value)
            else:
                self.state[name] = clone(value)
