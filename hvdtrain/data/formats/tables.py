"""Tables of image names and labels, as spreadsheets save them."""

import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

from hvdtrain.data.formats.scanning import is_image
from hvdtrain.errors import UserError
from hvdtrain.files import read_text

MAX_TABLE_BYTES = 2**31
SUFFIXES = (".csv", ".tsv", ".txt")
HEADINGS = {
    "path": "path filepath imagepath imgpath relativepath filename file imagefile imagename image img imageid id name",
    "label": "label labels class classname category target synset predictionstring classid labelid species breed",
    "split": "split subset partition set",
}


class Row(NamedTuple):
    line: int
    path: str
    label: str
    split: str


def read(path: Path) -> list[Row]:
    rows = _cells(path)
    first_image = next((place for place, (_, cells) in enumerate(rows) if any(map(is_image, cells))), len(rows))
    # The header is the last row before the images that names a column; titles may stand above it.
    headers = [place for place, (_, cells) in enumerate(rows[: min(first_image, 20)]) if _named_columns(cells)]
    headers = [place for place in headers if len(_named_columns(rows[place][1])) > 1][:1] or headers[-1:]
    start = headers[0] + 1 if headers else first_image
    if start >= len(rows):
        raise UserError(f"{path} lists no images. Write the header path,label and then one image a line.")
    header = rows[start - 1][1] if headers else []
    columns, first = _named_columns(header), rows[start][1]
    if any(map(is_image, first)) and not is_image(_cell(first, columns.get("path"))):
        columns["path"] = next(column for column, cell in enumerate(first) if is_image(cell))
    others = [column for column, cell in enumerate(first) if cell and column not in columns.values()]
    if "path" not in columns or ("label" not in columns and len(others) != 1):
        raise UserError(f"{path}: cannot tell which columns hold the path and the label. Head them `path` and `label`.")
    label_column = columns["label"] if "label" in columns else others[0]
    with_boxes = "PredictionString" in header  # Kaggle's: a synset, then the corners of its boxes
    table = []
    for line, cells in rows[start:]:
        name, label = _cell(cells, columns["path"]), _cell(cells, label_column)
        if cells == header or (cells[0].startswith("#") and not is_image(name)):
            continue
        if not name or not label:
            raise UserError(
                f"{path}, line {line}: the {'label' if name else 'path'} is empty. Fill it, or drop the line."
            )
        if header and any(cells[len(header) :]):
            raise UserError(f"{path}, line {line} has more cells than the header. Quote any that holds the separator.")
        label = label.split()[0] if with_boxes else re.sub(r"^(\d+)[.,]0+$", r"\1", label)
        table.append(Row(line, name.replace("\\", "/"), label, _cell(cells, columns.get("split")).lower()))
    return table


def _cells(path: Path) -> list[tuple[int, list[str]]]:
    text = read_text(path, MAX_TABLE_BYTES)
    sample = [line for line in text[:65536].split("\n") if line.strip()][:200]
    # The separator is what most lines have outside quotes; a space is the last resort, as in Caffe's lists.
    bare = [re.sub(r'"[^"]*"', "", line) for line in sample]
    separator = max("\t;|,", key=lambda mark: sum(mark in line for line in bare))
    if sum(separator in line for line in bare) * 2 < len(bare):
        pairs = ((line, content.strip().rsplit(None, 1)) for line, content in enumerate(text.split("\n"), 1))
        return [(line, [cell.strip('"') for cell in cells]) for line, cells in pairs if cells]
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=separator != "\t")
    try:
        stripped = ((reader.line_num, [cell.strip(" \t\0\xa0\u200b") for cell in cells]) for cells in reader)
        return [(line, cells) for line, cells in stripped if any(cells)]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Look for a quote that is never closed.") from None


def _named_columns(cells: list[str]) -> dict[str, int]:
    words = [re.sub(r"[^a-z]", "", cell.lower()) for cell in cells]
    found = {role: [words.index(word) for word in known.split() if word in words] for role, known in HEADINGS.items()}
    return {role: columns[0] for role, columns in found.items() if columns}


def _cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""
