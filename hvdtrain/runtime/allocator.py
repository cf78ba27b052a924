"""Tells glibc's allocator what to do with freed memory."""

import ctypes
import mmap
from contextlib import suppress

from hvdtrain.runtime.ranks.resources import process_memory

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
LARGEST_BLOCK_BYTES = 2**26
SMALLEST_BLOCK_BYTES = 2**20


def keep_freed_memory(keep: bool) -> None:
    """Keeping it saves the page faults of every step; returning it makes the resident size exactly what is in use."""
    with suppress(AttributeError):  # only glibc has these
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25 if keep else 2**17)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30 if keep else 2**17)
    return_freed_memory()


def give_back_all_freed_memory() -> None:
    """After running out. A heap shrinks only from its top, and ulimit goes on counting the free blocks inside it.

    So each large one is allocated for good, and its pages are unmapped.
    """
    keep_freed_memory(False)
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    size = LARGEST_BLOCK_BYTES
    while size >= SMALLEST_BLOCK_BYTES:
        mapped = process_memory("VmData")
        address = libc.malloc(ctypes.c_size_t(size))
        if address:
            first_page = address + -address % mmap.PAGESIZE
            libc.munmap(ctypes.c_void_p(first_page), ctypes.c_size_t(size - mmap.PAGESIZE))
        if process_memory("VmData") >= mapped:  # no free block was that large
            size //= 2


def return_freed_memory() -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
