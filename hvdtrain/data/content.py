"""What an index knows of the images' content, and whether that still holds.

A file's version changes whenever the file may have. An image is read again only when its version is new.
"""

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np

from hvdtrain.data import identifying
from hvdtrain.data.formats import archives
from hvdtrain.data.formats.scanning import LOOSE_FILE, stamp
from hvdtrain.data.identifying import Progress
from hvdtrain.data.index import Arrays, Images, Index
from hvdtrain.data.splits import identities

SAMPLED_FILES = 1000


def identify(images: Images, earlier: Iterable[Index], on_progress: Progress) -> Arrays:
    """The arrays `content` and `versions`, and for a pack also `originals`."""
    count = len(images.all_rows)
    if (pixels := images.arrays.get("pixels")) is not None:
        return {"content": identifying.of_each(count, lambda row: identities.of_content(pixels[row]), on_progress)}
    versions = _versions(images, images.all_rows, on_progress)
    packed = cache(archives.packed_content)
    content = _recalled(images, versions, earlier)

    def of_row(row: int) -> int:
        if known := content.item(row):
            return int(known)
        if place := images.parquet_row(row):
            return place.identity
        entry = images.entry(row)
        if entry.offset == LOOSE_FILE:
            return identities.of_file(entry.file, row)
        _, as_packed = packed(entry.file).get(entry.offset, (0, 0))
        return as_packed or identities.of_byte_range(
            lambda size, start: images.archives.read(entry.file, entry.offset + start, size), entry.size
        )

    def of_original(row: int) -> int:
        entry = images.entry(row)
        original, _ = (0, 0) if entry.offset == LOOSE_FILE else packed(entry.file).get(entry.offset, (0, 0))
        return original or int(content.item(row))

    if not content.all():
        identifying.of_each(count, of_row, on_progress, out=content)
    arrays = {"versions": versions, "content": content}
    if any(packed(container) for container in images.facts["containers"] if container.endswith(".tar")):
        arrays["originals"] = np.fromiter(map(of_original, images.all_rows), identities.DTYPE)
    return arrays


def is_current(index: Index, suspects: Sequence[int] | None, on_progress: Progress) -> bool:
    """Looks at every folder, table and archive, and at every image file; or, with `suspects`, at those and a sample."""
    if any(stamp(path) != then for path, then in index.facts["stamps"].items()):
        return False
    if not index.reads_files:
        return True
    is_loose = index.arrays["offsets"] == LOOSE_FILE
    rows = np.flatnonzero(is_loose)
    if suspects is not None:
        among_rows = [row for row in suspects if row in index.all_rows and is_loose[row]]
        rows = np.append(rows[:: len(rows) // SAMPLED_FILES + 1], np.array(among_rows, np.int64))
    return np.array_equal(_versions(index, rows, on_progress), index.arrays["versions"][rows])


def _versions(images: Images, rows: range | np.ndarray, on_progress: Progress) -> np.ndarray:
    of_archive = cache(identifying.version_of)

    def version(position: int) -> int:
        entry = images.entry(rows[position])
        return identifying.version_of(entry.file) if entry.offset == LOOSE_FILE else of_archive(entry.file)

    return identifying.of_each(len(rows), version, on_progress)


def _recalled(images: Images, versions: np.ndarray, earlier: Iterable[Index]) -> np.ndarray:
    """Zero for an image that no earlier index has in this version."""
    content = np.zeros(len(versions), identities.DTYPE)
    if images.parquet_row(0):  # they have been read already
        return content
    for index in earlier:
        if not index.reads_files or index.parquet_row(0):
            continue
        keys = _keys(images, versions)
        known = _keys(index, index.arrays["versions"])
        order = np.argsort(known)
        nearest = order[np.searchsorted(known, keys, sorter=order).clip(max=len(known) - 1)]
        is_known = known[nearest] == keys
        content[is_known] = index.arrays["content"][nearest[is_known]]
        if content.all():
            break
    content[identities.is_void(content)] = 0
    return content


def _keys(images: Images, versions: np.ndarray) -> np.ndarray:
    return versions + images.arrays["offsets"].view(identities.DTYPE)
