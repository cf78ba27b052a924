"""airbench's optimizer: SGD with quick BatchNorm biases, and a lookahead that pulls harder as the run goes on."""

from typing import Any

import torch
from torch import nn

from hvdtrain.config import Config
from hvdtrain.eager import eager
from hvdtrain.models.airbench import Whitening
from hvdtrain.models.frozen_layers import BatchNorm
from hvdtrain.optim.groups import Groups

Sgd: Any = eager(torch.optim.SGD)
LOOKAHEAD_STEPS = 5
FINAL_SLOW_FRACTION = 0.95**LOOKAHEAD_STEPS


class AirbenchSgd(Sgd):
    def __init__(
        self,
        groups: Groups,
        lr: float,
        momentum: float,
        nesterov: bool,
        weight_decay: float,
        model: nn.Module,
        total_steps: int,
        config: Config,
        norm_lr_scale: float = 64,
        whitening_epochs: float = 3,
    ) -> None:
        groups = _with_scaled_norm_lr(groups, model, norm_lr_scale)
        # Fused, it is called even for a step that overflows in fp16, so its count stays the run's.
        super().__init__(groups, lr, momentum, weight_decay=weight_decay, nesterov=nesterov, fused=True)
        self._model = model
        self._total_steps = total_steps
        self._whitenings = [module for module in model.modules() if isinstance(module, Whitening)]
        self._whitening_steps = whitening_epochs * total_steps / (config.schedule_epochs or config.epochs)
        self._slow = [tensor.detach().clone() for tensor in self._fast()]
        self._set_steps(0)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        super().step()
        self._set_steps(self._steps + 1)
        if self._steps % LOOKAHEAD_STEPS == 0:
            self._look_ahead(FINAL_SLOW_FRACTION * min(1, self._steps / self._total_steps) ** 3)
        if self._steps == self._total_steps > LOOKAHEAD_STEPS:  # the slow weights are the result, if they have moved
            self._look_ahead(1)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "steps": self._steps, "slow": self._slow}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        for slow, stored in zip(self._slow, saved["slow"], strict=True):
            slow.copy_(stored)
        self._set_steps(saved["steps"])

    def _set_steps(self, steps: int) -> None:
        self._steps = steps
        for whitening in self._whitenings:
            whitening.let_bias_learn(steps < self._whitening_steps)

    def _look_ahead(self, slow_fraction: float) -> None:
        for slow, fast in zip(self._slow, self._fast(), strict=True):
            fast.copy_(slow.lerp_(fast, 1 - slow_fraction))

    def _fast(self) -> list[torch.Tensor]:
        """All that training changes, with BatchNorm's statistics."""
        trained = [parameter for group in self.param_groups for parameter in group["params"]]
        return trained + [buffer for buffer in self._model.buffers() if buffer.is_floating_point()]


def _with_scaled_norm_lr(groups: Groups, model: nn.Module, scale: float) -> Groups:
    """They learn `scale` times as fast, and decay no faster."""
    norms = {each for module in model.modules() if isinstance(module, BatchNorm) for each in module.parameters()}
    split = []
    for group in groups:
        scaled = {"lr": group["lr"] * scale, "weight_decay": group["weight_decay"] / scale}
        split.append(group | {"params": [each for each in group["params"] if each not in norms]})
        split.append(group | scaled | {"params": [each for each in group["params"] if each in norms]})
    return [group for group in split if group["params"]]
