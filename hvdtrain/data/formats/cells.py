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
    """Each row that is not empty, with its first line. A list without a separator is split at spaces, as Caffe's."""
    text = read_text(path, MAX_TABLE_BYTES)
    lines = (match[0] for match in re.finditer(".*\n|.+", text))  # splitting it would copy it
    first = [match[0] for match in islice(re.finditer(r"\S.*", text), SNIFFED_LINES)]
    sample = "\n".join(first[min(len(first) // 2, TITLE_LINES) :])[: 2**16]
    try:
        separator = csv.Sniffer().sniff(sample, SEPARATORS).delimiter
    except csv.Error:
        if path.suffix.lower() in (".csv", ".tsv") and set(sample) & set(SEPARATORS):
            raise UserError(
                f"{path}: its rows have different numbers of cells, so its separator is unclear. Give every row all "
                "its cells, quote any that holds the separator, and remove lines that are no rows."
            ) from None
        splits = 1 if any(is_image(word.strip('"')) for word in sample.split()) else -1
        pairs = ((number, line.strip().rsplit(None, splits)) for number, line in enumerate(lines, 1))
        yield from ((number, [cell.strip('"') for cell in cells]) for number, cells in pairs if cells)
        return
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t", strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cells := [cell.strip(" \t\xa0\u200b") for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Look for a quote that does not end its cell.") from None
