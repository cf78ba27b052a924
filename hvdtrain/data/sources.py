"""What the loader reads from: an index, random pixels, or a user's own data set."""

import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import cloudpickle
import numpy as np
import torch
from PIL import Image

from hvdtrain.components.generators import own_generators
from hvdtrain.config.tasks import CLASSIFICATION
from hvdtrain.data import supplied, targets
from hvdtrain.data.loading.decoding import MAX_IMAGE_BYTES, read_bytes, to_rgb
from hvdtrain.data.loading.plan import Rows
from hvdtrain.data.splits.identities import mixed, of_labels
from hvdtrain.data.targets import Label
from hvdtrain.errors import UserError
from hvdtrain.runtime.seeding import Generator, seeded

Sample = tuple[bytes | np.ndarray, Label]
SYNTHETIC = "synthetic"


class Source(Protocol):
    channels: int = 1
    reads_files: bool = False  # such a source is safe on many threads, and heeds `max_bytes`
    ready_shape: tuple[int, ...] | None = None  # of float tensors that go to the model as they are
    pixels: np.ndarray | None = None  # all images in one array, whose rows are copied with their `labels`
    labels: np.ndarray = np.empty(0)
    targets: np.ndarray = targets.NONE  # of every row, where they are vectors
    label_width: int = 1  # of what `load` gives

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
    train_labels: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))  # also of rows that are held out
    identities: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))  # of every row; noise has none
    by_content: bool = False  # whether those mean anything outside this data set
    validates_on_test: bool = False  # for lack of a validation split
    held_out_by: str = ""  # as Card has it
    content: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))  # as Index has it
    groups: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))  # of every row, with --group-column
    likely_groups: Mapping[str, np.ndarray] = field(default_factory=dict)  # without it: by heading, of training rows
    extra_columns: Sequence[str] = ()

    def identities_of(self, rows: Rows) -> np.ndarray:
        return self.identities[rows.start : rows.stop] if isinstance(rows, range) else self.identities[rows]

    def val_content(self) -> str | None:
        """A digest of the validation images and their labels. None where the content is not known."""
        if not len(self.content) or not len(self.source.labels):
            return None
        rows = np.asarray(self.val_rows, np.int64)
        return f"{int(mixed(self.content[rows] + self.label_digests(rows)).sum()):016x}"

    def label_digests(self, rows: np.ndarray) -> np.ndarray:
        vectors = self.source.targets
        return of_labels(self.source.labels[rows], vectors[rows] if vectors.size else vectors, self.classes)

    @property
    def num_targets(self) -> int:
        """The number of targets of an image. It is 0 if each image has one class."""
        return self.source.label_width - 1 - len(self.extra_columns)

    @property
    def holds_out(self) -> bool:
        return not isinstance(self.val_rows, range)

    @property
    def val_split(self) -> str:
        if self.holds_out:
            return "hold-out"
        return "test" if self.validates_on_test else "validation"


class Noise(Source):
    """Random pixels that cost next to nothing to load."""

    IMAGES = 16

    def __init__(self, side: int, channels: int, classes: int) -> None:
        self.channels = channels
        self.classes = classes
        self.images = np.random.RandomState(0).randint(0, 256, (self.IMAGES, side, side, channels), np.uint8)

    def load(self, row: int, max_bytes: int = MAX_IMAGE_BYTES) -> tuple[np.ndarray, int]:
        return self.images[row % self.IMAGES], row % self.classes


class Wrapped(Source):
    """Map-style data sets, training and then validation. Float tensors are taken as ready for the model."""

    def __init__(
        self,
        train: Any,
        val: Any,
        for_workers: bool = False,
        task: str = CLASSIFICATION,
        extra_keys: Sequence[str] = (),
    ) -> None:
        self.train = train
        self.val = val
        self._pickled = _pickled(train, val) if for_workers else b""  # before an item is read, which may open a file
        self.labelling = supplied.Labelling.of(train[0], task, extra_keys)
        self.label_width = self.labelling.width
        spread = np.linspace(0, len(train) - 1, supplied.CHECKED_ROWS, dtype=int).tolist()
        images = [np.asarray(self._decoded(row)[0]) for row in dict.fromkeys(spread)]
        self.ready_shape = images[0].shape if images[0].dtype == np.float32 else None
        self.channels = max(image.shape[2] if image.ndim == 3 else 3 for image in images)

    def __getstate__(self) -> dict[str, Any]:
        """A worker imports modules anew, and must find their generators itself."""
        pickled = self._pickled or _pickled(self.train, self.val)
        kept = ("ready_shape", "channels", "labelling", "label_width")
        return {"splits": pickled} | {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.train, self.val = pickle.loads(state.pop("splits"))
        vars(self).update(state)

    @cached_property
    def generators(self) -> list[Generator]:
        self._item(0)  # it may make them at the first call
        return own_generators([self.train, self.val])

    @cached_property
    def labels(self) -> np.ndarray:  # type: ignore[override]
        return np.concatenate([supplied.labels(split) for split in (self.train, self.val) if split is not None])

    def read_targets(self, on_progress: Callable[[], None]) -> None:
        """Where they are vectors, they give the main labels."""
        labelling = self.labelling
        splits = [split for split in (self.train, self.val) if split is not None]
        with seeded(0, self.generators):  # they may be drawn, and every rank must get the same
            self.targets = labelling.all_targets(splits, on_progress)
        positives = targets.count_positives(self.targets[: len(self.train)])
        self.labels = targets.main_labels(labelling.task, self.targets, positives)

    def load(self, row: int, max_bytes: int = MAX_IMAGE_BYTES) -> Sample:
        image, label = self._decoded(row)
        is_ready = isinstance(image, np.ndarray) and image.dtype == np.float32
        channels = image.shape[2] if isinstance(image, np.ndarray) else 3
        if (np.shape(image) if is_ready else None) != self.ready_shape:
            raise UserError(
                f"Item {row} of the data set has another type or shape than the first. Give every item as a float "
                "tensor of one shape, or none."
            )
        if channels not in (1, self.channels):
            raise UserError(
                f"Item {row} of the data set has {channels} channels, but others have {self.channels}. "
                "Convert all alike, as image.convert('RGB') does."
            )
        return image, label

    def _decoded(self, row: int) -> Sample:
        item = self._item(row)
        image = supplied.parts(item)[0]
        label = self.labelling.label(item)
        if isinstance(image, bytes):
            return image, label
        if isinstance(image, str | os.PathLike):
            return read_bytes(os.fspath(image)), label
        if isinstance(image, Image.Image):
            image = np.array(image) if image.mode == "L" and self.channels == 1 else to_rgb(image)
        if isinstance(image, torch.Tensor):
            image = (image.permute(1, 2, 0) if image.dim() == 3 else image).numpy()
        if not isinstance(image, np.ndarray) or image.ndim not in (2, 3) or image.dtype.char not in "Befd":
            kinds = "a path, a file's bytes, a PIL image, or a uint8 or float image tensor"
            raise UserError(f"Item {row} of the data set must be {kinds}.")
        return np.atleast_3d(image if image.dtype == np.uint8 else image.astype(np.float32)), label

    def name(self, row: int) -> str:
        return f"item {row}"

    def _item(self, row: int) -> Any:
        if row < len(self.train):
            return self.train[row]
        return self.val[row - len(self.train)]


def _pickled(*splits: Any) -> bytes:
    try:
        return cloudpickle.dumps(splits)
    except (TypeError, pickle.PicklingError) as error:
        raise UserError(
            f"The data set cannot be sent to the loader processes: {error}. "
            "Open its files in __getitem__, or set num_workers=0."
        ) from None
