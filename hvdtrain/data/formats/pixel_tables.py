"""Square grey images as the rows of a CSV, a label and then the pixels: Kaggle's copies of MNIST."""

import math
from pathlib import Path

import numpy as np

from hvdtrain.data.formats.cells import cells_of
from hvdtrain.data.formats.columns import Column, Reading, Samples
from hvdtrain.data.formats.reading import Request, splits_in
from hvdtrain.data.formats.scanning import Scanner
from hvdtrain.errors import UserError

MIN_SIDE = 8


def read(scanner: Scanner, request: Request) -> Reading | None:
    root = request.root
    paths = [root / name for name in scanner.listing(root)[1] if splits_in(name)] if root.is_dir() else [root]
    found = {splits_in(path.name)[0] if root.is_dir() else "train": path for path in paths if _side(scanner, path)}
    if "train" not in found:
        return None
    if request.val_dir and request.val_dir != root:
        if not _side(scanner, request.val_dir):
            raise UserError(f"{found['train']} is a table of pixels, so --val-dir must be one too, with labels.")
        found["val"] = request.val_dir
    parts = [_pixels(scanner, path, role) for role, path in found.items()]
    return Reading(f"pixels in {' and '.join(path.name for path in found.values())}", parts)


def _side(scanner: Scanner, path: Path) -> int:
    """Of its images; 0 for any other file."""
    if path.suffix.lower() != ".csv" or not path.is_file():
        return 0
    scanner.remember(path)
    _, cells = next(cells_of(path), (0, [""]))
    side = math.isqrt(len(cells) - 1)
    labelled = cells[0].lower() == "label" or cells[0].isdecimal()
    return side if labelled and side >= MIN_SIDE and side * side == len(cells) - 1 else 0


def _pixels(scanner: Scanner, path: Path, role: str) -> Samples:
    scanner.use(path)
    side = _side(scanner, path)
    pixels = bytearray()
    labels = list[int]()
    for line, (label, *values) in cells_of(path):
        scanner.tick()
        try:
            if labels or label.lower() != "label":
                labels.append(int(label))
                pixels.extend(map(int, values))
            if len(pixels) != len(labels) * side * side:
                raise ValueError
        except ValueError:
            raise UserError(f"{path}, line {line} is not a label and {side * side} pixels from 0 to 255.") from None
    if not labels:
        raise UserError(f"{path} has a header, but no images. Copy it again.")
    scanner.found["rows"] += len(labels)
    images = np.frombuffer(pixels, np.uint8).reshape(-1, side, side, 1)
    return Samples(path, role, images, Column.of(map(str, labels)))
