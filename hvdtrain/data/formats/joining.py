"""Finds the image that a table's cell names.

A path that exists as it is written is that file. Otherwise a cell names an image when their paths agree from the
right for as long as both go on, with or without the extension. That serves bare ids, several folders of images, and
paths from another machine.
"""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hvdtrain.data.formats.entries import Entries
from hvdtrain.data.formats.labels import composed
from hvdtrain.data.formats.reading import Request, splits_in
from hvdtrain.data.formats.scanning import Scanner, is_image

WHOLE_PATH = 0  # as the length of a key


class ImageFile(NamedTuple):
    folder: str
    name: str


class Keys(NamedTuple):
    """The hashes of the images' paths, sorted, with the images' numbers. Among equals, the nearest comes first."""

    hashes: np.ndarray
    images: np.ndarray
    distances: np.ndarray


class ListedImages:
    """All the images below a folder. They are listed only once a cell needs them."""

    def __init__(self, scanner: Scanner, root: Path, may_look_above: bool) -> None:
        self.root = root
        self._may_look_above = may_look_above
        self._scanner = scanner
        self._keys: dict[tuple[int, bool, Path, str], Keys] = {}

    def named_by(self, parts: Sequence[str], home: Path, split: str) -> list[ImageFile]:
        """Those that agree the longest, and of them the nearest to a table in `home`: none, one, or two that tie."""
        has_suffix = is_image(parts[-1])
        if len(parts) <= self._depth and (found := self._look_up(parts, len(parts), has_suffix, home, split)):
            return found
        for length in range(min(len(parts) - 1, self._depth), 0, -1):
            if found := self._look_up(parts[-length:], WHOLE_PATH, has_suffix, home, split):
                return found
        return []

    @cached_property
    def _images(self) -> Entries:
        if self._may_look_above and not any(self._scanner.image_folders(self.root)):
            self.root = self.root.parent  # as for meta/train.txt
        images = Entries()
        for folder, names in self._scanner.image_folders(self.root):
            images.add_files([""] * len(names), names, str(folder))
        return images

    @cached_property
    def _depth(self) -> int:
        folders = self._images.container_numbers.names
        return max((len(Path(folder).parts) - len(self.root.parts) + 1 for folder in folders), default=0)

    def _look_up(self, parts: Sequence[str], length: int, has_suffix: bool, home: Path, split: str) -> list[ImageFile]:
        kind = (length, has_suffix, home, split)
        if kind not in self._keys:
            self._keys[kind] = self._make_keys(*kind)
        hashes, images, distances = self._keys[kind]
        key = hash(composed("/".join(parts)))
        first = int(hashes.searchsorted(key))
        near = range(first, min(first + 2, len(hashes)))
        fitting = [place for place in near if hashes[place] == key and distances[place] == distances[first]]
        return [ImageFile(*self._images.place_of(int(images[place]))) for place in fitting]

    def _make_keys(self, length: int, has_suffix: bool, home: Path, split: str) -> Keys:
        hashes = np.zeros(len(self._images), np.int64)
        distances = np.zeros(len(self._images), np.int8)
        for folder, rows in self._images.rows_by_container().items():
            self._scanner.tick(0)
            below = Path(folder).parts[len(self.root.parts) :]
            unspelt = 0 if length == WHOLE_PATH else len(below) - (length - 1)
            if unspelt < 0:
                continue
            prefix = "".join(f"{part}/" for part in below[unspelt:])
            names = self._images.names_at(rows)
            hashes[rows] = [hash(composed(prefix + (name if has_suffix else stem_of(name)))) for name in names]
            distances[rows] = self._distance(below[:unspelt], home, split)
        order = np.lexsort((distances, hashes)).astype(np.int32)
        return Keys(hashes[order], order, distances[order])

    def _distance(self, unspelt: tuple[str, ...], home: Path, split: str) -> int:
        """Competitions number their training and their test images alike, and masks have their images' names."""
        start = self.root.joinpath(*unspelt)
        splits = splits_in("/".join(unspelt))
        nearness = [start == home, start == home / "images", split in splits, "train" in splits, start.name == "images"]
        return [*nearness, True].index(True)


class Join:
    """Finds the images of one table."""

    def __init__(self, home: Path, listed: ListedImages) -> None:
        self._home = home
        self._listed = listed

    def find(self, cell: str, split: str = "train") -> list[ImageFile]:
        """Two mean that the cell is ambiguous."""
        path = cell.replace("\\", "/")
        if os.path.isfile(as_written := os.path.join(self._home, path)):
            return [ImageFile(*os.path.split(os.path.normpath(as_written)))]
        parts = [part for part in path.split("/") if part not in ("", ".", "..")]
        return self._listed.named_by(parts, self._home, split) if parts else []

    def spelt_out(self, cell: str) -> str:
        """The cell, with the folders of its image if it has none itself."""
        path = cell.replace("\\", "/")
        if "/" in path or len(found := self.find(path)) != 1:
            return path
        return os.path.relpath(os.path.join(*found[0]), self._listed.root)


class Joins:
    """Tables whose images lie below the same folder share its listing."""

    def __init__(self, scanner: Scanner, request: Request) -> None:
        self._scanner = scanner
        self._request = request
        self._listed: dict[Path, ListedImages] = {}

    def for_table(self, table: Path) -> Join:
        request = self._request
        data_dir = request.data_dir if request.data_dir in table.parents else None
        named = request.image_root or data_dir
        root = named or table.parent
        if root not in self._listed:
            self._listed[root] = ListedImages(self._scanner, root, may_look_above=not named)
        return Join(request.image_root or table.parent, self._listed[root])


def stem_of(path: str) -> str:
    name = path.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if is_image(name) else name
