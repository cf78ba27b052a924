"""What the user has said about the data, and the words by which a name or a cell says that it is a split."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from hvdtrain.config.tasks import CLASSIFICATION

SPLITS = ("train", "val", "test")
NO_GROUPS = "none"  # as --group-column: every image stands alone, whatever its columns say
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
YES_OR_NO = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
NAME_THE_SPLITS = (
    "Write train, val or test; or name the values of those three in turn, as --split-values 0,1,2 does; "
    "or give another --split-column."
)


@dataclass(frozen=True)
class Request:
    """Most fields are the settings of the same name. With `classes`, a model's own, no training split is needed."""

    data_dir: Path | None = None
    train_dir: Path | None = None
    val_dir: Path | None = None
    val_labels: Path | None = None
    classes: tuple[str, ...] = ()
    task: str = CLASSIFICATION
    path_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    split_values: str | None = None
    group_column: str | None = None
    extra_columns: str | None = None
    image_root: Path | None = None
    drop_unlabelled: bool = False
    empty_means_absent: bool = False
    literal_labels: bool = False
    allow_partial_data: bool = False
    val_is_test: bool = False  # val_dir names a test split
    turns_upright: bool = True  # images that their format stores transposed

    @property
    def root(self) -> Path:
        root = self.data_dir or self.train_dir or self.val_dir
        assert root is not None
        return root

    @property
    def places(self) -> list[Path]:
        return [place for place in (self.data_dir, self.train_dir, self.val_dir, self.image_root) if place]

    @property
    def names_split_column(self) -> bool:
        return self.split_column not in (None, NO_SPLIT_COLUMN)

    @property
    def group_heading(self) -> str | None:
        return None if self.group_column == NO_GROUPS else self.group_column

    @property
    def extra_headings(self) -> list[str]:
        return several_headings(self.extra_columns or "")

    @property
    def split_of_value(self) -> dict[str, str]:
        """From --split-values, in which 0+1+2,3,4 gives training three values."""
        values = zip(SPLITS, (self.split_values or "").split(","), strict=False)
        return {value.strip(): split for split, several in values for value in several.split("+") if value.strip()}


def several_headings(typed: str) -> list[str]:
    return [heading.strip() for heading in typed.split(",") if heading.strip()]


def split_of(name: str) -> str:
    """The split that a whole name stands for, as `seg_train` and `val-0003` do; or nothing."""
    return next((split for split, pattern in SPLIT_NAMES.items() if pattern.fullmatch(name)), "")


def splits_in(name: str) -> list[str]:
    """The splits that a name mentions, as `places365_train_standard` and `is_valid` do."""
    return [split_of(word) for word in SPLIT_WORD.findall(name)]


def split_in_path(path: str) -> str:
    """The first that it mentions, as `test_0001.jpg` and `data/val/7.jpg` do; or nothing."""
    word = SPLIT_WORD.search(path)
    return _split_of_word(word[0]) if word else ""


_split_of_word = cache(split_of)


def split_reader(heading: str, request: Request) -> Callable[[str], str]:
    """Gives the split that a cell under this heading stands for, or else the cell itself."""
    named = request.split_of_value
    split_of_yes = next(iter(splits_in(heading)), "")  # in is_valid, 1 says val

    @cache
    def read(cell: str) -> str:
        if cell in named:
            return named[cell]
        if split_of_yes and cell.lower() in YES_OR_NO:
            split_of_no = "val" if split_of_yes == "train" else "train"
            return split_of_yes if YES_OR_NO[cell.lower()] else split_of_no
        return split_of(cell) or cell

    return read
