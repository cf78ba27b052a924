"""What the image and the label are called in rows that have names: Parquet files, and mappings from Python."""

from collections.abc import Iterable

IMAGE_NAMES = ("image", "img", "pixel_values", "pixels", "jpg", "png", "path")
LABEL_NAMES = ("label", "labels", "target", "class", "cls")


def only_one(names: Iterable[str], usual: tuple[str, ...]) -> str | None:
    """The name that is the most usual of all; or else the only one that is usual."""
    found = {str(name).lower(): name for name in names if str(name).lower() in usual}
    return found.get(usual[0]) or (next(iter(found.values())) if len(found) == 1 else None)
