"""A model with a layer of each kind that a setting can act on, which notes how it is called."""

import torch
from torch import nn
from torchvision.ops import StochasticDepth

calls = []


class BasicBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(16, 16, 1)
        self.norm = nn.BatchNorm2d(16)
        self.drop = StochasticDepth(0, "row")

    def forward(self, features):
        layout = (len(features), features.dtype, features.is_contiguous())
        calls.append((self.training, *layout, torch.get_num_threads()))
        return features + self.drop(self.norm(self.convolution(features)))


class ScaleNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16))

    def forward(self, features):
        return features * self.weight


def network(num_classes, slope=0.0):
    stem = [nn.Conv2d(3, 16, 1), nn.LeakyReLU(slope), nn.Conv2d(16, 16, 3, 2)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), ScaleNorm(), nn.Linear(16, num_classes)]
    return nn.Sequential(*stem, BasicBlock(), BasicBlock(), *head)


def hinge(num_classes):
    return lambda logits, labels, images: nn.functional.multi_margin_loss(logits, labels, reduction="none")


def by_columns(num_classes):
    return lambda logits, labels, images, columns: hinge(num_classes)(logits, labels, images) * columns.get("weight", 1)
