"""From a file's bytes to the picture that a viewer shows, whatever the file is called."""

import io
import os
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from hvdtrain.data.loading import jpeg_header

try:
    import simplejpeg
except ImportError:
    simplejpeg = None

JPEG_DECODER = "simplejpeg" if simplejpeg else "Pillow"
MAX_IMAGE_BYTES = 2**27
MAX_PIXELS = 120_000_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")  # some of the others run a program
ORIENTATION = 0x0112
JPEG_START = b"\xff\xd8"
JPEG_END = b"\xff\xd9"
FLOAT_WHITES = (1, 255)
OVERSHOOT = 0.1  # what resampling may add beyond black and white
ROWS_LEFT_OVER = "extraneous bytes before marker 0xd9"  # libjpeg's words, once it has decoded all that it was told of

warnings.filterwarnings("ignore", module=r"PIL\.")  # damaged EXIF, and sizes that MAX_PIXELS rules on


class UnreadableImage(Exception):
    """This image is bad. A failing file system is another matter, and stays an OSError."""


class MissingImage(UnreadableImage):
    pass


def read_bytes(path: str, max_bytes: int = MAX_IMAGE_BYTES) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > max_bytes:
                raise UnreadableImage(f"over the limit of {max_bytes:,} bytes")
            return file.readall()
    except FileNotFoundError as error:
        raise MissingImage(error.strerror) from None
    except (PermissionError, IsADirectoryError) as error:
        raise UnreadableImage(error.strerror) from None


