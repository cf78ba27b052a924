"""Models for `--model`. A fault is put into a run the way that a user's own model could cause it."""

import ctypes
import os
import resource
import signal
import threading
import time
from pathlib import Path

import torch
from torch import nn

from hvdtrain.runtime.ranks.launcher import detect
from hvdtrain.runtime.ranks.resources import process_memory

OUT_OF_MEMORY_SHAPES = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
    RuntimeError("FIND was unable to find an engine to execute this computation"),
    RuntimeError("CUDA error: out of memory"),
    MemoryError(),
]


class Faulty(nn.Sequential):
    """FAULT="kind rank when" strikes that rank in its when-th training pass, or in validation.

    A file called raise-RANK strikes once.
    """

    passes = 0

    def forward(self, images):
        kind, rank, when = os.environ.get("FAULT", "none -1 0").split()
        self.passes += self.training
        validating = not self.training and self.passes > 1  # the trial of a model has one
        if detect().rank == int(rank):
            if when == ("validation" if validating else str(self.passes)):
                Path("struck").write_text(str(time.time()))
                self.strike(kind)
            if kind == "slow" and self.training:
                time.sleep(0.1)
            if kind == "nan" and self.passes >= int(when):
                return super().forward(images) * float("nan")
        if (order := Path(f"raise-{detect().rank}")).exists():
            order.unlink()
            self.strike("raise")
        time.sleep(float(os.environ.get("PASS_SECONDS", 0)))
        return super().forward(images)

    def strike(self, kind):
        if kind == "raise":
            raise ValueError("the model is unwell")
        if kind == "segfault":
            ctypes.string_at(0)
        if kind == "stuck":
            os.read(os.pipe()[0], 1)
        if kind == "die-in-sum":  # its buckets leave, but its GPU is too busy to join the others' kernels
            torch.cuda._sleep(60_000_000_000)
            threading.Timer(2, os.kill, (os.getpid(), signal.SIGKILL)).start()
        if kind == "gpu-error":  # only over the mock of NCCL
            ctypes.CDLL(None).fail_device()
        if kind == "drift":
            self[0].weight.data.add_(1e-3)
        if kind.startswith("SIG"):
            for _ in range(2):
                os.killpg(0, signal.Signals[kind]) if kind == "SIGUSR1" else os.kill(os.getpid(), signal.Signals[kind])


def convolutional(num_classes):
    return Faulty(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(8, num_classes),
    )


def smooth(num_classes, channels=1):
    """For comparing runs. At a near-tie in ReLU or max pooling, rounding picks a side, and two right runs part."""
    first, second = ([nn.Conv2d(*widths, 5), nn.AvgPool2d(2), nn.GELU()] for widths in ((channels, 16), (16, 32)))
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(512, 128), nn.GELU(), nn.Linear(128, num_classes))


def half_frozen(num_classes):
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, num_classes))
    model[1].requires_grad_(False)
    return model


def smooth_in_colour(num_classes):
    return smooth(num_classes, channels=3)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)

    def forward(self, images):
        return images + self.norm(self.convolution(images)).tanh()


def residual(num_classes):
    """Blocks with BatchNorm, which ranks compile one by one."""
    blocks = nn.Sequential(Residual(), Residual())
    return nn.Sequential(nn.Conv2d(1, 8, 7, stride=7), blocks, nn.Flatten(), nn.Linear(128, num_classes))


def squeezed_resnet18(num_classes):
    """Once it has taken a step, rank 1 may hold 300 MiB less than it then did."""
    import torchvision

    def lower_limit(model, inputs):
        sizes.append(len(inputs[0]))
        if sizes.count(32) == 2 and sizes[-1] == 32 and detect().rank == 1:
            resource.setrlimit(resource.RLIMIT_DATA, (process_memory("VmData") - 300 * 2**20, -1))

    sizes = []
    model = torchvision.models.resnet18(num_classes=num_classes)
    model.register_forward_pre_hook(lower_limit)
    return model


