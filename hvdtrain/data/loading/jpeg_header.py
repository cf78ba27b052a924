"""Finds its way about a JPEG's header, so that the decoder can skip the rows below a crop."""

import struct
from collections.abc import Iterator

BASELINE_FRAME = 0xC0
START_OF_SCAN = 0xDA
RESTART_INTERVAL = 0xDD
MAX_SEGMENTS = 64


def length(jpeg: bytes) -> int:
    """Where the pixels begin, or the file's length if that is unclear."""
    return dict(_segments(jpeg)).get(START_OF_SCAN, len(jpeg))


def with_height(jpeg: bytes, height: int) -> bytes | None:
    """The same file, claiming to end at that row. None unless it holds its rows in one unbroken run from the top."""
    starts = dict(_segments(jpeg))
    if BASELINE_FRAME not in starts or START_OF_SCAN not in starts or RESTART_INTERVAL in starts:
        return None
    frame = starts[BASELINE_FRAME]
    scan = starts[START_OF_SCAN]
    frame_channels = jpeg[frame + 5]
    scan_channels = jpeg[scan]
    if scan_channels != frame_channels:
        return None
    return b"".join([jpeg[: frame + 1], struct.pack(">H", height), memoryview(jpeg)[frame + 3 :]])


def _segments(jpeg: bytes) -> Iterator[tuple[int, int]]:
    """Each marker up to the first scan, and where its content starts."""
    offset = 2
    for _ in range(MAX_SEGMENTS):
        if offset + 4 >= len(jpeg):
            return
        escape, marker, size = struct.unpack_from(">BBH", jpeg, offset)
        if escape != 0xFF or marker == 0xFF:
            return
        yield marker, offset + 4
        if marker == START_OF_SCAN:
            return
        offset += 2 + size
