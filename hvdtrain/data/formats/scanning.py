"""Looks at a data set's folders, and remembers enough about each to notice later that it has changed."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from hvdtrain.errors import UserError

IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".ppm",
    ".pgm",
)
LEFTOVER = re.compile(
    r"[.#].*|~\$.*|.*~|__MACOSX|__pycache__|@eaDir|lost\+found|"
    r"\$RECYCLE\.BIN|System Volume Information|PaxHeaders?(\..*)?"
)
LOOSE_FILE = -1


class Entry(NamedTuple):
    """One image: a file in the folder `container`, or `size` bytes at `offset` of that archive."""

    label: str  # empty until a list of labels gives one
    name: str
    container: str
    offset: int = LOOSE_FILE
    size: int = 0


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def stamp(path: str | Path) -> list[int]:
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_mtime_ns, status.st_size]


class Scanner:
    def __init__(self, on_progress: Callable[[int], None] = lambda _: None) -> None:
        self.stamps: dict[str, list[int]] = {}
        self.notices: list[str] = []
        self._on_progress, self._seen = on_progress, 0

    def remember(self, path: str | Path) -> None:
        """Call it before reading, so that a change made meanwhile shows next time."""
        if str(path) not in self.stamps:
            self.stamps[str(path)] = stamp(path)

    def tick(self) -> None:
        self._seen += 1
        self._on_progress(self._seen)

    def listing(self, folder: Path) -> tuple[list[Path], list[str]]:
        """A folder's subfolders and file names, sorted, without what editors and archivers leave behind."""
        self.remember(folder)
        folders: list[str] = []
        files: list[str] = []
        try:
            with os.scandir(folder) as found:
                for entry in found:
                    self.tick()
                    if not LEFTOVER.fullmatch(entry.name):
                        # A link named like an image is taken for one: asking would cost a stat for each.
                        is_folder = entry.is_dir(follow_symlinks=not is_image(entry.name))
                        (folders if is_folder else files).append(entry.name)
        except OSError as error:
            raise UserError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from None
        return [folder / name for name in sorted(folders)], sorted(files)

    def images_below(self, folder: Path, label: str, above: tuple[Path, ...] = ()) -> Iterator[Entry]:
        if (real := folder.resolve()) in above:  # a link back up the tree
            return
        folders, files = self.listing(folder)
        container = str(folder)
        yield from (Entry(label, name, container) for name in files if is_image(name))
        for inner in folders:
            yield from self.images_below(inner, label, (*above, real))
