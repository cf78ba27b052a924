"""Streams and events. Kernels run at once, but a copy that does not block arrives as late as CUDA would let it."""

import threading
import warnings
from contextlib import contextmanager

_streams = []
_chosen = threading.local()
_debug_mode = "default"


class LateCopy:
    """Until it arrives, its target holds values that spoil whatever reads them."""

    def __init__(self, target, source, to_host):
        self.target, self.values, self.to_host = target.detach(), source.detach().clone(), to_host
        self.target.fill_(float("nan") if target.is_floating_point() else 111)

    def arrive(self):
        if self.target is not None:
            self.target.copy_(self.values)
            self.target = self.values = None


class Stream:
    def __init__(self, device=None, priority=0):
        self.copies = []
        _streams.append(self)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        """This stream's kernels may now read what was copied to the device. The host has still not waited."""
        for copy in event.copies:
            if copy.to_host:
                self.copies.append(copy)
            else:
                copy.arrive()

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        if _debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        if _debug_mode == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        while self.copies:
            self.copies.pop(0).arrive()


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.copies, self._done = [], True

    def record(self, stream=None):
        stream = stream or current_stream()
        stream.copies = [copy for copy in stream.copies if copy.target is not None]
        self.copies, self._done = list(stream.copies), False

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        """Not done when first asked, so that both answers are met."""
        done, self._done = self._done, True
        if done:
            self._arrive()
        return done

    def synchronize(self):
        self._done = True
        self._arrive()

    def _arrive(self):
        for copy in self.copies:
            copy.arrive()


DEFAULT = Stream()


def current_stream(device=None):
    return getattr(_chosen, "stream", DEFAULT)


@contextmanager
def stream(chosen):
    before = current_stream()
    _chosen.stream = chosen or before
    try:
        yield
    finally:
        _chosen.stream = before


def synchronize(device=None):
    for each in _streams:
        each.synchronize()


def set_sync_debug_mode(mode):
    global _debug_mode
    _debug_mode = mode


def copy(target, source, to_host, blocking, pinned):
    """Between the host and the CPU tensor that holds a device tensor's values."""
    if blocking:
        current_stream().synchronize()
    # The default stream's kernels come after its own copies, and CUDA stages pageable memory before it returns.
    late = pinned if to_host else current_stream() is not DEFAULT
    if late and not blocking:
        current_stream().copies.append(LateCopy(target, source, to_host))
    else:
        target.copy_(source)
