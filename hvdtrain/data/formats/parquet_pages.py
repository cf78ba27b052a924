"""Finds where each value of a Parquet column lies in the file, so that one image is read without its row group.

pyarrow reads no less than a page, and a page holds from 1 MiB to a whole row group. Snappy packs a page in blocks that
stand alone, so a few of them are enough. A place is kept only if it gives the very bytes that pyarrow gave.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

BLOCK_BYTES = 2**16
# Fields of PageHeader in parquet.thrift.
STORED_SIZE = 3
SECOND_VERSION = 8
# Fields of DataPageHeaderV2.
LEVEL_SIZES = (5, 6)
IS_COMPRESSED = 7
# Types.
THRIFT_TRUE = 1
THRIFT_FALSE = 2
THRIFT_STRING = 8
THRIFT_STRUCT = 12


class Place(NamedTuple):
    """`stored` bytes at `offset`. They unpack to `unpacked` bytes, unless that is 0, and the value begins at `skip`."""

    offset: int = 0
    stored: int = 0
    unpacked: int = 0
    skip: int = 0

    def value(self, content: bytes, size: int) -> bytes:
        return (_unpack(content, self.unpacked) if self.unpacked else content)[self.skip : self.skip + size]


class Page(NamedTuple):
    start: int
    content: bytes
    blocks: list[int]  # where each begins in the file, if it is packed


class Locator:
    """Goes through a column's chunk once, and holds one page at a time."""

    def __init__(self, file: Any, start: int, end: int, codec: str) -> None:
        """`file` is all of the file's bytes, mapped."""
        self._pages = _unpacked_pages(file, start, end, codec)
        self._page = Page(0, b"", [])
        self._at = 0
        self._found: dict[tuple[int, int], Place] = {}  # a dictionary page holds a repeated value once

    def place_of(self, value: bytes) -> Place:
        """Ask in the order of the rows. It is empty for a value that cannot be found."""
        key = len(value), hash(value)
        if value and key not in self._found:
            # These errors mean that the file is encoded in a way that this reader does not know.
            with suppress(LookupError, TypeError, ValueError, OSError, RecursionError, StopIteration):
                self._found[key] = self._search(value)
        return self._found.get(key, Place())

    def _search(self, value: bytes) -> Place:
        while (at := _find(self._page.content, value, self._at)) < 0:
            self._page = Page(0, b"", [])
            self._at = 0
            self._page = next(self._pages)
        self._at = at + len(value)
        start, content, blocks = self._page
        return _in_blocks(blocks, at, len(value), len(content)) if blocks else Place(start + at, len(value))


def _unpacked_pages(file: Any, start: int, end: int, codec: str) -> Iterator[Page]:
    if codec not in ("UNCOMPRESSED", "SNAPPY"):
        return
    for first, last, is_compressed in _pages(file, start, end):
        if is_compressed and codec == "SNAPPY":
            yield Page(first, *_unpack_blocks(file, first))
        else:
            yield Page(first, file[first:last], [])


def _find(page: bytes, value: bytes, start: int) -> int:
    """Looks for its first bytes, since preparing a search for all of it takes longer than the search."""
    at = page.find(value[:16], start)
    while at >= 0 and not page.startswith(value, at):
        at = page.find(value[:16], at + 1)
    return at


def _in_blocks(blocks: list[int], at: int, size: int, page_size: int) -> Place:
    first = at // BLOCK_BYTES
    last = -(-(at + size) // BLOCK_BYTES)
    unpacked = min(last * BLOCK_BYTES, page_size) - first * BLOCK_BYTES
    return Place(blocks[first], blocks[last] - blocks[first], unpacked, at % BLOCK_BYTES)


def _pages(chunk: bytes, first: int, last: int) -> Iterator[tuple[int, int, bool]]:
    """Where each page's values begin and end, and whether the column's codec applies to them."""
    end = first
    while end < last:
        header, start = _struct(chunk, end)
        end = start + header[STORED_SIZE]
        second = header.get(SECOND_VERSION, {})
        yield start + sum(second.get(field, 0) for field in LEVEL_SIZES), end, second.get(IS_COMPRESSED, True)


def _struct(data: bytes, at: int) -> tuple[dict[int, Any], int]:
    """A struct in Thrift's compact protocol, by its fields' numbers and without its strings, and where it ends."""
    fields: dict[int, Any] = {}
    field = 0
    while head := data[at]:
        field += head >> 4
        kind = head & 15
        at += 1
        if kind in (THRIFT_TRUE, THRIFT_FALSE):
            fields[field] = kind == THRIFT_TRUE
        elif kind == THRIFT_STRUCT:
            fields[field], at = _struct(data, at)
        elif kind == THRIFT_STRING:
            at = sum(_varint(data, at))
        else:
            number, at = _varint(data, at)
            fields[field] = number >> 1  # the lowest bit is the sign
    return fields, at + 1


def _unpack_blocks(chunk: bytes, start: int) -> tuple[bytes, list[int]]:
    """A page's content, and where its blocks begin and the last one ends. Raises unless each unpacks alone."""
    size, at = _varint(chunk, start)
    blocks = [at]
    parts = []
    for done in range(0, size, BLOCK_BYTES):
        block_size = min(BLOCK_BYTES, size - done)
        blocks.append(_block_end(chunk, blocks[-1], block_size))
        parts.append(_unpack(chunk[blocks[-2] : blocks[-1]], block_size))
    return b"".join(parts), blocks


def _block_end(data: bytes, at: int, size: int) -> int:
    """Steps over Snappy's elements until they have made `size` bytes."""
    while size > 0:
        kind = data[at] & 3
        length = (data[at] >> 2) + 1
        if kind == 0:  # a literal, whose length may follow in up to four bytes
            width = max(0, length - 60)
            length = int.from_bytes(data[at + 1 : at + 1 + width], "little") + 1 if width else length
            at += 1 + width + length
        elif kind == 1:  # a short copy
            length = (length - 1) % 8 + 4
            at += 2
        else:
            at += 3 if kind == 2 else 5
        size -= length
    return at


def _unpack(blocks: bytes, size: int) -> bytes:
    import pyarrow

    # Snappy wants the size first, seven bits to a byte.
    preamble = bytes(size >> shift & 127 | 128 * (size >> shift > 127) for shift in range(0, size.bit_length(), 7))
    return pyarrow.decompress(preamble + blocks, size, "snappy", asbytes=True)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for count in range(10):
        number |= (data[at + count] & 127) << 7 * count
        if data[at + count] < 128:
            return number, at + count + 1
    raise ValueError("not a number")
