"""What a model gave for some images, beside what it should have given."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from hvdtrain.data.loading.reader import LEFT_OUT
from hvdtrain.models.card import Card

NOT_FINITE = "the model's logits for it are not finite"
Columns = TypeVar("Columns", bound=tuple)  # a named tuple of arrays, with a row for each image


class Head(NamedTuple):
    """What a model's outputs mean."""

    task: str
    names: list[str]  # of the classes, the labels or the targets
    mean: Sequence[float] = ()  # of the training targets, in regression
    std: Sequence[float] = ()

    @classmethod
    def of(cls, card: Card) -> "Head":
        return cls(card.task, card.classes, card.target_mean, card.target_std)


class Outputs(NamedTuple):
    rows: np.ndarray
    labels: np.ndarray  # the class or the main label; LEFT_OUT for an unreadable image
    targets: np.ndarray  # with no columns for plain classes. A missing one is NaN
    logits: np.ndarray  # in regression, the predictions in the targets' own unit
    embeddings: np.ndarray  # with no columns, unless they were asked for
    errors: np.ndarray  # text: why an image has no answer, if it has none

    @classmethod
    def of(cls, labels: np.ndarray, targets: np.ndarray, logits: np.ndarray) -> "Outputs":
        count = len(labels)
        return cls(
            np.arange(count), labels, targets, logits, np.empty((count, 0), np.float32), np.full(count, "", object)
        )

    @property
    def is_readable(self) -> np.ndarray:
        return self.labels != LEFT_OUT

    @property
    def has_answer(self) -> np.ndarray:
        return self.errors == ""

    @property
    def truth(self) -> np.ndarray:
        """As a user gets it: class numbers, or vectors."""
        return self.targets if self.targets.shape[1] else self.labels


def take(columns: Columns, images: np.ndarray) -> Columns:
    return type(columns)(*(column[images] for column in columns))


def joined(parts: Iterable[Outputs]) -> Outputs:
    """An empty part may not know the widths."""
    first, *others = parts
    filled = [part for part in (first, *others) if len(part.rows)] or [first]
    return Outputs(*map(np.concatenate, zip(*filled, strict=True)))