class Hungry(nn.Module):
    """Needs 24 MiB a sample in one place, between two convolutions, and there meets a real limit if told."""

    SAMPLE_BYTES = 24 * 2**20
    GPU_BYTES = 2**32  # what too large a pass asks of a GPU, for a --memory-limit to refuse

    def __init__(self, num_classes, where="", rank=-1, fits=0, after=0):
        super().__init__()
        self.first, self.second, self.head = nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, 3), nn.Linear(4 * 24 * 24, num_classes)
        self.where, self.rank, self.fits, self.after, self.passes = where, rank, fits, after, 0

    def forward(self, images):
        self.passes += self.training
        hidden = self.first(images).tanh()
        if self.training and self.where == "backward":
            hidden.register_hook(lambda gradient: self.allocate(len(gradient)))
        elif self.where == ("forward" if self.training else "validation"):
            self.allocate(len(images))
        return self.head(self.second(hidden).flatten(1))

    def allocate(self, samples):
        if detect().rank != self.rank or self.passes <= self.after:
            return
        if self.head.weight.is_cuda:
            torch.empty(self.GPU_BYTES * (samples > self.fits), dtype=torch.uint8, device=self.head.weight.device)
            return
        usual = resource.getrlimit(resource.RLIMIT_DATA)
        room = int((self.fits + 0.5) * self.SAMPLE_BYTES)
        ctypes.CDLL(None).malloc_trim(0)
        resource.setrlimit(resource.RLIMIT_DATA, (process_memory("VmData") + room, usual[1]))
        try:
            torch.empty(max(samples, 4) * self.SAMPLE_BYTES, dtype=torch.uint8)
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, usual)


def wide(num_classes):
    """Keeps about 10 MiB of activations for each digit, and computes little."""
    layers = [nn.Conv2d(1, 512, 1), *(nn.Softsign() for _ in range(2)), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(512, num_classes))


class Hoarding(nn.Linear):
    """Holds 10 MiB of a GPU for each digit until backward, and costs no time, since it never touches them."""

    def __init__(self, num_classes):
        super().__init__(784, num_classes)

    def forward(self, images):
        scores, hoard = super().forward(images.flatten(1)), [images.new_empty(len(images), 10 * 2**20 // 4)]
        if scores.requires_grad:
            scores.register_hook(lambda gradient: hoard.clear())
        return scores


class Branching(nn.Module):
    """Bright images take one branch and dark ones the other; a third is used only at first, and a fourth never."""

    def __init__(self, num_classes):
        super().__init__()
        self.branches = nn.ModuleList(nn.Conv2d(2, 3, 3) for _ in range(4))
        self.head = nn.Linear(3 * 26 * 26, num_classes)

    def forward(self, images):
        rows = []
        for image in images.repeat(1, 2, 1, 1).split(1):
            branch = 2 if image[0, 0, 4:6, 4:24].mean() > 1.5 else int(image[0, 0, 0, 0] > 0.2)
            rows.append(self.branches[branch](image))
        return self.head(torch.cat(rows).flatten(1))


class Spiking(nn.Linear):
    """In its third pass, rank 1's gradient is finite in fp32 but too large for fp16."""

    passes = 0

    def __init__(self, num_classes):
        super().__init__(784, num_classes)

    def forward(self, images):
        self.passes += self.training
        scores = super().forward(images.flatten(1) / 10)
        if self.training and self.passes == 3 and detect().rank == 1:
            scores.register_hook(lambda gradient: gradient * 1e6)
        return scores


def tiny(num_classes):
    """The model of the version-1 fixture: it must stay as it is."""
    return nn.Sequential(nn.Conv2d(1, 2, 7, stride=7), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(32, num_classes))


class Overflowing(nn.Sequential):
    """In training, a forward call of so many samples gives logits that are not finite."""

    def __init__(self, num_classes, samples):
        super().__init__(*tiny(num_classes))
        self.samples = samples

    def forward(self, images):
        overflows = self.training and len(images) == self.samples
        return super().forward(images) * (torch.inf if overflows else 1)
