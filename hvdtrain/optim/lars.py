"""LARS: layer-wise adaptive rate scaling, for large batches."""

import torch

from hvdtrain.optim.groups import NO_DECAY, Groups


class Lars(torch.optim.Optimizer):
    """MLPerf's: the learning rate and the trust ratio enter before the momentum. Without decay, there is no ratio."""

    _step_supports_amp_scaling = True  # GradScaler then hands over `found_inf` instead of waiting to read it

    def __init__(
        self, groups: Groups, lr: float, momentum: float, weight_decay: float, trust_coefficient: float = 0.001
    ) -> None:
        defaults = {
            "lr": lr,
            "trust_coefficient": trust_coefficient,
            "momentum": momentum,
            "weight_decay": weight_decay,
        }
        super().__init__(groups, defaults)
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        overflow = getattr(self, "found_inf", None)
        for group in self.param_groups:
            weights = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not weights:
                continue
            gradients = [weight.grad for weight in weights]
            decay = group["weight_decay"]
            lrs = torch.full((len(weights),), float(group["lr"]), device=weights[0].device)
            if not group.get(NO_DECAY):
                weight_norms = torch.stack(torch._foreach_norm(weights))
                gradient_norms = torch.stack(torch._foreach_norm(gradients))
                trust = group["trust_coefficient"] * weight_norms / (gradient_norms + decay * weight_norms)
                lrs *= torch.where((weight_norms > 0) & (gradient_norms > 0), trust, 1)
            buffers = [self.state[weight]["momentum_buffer"] for weight in weights]
            velocities = torch._foreach_add(gradients, weights, alpha=decay)
            torch._foreach_mul_(velocities, list(lrs))
            torch._foreach_add_(velocities, buffers, alpha=group["momentum"])
            if overflow is None:
                torch._foreach_copy_(buffers, velocities)
                torch._foreach_sub_(weights, velocities)
                continue
            for weight, buffer, velocity in zip(weights, buffers, velocities, strict=True):
                torch.where(overflow.view(()) > 0, buffer, velocity, out=buffer)
                weight.sub_(torch.where(overflow.view(()) > 0, 0, velocity))
