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

from hvdtrain.data.loading.chunk_reader import ChunkReader, channels
from hvdtrain.data.loading.plan import BatchRequest
from hvdtrain.data.loading.reader import Reader, Skipped
from hvdtrain.data.loading.workers import Channel, Worker

# For each chunk reader: two in hand, and two that let it go on while another is held up by a large image.
CHUNKS_AHEAD = 4
MAX_BYTES_AHEAD = 2**28
NUMBER, LABEL, VALUES = range(3)  # where they begin in a record


@dataclass
class Batch:
    images: torch.Tensor  # samples x height x width x channels
    records: torch.Tensor  # in fp64, for each sample: its number, its class or main label, and its other values
    skipped: list[Skipped] = field(default_factory=list)

    @classmethod
    def of(cls, images: torch.Tensor, labels: torch.Tensor, values: torch.Tensor | None = None) -> "Batch":
        columns = [torch.arange(len(labels)), labels, *([] if values is None else [values])]
        return cls(images, torch.column_stack([column.to(labels.device, torch.float64) for column in columns]))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: slice) -> "Batch":
        return Batch(self.images[rows], self.records[rows])

    @property
    def labels(self) -> torch.Tensor:
        return self.records[:, LABEL].long()


class Loader:
    """Each thread makes one chunk at a time: by itself, or by handing it to a worker process and waiting."""

    def __init__(
        self,
        reader: Reader,
        processes: int,
        threads: int,
        pin_memory: bool = False,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_progress` is called for each chunk, on the thread that takes the batch."""
        self.reader = reader
        self.processes = processes
        self._pin_memory = pin_memory
        self._on_progress = on_progress
        pickled = cloudpickle.dumps(reader) if processes else b""
        self._chunk_readers: list[Worker | ChunkReader] = [
            Worker(pickled, channels(reader)) if processes else ChunkReader(reader) for _ in range(processes or threads)
        ]
        self._idle: queue.SimpleQueue[Channel | ChunkReader] = queue.SimpleQueue()
        for number in range(channels(reader)):
            for chunk_reader in self._chunk_readers:
                self._idle.put(chunk_reader.channels[number] if isinstance(chunk_reader, Worker) else chunk_reader)
        self._pool = ThreadPoolExecutor(self._idle.qsize(), thread_name_prefix="loader")

    def batches(self, requests: Iterable[BatchRequest]) -> Generator[Batch, None, None]:
        pending: deque[tuple[Batch, list[Future[list[Skipped]]]]] = deque()
        try:
            for request in requests:
                pending.append(self._begin(request))
                while len(pending) > self.batches_ahead(len(request.rows), request.side):
                    yield self._finish(*pending.popleft())
            while pending:
                yield self._finish(*pending.popleft())
        finally:
            for _, chunks in pending:
                for chunk in chunks:
                    chunk.cancel()

    def batches_ahead(self, batch_images: int, side: int) -> int:
        """Enough to keep every chunk reader busy, if memory allows."""
        if self.reader.uses_global_generators and not self.processes:
            return 0  # threads share those generators with the step, so they take turns
        images = max(1, batch_images)
        chunks = math.ceil(images / self.reader.chunk_images(side))
        wanted = math.ceil(CHUNKS_AHEAD * len(self._chunk_readers) / chunks)
        return max(1, min(wanted, MAX_BYTES_AHEAD // (images * self.reader.image_bytes(side))))

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        while self._chunk_readers:
            self._chunk_readers.pop().close()

    def _begin(self, request: BatchRequest) -> tuple[Batch, list[Future[list[Skipped]]]]:
        shape, dtype = self.reader.image_format(request.side)
        # torch's pinned allocator does not reuse a buffer until the copies from it have ended.
        images = torch.empty((len(request.rows), *shape), dtype=getattr(torch, dtype), pin_memory=self._pin_memory)
        size = (len(request.rows), self.reader.record_width)
        records = torch.empty(size, dtype=torch.float64, pin_memory=self._pin_memory)
        arrays = images.numpy(), records.numpy()
        batch = Batch(images, records)
        chunks = self.reader.chunks(request)
        if self.processes or not self.reader.calls_users_data_set:
            return batch, [self._pool.submit(self._fill, request, slots, *arrays) for slots in chunks]
        for slots in chunks:  # on this thread, as torch does: the data set may hold a file or a connection
            batch.skipped += self._fill(request, slots, *arrays)
            self._on_progress()
        return batch, []

    def _fill(self, request: BatchRequest, slots: slice, images: np.ndarray, records: np.ndarray) -> list[Skipped]:
        chunk = BatchRequest(request.rows[slots], request.side, request.epoch, request.position + slots.start)
        channel = self._idle.get()
        try:
            return channel.fill(chunk, images[slots], records[slots])
        finally:
            self._idle.put(channel)

    def _finish(self, batch: Batch, chunks: list[Future[list[Skipped]]]) -> Batch:
        for chunk in chunks:
            batch.skipped += chunk.result()
            self._on_progress()
        return batch
