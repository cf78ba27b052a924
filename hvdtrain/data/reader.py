"""Makes the images of a slice. It runs on a loader thread or in a worker process, and gives the same in both."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import numpy as np

from hvdtrain.components.seeding import seeded
from hvdtrain.data.augment import Augmentation, below
from hvdtrain.data.decoding import Picture, UnreadableImage
from hvdtrain.data.plan import Rows, Slice
from hvdtrain.data.retrying import patiently
from hvdtrain.data.sources import Sample, Source, Wrapped
from hvdtrain.errors import UserError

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
    def draws(self) -> bool:
        """Whether a user's code in it may draw from the global generators."""
        return self.calls_users_data_set or self.training.transform is not None

    def image_format(self, side: int) -> tuple[tuple[int, ...], str]:
        """The shape and the type of one image."""
        ready = self.source.ready_shape
        return (ready, "float32") if ready else ((side, side, self.source.channels), "uint8")

    def image_bytes(self, side: int) -> int:
        shape, dtype = self.image_format(side)
        return math.prod(shape) * np.dtype(dtype).itemsize

    def chunk_images(self, side: int) -> int:
        return max(1, min(CHUNK_IMAGES, CHUNK_BYTES // self.image_bytes(side)))

    def chunks(self, share: Slice) -> list[slice]:
        size = max(1, len(share.rows)) if self._is_plain_copy(share) else self.chunk_images(share.side)
        return [slice(first, first + size) for first in range(0, len(share.rows), size)]

    def read(self, share: Slice, out: np.ndarray, loaded: Mapping[int, Sample]) -> tuple[list[int], list[Skipped]]:
        """`loaded` has the rows that were read ahead."""
        if self.source.pixels is not None and self._is_plain_copy(share):
            out[...] = self.source.pixels[share.rows]
            return self.source.labels[share.rows].tolist(), []
        skipped: list[Skipped] = []
        return [self._one(share, place, out[place], loaded, skipped) for place in range(len(share.rows))], skipped

    def _one(
        self, share: Slice, place: int, out: np.ndarray, loaded: Mapping[int, Sample], skipped: list[Skipped]
    ) -> int:
        row, position = int(share.rows[place]), 0 if share.epoch is None else share.position + place
        random = Random(f"{self.seed} {share.epoch} {position}")
        for _ in range(REPLACEMENT_ATTEMPTS):
            try:
                content, label = loaded.get(row) or self._load(row, f"{self.seed} {share.epoch} {position} {row}")
                if out.dtype == np.uint8:
                    self._augmentation(share).apply(Picture(content), share.side, random, out, self._turn(share, row))
                else:
                    out[...] = content
                return label
            except UnreadableImage as error:
                skipped.append(Skipped(row, self.source.name(row), str(error)))
            if share.epoch is None:
                out[...] = 0
                return LEFT_OUT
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

        return patiently(load, lambda: source.name(row))

    def _turn(self, share: Slice, row: int) -> bool | None:
        """With alternating flips, chance decides only how a row begins."""
        if share.epoch is None or not self.training.alternate_flip:
            return None
        return (below(2, Random(f"{self.seed} flip {row}")) + share.epoch) % 2 == 1

    def _augmentation(self, share: Slice) -> Augmentation:
        return self.validation if share.epoch is None else self.training

    def _is_plain_copy(self, share: Slice) -> bool:
        pixels, augmentation = self.source.pixels, self._augmentation(share)
        unchanged = not augmentation.is_random and augmentation.resize_ratio == 1
        return unchanged and pixels is not None and pixels.shape[1:3] == (share.side, share.side)
