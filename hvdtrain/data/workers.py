"""Loader processes. They come from a forkserver that starts before MPI does, so the rank itself never forks."""

import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import traceback
import types
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from hvdtrain.errors import UserError

if TYPE_CHECKING:
    import numpy as np

    from hvdtrain.data.plan import Slice
    from hvdtrain.data.reader import Skipped

MAX_SOCKET_FOLDER = 70  # a socket's whole path must fit in 108 bytes
BUFFER_BYTES = 2**22

_running = threading.Event()


def start_forkserver(deaf: Callable[[], AbstractContextManager[None]], too_late: bool) -> bool:
    """Returns whether it runs. Launchers signal a rank's whole process group, so it must be deaf to stop signals."""
    if too_late or _running.is_set():
        return _running.is_set()
    usual = tempfile.gettempdir()
    tempfile.tempdir = usual if len(usual) < MAX_SOCKET_FOLDER else "/tmp"
    multiprocessing.util.get_temp_dir()
    tempfile.tempdir = usual
    multiprocessing.forkserver.set_forkserver_preload(["hvdtrain.data.reader"])
    # Two blocks, since starting the tracker unblocks some of the signals.
    for helper in (multiprocessing.resource_tracker, multiprocessing.forkserver):
        with deaf():
            helper.ensure_running()
    _running.set()
    return True


class Worker:
    """Pixels come back through a socket straight into the batch: no /dev/shm, and no descriptor for each tensor."""

    def __init__(self, pickled_reader: bytes) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("forkserver").Process(target=_serve, args=(theirs,), daemon=True)
        # Hidden, the main script is not run again in the worker; cloudpickle carries what the reader needs of it.
        main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
        try:
            self._process.start()
        finally:
            sys.modules["__main__"] = main
        theirs.close()
        self._socket = socket.socket(fileno=os.dup(self._pipe.fileno()))
        self._pipe.send_bytes(pickled_reader)

    def read(self, job: "Slice", out: "np.ndarray") -> tuple[list[int], list["Skipped"]]:
        try:
            self._pipe.send(job)
            result = self._pipe.recv()
            rest = out.data.cast("B")
            while rest and not isinstance(result, Exception):
                if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                    raise EOFError
                rest = rest[count:]
        except (EOFError, OSError):
            self._process.join(2)
            code = self._process.exitcode or 0
            how = f"of {signal.Signals(-code).name}" if code < 0 else f"with exit code {code}"
            raise RuntimeError(
                f"loader worker {self._process.pid} died {how}. If memory ran out, lower --num-workers; "
                "if an image is to blame, `hvdtrain doctor --check-data` finds it."
            ) from None
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._process.kill()


def _serve(pipe: Connection) -> None:
    import numpy as np
    import torch

    from hvdtrain.data.reader import Reader

    torch.set_num_threads(1)
    threading.Thread(target=_leave_with_rank, daemon=True).start()
    stream = socket.socket(fileno=os.dup(pipe.fileno()))
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES)
    with suppress(EOFError, ConnectionError):
        reader: Reader = pickle.loads(pipe.recv_bytes())
        while True:
            job = pipe.recv()
            shape, dtype = reader.layout(job.side)
            try:
                out = np.empty((len(job.rows), *shape), dtype)
                result = reader.read(job, out)
            except Exception as error:
                wrapped = RuntimeError(f"a loader worker raised {type(error).__name__}: {error}")
                wrapped.add_note(traceback.format_exc())
                pipe.send(error if isinstance(error, UserError) else wrapped)
            else:
                pipe.send(result)
                stream.sendall(out.data)


def _leave_with_rank() -> None:
    """Even from a read that never returns."""
    rank = multiprocessing.parent_process()
    assert rank is not None
    rank.join()
    os._exit(0)
