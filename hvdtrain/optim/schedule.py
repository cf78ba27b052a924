"""The recipe in steps. The learning rate and the image size are pure functions of the step."""

import math
from dataclasses import dataclass

from hvdtrain.config import Config

NEGLIGIBLE_FRACTION = 0.01  # of the peak learning rate


@dataclass(frozen=True)
class Schedule:
    config: Config
    train_samples: int

    @property
    def global_batch_size(self) -> int:
        return min(self.config.global_batch_size, self.train_samples)

    @property
    def steps_per_epoch(self) -> int:
        return self.train_samples // self.global_batch_size

    @property
    def total_steps(self) -> int:
        return self.config.epochs * self.steps_per_epoch

    @property
    def last_step(self) -> int:
        return self.total_steps if self.config.max_steps is None else min(self.total_steps, self.config.max_steps)

    @property
    def scheduled_steps(self) -> int:
        return (self.config.schedule_epochs or self.config.epochs) * self.steps_per_epoch

    @property
    def warmup_steps(self) -> int:
        return round(self.config.warmup_epochs * self.steps_per_epoch)

    @property
    def decay_steps(self) -> int:
        """The last of the scheduled steps, over which a smooth schedule falls from its peak."""
        steps = self.scheduled_steps - self.warmup_steps
        if self.config.schedule == "wsd":
            steps = min(steps, round(self.config.decay_fraction * self.scheduled_steps))
        return max(1, steps)

    @property
    def keeping_steps(self) -> int | None:
        """The steps between the permanent checkpoints of --keep-every-epochs."""
        epochs = self.config.keep_every_epochs
        return epochs and epochs * self.steps_per_epoch

    @property
    def peak_lr(self) -> float:
        reference = self.config.reference_batch_size or self.config.global_batch_size
        return self.config.lr * (self.global_batch_size / reference if self.config.scale_lr else 1)

    def validates_at(self, step: int) -> bool:
        """Whether a regular validation is due. A run is also validated wherever it ends."""
        return step > 0 and step % (self.config.val_epochs * self.steps_per_epoch) == 0

    def lr(self, step: int) -> float:
        """The learning rate of the update that follows `step` finished ones."""
        if step >= self.scheduled_steps:
            return min(self._decayed(self.scheduled_steps), self.lr(self.scheduled_steps - 1))
        if self.config.lr_by_epoch:
            step -= step % self.steps_per_epoch
        if step >= self.warmup_steps:
            return self._decayed(step)
        if self.config.warmup_from == 0:  # so that no step is wasted, it goes by where this learning rate ends
            end = step + (self.steps_per_epoch if self.config.lr_by_epoch else 1)
            return self.peak_lr * min(end, self.warmup_steps) / self.warmup_steps
        start = self.config.lr if self.config.warmup_from == "reference" else self.config.warmup_from * self.peak_lr
        start = min(start, self.peak_lr)
        return start + (self.peak_lr - start) * step / self.warmup_steps

    def image_size(self, step: int) -> int:
        first = self.config.start_image_size
        last = self.config.image_height
        epoch = step // self.steps_per_epoch
        if first is None or epoch >= self.config.resize_epochs[1]:
            return last
        begin, end = self.config.resize_epochs
        if epoch <= begin:
            return first
        side = first + (last - first) * (epoch - begin) / (end - begin)
        stride = self.config.resize_stride
        return min(last, max(first, round(side / stride) * stride))

    def _decayed(self, step: int) -> float:
        if self.config.schedule == "step":
            milestones = [round(epoch * self.steps_per_epoch) for epoch in self.config.lr_milestones]
            return self.peak_lr * 0.1 ** sum(step >= milestone for milestone in milestones)
        decay_begins = max(self.warmup_steps, self.scheduled_steps - self.decay_steps)
        left = 1 - max(0, step - decay_begins) / self.decay_steps
        shapes = {
            "cosine": (1 - math.cos(math.pi * left)) / 2,
            "linear": left,
            "wsd": left,
            "quadratic": left**2,
            "constant": 1,
        }
        final = min(self.config.final_lr, self.peak_lr)
        return final + (self.peak_lr - final) * shapes[self.config.schedule]

    def describe(self) -> list[str]:
        config = self.config
        lines = []
        if self.global_batch_size < config.global_batch_size:
            lines.append(
                f"Lowered the global batch from {config.global_batch_size} to all {self.train_samples} samples."
            )
        scaling = f" ({config.lr:g} scaled to this batch)" if self.peak_lr != config.lr else ""
        shape: str = config.schedule
        if shape == "wsd":
            shape = f"constant, and a linear decay over the last {self.decay_steps:,} steps"
        epochs = "1 epoch" if config.epochs == 1 else f"{config.epochs} epochs"
        lines += [
            f"Global batch {self.global_batch_size}; {epochs} of {self.steps_per_epoch:,} steps.",
            f"Learning rate {self.peak_lr:.4g}{scaling} with {config.optimizer}: "
            f"{self.warmup_steps:,} steps of warm-up, then {shape}.",
        ]
        if self.total_steps > self.scheduled_steps:
            lines.append(self._describe_added_epochs())
        return lines

    def _describe_added_epochs(self) -> str:
        final = self.lr(self.scheduled_steps)
        epoch = self.config.schedule_epochs
        fact = f"The schedule ends with epoch {epoch}, and later ones keep its last learning rate, {final:.3g}."
        if final >= NEGLIGIBLE_FRACTION * self.peak_lr:
            return fact
        return f"WARNING: {fact} They will learn little. For a longer schedule, branch with --from RUN --epochs N."
