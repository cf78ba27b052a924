"""Looks at a sample of the images for what decoding them to 8-bit RGB would lose: bands, pages or levels."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from PIL import Image

from hvdtrain.data.formats.accounting import TOLERATED_FRACTION, ask_about_gap
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.formats.scanning import Scanner
from hvdtrain.data.loading.decoding import JPEG_START, MAX_PIXELS, Picture, UnreadableImage, open_image

SAMPLED_IMAGES = 200
FEWEST_LEVELS = 32  # of 256, between a deep image's darkest pixel and its brightest
BITS_PER_SAMPLE = 258  # tags of TIFF
SAMPLES_PER_PIXEL = 277
PNG_BIT_DEPTH = 24  # its place in the file
AS_TENSORS = "give them to hvdtrain.train as float tensors"
SPREAD_THEM = f"Scale them alike to fill 8 or 16 bits, or floats from 0 to 1; or {AS_TENSORS}"
LOSSES = {
    "bands": f"have a band beyond red, green and blue, which would be lost. Save three bands, or {AS_TENSORS}",
    "pages": f"have further pages or frames, which would be lost. Save each as an image, or {AS_TENSORS}",
    "levels": f"have values so close together that under {FEWEST_LEVELS} of 256 levels would be left. {SPREAD_THEM}",
}


def check(
    scanner: Scanner, request: Request, rows: Sequence[int], load: Callable[[int], object], name: Callable[[int], str]
) -> None:
    sample = rows[:: -(-len(rows) // SAMPLED_IMAGES)]
    found: dict[str, list[int]] = {}
    for row in sample:
        scanner.tick(0)
        with suppress(UnreadableImage):  # the loader names and counts it
            content = load(row)
            if isinstance(content, bytes) and (loss := loss_of(content)):
                found.setdefault(loss, []).append(row)
    for loss, affected in found.items():
        problem = f"Of {len(sample)} images that were looked at, {len(affected)}, such as {name(affected[0])},"
        # Among deep images, a few may well be dark or plain.
        if len(affected) > (0.5 if loss == "levels" else TOLERATED_FRACTION) * len(sample):
            ask_about_gap(scanner, request, f"{problem} {LOSSES[loss]}")
        else:
            scanner.notices.append(f"WARNING: {problem} {LOSSES[loss]}.")


def loss_of(content: bytes) -> str:
    """One of LOSSES, or nothing."""
    if content.startswith(JPEG_START):
        return ""
    with suppress(Exception):  # Pillow's decoders raise many kinds, and the loader reports them
        image = open_image(content)
        if image.width * image.height > MAX_PIXELS:
            return ""
        if _has_further_band(image):
            return "bands"
        if _is_deep(image, content) and np.ptp(Picture(content).exact()) < FEWEST_LEVELS:
            return "levels"
        size = image.size
        image.seek(1)
        return "pages" if image.size == size else ""  # a smaller one is a thumbnail
    return ""


def _has_further_band(image: Image.Image) -> bool:
    """An alpha band that is mostly neither clear nor opaque holds a measurement, such as near infrared."""
    if getattr(image, "tag_v2", {}).get(SAMPLES_PER_PIXEL, 1) > len(image.getbands()) or image.mode == "RGBX":
        return True
    if image.mode not in ("RGBA", "LA"):
        return False
    return sum(image.getchannel("A").histogram()[1:-1]) > image.width * image.height / 2


def _is_deep(image: Image.Image, content: bytes) -> bool:
    """Pillow opens deep colour as 8 bits, so the mode alone does not tell."""
    if image.format == "PNG":
        return content[PNG_BIT_DEPTH] > 8
    return image.mode.startswith(("I", "F")) or max(getattr(image, "tag_v2", {}).get(BITS_PER_SAMPLE, (8,))) > 8
