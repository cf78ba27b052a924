"""Asks each format whether it explains the data. One reading is accepted; two are a question for the user."""

import os
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from hvdtrain.data.formats import cifar, idx, layouts, npz, parquet, pixel_tables
from hvdtrain.data.formats.columns import Reading
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.formats.scanning import Scanner, is_image
from hvdtrain.data.formats.trees import STRAY_IMAGES_ALLOWED
from hvdtrain.errors import UserError

Format = Callable[[Scanner, Request], Reading | None]
# Those that keep images inside files of their own kind.
FORMATS: tuple[Format, ...] = (parquet.read, cifar.read, npz.read, pixel_tables.read)


def recognise(scanner: Scanner, request: Request) -> Reading:
    if reading := idx.read_data_set(scanner, request):  # its file names leave no doubt
        return reading
    formats = () if _holds_image_files(scanner, request.root) else FORMATS
    readings = [reading for read in formats if (reading := read(scanner, request))]
    if len(readings) > 1:
        raise UserError(
            f"{request.root} can be read as {readings[0].layout}, or as {readings[1].layout}. "
            "Name the files of one with --train-dir and --val-dir."
        )
    return readings[0] if readings else layouts.read(scanner, request)


def _holds_image_files(scanner: Scanner, root: Path) -> bool:
    if not root.is_dir():
        return False
    if any(name.endswith(".tar") for name in scanner.listing(root)[1]):
        return True
    return any(islice(_images_below(scanner, root), STRAY_IMAGES_ALLOWED, None))


def _images_below(scanner: Scanner, folder: Path) -> Iterator[str]:
    folders, files, _ = scanner.look(folder)
    yield from filter(is_image, files)
    for inner in folders:
        if os.access(inner, os.R_OK):
            yield from _images_below(scanner, inner)
