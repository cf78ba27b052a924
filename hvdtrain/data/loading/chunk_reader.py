"""One core's work: it decodes one chunk of a batch while the files of the next are being read."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from hvdtrain.data.loading.decoding import UnreadableImage
from hvdtrain.data.loading.plan import BatchRequest
from hvdtrain.data.loading.reader import Reader, Skipped
from hvdtrain.data.sources import Sample

READS_IN_FLIGHT = 8
MAX_BYTES_AHEAD = 2**20  # a larger file is read in its turn, so that only one is held at a time


def channels(reader: Reader) -> int:
    """How many chunks a worker has in hand, each on a thread. A user's data set may not be safe on two."""
    return 2 if reader.source.reads_files else 1


class ChunkReader:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._decoding = threading.Lock()
        self._reads = ThreadPoolExecutor(READS_IN_FLIGHT, thread_name_prefix="read")

    def fill(self, request: BatchRequest, images: np.ndarray, records: np.ndarray) -> list[Skipped]:
        loaded: dict[int, Sample] = {}
        if self._reader.source.reads_files:
            rows = list(dict.fromkeys(request.rows.tolist()))
            portions = [rows[first::READS_IN_FLIGHT] for first in range(min(len(rows), READS_IN_FLIGHT))]
            for samples in self._reads.map(self._load, portions):
                loaded |= samples
        with self._decoding:
            records[:], skipped = self._reader.read(request, images, loaded)
        return skipped

    def close(self) -> None:
        self._reads.shutdown(wait=False, cancel_futures=True)

    def _load(self, rows: list[int]) -> dict[int, Sample]:
        samples = {}
        for row in rows:
            with suppress(UnreadableImage, OSError):  # too large, bad, or out of reach: the reader finds out which
                samples[row] = self._reader.source.load(row, MAX_BYTES_AHEAD)
        return samples
