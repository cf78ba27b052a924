"""A picture of a few images of each class, in which a wrong label or a wrong orientation shows at a glance."""

from contextlib import suppress

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from hvdtrain.config.tasks import CLASSIFICATION, MULTILABEL
from hvdtrain.data import targets
from hvdtrain.data.index import Index
from hvdtrain.data.loading.decoding import Picture, UnreadableImage, to_pil

SIDE = 64
GAP = 4
CAPTION = 16
IMAGES_OF_A_SPLIT = 3
MAX_CLASSES = 1000


def draw(index: Index) -> Image.Image:
    """A strip for each class: its name, then training images, and after a gap validation images."""
    shown = min(len(index.classes), MAX_CLASSES)
    splits = [rows for rows in (index.train_rows, index.val_rows) if rows]
    split_width = IMAGES_OF_A_SPLIT * (SIDE + GAP) + 3 * GAP
    width = len(splits) * split_width + 6 * GAP
    height = CAPTION + SIDE + GAP
    across = max(1, round((shown * height / width) ** 0.5))
    sheet = Image.new("RGB", (across * width, -(-shown // across) * height), "white")
    for label, name in enumerate(index.classes[:shown]):
        strip = Image.new("RGB", (width, height), "white")
        ImageDraw.Draw(strip).text((GAP, 2), " ".join(name.encode(errors="replace").decode().split()), "black")
        for number, rows in enumerate(splits):
            spread = _examples(index, np.arange(rows.start, rows.stop), label)
            for position, row in enumerate(spread.tolist()):
                strip.paste(_thumbnail(index, row), (GAP + number * split_width + position * (SIDE + GAP), CAPTION))
        sheet.paste(strip, (label % across * width, label // across * height))
    return sheet


def _examples(index: Index, rows: np.ndarray, label: int) -> np.ndarray:
    """For a target that is a number, they go from its lowest value to its highest."""
    if index.task == CLASSIFICATION:
        rows = rows[index.labels[rows] == label]
    else:
        values = targets.as_floats(index.targets[rows, label])
        is_shown = values >= targets.POSITIVE if index.task == MULTILABEL else ~np.isnan(values)
        rows = rows[is_shown][np.argsort(values[is_shown], kind="stable")]
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), IMAGES_OF_A_SPLIT), dtype=int)]


def _thumbnail(index: Index, row: int) -> Image.Image:
    with suppress(UnreadableImage):
        pixels = Picture(index.load(row)[0]).exact()
        image = to_pil(pixels).convert("RGB")
        return ImageOps.fit(image, (SIDE, SIDE))
    return Image.new("RGB", (SIDE, SIDE), "magenta")
