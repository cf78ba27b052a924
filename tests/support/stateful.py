"""A model, a loss and a hook with every kind of state and chance that could tie a result to the ranks."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.parametrizations import spectral_norm


class Drifting(nn.Module):
    """Remembers its inputs in extra state, and in a buffer that it makes at the first of them."""

    def __init__(self):
        super().__init__()
        self.level = 0.0
        self.register_buffer("centre", None)

    def forward(self, features):
        if self.training:
            self.level = 0.5 * self.level + 0.1 * features.mean().item()
            mean = features.detach().mean(0)
            self.centre = mean if self.centre is None else self.centre.lerp(mean, 0.1)
        return features - self.level - (0 if self.centre is None else self.centre)

    def get_extra_state(self):
        return self.level

    def set_extra_state(self, level):
        self.level = level


class Noisy(nn.Module):
    """Draws from all three global generators, and in eval mode too."""

    def forward(self, features):
        return features * (1 + 0.01 * (random.random() + np.random.rand() + torch.rand_like(features)))


def with_statistics(num_classes):
    """Each way in which a layer keeps running statistics. One layer is called twice."""
    twice = nn.BatchNorm2d(4, momentum=0.2)
    return nn.Sequential(
        nn.Conv2d(1, 4, 4, stride=4, bias=False),
        twice,
        nn.Tanh(),
        nn.InstanceNorm2d(4, track_running_stats=True),
        nn.Conv2d(4, 4, 3, bias=False),
        twice,
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.BatchNorm1d(100, momentum=None),
        nn.Linear(100, num_classes),
    )


def with_everything(num_classes):
    *body, _ = with_statistics(num_classes)
    return nn.Sequential(*body, Drifting(), Noisy(), spectral_norm(nn.Linear(100, num_classes)))


class OverPairs(nn.Module):
    def __init__(self, num_classes):
        super().__init__()

    def forward(self, outputs, labels, images):
        nearness = (outputs @ outputs.T).softmax(1).diagonal()
        return cross_entropy(outputs, labels, reduction="none") + 0.1 * nearness


class Shaking:
    def after_step(self, run):
        with torch.no_grad():
            first = next(run.model.parameters())
            first += 1e-3 * torch.randn_like(first)