class Picture:
    """Knows its size before it is decoded, so that a JPEG can be decoded no larger than its crop needs."""

    def __init__(self, content: bytes | np.ndarray) -> None:
        self._jpeg = b""
        self._pixels = None
        if isinstance(content, np.ndarray):
            self._pixels = content
        elif size := _plain_jpeg_size(content):
            self._jpeg = content
            self.height, self.width = size
        else:
            self._pixels = _decode_anything(content)
        if self._pixels is not None:
            self.height, self.width = self._pixels.shape[:2]

    def exact(self) -> np.ndarray:
        """Height x width x channels, as uint8."""
        return self._decode() if self._pixels is None else self._pixels

    def quick(self, may_shrink_by: float, rows: int | None = None) -> tuple[np.ndarray, int]:
        """The pixels for training, and the whole factor by which the decoder has already shrunk them.

        What lies below the picture's first `rows` may be left off.
        """
        if self._pixels is not None:
            return self._pixels, 1
        factor = next(factor for factor in (8, 4, 2, 1) if factor <= max(1, may_shrink_by))
        top = self._decode_top(rows, factor) if rows else None
        if top is not None:
            return top, factor
        height = -(-self.height // factor)
        width = -(-self.width // factor)
        pixels = self._decode(factor, fastupsample=True, min_height=height, min_width=width)
        return (pixels, factor) if pixels.shape[:2] == (height, width) else (self.exact(), 1)

    def _decode_top(self, rows: int, factor: int) -> np.ndarray | None:
        """None if anything is odd, also further down, so that a bad image is found bad whatever its crop."""
        rows = -(-rows // 16) * 16  # whole blocks, which also leaves the decoder one scale that gives this size
        if not simplejpeg or rows >= self.height:
            return None
        jpeg = jpeg_header.with_height(self._jpeg, rows)
        if not jpeg:
            return None
        height = rows // factor
        width = -(-self.width // factor)
        pixels = np.empty((height, width, 3), np.uint8)
        try:
            return simplejpeg.decode_jpeg(jpeg, fastupsample=True, min_height=height, min_width=width, buffer=pixels)
        except ValueError as error:
            return pixels if ROWS_LEFT_OVER in str(error) else None

    def _decode(self, factor: int = 1, **options: Any) -> np.ndarray:
        if simplejpeg:
            with suppress(ValueError):  # Pillow forgives harmless oddities, and says what is wrong with the rest
                return simplejpeg.decode_jpeg(_with_end(self._jpeg), **options)
        return _decode_anything(self._jpeg, factor)


def encode_jpeg(pixels: np.ndarray, quality: int) -> bytes:
    if pixels.shape[2] == 1:
        pixels = pixels.repeat(3, axis=2)
    if simplejpeg:
        return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, colorsubsampling="420")
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=quality, subsampling="4:2:0")
    return file.getvalue()


def _plain_jpeg_size(content: bytes) -> tuple[int, int] | None:
    """The size of an upright JPEG in ordinary colours."""
    with suppress(ValueError, KeyError, OSError, SyntaxError, Image.DecompressionBombError):
        height, width, ordinary = _jpeg_header(content)
        if ordinary and height * width <= MAX_PIXELS:
            has_exif = content.find(b"Exif\0\0", 0, jpeg_header.length(content)) >= 0
            turned = has_exif and open_image(content).getexif().get(ORIENTATION, 1) != 1
            return None if turned else (height, width)
    return None


def _jpeg_header(content: bytes) -> tuple[int, int, bool]:
    """Height, width, and whether its colours are ordinary."""
    if simplejpeg:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
        return height, width, colours in ("YCbCr", "Gray")
    image = Image.open(io.BytesIO(content), formats=["JPEG"])
    return image.height, image.width, image.mode in ("RGB", "L")


def _with_end(jpeg: bytes) -> bytes:
    """Some cameras leave off the marker."""
    return jpeg if jpeg.endswith(JPEG_END) else jpeg + JPEG_END


def _lacks_only_its_end(content: bytes) -> bool:
    """Given the marker, Pillow would fill any missing rows with grey. simplejpeg refuses to."""
    if simplejpeg and content.startswith(JPEG_START) and not content.endswith(JPEG_END):
        with suppress(ValueError):
            return simplejpeg.decode_jpeg(_with_end(content), min_height=1, min_width=1) is not None
    return False


def open_image(content: bytes) -> Image.Image:
    is_jpeg_or_png = content[:2] in (JPEG_START, b"\x89P")
    formats = FORMATS[:2] if is_jpeg_or_png else _formats()
    return Image.open(io.BytesIO(content), formats=formats)


def _formats() -> list[str]:
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]


def _decode_anything(content: bytes, factor: int = 1) -> np.ndarray:
    """A JPEG comes out smaller by `factor`."""
    try:
        image = open_image(content)
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"{image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels")
        if _lacks_only_its_end(content):
            image = open_image(_with_end(content))
        if factor > 1:
            image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
        image.load()
        with suppress(ValueError, TypeError, SyntaxError, OSError):  # a viewer shows it despite a broken EXIF block
            ImageOps.exif_transpose(image, in_place=True)
        return to_rgb(image)
    except Image.UnidentifiedImageError:
        raise UnreadableImage("not an image" if content else "an empty file") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise UnreadableImage(str(error)) from None


def to_pil(pixels: np.ndarray) -> Image.Image:
    """`pixels` are height x width x channels. One channel gives a grey image."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def to_rgb(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # convert() would clip these instead of scaling them
        image = Image.fromarray(to_8_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def to_8_bits(pixels: np.ndarray) -> np.ndarray:
    """Deep integers have 16 bits. Floats run to the first of FLOAT_WHITES that holds them."""
    is_float = pixels.dtype.kind == "f"
    low = float(pixels.min())
    high = float(pixels.max())
    whites = FLOAT_WHITES if is_float else (2**16 - 1,)
    for white in whites:
        if -OVERSHOOT * white <= low and high <= (1 + OVERSHOOT) * white:
            scaled = np.rint(pixels * (255 / white)) if is_float else pixels >> 8
            return scaled.clip(0, 255).astype(np.uint8)
    raise UnreadableImage(f"its values run from {low:g} to {high:g}; scale them to 8 or 16 bits, or to floats up to 1")
