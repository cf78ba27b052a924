"""The optimizers, and the moving average of the weights."""

import copy
import math
from typing import Any

import torch
from torch import nn

from hvdtrain.config import Config
from hvdtrain.eager import eager
from hvdtrain.models.building import BatchNorm
from hvdtrain.training.schedule import Schedule

NORMS = (BatchNorm, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.modules.instancenorm._InstanceNorm)
TRUST_COEFFICIENT = 0.001


def make_optimizer(model: nn.Module, config: Config) -> torch.optim.Optimizer:
    spared = {
        id(parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if (isinstance(module, NORMS) and config.no_decay_on != "nothing")
        or (name.endswith("bias") and config.no_decay_on == "norm_and_bias")
    }
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [each for each in trained if id(each) not in spared], "weight_decay": config.weight_decay},
        {"params": [each for each in trained if id(each) in spared], "weight_decay": 0.0, "spared": True},
    ]
    groups = [group for group in groups if group["params"]]
    if config.optimizer in ("adam", "adamw"):
        kind = torch.optim.Adam if config.optimizer == "adam" else torch.optim.AdamW
        return eager(kind)(groups, config.lr, betas=(config.momentum, 0.999), fused=True)
    optimizer: torch.optim.Optimizer
    if config.optimizer == "lars":
        optimizer = eager(Lars)(groups, {"lr": config.lr, "momentum": config.momentum})
    else:
        nesterov = config.nesterov and config.momentum > 0
        optimizer = eager(torch.optim.SGD)(groups, config.lr, config.momentum, nesterov=nesterov, fused=True)
    # Fused SGD leaves its buffers uninitialised if its first step overflows, and fails if only some exist.
    for parameter in trained if config.momentum or config.optimizer == "lars" else ():
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Fused kernels walk a parameter and its state in memory order, so the state must take the parameter's strides."""
    optimizer.load_state_dict({"state": saved["state"], "param_groups": optimizer.state_dict()["param_groups"]})
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and value.shape == parameter.shape and value.dim():
                state[name] = torch.empty_like(parameter).copy_(value)


class Lars(torch.optim.Optimizer):
    """MLPerf's: the rate and the trust ratio enter before the momentum, and spared tensors get no trust ratio."""

    _step_supports_amp_scaling = True  # GradScaler then hands over `found_inf` instead of waiting to read it

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        overflow = getattr(self, "found_inf", None)
        for group in self.param_groups:
            weights = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not weights:
                continue
            gradients, decay = [weight.grad for weight in weights], group["weight_decay"]
            rates = torch.full((len(weights),), float(group["lr"]), device=weights[0].device)
            if not group.get("spared"):
                size, pull = (torch.stack(torch._foreach_norm(tensors)) for tensors in (weights, gradients))
                rates *= torch.where((size > 0) & (pull > 0), TRUST_COEFFICIENT * size / (pull + decay * size), 1)
            buffers = [self.state[weight]["momentum_buffer"] for weight in weights]
            velocities = torch._foreach_add(gradients, weights, alpha=decay)
            torch._foreach_mul_(velocities, list(rates))
            torch._foreach_add_(velocities, buffers, alpha=group["momentum"])
            if overflow is None:
                torch._foreach_copy_(buffers, velocities)
                torch._foreach_sub_(weights, velocities)
                continue
            for weight, buffer, velocity in zip(weights, buffers, velocities, strict=True):
                torch.where(overflow.view(()) > 0, buffer, velocity, out=buffer)
                weight.sub_(torch.where(overflow.view(()) > 0, 0, velocity))


class MovingAverage:
    """As torchvision's reference: buffers too, a decay adjusted to the batch and the epochs, and none in warm-up."""

    def __init__(self, model: nn.Module, schedule: Schedule) -> None:
        config = schedule.config
        assert config.ema_decay is not None
        self.model, self._source = copy.deepcopy(model).requires_grad_(False), model
        self._every, self._warmup_steps = config.ema_steps, schedule.warmup_steps
        adjustment = schedule.global_batch_size * config.ema_steps / (config.schedule_epochs or config.epochs)
        self._weight = min(1.0, (1 - config.ema_decay) * adjustment)
        if schedule.total_steps <= self._every:  # it would never get past the first step, so it follows the weights
            self._every, self._weight = 1, 1.0

    def mean_step(self, steps: int) -> int:
        """The mean step of the weights that it holds after so many."""
        updates = range(0, steps, self._every)
        blends = len(updates[math.ceil(self._warmup_steps / self._every) + 1 :])  # the others are copies
        keep = 1 - self._weight
        lag = keep * (1 - keep**blends) / self._weight if self._weight else blends
        return round(updates[-1] + 1 - lag * self._every) if updates else 0

    @torch.no_grad()
    def update(self, step: int) -> None:
        if step % self._every:
            return
        weight = 1.0 if step < self._warmup_steps + self._every else self._weight
        for average, current in zip(self.model.state_dict().values(), self._source.state_dict().values(), strict=True):
            if average.is_floating_point():
                average.lerp_(current, weight)
            else:
                average.copy_(current)
