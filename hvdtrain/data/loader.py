"""One pool, for training and validation, that makes batches ahead of their use."""

import queue
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import cloudpickle
import torch

from hvdtrain.data.plan import Slice
from hvdtrain.data.reader import Reader, Skipped
from hvdtrain.data.workers import Worker

PREFETCH_BYTES = 2**27
MAX_PREFETCH_BATCHES = 4


@dataclass
class Batch:
    images: torch.Tensor  # samples x height x width x channels
    labels: torch.Tensor
    skipped: list[Skipped] = field(default_factory=list)


def batches_ahead(batch_bytes: int) -> int:
    return min(MAX_PREFETCH_BATCHES, max(1, PREFETCH_BYTES // max(1, batch_bytes)))


class Loader:
    """Each thread makes one chunk at a time: by itself, or by handing it to a worker process and waiting."""

    def __init__(self, reader: Reader, processes: int, threads: int, pin_memory: bool = False) -> None:
        self.reader, self.processes, self._pin_memory = reader, processes, pin_memory
        pickled = cloudpickle.dumps(reader) if processes else b""
        self._workers = [Worker(pickled) for _ in range(processes)]
        self._idle: queue.SimpleQueue[Worker | Reader] = queue.SimpleQueue()
        makers: list[Worker | Reader] = [*self._workers] if processes else [reader] * threads
        for maker in makers:
            self._idle.put(maker)
        self._pool = ThreadPoolExecutor(processes or threads, thread_name_prefix="loader")

    def batches(self, jobs: Iterable[Slice]) -> Iterator[Batch]:
        pending: deque[tuple[Batch, list[Future[list[Skipped]]]]] = deque()
        try:
            for job in jobs:
                pending.append(self._begin(job))
                if len(pending) > batches_ahead(pending[-1][0].images.nbytes):
                    yield _finish(*pending.popleft())
            while pending:
                yield _finish(*pending.popleft())
        finally:
            for _, chunks in pending:
                for chunk in chunks:
                    chunk.cancel()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()

    def _begin(self, job: Slice) -> tuple[Batch, list[Future[list[Skipped]]]]:
        shape, dtype = self.reader.layout(job.side)
        # torch's pinned allocator does not reuse a buffer until the copies from it have ended.
        images = torch.empty((len(job.rows), *shape), dtype=getattr(torch, dtype), pin_memory=self._pin_memory)
        batch = Batch(images, torch.empty(len(job.rows), dtype=torch.int64, pin_memory=self._pin_memory))
        size = self.reader.chunk_size(job)
        return batch, [self._pool.submit(self._fill, batch, job, at, size) for at in range(0, len(job.rows), size)]

    def _fill(self, batch: Batch, job: Slice, first: int, size: int) -> list[Skipped]:
        part, maker = slice(first, first + size), self._idle.get()
        try:
            chunk = replace(job, rows=job.rows[part], position=job.position + first)
            batch.labels.numpy()[part], skipped = maker.read(chunk, batch.images.numpy()[part])
            return skipped
        finally:
            self._idle.put(maker)


def _finish(batch: Batch, chunks: list[Future[list[Skipped]]]) -> Batch:
    batch.skipped = [image for chunk in chunks for image in chunk.result()]
    return batch
