"""`torch.cuda`, as a node of H100s with less memory would answer."""

import os
from types import SimpleNamespace

import torch

from tests.support.simulated_gpu import streams
from tests.support.simulated_gpu.memory import CAPACITY, allocator

NAME = "Simulated GPU"
generator = torch.Generator()
_current = 0


def visible():
    return [each for each in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(",") if each]


def device_count():
    return len(visible())


def index_of(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and index >= device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    return _current if index is None else index


def set_device(device):
    global _current
    _current = index_of(device)
    torch._C._accelerator_setDeviceIndex(_current)


def get_device_properties(device=None):
    uuid = f"simulated-{visible()[index_of(device)]}"
    return SimpleNamespace(name=NAME, uuid=uuid, major=9, minor=0, total_memory=CAPACITY, multi_processor_count=132)


def set_per_process_memory_fraction(fraction, device=None):
    allocator.limit = int(fraction * CAPACITY)


def install():
    answers = {
        "_lazy_init": lambda: None,
        "is_available": lambda: device_count() > 0,
        "device_count": device_count,
        "current_device": index_of,
        "set_device": set_device,
        "get_device_properties": get_device_properties,
        "get_device_name": lambda device=None: NAME,
        "get_device_capability": lambda device=None: (9, 0),
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
        "manual_seed": generator.manual_seed,
        "manual_seed_all": generator.manual_seed,
        "mem_get_info": lambda device=None: (CAPACITY - allocator.reserved, CAPACITY),
        "memory_allocated": lambda device=None: allocator.allocated,
        "memory_reserved": lambda device=None: allocator.reserved,
        "max_memory_allocated": lambda device=None: allocator.peak_allocated,
        "max_memory_reserved": lambda device=None: allocator.peak_reserved,
        "reset_peak_memory_stats": lambda device=None: allocator.reset_peaks(),
        "empty_cache": allocator.empty_cache,
        "set_per_process_memory_fraction": set_per_process_memory_fraction,
        "_sleep": lambda cycles: None,
    }
    for name in ("Stream", "Event", "current_stream", "stream", "synchronize", "set_sync_debug_mode"):
        answers[name] = getattr(streams, name)
    for name, answer in answers.items():
        setattr(torch.cuda, name, answer)
    generator.seed()
    # cuDNN's operators have no CPU kernels, so it stays off whoever asks for it.
    torch._C._set_cudnn_enabled(False)
    torch._C._set_cudnn_enabled = lambda enabled: None
    type(torch.backends.cudnn).enabled = property(lambda module: False, lambda module, enabled: None)
