"""What a format is asked, what it answers, and the words by which a name says that it is a split."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hvdtrain.data.formats.entries import Entries
from hvdtrain.data.formats.scanning import Entry

NO_SPLIT_COLUMN = "none"  # as --split-column: the rows are of one split, whatever their columns say
SPLIT_WORDS = {"train": "trainval|training|train", "val": "validation|valid|val", "test": "testing|test"}
SPLIT_WORD = re.compile(rf"(?<![a-z])(?i:{'|'.join(SPLIT_WORDS.values())})(?![a-z])")
SPLIT_NAMES = {
    split: re.compile(
        rf"(?!.*bbox)(.*[-_.])?({words})(([-_.]?(shard|part))?[-_.]?\d+(-of-\d+)?|[-_ ]?(set|images|data))?",
        re.IGNORECASE,
    )
    for split, words in SPLIT_WORDS.items()
}


@dataclass(frozen=True)
class Request:
    """Where the user said that the data is. With `classes`, a model's own, no training split is needed."""

    data_dir: Path | None = None
    train_dir: Path | None = None
    val_dir: Path | None = None
    val_labels: Path | None = None
    classes: tuple[str, ...] = ()
    path_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    image_root: Path | None = None

    @property
    def root(self) -> Path:
        root = self.data_dir or self.train_dir or self.val_dir
        assert root is not None
        return root

    @property
    def names_split_column(self) -> bool:
        return self.split_column not in (None, NO_SPLIT_COLUMN)


class Pixels(NamedTuple):
    images: np.ndarray  # uint8: images x height x width x channels
    labels: np.ndarray


Images = list[Entry] | Entries


@dataclass
class Reading:
    layout: str
    splits: Mapping[str, Images] | Mapping[str, Pixels]  # train, val or both
    classes: list[str] = field(default_factory=list)  # in the model's order; by default the labels, sorted
    name: str = ""  # by default the folder's
    arrays: dict[str, np.ndarray] = field(default_factory=dict)  # what else the index must keep to read the entries


def split_of(name: str) -> str:
    """The split that a whole name stands for, as `seg_train` and `val-0003` do; or nothing."""
    return next((split for split, pattern in SPLIT_NAMES.items() if pattern.fullmatch(name)), "")


def splits_in(name: str) -> list[str]:
    """The splits that a name mentions, as `places365_train_standard` and `is_valid` do."""
    return [split_of(word) for word in SPLIT_WORD.findall(name)]
