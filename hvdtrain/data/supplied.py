"""What a data set from Python tells about its images without decoding them."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from hvdtrain.config.tasks import CLASSIFICATION
from hvdtrain.data import identifying, targets
from hvdtrain.data.formats.headings import IMAGE_NAMES, LABEL_NAMES, only_one
from hvdtrain.data.splits import identities
from hvdtrain.data.targets import Label
from hvdtrain.errors import UserError

CHECKED_ROWS = 8
SourceRows = tuple[Any, np.ndarray]  # a data set that is made of no others, and the rows taken from it


def parts(item: Any) -> tuple[Any, Any]:
    """An item's image and label."""
    if isinstance(item, Mapping):
        keys = only_one(item, IMAGE_NAMES), only_one(item, LABEL_NAMES)
        if None in keys:
            raise UserError(f"The data set's items have the keys {list(item)}. Call two of them image and label.")
        item = item[keys[0]], item[keys[1]]
    try:
        image, label = item
    except (TypeError, ValueError):
        raise UserError(f"An item must be an image and its label, and not {item!r:.200}.") from None
    if isinstance(image, Mapping):
        image = image.get("bytes") or image.get("path")
    return image, label


def class_of(item: Any) -> int:
    label = parts(item)[1]
    try:
        number = int(label)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise UserError(f"An item must be an image and one class number, and not {item!r:.200}.") from None
    if number != label and not isinstance(label, str):
        raise UserError(
            f"An item has the label {float(label):g}, which is not a class. Give whole numbers, from 0; "
            "or, to predict numbers, set task='regression'."
        )
    if number < 0:
        raise UserError(f"An item has the label {number}. Number the classes from 0, and leave out unlabelled items.")
    return number


@dataclass(frozen=True)
class Labelling:
    """Reads an item's label. That is done whenever it is loaded, since it may follow the item's own augmentation."""

    task: str = CLASSIFICATION
    num_targets: int = 0  # the length of a vector label, or 0 for a class
    extra_keys: tuple[str, ...] = ()

    @classmethod
    def of(cls, item: Any, task: str, extra_keys: Sequence[str]) -> "Labelling":
        label = parts(item)[1]
        size = np.size(label.detach().cpu().numpy() if isinstance(label, torch.Tensor) else label)
        return cls(task, 0 if task == CLASSIFICATION and size == 1 else size, tuple(extra_keys))

    @property
    def width(self) -> int:
        return 1 + self.num_targets + len(self.extra_keys)

    def label(self, item: Any) -> Label:
        if self.width == 1:
            return class_of(item)
        if not self.num_targets:
            return np.array([class_of(item), *self._extras(item)])
        vector = self.targets(item)
        return np.array([vector.argmax() if self.task == CLASSIFICATION else 0, *vector, *self._extras(item)])

    def targets(self, item: Any) -> np.ndarray:
        label = parts(item)[1]
        with suppress(TypeError, ValueError):
            vector = np.array(label.tolist() if isinstance(label, torch.Tensor) else label, np.float64).reshape(-1)
            if len(vector) == self.num_targets:
                return targets.checked(self.task, vector, "An item of the data set")
        raise UserError(f"Each item's label must be {self.num_targets} numbers, as the first's is: not {label!r:.200}.")

    def all_targets(self, splits: Sequence[Any], on_progress: Callable[[], None]) -> np.ndarray:
        vectors = np.empty((sum(map(len, splits)), self.num_targets))
        items = (data[row] for data in splits for row in range(len(data)))
        for vector, item in zip(vectors, items, strict=True):
            vector[:] = self.targets(item)
            on_progress()
        return vectors

    def _extras(self, item: Any) -> list[float]:
        try:
            return [float(item[key]) for key in self.extra_keys]
        except (TypeError, ValueError, KeyError):
            keys = ", ".join(self.extra_keys)
            raise UserError(f"For extra_columns, each item must be a dict with a number under {keys}.") from None


