"""Makes the images of a per-rank batch. The result is the same on a loader thread and in a worker process."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import numpy as np

from hvdtrain.data.augment.policies import Augmentation, below
from hvdtrain.data.loading.decoding import Picture, UnreadableImage
from hvdtrain.data.loading.plan import BatchRequest, Rows
from hvdtrain.data.loading.retrying import with_retries
from hvdtrain.data.sources import Sample, Source, Wrapped
from hvdtrain.data.targets import Label
from hvdtrain.errors import UserError
from hvdtrain.runtime.seeding import seeded

LEFT_OUT = -1
REPLACEMENT_ATTEMPTS = 50
CHUNK_IMAGES = 32
CHUNK_BYTES = 5 * 2**20


class Skipped(NamedTuple):
    row: int
    name: str
    reason: str


@dataclass(frozen=True)
class Reader:
    source: Source
    train_rows: Rows
    seed: int
    training: Augmentation
    validation: Augmentation

    @property
    def calls_users_data_set(self) -> bool:
        return isinstance(self.source, Wrapped)

    @property
    def uses_global_generators(self) -> bool:
        """Whether a user's code in it may draw from the global generators."""
        return self.calls_users_data_set or self.training.transform is not None

    def image_format(self, side: int) -> tuple[tuple[int, ...], str]:
        """The shape and the type of one image."""
        ready = self.source.ready_shape
        return (ready, "float32") if ready else ((side, self.training.width(side), self.source.channels), "uint8")

    @property
    def record_width(self) -> int:
        """An image's record is the row that was read, and then its Label."""
        return 1 + self.source.label_width

    def image_bytes(self, side: int) -> int:
        shape, dtype = self.image_format(side)
        return math.prod(shape) * np.dtype(dtype).itemsize

    def chunk_images(self, side: int) -> int:
        return max(1, min(CHUNK_IMAGES, CHUNK_BYTES // self.image_bytes(side)))

    def chunks(self, request: BatchRequest) -> list[slice]:
        size = max(1, len(request.rows)) if self._is_plain_copy(request) else self.chunk_images(request.side)
        return [slice(first, first + size) for first in range(0, len(request.rows), size)]

    def read(
        self, request: BatchRequest, out: np.ndarray, loaded: Mapping[int, Sample]
    ) -> tuple[np.ndarray, list[Skipped]]:
        """Returns the images' records. `loaded` has the rows that were read ahead."""
        if self.source.pixels is not None and self._is_plain_copy(request):
            out[...] = self.source.pixels[request.rows]
            return np.column_stack([request.rows, self.source.labels[request.rows]]), []
        skipped: list[Skipped] = []
        records = np.empty((len(request.rows), self.record_width))
        for slot, record in enumerate(records):
            record[0], record[1:] = self._read_image(request, slot, out[slot], loaded, skipped)
        return records, skipped

    def _read_image(
        self, request: BatchRequest, slot: int, out: np.ndarray, loaded: Mapping[int, Sample], skipped: list[Skipped]
    ) -> tuple[int, Label]:
        row = int(request.rows[slot])
        position = 0 if request.epoch is None else request.position + slot
        random = Random(f"{self.seed} {request.epoch} {position}")
        for _ in range(REPLACEMENT_ATTEMPTS):
            try:
                content, label = loaded.get(row) or self._load(row, f"{self.seed} {request.epoch} {position} {row}")
                if out.dtype == np.uint8:
                    augmentation = self._augmentation(request)
                    augmentation.apply(Picture(content), request.side, random, out, self._turn(request, row))
                else:
                    out[...] = content
                return row, label
            except UnreadableImage as error:
                skipped.append(Skipped(row, self.source.name(row), str(error)))
            if request.epoch is None:
                out[...] = 0
                return row, LEFT_OUT
            row = int(self.train_rows[below(len(self.train_rows), random)])
        raise UserError(
            f"{REPLACEMENT_ATTEMPTS} images in a row were unreadable, the last {skipped[-1].name} "
            f"({skipped[-1].reason}). Check that the data is mounted here, and run: hvdtrain doctor --check-data"
        )

    def _load(self, row: int, occasion: str) -> Sample:
        source = self.source

        def load() -> Sample:
            if not isinstance(source, Wrapped):
                return source.load(row)
            with seeded(Random(occasion).getrandbits(32), source.generators):
                return source.load(row)

        return with_retries(load, lambda: source.name(row))

    def _turn(self, request: BatchRequest, row: int) -> bool | None:
        """With alternating flips, chance decides only how a row begins."""
        if request.epoch is None or not self.training.alternate_flip:
            return None
        return (below(2, Random(f"{self.seed} flip {row}")) + request.epoch) % 2 == 1

    def _augmentation(self, request: BatchRequest) -> Augmentation:
        return self.validation if request.epoch is None else self.training

    def _is_plain_copy(self, request: BatchRequest) -> bool:
        pixels = self.source.pixels
        augmentation = self._augmentation(request)
        unchanged = not augmentation.is_random and augmentation.resize_ratio == 1 and self.source.label_width == 1
        return unchanged and pixels is not None and pixels.shape[1:] == self.image_format(request.side)[0]
