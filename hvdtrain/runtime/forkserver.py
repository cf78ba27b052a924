"""Worker processes come from a server that starts before MPI does, so that the rank itself never forks."""

import multiprocessing.forkserver
import multiprocessing.resource_tracker
import multiprocessing.util
import sys
import tempfile
import threading
import types
from collections.abc import Iterator
from contextlib import contextmanager

from hvdtrain.runtime.ranks.connect import horovod_is_running
from hvdtrain.runtime.supervision.stopping import stop_signals_blocked

MAX_SOCKET_FOLDER = 70  # a socket's whole path must fit in 108 bytes

_running = threading.Event()


def start_forkserver(preloaded_module: str) -> bool:
    """Returns whether it runs. Launchers signal a rank's whole process group, so it must block stop signals."""
    if horovod_is_running() or _running.is_set():
        return _running.is_set()
    usual = tempfile.gettempdir()
    tempfile.tempdir = usual if len(usual) < MAX_SOCKET_FOLDER else "/tmp"
    multiprocessing.util.get_temp_dir()
    tempfile.tempdir = usual
    multiprocessing.forkserver.set_forkserver_preload([preloaded_module])
    # Two blocks, since starting the tracker unblocks some of the signals.
    for helper in (multiprocessing.resource_tracker, multiprocessing.forkserver):
        with stop_signals_blocked():
            helper.ensure_running()
    _running.set()
    return True


@contextmanager
def main_script_hidden() -> Iterator[None]:
    """A worker that starts in here does not run the main script again. cloudpickle carries what it needs of that."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
