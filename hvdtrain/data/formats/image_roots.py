"""Finds the folder that a table's paths start from, and the file that each path means."""

import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from hvdtrain.data.formats.labels import composed
from hvdtrain.data.formats.reading import splits_in
from hvdtrain.data.formats.scanning import Scanner, is_image
from hvdtrain.errors import UserError

MAX_SEARCHED_FOLDERS = 32


class Files:
    """A folder's files, by name; also without an image's suffix, and with accents spelt either way."""

    def __init__(self, scanner: Scanner, folder: str) -> None:
        self._names = set(scanner.look(Path(folder))[1] if os.path.isdir(folder) else ())
        self._others: dict[str, str] = {}

    def find(self, name: str) -> str:
        if name in self._names and is_image(name):
            return name
        if not self._others:
            for file in sorted(self._names):
                self._others[composed(file)] = file
                if is_image(file):
                    self._others[composed(os.path.splitext(file)[0])] = file
        return self._others.get(composed(name), "")


def folder_of(root: Path, written: str) -> str:
    """Some lists begin a relative path with a slash."""
    folder = os.path.normpath(os.path.join(root, written))
    return folder if os.path.isdir(folder) else os.path.normpath(os.path.join(root, written.lstrip("/")))


def search(
    scanner: Scanner, table: Path, given: Path | None, cells: set[str], words: set[str]
) -> tuple[Path | None, set[str]]:
    """The nearest folder in which some of these cells name files, and those cells. `words` are all of the cells."""
    files_in = lru_cache(2)(lambda folder: Files(scanner, folder))

    def found_in(root: Path) -> set[str]:
        paths = sorted((os.path.split(cell.replace("\\", "/")), cell) for cell in cells)
        return {cell for (folder, name), cell in paths if files_in(folder_of(root, folder)).find(name)}

    for roots in [[given]] if given else _nearest_first(scanner, table, words):
        found = {root: found_in(root) for root in roots if os.access(root, os.R_OK)}
        most = max(map(len, found.values()), default=0)
        if not most:
            continue
        best = [root for root in found if len(found[root]) == most]
        for split in [*splits_in(table.stem), "train"]:
            best = [root for root in best if split in splits_in(root.name)] or best
        if len(best) > 1:
            raise UserError(f"The images of {table} could be in {best[0]} or in {best[1]}. Name one with --image-root.")
        if len(roots) > 1 and not splits_in(best[0].name) and _is_among_classes(scanner, best[0], roots):
            raise UserError(f"{table} may list the images of {best[0]} alone. If so, name that with --image-root.")
        return best[0], found[best[0]]
    return None, set()


def _is_among_classes(scanner: Scanner, folder: Path, others: list[Path]) -> bool:
    plain = [each for each in others if each.is_dir() and os.access(each, os.R_OK) and not splits_in(each.name)]
    with_images = [each for each in plain if any(map(is_image, scanner.look(each)[1]))]
    return folder in with_images and len(with_images) > 1


def _nearest_first(scanner: Scanner, table: Path, words: set[str]) -> Iterator[list[Path]]:
    home = table.parent
    yield from ([folder] for folder in (home, table.with_suffix(""), home / "images"))
    if len(beside := scanner.look(home)[0]) <= MAX_SEARCHED_FOLDERS:
        plain = [folder for folder in beside if not splits_in(folder.name)]
        is_labelling = splits_in(table.stem) or "label" in table.stem.lower()
        # In class folders, any table's numbers would find images such as 1.jpg.
        classes = plain if len(plain) > 1 and (not is_labelling or any(each.name in words for each in plain)) else []
        yield [folder for folder in beside if folder not in classes]
        yield [folder / inner for folder in beside for inner in {folder.name, "images"} if folder not in classes]
    yield from ([folder] for folder in (home.parent / "images", home.parent))
