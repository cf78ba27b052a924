"""A table's file as rows of cells."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from hvdtrain.data.formats.scanning import is_image
from hvdtrain.errors import UserError
from hvdtrain.files import read_text

MAX_TABLE_BYTES = 2**31
SEPARATORS = ",;\t|"
SNIFFED_LINES = 200
TITLE_LINES = 20


def cells_of(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with its first line."""
    text = read_text(path, MAX_TABLE_BYTES)
    separator = _separator(path, text)
    is_list = separator == " "  # as Caffe's, which know no quoting
    lines = (match[0] for match in re.finditer(".*\n|.+", text))  # splitting it would copy it
    reader = csv.reader(
        lines,
        delimiter=separator,
        quoting=csv.QUOTE_NONE if is_list else csv.QUOTE_MINIMAL,
        skipinitialspace=not separator.isspace(),
        strict=True,
    )
    line = 1
    try:
        for cells in reader:
            cells = [cell.strip(" \t\xa0\u200b") for cell in cells]
            if any(cells):
                yield line, _with_whole_path(cells) if is_list else cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Look for a quote that does not end its cell.") from None


def _separator(path: Path, text: str) -> str:
    first = [match[0] for match in islice(re.finditer(r"\S.*", text), SNIFFED_LINES)]
    sample = "\n".join(first[min(len(first) // 2, TITLE_LINES) :])[: 2**16]
    try:
        return csv.Sniffer().sniff(sample, SEPARATORS).delimiter
    except csv.Error:
        if path.suffix.lower() in (".csv", ".tsv") and set(sample) & set(SEPARATORS):
            raise UserError(
                f"{path}: its rows have different numbers of cells, so its separator is unclear. Give every row all "
                "its cells, quote any that holds the separator, and remove lines that are no rows."
            ) from None
        return " "


def _with_whole_path(words: list[str]) -> list[str]:
    """In a list, all that stands before the label is the image's path, spaces and all."""
    path, _, label = " ".join(words).strip().rpartition(" ")
    cells = [path.strip(), label] if is_image(path.rstrip('" ')) else words
    return [cell.strip('"') for cell in cells if cell]
