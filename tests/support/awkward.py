"""Models, optimizers and data sets that work in a plain PyTorch loop, and are easy for a trainer to get wrong.

To add one, write it here and list it in CASES. Images are 3 x 8 x 8.
"""

import sqlite3
import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

PIXELS = 3 * 8 * 8


def with_head(num_classes, *layers, width=PIXELS):
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width, num_classes))


def plain(num_classes):
    return with_head(num_classes, nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), width=144)


class FoldingAdapter(nn.Linear):
    """A LoRA layer that adds its adapter into its frozen weight in eval(), and takes it out again in train()."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.requires_grad_(False)
        self.down = nn.Parameter(torch.randn(2, inputs) / 4)
        self.up = nn.Parameter(torch.zeros(outputs, 2))
        self.is_folded = False

    def train(self, mode=True):
        if self.is_folded == mode:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down).data
            self.is_folded = not mode
        return super().train(mode)

    def forward(self, features):
        result = super().forward(features)
        return result if self.is_folded else result + features @ self.down.T @ self.up.T


def folding_adapter(num_classes):
    return with_head(num_classes, nn.Flatten(), FoldingAdapter(PIXELS, 8), nn.Tanh(), width=8)


def folding_adapter_in_eval_mode(num_classes):
    return folding_adapter(num_classes).eval()


class Calibrated(nn.Module):
    """Takes its scale from the first batch that it sees in any mode."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.tensor(-1.0))

    def forward(self, images):
        scale = torch.where(self.scale >= 0, self.scale, images.detach().std())
        if not torch.compiler.is_exporting():
            self.scale.copy_(scale)
        return images / scale


def calibrated(num_classes):
    return with_head(num_classes, Calibrated())


class Centred(nn.Module):
    """Its buffer gets a shape from the first batch, which torch alone cannot load again."""

    def __init__(self, at_first):
        super().__init__()
        self.register_buffer("centre", at_first)

    def forward(self, images):
        if self.training:
            latest = images.detach().mean(0)
            is_new = self.centre is None or self.centre.shape != latest.shape
            self.centre = latest if is_new else (self.centre + 3 * latest) / 4
        return images if self.centre is None else images - self.centre


def growing_buffer(num_classes):
    return with_head(num_classes, nn.Conv2d(3, 3, 1), Centred(torch.zeros(1)))


def buffer_that_starts_as_none(num_classes):
    return with_head(num_classes, nn.Conv2d(3, 3, 1), Centred(None))


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.history = {"batches": 0}

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = dict(state)

    def forward(self, images):
        if self.training:
            self.history["batches"] += 1
        return images / (1 + self.history["batches"] / 10)


def extra_state(num_classes):
    return with_head(num_classes, Annealed())


def spectral_norm(num_classes):
    layer = parametrizations.spectral_norm(nn.Linear(PIXELS, 8))
    return with_head(num_classes, nn.Flatten(), layer, nn.Tanh(), width=8)


def pruned(num_classes):
    model = with_head(num_classes)
    prune.l1_unstructured(model[-1], "weight", 0.5)
    return model


def tied_weights(num_classes):
    first, second = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)
    second.weight = first.weight
    return with_head(num_classes, first, nn.Tanh(), second)


def lazy_layers(num_classes):
    return nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(num_classes))


def frozen_body(num_classes):
    body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.5))
    return with_head(num_classes, body.requires_grad_(False).eval(), width=144)


def frozen_statistics(num_classes):
    model = plain(num_classes)
    model[1].eval()
    return model


def backbone_in_eval_mode(num_classes):
    """As from_pretrained() hands one out."""
    return with_head(num_classes, nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval(), width=144)


with torch.random.fork_rng():
    torch.manual_seed(1)
    BACKBONE = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh())


def shared_backbone(num_classes):
    return with_head(num_classes, BACKBONE, width=144)


class Tapped(nn.Module):
    """A hook that refers to the model hands on the features, so a deep copy of it would not work."""

    def __init__(self, num_classes):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh())
        self.head = nn.Linear(144, num_classes)
        self.tapped = []
        self.body[0].register_forward_hook(lambda module, inputs, output: self.tapped.append(output))

    def forward(self, images):
        return self.head((self.body(images) + self.tapped.pop()).flatten(1))


