"""What the loader reads from: an index, random pixels, or a user's own data set."""

import os
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image

from hvdtrain.data.decoding import MAX_IMAGE_BYTES, read_bytes, to_rgb
from hvdtrain.data.plan import Rows
from hvdtrain.errors import UserError

Sample = tuple[bytes | np.ndarray, int]


class Source(Protocol):
    channels: int = 1
    reads_files: bool = False  # such a source is safe on many threads, and heeds `max_bytes`
    ready_shape: tuple[int, ...] | None = None  # of float tensors that go to the model as they are
    pixels: np.ndarray | None = None  # all images in one array, whose rows are copied with their `labels`
    labels: np.ndarray = np.empty(0)

    def load(self, row: int, max_bytes: int = MAX_IMAGE_BYTES) -> Sample:
        """An encoded image or uint8 pixels (height x width x channels), and its label."""

    def name(self, row: int) -> str:
        return f"image {row}"


@dataclass(frozen=True)
class Dataset:
    name: str
    fingerprint: str
    classes: list[str]
    source: Source
    train_rows: Rows
    val_rows: Rows


class Noise(Source):
    """Random pixels that cost next to nothing to load."""

    IMAGES = 16

    def __init__(self, side: int, channels: int, classes: int) -> None:
        self.channels, self.classes = channels, classes
        self.images = np.random.RandomState(0).randint(0, 256, (self.IMAGES, side, side, channels), np.uint8)

    def load(self, row: int, max_bytes: int = MAX_IMAGE_BYTES) -> tuple[np.ndarray, int]:
        return self.images[row % self.IMAGES], row % self.classes


class Wrapped(Source):
    """Map-style data sets, training and then validation. Float tensors are taken as ready for the model."""

    def __init__(self, train: Any, val: Any) -> None:
        self.train, self.val = train, val
        first = np.asarray(self.load(0)[0])
        self.ready_shape = first.shape if first.dtype == np.float32 else None
        self.channels = first.shape[2] if first.ndim == 3 else 3

    def load(self, row: int, max_bytes: int = MAX_IMAGE_BYTES) -> Sample:
        image, label = self.train[row] if row < len(self.train) else self.val[row - len(self.train)]
        if isinstance(image, str | os.PathLike):
            return read_bytes(os.fspath(image)), int(label)
        if isinstance(image, Image.Image):
            image = np.array(image) if image.mode == "L" and self.channels == 1 else to_rgb(image)
        if isinstance(image, torch.Tensor):
            image = (image.permute(1, 2, 0) if image.dim() == 3 else image).numpy()
        if not isinstance(image, np.ndarray) or image.ndim not in (2, 3) or image.dtype.char not in "Befd":
            raise UserError(
                f"Item {row} of the data set must be a path, a PIL image, or a uint8 or float image tensor."
            )
        return np.atleast_3d(image if image.dtype == np.uint8 else image.astype(np.float32)), int(label)

    def name(self, row: int) -> str:
        return f"item {row}"

    def train_labels(self) -> np.ndarray:
        # `targets` are those before a target_transform, and a Subset has none.
        targets = None if getattr(self.train, "target_transform", None) else getattr(self.train, "targets", None)
        return np.array(
            [self.train[row][1] for row in range(len(self.train))] if targets is None else targets, np.int32
        )
