"""Lists each of a data set's folders once. It remembers enough to notice a change, and notes what is left out."""

import errno
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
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
    r"\.(?!\d).*|#.*#|#recycle|#snapshot|~\$.*|.*~|__MACOSX|__pycache__|@eaDir|lost\+found|"
    r"\$RECYCLE\.BIN|System Volume Information|PaxHeaders?(\..*)?"
)
HIDDEN = "hidden, or left by an editor or archiver"
LOOSE_FILE = -1
EXAMPLES = 3
ENTRIES_PER_TICK = 64


class Entry(NamedTuple):
    """One image: a file in the folder `container`, or `size` bytes at `offset` of that archive."""

    label: str  # empty until a list of labels gives one
    name: str
    container: str
    offset: int = LOOSE_FILE
    size: int = 0

    @property
    def file(self) -> str:
        """The one that holds the image."""
        if self.offset != LOOSE_FILE:
            return self.container
        return f"{self.container}/{self.name}" if self.container else self.name


@dataclass
class LeftOut:
    unit: str  # files, members or rows
    reason: str
    warn: bool
    count: int = 0
    examples: list[str] = field(default_factory=list)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def stamp(path: str | Path) -> list[int]:
    """Copying and unpacking can keep a file's size and time, but not also its inode and the time of that."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):  # a table's cell may hold a character that no path can
        return []
    return [status.st_mtime_ns, status.st_size, status.st_ctime_ns, status.st_ino]


class Listed(NamedTuple):
    stamp: list[int]
    folders: list[str]
    files: str  # with slashes between, since a list of a million names takes three times the memory
    ignored: dict[str, str]


class Scanner:
    def __init__(self, on_progress: Callable[[int], object] = lambda _: None) -> None:
        self.stamps: dict[str, list[int]] = {}
        self.notices: list[str] = []
        self.questions: list[str] = []
        self.validates_on_test = False  # for lack of a validation split
        self.found = Counter[str]()
        self.left_out: dict[tuple[str, str], LeftOut] = {}
        self.used: set[str] = set()  # real paths of the tables and archives that were read
        self.passed_over: dict[Path, tuple[str, bool]] = {}
        self._listed: dict[Path, Listed] = {}
        self._on_progress = on_progress
        self._seen = 0

    def ask(self, question: str) -> None:
        """Reading goes on, since a run that has begun on this very reading may resume. Nothing else may use it."""
        self.questions.append(question)

    def remember(self, path: str | Path) -> None:
        """Call it before reading, so that a change made meanwhile shows next time."""
        if str(path) not in self.stamps:
            self.stamps[str(path)] = stamp(path)

    def use(self, path: Path) -> None:
        self.remember(path)
        self.used.add(os.path.join(os.path.realpath(path.parent), path.name))

    def pass_over(self, path: Path, reason: str, warn: bool = False) -> None:
        """Gives the reason under which a file, or the files of a folder, are counted if nothing uses them."""
        self.passed_over[path] = reason, warn

    def leave_out(self, unit: str, reason: str, example: str, count: int = 1, warn: bool = False) -> None:
        if (unit, reason) not in self.left_out:
            self.left_out[unit, reason] = LeftOut(unit, reason, warn)
        kind = self.left_out[unit, reason]
        kind.count += count
        if len(kind.examples) < EXAMPLES:
            kind.examples.append(example)

    def tick(self, count: int = 1) -> None:
        self._seen += count
        self._on_progress(self._seen)

    def listing(self, folder: Path) -> tuple[list[Path], list[str]]:
        """A folder's subfolders and file names, sorted."""
        folders, files, _ = self.look(folder)
        self.stamps.setdefault(str(folder), self._listed[folder].stamp)
        return folders, files

    def look(self, folder: Path) -> tuple[list[Path], list[str], dict[str, str]]:
        """As `listing`, with each ignored name and its reason. A later change here does not make the index stale."""
        if folder not in self._listed:
            self._listed[folder] = self._list(folder)
        _, folders, files, ignored = self._listed[folder]
        return [folder / name for name in folders], files.split("/") if files else [], ignored

    def forget_listings(self) -> None:
        self._listed.clear()

    def _list(self, folder: Path) -> Listed:
        before = stamp(folder)
        folders = []
        files = []
        ignored = {}
        try:
            with os.scandir(folder) as found:
                for entry in self._ticking(found):
                    if LEFTOVER.fullmatch(entry.name):
                        ignored[entry.name] = HIDDEN
                    elif entry.is_file(follow_symlinks=False) or not _is_folder(entry):
                        files.append(entry.name)
                        if entry.is_symlink() and not is_image(entry.name):  # its disk may be mounted later
                            self.remember(entry.path)
                    elif entry.is_symlink() and _leads_back(folder / entry.name):
                        ignored[entry.name] = "links back up the tree"
                    else:
                        folders.append(entry.name)
        except OSError as error:
            raise UserError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from None
        return Listed(before, sorted(folders), "/".join(sorted(files)), ignored)

    def images_below(self, folder: Path, label: str) -> Iterator[Entry]:
        return (Entry(label, name, str(inner)) for inner, names in self.image_folders(folder) for name in names)

    def image_folders(self, folder: Path) -> Iterator[tuple[Path, list[str]]]:
        """Each folder that holds images, with their names."""
        folders, files = self.listing(folder)
        if names := list(filter(is_image, files)):
            yield folder, names
        for inner in folders:
            if os.access(inner, os.R_OK | os.X_OK):  # any other is counted as left out
                yield from self.image_folders(inner)

    def _ticking(self, found: Iterator[os.DirEntry[str]]) -> Iterator[os.DirEntry[str]]:
        while batch := list(islice(found, ENTRIES_PER_TICK)):
            self.tick(len(batch))
            yield from batch


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        # A link named like an image is taken for one: asking would cost a stat for each.
        return not (entry.is_symlink() and is_image(entry.name)) and entry.is_dir()
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        return False


def _leads_back(link: Path) -> bool:
    target = link.resolve()
    return any(above.resolve().is_relative_to(target) for above in link.parents)