class FlattenedByView(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.body = nn.Conv2d(3, 4, 3)
        self.head = nn.Linear(144, num_classes)

    def forward(self, images):
        return self.head(self.body(images).tanh().view(images.shape[0], -1))


class Shuffled(nn.Module):
    """Its permutation is drawn when it is built, and is not saved."""

    def __init__(self):
        super().__init__()
        self.order = torch.randperm(PIXELS)

    def forward(self, images):
        return images.flatten(1)[:, self.order]


def unsaved_permutation(num_classes):
    return with_head(num_classes, Shuffled())


class Particular(nn.Sequential):
    """Its train() returns nothing, it hooks a gradient, and it trains only on batches that it can split in three."""

    def __init__(self, num_classes):
        super().__init__(*plain(num_classes))

    def train(self, mode=True):
        super().train(mode)
        self[1].eval()

    def forward(self, images):
        logits = super().forward(images)
        if self.training:
            logits.register_hook(lambda gradient: gradient / 2)
            logits = logits.view(3, -1, logits.shape[1]).flatten(0, 1)
        return logits


def without_a_linear_layer(num_classes):
    return nn.Sequential(nn.Flatten(2), nn.Conv1d(3, num_classes, 64), nn.Flatten())


def scripted(num_classes):
    return torch.jit.script(plain(num_classes))


def sgd(groups, lr):
    return torch.optim.SGD(groups, lr, momentum=0.5)


class ScheduleFree(torch.optim.Optimizer):
    """It trains between the plain iterate and the mean of all iterates, and eval() moves the weights to that mean."""

    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr, "steps": 0})
        self.is_training = False

    def train(self):
        self._move(0.25, is_training=True)

    def eval(self):
        self._move(-1 / 3, is_training=False)

    @torch.no_grad()
    def step(self):
        assert self.is_training
        self.eval()
        for group in self.param_groups:
            group["steps"] += 1
            for mean in group["params"]:
                iterate = self.state[mean].setdefault("iterate", mean.clone())
                mean.lerp_(iterate.sub_(group["lr"] * mean.grad), 1 / group["steps"])
        self.train()

    @torch.no_grad()
    def _move(self, towards_iterate, is_training):
        for weight, state in self.state.items() if is_training != self.is_training else ():
            weight.lerp_(state["iterate"], towards_iterate)
        self.is_training = is_training


class HalfPrecisionMomentum(torch.optim.Optimizer):
    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                signs = self.state[weight].setdefault("signs", torch.zeros_like(weight, dtype=torch.bfloat16))
                assert signs.dtype == torch.bfloat16
                signs.mul_(0.5).add_(weight.sign())
                weight.sub_(group["lr"] * (weight.grad + signs / 100))

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        for state in self.state.values():
            state["signs"] = state["signs"].bfloat16()


class Centralised(torch.optim.SGD):
    """It flattens each gradient with view()."""

    def __init__(self, groups, lr):
        super().__init__(groups, lr)

    def step(self):
        for weight in (each for group in self.param_groups for each in group["params"] if each.dim() > 1):
            rows = weight.grad.view(len(weight), -1)
            rows -= rows.mean(1, keepdim=True)
        super().step()


class InDatabase:
    """sqlite refuses any other thread than the one that connected."""

    def __init__(self, items):
        self.connection = sqlite3.connect(":memory:")
        self.connection.execute("create table items (pixels, label)")
        self.connection.executemany("insert into items values (?, ?)", [(x.tobytes(), y) for x, y in items])
        self.length = len(items)

    def __len__(self):
        return self.length

    def __getitem__(self, row):
        pixels, label = self.connection.execute("select * from items where rowid = ?", [row + 1]).fetchone()
        return np.frombuffer(pixels, np.uint8).reshape(8, 8, 3), label


class InOneBuffer:
    """Every item overwrites the one before it."""

    def __init__(self, items):
        self.items = items
        self.buffer = np.empty((8, 8, 3), np.uint8)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        assert threading.current_thread() is threading.main_thread()
        self.buffer[...], label = self.items[row]
        return self.buffer, label


@dataclass(frozen=True)
class Case:
    model: Callable = plain
    optimizer: Callable = sgd
    dataset: Callable = list  # of the (pixels, label) pairs
    stays_in_eval_mode: str = ""  # the module that a plain loop puts back after model.train()
    batch_size: int | str = "auto"
    exports: bool = True  # whether torch.export can trace it


CASES = {
    "plain": Case(),
    "folding_adapter": Case(folding_adapter),
    "folding_adapter_in_eval_mode": Case(folding_adapter_in_eval_mode),
    "calibrated": Case(calibrated),
    "growing_buffer": Case(growing_buffer),
    "buffer_that_starts_as_none": Case(buffer_that_starts_as_none),
    "extra_state": Case(extra_state),
    "spectral_norm": Case(spectral_norm),
    "pruned": Case(pruned),
    "tied_weights": Case(tied_weights),
    "lazy_layers": Case(lazy_layers),
    "frozen_body": Case(frozen_body, stays_in_eval_mode="0"),
    "frozen_statistics": Case(frozen_statistics, stays_in_eval_mode="1"),
    "backbone_in_eval_mode": Case(backbone_in_eval_mode),
    "shared_backbone": Case(shared_backbone),
    "tapped": Case(Tapped),
    "flattened_by_view": Case(FlattenedByView),
    "unsaved_permutation": Case(unsaved_permutation),
    "particular": Case(Particular, batch_size=12),
    "without_a_linear_layer": Case(without_a_linear_layer),
    "scripted": Case(scripted, exports=False),
    "schedule_free": Case(optimizer=ScheduleFree),
    "half_precision_momentum": Case(optimizer=HalfPrecisionMomentum),
    "centralised": Case(optimizer=Centralised),
    "in_database": Case(dataset=InDatabase),
    "in_one_buffer": Case(dataset=InOneBuffer),
}
