"""One pool, for training and validation, that makes batches ahead of their use."""

import math
import queue
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import cloudpickle
import numpy as np
import torch

from hvdtrain.data.maker import Maker, lanes
from hvdtrain.data.plan import Slice
from hvdtrain.data.reader import Reader, Skipped
from hvdtrain.data.workers import Lane, Worker

CHUNKS_AHEAD = 4  # for each maker: two in hand, and two that let it go on while another is held up by a large image
MAX_BYTES_AHEAD = 2**28


@dataclass
class Batch:
    images: torch.Tensor  # samples x height x width x channels
    labels: torch.Tensor
    skipped: list[Skipped] = field(default_factory=list)


class Loader:
    """Each thread makes one chunk at a time: by itself, or by handing it to a worker process and waiting."""

    def __init__(self, reader: Reader, processes: int, threads: int, pin_memory: bool = False) -> None:
        self.reader, self.processes, self._pin_memory = reader, processes, pin_memory
        self.on_progress: Callable[[], None] = lambda: None  # for each chunk, on the thread that takes the batch
        pickled = cloudpickle.dumps(reader) if processes else b""
        self._makers: list[Worker | Maker] = [
            Worker(pickled, lanes(reader)) if processes else Maker(reader) for _ in range(processes or threads)
        ]
        self._idle: queue.SimpleQueue[Lane | Maker] = queue.SimpleQueue()
        for number in range(lanes(reader)):
            for maker in self._makers:
                self._idle.put(maker.lanes[number] if isinstance(maker, Worker) else maker)
        self._pool = ThreadPoolExecutor(self._idle.qsize(), thread_name_prefix="loader")

    def batches(self, shares: Iterable[Slice]) -> Generator[Batch, None, None]:
        pending: deque[tuple[Batch, list[Future[list[Skipped]]]]] = deque()
        try:
            for share in shares:
                pending.append(self._begin(share))
                while len(pending) > self.batches_ahead(len(share.rows), share.side):
                    yield self._finish(*pending.popleft())
            while pending:
                yield self._finish(*pending.popleft())
        finally:
            for _, chunks in pending:
                for chunk in chunks:
                    chunk.cancel()

    def batches_ahead(self, batch_images: int, side: int) -> int:
        """Enough to keep every maker busy, if memory allows."""
        if self.reader.draws and not self.processes:  # threads share those generators with the step, so they take turns
            return 0
        images = max(1, batch_images)
        chunks = math.ceil(images / self.reader.chunk_images(side))
        wanted = math.ceil(CHUNKS_AHEAD * len(self._makers) / chunks)
        return max(1, min(wanted, MAX_BYTES_AHEAD // (images * self.reader.image_bytes(side))))

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        while self._makers:
            self._makers.pop().close()

    def _begin(self, share: Slice) -> tuple[Batch, list[Future[list[Skipped]]]]:
        shape, dtype = self.reader.image_format(share.side)
        # torch's pinned allocator does not reuse a buffer until the copies from it have ended.
        images = torch.empty((len(share.rows), *shape), dtype=getattr(torch, dtype), pin_memory=self._pin_memory)
        labels = torch.empty(len(share.rows), dtype=torch.int64, pin_memory=self._pin_memory)
        arrays = images.numpy(), labels.numpy()
        batch = Batch(images, labels)
        if self.processes or not self.reader.calls_users_data_set:
            return batch, [self._pool.submit(self._fill, share, part, *arrays) for part in self.reader.chunks(share)]
        for part in self.reader.chunks(share):  # on this thread, as torch does: it may hold a file or a connection
            batch.skipped += self._fill(share, part, *arrays)
            self.on_progress()
        return batch, []

    def _fill(self, share: Slice, part: slice, images: np.ndarray, labels: np.ndarray) -> list[Skipped]:
        chunk = Slice(share.rows[part], share.side, share.epoch, share.position + part.start)
        lane = self._idle.get()
        try:
            return lane.fill(chunk, images[part], labels[part])
        finally:
            self._idle.put(lane)

    def _finish(self, batch: Batch, chunks: list[Future[list[Skipped]]]) -> Batch:
        for chunk in chunks:
            batch.skipped += chunk.result()
            self.on_progress()
        return batch
