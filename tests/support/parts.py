"""Losses, optimizers, transforms and hooks, as a researcher would write them."""

import os
import random
import signal

import numpy as np
import torch
from PIL import ImageEnhance
from torch import nn
from torch.nn.functional import cross_entropy


class TwoHeads(nn.Module):
    def __init__(self, num_classes, width=8, dropout=0.0):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(784, width), nn.GELU(), nn.Dropout(dropout))
        self.auxiliary, self.head = nn.Linear(width, num_classes), nn.Linear(width, num_classes)

    def forward(self, images):
        features = self.body(images)
        return self.head(features), self.auxiliary(features)


class Taught(nn.Module):
    """KILL_AT=N kills the process in its N-th pass."""

    def __init__(self, num_classes, share=0.5):
        super().__init__()
        self.teacher = nn.Sequential(nn.Flatten(), nn.Linear(784, num_classes), nn.BatchNorm1d(num_classes))
        self.share, self._passes = share, 0

    def forward(self, outputs, labels, images):
        self._passes += 1
        if str(self._passes) == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), signal.SIGKILL)
        soft = cross_entropy(outputs[1], self.teacher(images).float().softmax(1), reduction="none")
        return {"hard": cross_entropy(outputs[0], labels, reduction="none"), "soft": self.share * soft}


class Centres(Taught):
    """A centre for each class, which learns, beside a teacher, which does not."""

    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.centres = nn.Embedding(num_classes, num_classes)
        self.log_scale = nn.Parameter(torch.zeros(()))

    def forward(self, outputs, labels, images):
        pull = (outputs[1] - self.centres(labels)).square().mean(1)
        return super().forward(outputs, labels, images) | {"pull": pull / self.log_scale.exp() + self.log_scale}


class NoisyMomentum(torch.optim.Optimizer):
    """It keeps state for each tensor and in each group, draws noise, and gives the head twice the rate."""

    def __init__(self, groups, lr, momentum, model, noise=0.0):
        head = list(model.head.parameters())
        rest = [each for group in groups for each in group["params"] if each not in set(head)]
        super().__init__([{"params": rest}, {"params": head, "lr": 2 * lr}], {"lr": lr, "steps": 0})
        self.momentum, self.noise = momentum, noise

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for weight in group["params"]:
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                average.lerp_(weight.grad, 1 - self.momentum)
                change = average / (1 - self.momentum ** group["steps"]) + self.noise * torch.randn_like(weight)
                weight -= group["lr"] * change


def jitter(degrees=10):
    def transform(image):
        shifted = image.rotate(random.uniform(-degrees, degrees), translate=(np.random.randint(3), 0))
        return ImageEnhance.Brightness(shifted).enhance(0.5 + torch.rand(()).item())

    return transform


class Counting:
    """Logs how many steps it has seen. One rank alone asks to stop."""

    def __init__(self, stop_at=None, rank=0):
        self.steps, self.stop_at, self.rank = [], stop_at, rank

    def after_step(self, run):
        self.steps.append(run.step)
        run.log(seen=len(self.steps))
        if (run.step, run.rank) == (self.stop_at, self.rank):
            run.stop()

    def after_validation(self, run):
        run.log(earliness=-run.step * (1 - run.rank))

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]