def labels(data: Any, on_progress: Callable[[], None] = lambda: None) -> np.ndarray:
    """Those that the data set lists, if a few items bear them out. Otherwise every item is read."""
    listed = [(_listed_labels(base), rows) for base, rows in _sources(data)]
    if all(base_labels is not None for base_labels, _ in listed):
        found = np.concatenate([base_labels[rows] for base_labels, rows in listed if base_labels is not None])
        checked = np.linspace(0, len(data) - 1, CHECKED_ROWS, dtype=int).tolist()
        if len(found) == len(data) and found.min() >= 0 and all(class_of(data[row]) == found[row] for row in checked):
            return found.astype(np.int32)
    read = np.empty(len(data), np.int32)
    for row in range(len(data)):
        read[row] = class_of(data[row])
        on_progress()
    return read


def classes(data: Any, count: int) -> list[str]:
    """Where the data set names none, there are `count`."""
    features = getattr(data, "features", None)  # as Hugging Face's data sets have
    label = features.get(only_one(features, LABEL_NAMES)) if isinstance(features, Mapping) else None
    names = getattr(data, "classes", None) or getattr(label, "names", None)
    if not names and type(data) is Subset and not getattr(data.dataset, "target_transform", None):
        return classes(data.dataset, count)
    return [str(name) for name in names or range(count)]


def identify(splits: Sequence[Any], on_progress: identifying.Progress) -> tuple[np.ndarray, bool]:
    """The rows' identities, and whether they come from the content. If not, they tell only a row that is used twice."""
    sources = [source for split in splits for source in _sources(split)]
    bases = {id(base): base for base, _ in sources}
    known = {key: _identities(base, on_progress) for key, base in bases.items()}
    by_content = all(found is not None for found in known.values())
    if not by_content:
        starts = np.cumsum([0, *map(len, bases.values())])
        known = {key: np.arange(starts[position], starts[position + 1]) for position, key in enumerate(bases)}
    of_each_source = [np.asarray(known[id(base)], identities.DTYPE)[rows] for base, rows in sources]
    return np.concatenate(of_each_source), by_content


def _sources(data: Any) -> list[SourceRows]:
    if isinstance(data, ConcatDataset):
        return [source for each in data.datasets for source in _sources(each)]
    if isinstance(data, Subset):
        inner = _sources(data.dataset)
        chosen = np.asarray(data.indices, np.int64)
        owners = np.concatenate([np.full(len(rows), position) for position, (_, rows) in enumerate(inner)])[chosen]
        rows = np.concatenate([rows for _, rows in inner])[chosen]
        runs = np.split(np.arange(len(chosen)), np.flatnonzero(np.diff(owners)) + 1)
        return [(inner[owners[run[0]]][0], rows[run]) for run in runs if len(run)]
    return [(data, np.arange(len(data)))]


def _listed_labels(data: Any) -> np.ndarray | None:
    column = only_one(getattr(data, "column_names", ()), LABEL_NAMES)  # as Hugging Face's data sets have
    listed = data[column][:] if column else getattr(data, "targets", None)
    if listed is None or len(listed) != len(data):
        return None
    transform = getattr(data, "target_transform", None)
    found = np.asarray([transform(label) for label in np.asarray(listed).tolist()] if transform else listed)
    return found if found.ndim == 1 and found.dtype.kind in "iu" else None


def _identities(data: Any, on_progress: identifying.Progress) -> np.ndarray | None:
    images = _listed_images(data)
    if len(images) != len(data):
        return None
    if all(isinstance(image, str | os.PathLike) for image in images):
        return identifying.of_files([os.path.abspath(image) for image in images], on_progress)
    if all(isinstance(image, bytes | np.ndarray | torch.Tensor | Image.Image) for image in images):
        contents = (image if isinstance(image, bytes) else np.asarray(image) for image in images)
        return np.fromiter(map(identities.of_content, contents), identities.DTYPE)
    return None


def _listed_images(data: Any) -> Any:
    """The paths or pixels that a list holds, or that torchvision's data sets keep."""
    if isinstance(data, list | tuple):
        return [parts(item)[0] for item in data]
    if isinstance(samples := getattr(data, "samples", None), list):
        return [sample[0] for sample in samples if isinstance(sample, tuple)]
    pixels = data.tensors[0] if isinstance(data, TensorDataset) else getattr(data, "data", None)
    return np.asarray(pixels) if isinstance(pixels, np.ndarray | torch.Tensor) and pixels.ndim >= 3 else ()
