"""What differs between a GPU and a CPU: precision, waiting for work, and the errors that mean out of memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
import torch.utils.deterministic

from hvdtrain.errors import OUT_OF_MEMORY_SIGNS, is_out_of_memory
from hvdtrain.runtime.options import RuntimeOptions
from hvdtrain.runtime.ranks import gpu_faults
from hvdtrain.runtime.ranks.topology import Topology
from hvdtrain.runtime.ranks.world import World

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


class OutOfMemoryTrap:
    """Ends a `with` block that runs out of memory, and keeps only the error's first sentence.

    The error itself would hold on to the activations.
    """

    def __init__(self) -> None:
        self.error = ""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is None:
            return False
        if not (isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error, OUT_OF_MEMORY_SIGNS + NO_ENGINE)):
            return False
        first_line = str(error).partition("\n")[0]
        self.error = first_line.partition(". ")[0].rstrip(".") or type(error).__name__
        return True


def surviving_out_of_memory(work: Callable[[], T]) -> tuple[T | None, str]:
    """The result, or None and the error's first sentence."""
    trap = OutOfMemoryTrap()
    with trap:
        return work(), ""
    return None, trap.error


def convolution_problem(precision: str, device: torch.device) -> str:
    """Tries a tiny convolution, so that a broken cuDNN is not mistaken for an out-of-memory error later."""
    try:
        weight = torch.ones(8, 8, 3, 3, device=device, requires_grad=True)
        with autocast(precision, device):
            torch.nn.functional.conv2d(torch.ones(1, 8, 8, 8, device=device), weight).sum().backward()
        mark(device).synchronize()  # a kernel's error shows only when it is waited for
    except RuntimeError as error:
        return (
            f"Even a tiny convolution fails on {device}: {error} Unless the GPU is full or broken, the usual cause is "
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


def configure(options: RuntimeOptions, precision: str, world: World, topology: Topology) -> None:
    """Every rank must call it."""
    device = topology.device
    if options.deterministic:
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = not options.deterministic
        problem = convolution_problem(resolve_precision(precision, device), device)
        gpu_faults.raise_for(world.gather(problem, "convolutions"), topology.hosts)
        if options.memory_limit:  # this limits only torch's allocator, and not the CUDA context or NCCL
            total = torch.cuda.mem_get_info(device)[1]
            torch.cuda.set_per_process_memory_fraction(min(1.0, options.memory_limit / total), device)
