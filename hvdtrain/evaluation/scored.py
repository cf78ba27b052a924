"""Each counted image of an evaluation, with the model's outputs. Intervals and wrong labels are found from these."""

import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.data.sources import Dataset
from hvdtrain.data.splits.identities import mixed
from hvdtrain.errors import UserError
from hvdtrain.files import atomic_write
from hvdtrain.permissions import NOBODY
from hvdtrain.tasks.outputs import NOT_FINITE, Head, Outputs, joined

MAX_LOGITS = 2**26  # 256 MiB. ImageNet's validation split has 50 million


class Scored(NamedTuple):
    head: Head
    outputs: Outputs
    images: np.ndarray  # a number for each, from its content and its label
    groups: np.ndarray  # 0 for an image that is in none

    @classmethod
    def of(cls, head: Head, outputs: Outputs, dataset: Dataset) -> "Scored":
        rows = outputs.rows
        groups = dataset.groups[rows] if len(dataset.groups) else np.zeros(len(rows), np.uint64)
        return cls(head, outputs, mixed(dataset.identities[rows] + dataset.label_digests(rows)), groups)

    @classmethod
    def pooled(cls, folds: Sequence["Scored"]) -> "Scored":
        heads, outputs, images, groups = zip(*folds, strict=True)
        return cls(heads[0], joined(outputs), np.concatenate(images), np.concatenate(groups))

    @property
    def units(self) -> np.ndarray:
        """What was sampled independently: a group, or else an image with its duplicates."""
        return np.where(self.groups != 0, self.groups, self.images)

    @property
    def digest(self) -> int:
        """The same for the same images with the same labels."""
        return int(self.images.sum())

    def save(self, path: Path) -> None:
        """It tells who was in the data, so only its owner may read it."""
        outputs = self.outputs
        arrays: dict[str, Any] = {name: getattr(outputs, name) for name in ("rows", "labels", "targets", "logits")}
        arrays |= {"has_answer": outputs.has_answer, "images": self.images, "groups": self.groups}
        with atomic_write(path, readers=NOBODY) as file:
            np.savez(file, head=np.array(json.dumps(self.head)), **arrays)

    @classmethod
    def load(cls, path: Path) -> "Scored":
        try:
            with np.load(path) as stored:
                outputs = Outputs.of(stored["labels"], stored["targets"], stored["logits"])
                errors = np.where(stored["has_answer"], "", NOT_FINITE).astype(object)
                outputs = outputs._replace(rows=stored["rows"], errors=errors)
                return cls(Head(*json.loads(stored["head"].item())), outputs, stored["images"], stored["groups"])
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(f"Cannot read {path}: {error}. Run `hvdtrain evaluate` on that run again.") from None
