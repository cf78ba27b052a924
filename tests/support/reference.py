"""Training as plain PyTorch has it: one process, one pass, no fused kernels, and none of the product's data path."""

import math

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from tests.support import models
from tests.support.samples import digit_arrays

# What mnist.yaml is overridden with, wherever a run is compared with this file.
SETTINGS = {
    "model": "tests.support.models:smooth",
    "global_batch_size": 50,
    "lr": 0.05,
    "scale_lr": False,
    "schedule": "cosine",
    "final_lr": 0,
    "epochs": 2,
    "warmup_epochs": 0.25,
    "weight_decay": 0.01,
    "clip_grad_norm": None,
    "max_steps": 20,
}


def cnn():
    return models.smooth(10)


def batches(steps, size=50):
    images, labels = digit_arrays(640, seed=640)
    inputs = (torch.tensor(images)[:, None] / 255 - 0.1307) / 0.3081
    for step in range(steps):
        epoch, place = divmod(step, 640 // size)
        rows = np.random.RandomState([0, epoch]).permutation(640)[place * size : (place + 1) * size]
        yield inputs[rows], torch.tensor(labels[rows])


def rate(step, size=50):
    per_epoch = 640 // size
    warmup = round(per_epoch / 4)
    if step < warmup:
        return 0.05 * (step + 1) / warmup
    return 0.025 * (1 + math.cos(math.pi * (step - warmup) / (2 * per_epoch - warmup)))


def seeded(factory):
    torch.manual_seed(0)
    return factory()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, nesterov=True, weight_decay=0.01)


def update(model, optimizer, inputs, labels, lr, clip=None):
    optimizer.param_groups[0]["lr"] = lr
    optimizer.zero_grad()
    cross_entropy(model(inputs), labels, label_smoothing=0.1).backward()
    if clip:
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()


def train(factory, make_optimizer=sgd, steps=20, size=50, clip=None, lr_factor=1):
    model = seeded(factory)
    optimizer = make_optimizer(model)
    for step, (inputs, labels) in enumerate(batches(steps, size)):
        update(model, optimizer, inputs, labels, rate(step, size) * lr_factor, clip)
    return model.state_dict()
