"""What differs between a GPU and a CPU: precision, copying ahead, and the shapes of running out of memory."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch

from hvdtrain.cluster import gpu_faults
from hvdtrain.cluster.topology import Topology
from hvdtrain.cluster.world import World
from hvdtrain.config import Config
from hvdtrain.data.loader import Batch
from hvdtrain.errors import OUT_OF_MEMORY_SIGNS, is_out_of_memory
from hvdtrain.models.card import Card
from hvdtrain.models.trial import Trial

T = TypeVar("T")
# Convolutions swallow the real error when their workspace does not fit, and say this for other causes too.
NO_ENGINE = (
    "unable to find an engine",
    "unable to find a valid cudnn algorithm",
    "could not create a primitive",
    "could not execute a primitive",
)


def mark(device: torch.device) -> torch.cuda.Event:
    """A point in the work that has been queued on a device. A CPU has no queue, and is there at once."""
    event = torch.get_device_module(device).Event()
    event.record()
    return event


def surviving_out_of_memory(work: Callable[[], T]) -> tuple[T | None, str]:
    """The result, or None and the error's first sentence. The error itself would hold on to the activations."""
    try:
        return work(), ""
    except Exception as error:
        if not (isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error, OUT_OF_MEMORY_SIGNS + NO_ENGINE)):
            raise
        return None, str(error).partition("\n")[0].partition(". ")[0].rstrip(".") or type(error).__name__


def convolution_problem(precision: str, device: torch.device) -> str:
    """Tries one too small to run out of memory, so that a broken cuDNN is not taken for a lack of it later."""
    try:
        weight = torch.ones(8, 8, 3, 3, device=device, requires_grad=True)
        with autocast(precision, device):
            torch.nn.functional.conv2d(torch.ones(1, 8, 8, 8, device=device), weight).sum().backward()
        mark(device).synchronize()  # a kernel's error shows only when it is waited for
    except RuntimeError as error:
        return (
            f"Even a tiny convolution fails on {device}: {error}\nUnless the GPU is full or broken, the usual cause is "
            "a site's cuDNN that hides torch's own. Unload that module, or take its folder out of LD_LIBRARY_PATH."
        )
    return ""


def resolve_precision(wanted: str, device: torch.device) -> str:
    if wanted != "auto":
        return wanted
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, torch.float16 if precision == "fp16" else torch.bfloat16)


def trial_of(build: Callable[[], torch.nn.Module], card: Card, config: Config, device: torch.device) -> Trial:
    return Trial(build, card, device, partial(autocast, resolve_precision(config.precision, device), device))


def configure(config: Config, world: World, topology: Topology) -> None:
    """Every rank must call it."""
    device = topology.device
    if config.deterministic:
        torch.use_deterministic_algorithms(True, warn_only=True)
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = not config.deterministic
        problem = convolution_problem(resolve_precision(config.precision, device), device)
        gpu_faults.raise_for(world.gather(problem, "convolutions"), topology.hosts)
        if config.memory_limit:  # the allocator's share: the CUDA context and NCCL lie outside it
            total = torch.cuda.mem_get_info(device)[1]
            torch.cuda.set_per_process_memory_fraction(min(1.0, config.memory_limit / total), device)


def in_memory_format(images: torch.Tensor, channels_last: bool) -> torch.Tensor:
    return images.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)


def copied_ahead(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """On a GPU, copies each batch on a side stream while the one before it is in use."""
    if device.type != "cuda":
        yield from batches
        return
    side = torch.cuda.Stream(device)
    copies = (_begin_copy(batch, device, side) for batch in batches)
    current = next(copies, None)
    while current:
        (batch, copied), current = current, next(copies, None)
        main = torch.cuda.current_stream(device)
        main.wait_event(copied)
        for tensor in (batch.images, batch.labels):
            if tensor.is_cuda:
                tensor.record_stream(main)  # or the side stream could reuse its memory while the step still reads it
        yield batch


def _begin_copy(batch: Batch, device: torch.device, side: torch.cuda.Stream) -> tuple[Batch, torch.cuda.Event]:
    with torch.cuda.stream(side):
        try:
            images, labels = (tensor.to(device, non_blocking=True) for tensor in (batch.images, batch.labels))
        except torch.OutOfMemoryError:  # each pass then copies its own part, where running out can be survived
            images, labels = batch.images, batch.labels
    return Batch(images, labels, batch.skipped), side.record_event()
