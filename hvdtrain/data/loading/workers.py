"""Loader processes. They come from a forkserver that starts before MPI does, so the rank itself never forks."""

import multiprocessing
import os
import pickle
import signal
import socket
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING

from hvdtrain.components import frozen_modules
from hvdtrain.data.loading import open_archives
from hvdtrain.errors import UserError
from hvdtrain.runtime.forkserver import main_script_hidden

if TYPE_CHECKING:
    import numpy as np

    from hvdtrain.data.loading.chunk_reader import ChunkReader
    from hvdtrain.data.loading.plan import BatchRequest
    from hvdtrain.data.loading.reader import Reader, Skipped

BUFFER_BYTES = 2**22

_reaping = threading.Lock()


class Worker:
    """A loader process, which reads and decodes chunks of a batch."""

    def __init__(self, pickled_reader: bytes, channels: int) -> None:
        ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(channels)), strict=True)
        self._process = multiprocessing.get_context("forkserver").Process(target=_serve, args=theirs, daemon=True)
        with main_script_hidden():
            self._process.start()
        for pipe in theirs:
            pipe.close()
        ours[0].send_bytes(pickled_reader)
        self.channels = [Channel(pipe, self._process) for pipe in ours]

    def close(self) -> None:
        for channel in self.channels:
            channel.close()
        self._process.kill()


class Channel:
    """Pixels come back through a socket straight into the batch: no /dev/shm, and no descriptor for each tensor.

    A chunk is one call to send and one to receive, since after each call this thread takes the GIL from the step.
    """

    def __init__(self, pipe: Connection, process: BaseProcess) -> None:
        self._pipe = pipe
        self._process = process
        self._socket = socket.socket(fileno=os.dup(pipe.fileno()))

    def fill(self, request: "BatchRequest", images: "np.ndarray", records: "np.ndarray") -> list["Skipped"]:
        has_more = bytearray(1)
        try:
            self._pipe.send(request)
            self._receive([images.data.cast("B"), records.data.cast("B"), memoryview(has_more)])
            outcome = self._pipe.recv() if has_more[0] else []
        except (EOFError, OSError):
            raise RuntimeError(
                f"loader worker {self._process.pid} died {_cause_of_death(self._process)}. If memory ran out, "
                "lower --num-workers; if an image is to blame, `hvdtrain doctor --check-data` finds it."
            ) from None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _receive(self, buffers: list[memoryview]) -> None:
        while buffers:  # a signal cuts a call short
            count = self._socket.recvmsg_into(buffers, 0, socket.MSG_WAITALL)[0]
            if not count:
                raise EOFError
            while buffers and count >= len(buffers[0]):
                count -= len(buffers.pop(0))
            if buffers:
                buffers[0] = buffers[0][count:]


def _cause_of_death(process: BaseProcess) -> str:
    with _reaping:  # the forkserver tells the exit code once, and a second channel would read none
        process.join(2)
        code = process.exitcode or 0
    return f"of {signal.Signals(-code).name}" if code < 0 else f"with exit code {code}"


def _serve(*pipes: Connection) -> None:
    import torch

    from hvdtrain.data.loading.chunk_reader import ChunkReader

    torch.set_num_threads(1)
    open_archives.allow_many()
    frozen_modules.use_those_of_parent()
    threading.Thread(target=_leave_with_rank, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        reader = pickle.loads(pipes[0].recv_bytes())
        chunk_reader = ChunkReader(reader)
        for pipe in pipes[1:]:
            threading.Thread(target=_serve_channel, args=(pipe, reader, chunk_reader), daemon=True).start()
        _serve_channel(pipes[0], reader, chunk_reader)


def _serve_channel(pipe: Connection, reader: "Reader", chunk_reader: "ChunkReader") -> None:
    import numpy as np

    stream = socket.socket(fileno=os.dup(pipe.fileno()))
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES)
    with pipe, stream, suppress(EOFError, ConnectionError):
        while True:
            request = pipe.recv()
            shape, dtype = reader.image_format(request.side)
            images = np.empty((len(request.rows), *shape), dtype)
            records = np.empty((len(request.rows), reader.record_width))
            outcome: list[Skipped] | Exception
            try:
                outcome = chunk_reader.fill(request, images, records)
            except UserError as error:
                outcome = error
            except Exception as error:
                outcome = RuntimeError(f"a loader worker raised {type(error).__name__}: {error}")
                outcome.add_note(traceback.format_exc())
            stream.sendall(images.data)
            stream.sendall(records.tobytes() + bytes([bool(outcome)]))
            if outcome:
                pipe.send(outcome)


def _leave_with_rank() -> None:
    """Even from a read that never returns."""
    rank = multiprocessing.parent_process()
    assert rank is not None
    rank.join()
    os._exit(0)
