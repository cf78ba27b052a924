"""The device's allocator: it counts the bytes of every tensor, keeps what is freed, and runs out."""

import threading
import weakref

import torch

CAPACITY = 16 * 2**30
BLOCK = 512


class Allocator:
    def __init__(self):
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        self.limit = CAPACITY
        self._lock = threading.RLock()  # backward has a thread of its own

    def claim(self, tensor):
        """Counts the storage behind a CPU tensor as the device's, until its last view is gone."""
        storage = tensor.untyped_storage()
        size = -(-storage.nbytes() // BLOCK) * BLOCK
        more = size - getattr(storage, "claimed", 0)
        if more <= 0:
            return
        with self._lock:
            if self.allocated + more > self.limit:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {more / 2**20:.2f} MiB.")
            self._count(more)
        storage.claimed = size
        weakref.finalize(storage, self._count, -more).atexit = False

    def empty_cache(self):
        self.reserved = self.allocated

    def reset_peaks(self):
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved

    def _count(self, change):
        with self._lock:
            self.allocated += change
            self.reserved = max(self.reserved, self.allocated)
            self.peak_allocated = max(self.peak_allocated, self.allocated)
            self.peak_reserved = max(self.peak_reserved, self.reserved)


allocator = Allocator()


def pin(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "pinned")
