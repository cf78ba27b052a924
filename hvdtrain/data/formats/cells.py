"""A table's file as rows of cells."""

import csv
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from hvdtrain.data.formats.scanning import is_image
from hvdtrain.errors import UserError
from hvdtrain.files import open_text

MAX_TABLE_BYTES = 2**31
SEPARATORS = "\t;|,"  # where two fit equally, the first wins: it is the less likely to stand inside a cell
SNIFFED_LINES = 200
TITLE_LINES = 20
EVEN_FRACTION = 0.9  # of the rows must have the same number of cells
BLANKS = " \t\xa0\u200b\x1a"

csv.field_size_limit(2**27)  # a run-length mask is one cell

Row = tuple[int, list[str]]  # its first line, and its cells


def cells_of(path: Path) -> Iterator[Row]:
    """Each row that is not empty. The keys of JSON lines come first, as a header would."""
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise UserError(f"{path} is over the limit of 2 GiB. Check that it is the right file.")
        with open_text(path) as file:
            lines = (line.replace("\ufeff", "") for line in file)
            yield from _json_lines(path, lines) if path.suffix.lower() == ".jsonl" else _separated(path, lines)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _separated(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    first = list(islice(lines, SNIFFED_LINES))
    separator = _separator(path, [line for line in first if line.strip(BLANKS + "\n")])
    is_list = separator == " "  # as Caffe's, which know no quoting
    reader = csv.reader(
        chain(first, lines),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if is_list else csv.QUOTE_MINIMAL,
        skipinitialspace=not separator.isspace(),
        strict=True,
    )
    line = 1
    try:
        for cells in reader:
            cells = [cell.strip(BLANKS) for cell in cells]
            if any(cells):
                yield line, _with_whole_path(cells) if is_list else cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Look for a quote that does not end its cell.") from None


def _separator(path: Path, lines: list[str]) -> str:
    """The one that cuts the most lines into the same number of cells."""
    below_titles = slice(min(len(lines) // 2, TITLE_LINES), None)
    even_lines = {}
    for separator in SEPARATORS:
        options = {"delimiter": separator, "skipinitialspace": not separator.isspace()}
        widths = [len(next(csv.reader([line], **options))) for line in lines]  # type: ignore[arg-type]
        for width, count in Counter(widths[below_titles]).most_common(1):
            if width > 1 and count >= EVEN_FRACTION * len(widths[below_titles]):
                even_lines[separator] = widths.count(width)
    if even_lines:
        return max(even_lines, key=even_lines.__getitem__)
    if path.suffix.lower() in (".csv", ".tsv") and set("".join(lines[below_titles])) & set(SEPARATORS):
        raise UserError(
            f"{path}: its rows have different numbers of cells, so its separator is unclear. Give every row all "
            "its cells, quote any that holds the separator, and remove lines that are not rows."
        )
    return " "


def _with_whole_path(words: list[str]) -> list[str]:
    """In a list, all that stands before the label is the image's path, spaces and all."""
    path, _, label = " ".join(words).strip().rpartition(" ")
    cells = [path.strip(), label] if is_image(path.rstrip('" ')) else words
    return [cell.strip('"') for cell in cells if cell]


def _json_lines(path: Path, lines: Iterable[str]) -> Iterator[Row]:
    header: list[str] = []
    for number, line in enumerate(lines, 1):
        if not line.strip(BLANKS + "\n"):
            continue
        try:
            fields = dict(json.loads(line).items())
        except (ValueError, AttributeError, RecursionError):
            raise UserError(f"{path}, line {number} is not one JSON object. Write one on each line.") from None
        if not header:
            header = list(fields)
            yield number, header
        yield number, ["" if fields.get(key) is None else str(fields[key]) for key in header]
