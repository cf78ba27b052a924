"""Lion, which steps by a sign, and a hook that watches it: python examples/new_optimizer.py [MNIST FOLDER]"""

import sys
from typing import Any

import torch

import hvdtrain


class Lion(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], lr: float, fast: float = 0.9, slow: float = 0.99) -> None:
        super().__init__(groups, {"lr": lr, "fast": fast, "slow": slow})  # each group brings its weight_decay

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                state = self.state[weight]  # it is saved, so the run resumes exactly
                if not state:
                    state["average"] = torch.zeros_like(weight)
                direction = state["average"].lerp(weight.grad, 1 - group["fast"]).sign()
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
                state["average"].lerp_(weight.grad, 1 - group["slow"])


class WeightNorm:
    def after_validation(self, run: Any) -> None:
        run.log(weight_norm=torch.nn.utils.get_total_norm(run.model.parameters()))
        if run.validation["val_top1"] >= 99:
            run.stop()


folder = sys.argv[1] if len(sys.argv) > 1 else None
settings = {"data_dir": folder, "global_batch_size": 32, "lr": 3e-4, "final_lr": 0, "scale_lr": False}
config = hvdtrain.load_config("mnist.yaml", run_dir="runs/lion", **settings)
hvdtrain.train(config, optimizer=Lion, hooks=[WeightNorm()])
