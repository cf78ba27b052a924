"""Tables of image paths and labels, as data sets publish them and spreadsheets save them."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hvdtrain.data.formats import image_roots, labels
from hvdtrain.data.formats.cells import cells_of
from hvdtrain.data.formats.entries import Entries
from hvdtrain.data.formats.reading import Request, split_of, splits_in
from hvdtrain.data.formats.scanning import Entry, Scanner, is_image
from hvdtrain.errors import UserError

SAMPLE_ROWS = 40
SEARCHED_COLUMNS = 12
SUFFIXES = (".csv", ".tsv", ".txt")
SPLITS = ("train", "val", "test")
HEADINGS = {
    "path": "path filepath imagepath imgpath relativepath filename file imagefile imagename image img imageid id name",
    "label": "label labels class classname category target synset predictionstring classid labelid species breed",
    "split": "split subset partition set istrain istraining isval isvalid isvalidation istest",
}
YES_OR_NO = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
CUB_LIST = "images.txt"
CUB_SPLIT = "train_test_split.txt"


class TableRow(NamedTuple):
    line: int
    path: str
    label: str
    split: str


class Column(NamedTuple):
    title: str
    value: Callable[[list[str]], str]


class Table:
    """Its first rows say what it is: `root` is where its images were found, if they were.

    With `stems`, the images are known already, and the table only has to label them.
    """

    def __init__(self, scanner: Scanner, path: Path, request: Request, stems: Collection[str] = ()) -> None:
        scanner.remember(path)
        self.scanner = scanner
        self.path = path
        self.request = request
        sample = [cells for _, cells in islice(cells_of(path), SAMPLE_ROWS)]
        candidates = self._cells_that_may_be_paths(sample)
        if stems:
            self.root = None
            found = {cell for cell in candidates if stem_of(cell) in stems}
        else:
            words = {cell for cells in sample for cell in cells}
            self.root, found = image_roots.search(scanner, path, request.image_root, candidates, words)
        paths = found | set(filter(is_image, candidates))
        first_path = next((position for position, cells in enumerate(sample) if paths.intersection(cells)), len(sample))
        self.start, self.header = self._header(sample, first_path)
        self.sample = [cells for cells in sample[self.start :] if not cells[0].startswith("#")] or sample[self.start :]
        self.path_column = self._path_column(paths)
        self.label, self.label_is_guessed = self._label_column()
        self.split = self._split_column()

    @property
    def lists_images(self) -> bool:
        """Whether it is meant to, even if they are not there."""
        return self.path_column is not None and bool(self.sample)

    @property
    def has_columns(self) -> bool:
        return any(len(cells) > 1 for cells in self.sample)

    def begins_in(self, folder: Path) -> bool:
        return self.root is not None and (self.root / _cell(self.sample[0], self.path_column)).is_relative_to(folder)

    def describe(self) -> str:
        paths = self._column_at(self.path_column or 0)
        columns = {"paths": paths, "labels": self.label, "splits": self.split}
        roles = ", ".join(f"{role} from {column.title}" for role, column in columns.items() if column)
        return f"the table {self.path.name} ({roles})"

    def rows(self, counted: bool = True) -> Iterator[TableRow]:
        path_column, label, split = self._settled()
        scanner = self.scanner if counted else Scanner(lambda _: self.scanner.tick())
        scanner.use(self.path)
        for position, (line, cells) in enumerate(cells_of(self.path)):
            scanner.tick()
            if self.header and position == self.start - 1:
                continue
            scanner.found["rows"] += 1
            name = _cell(cells, path_column)
            if position < self.start or cells == self.header or (cells[0].startswith("#") and not is_image(name)):
                scanner.leave_out("rows", "titles, comments or repeated headers", f"{self.path.name}, line {line}")
                continue
            row = TableRow(line, name.replace("\\", "/"), label.value(cells), split.value(cells) if split else "")
            if problem := self._problem(row, cells):
                raise UserError(f"{self.path}, line {line}{problem}")
            yield row

    def read(self, split: str) -> dict[str, Entries]:
        """Each split's images. A row that names none is in `split`."""
        root = self.root or self.request.image_root or self.path.parent
        folder_of = cache(lambda written: image_roots.folder_of(root, written))

        def as_listed(row: TableRow) -> Entry:
            """Until its file is found, its offset holds the line, and its size the number of the split."""
            folder, slash, name = row.path.rpartition("/")
            return Entry(row.label, name, folder_of(folder + slash), row.line, SPLITS.index(row.split or split))

        listed = Entries(map(as_listed, self.rows()))
        labels.check_typed(self.scanner, listed.label_numbers, self.path)
        splits = {name: Entries() for name in SPLITS}
        repeats = 0
        for folder, rows in listed.rows_by_container().items():
            self.scanner.remember(folder)
            files = image_roots.Files(self.scanner, folder)
            label_of = dict[str, str]()
            numbers = np.asarray(listed.sizes)[rows]
            for number in np.unique(numbers):
                splits[SPLITS[number]].extend(self._found(listed.at(rows[numbers == number]), files, label_of))
            repeats += len(rows) - len(label_of)
        if repeats:
            self.scanner.notices.append(f"{repeats:,} rows of {self.path.name} repeat an image. They are kept.")
        if self.label_is_guessed and 2 < len(splits["train"]) == len(splits["train"].label_numbers):
            raise self._question("each row would be a class of its own", "--label-column")
        return {name: entries for name, entries in splits.items() if entries}

    def _found(self, listed: Iterable[Entry], files: image_roots.Files, label_of: dict[str, str]) -> Iterator[Entry]:
        for label, name, folder, line, _ in listed:
            self.scanner.tick()
            if not (file := files.find(name)):
                fix = "Mend the line." if self.root else "Name the folder that the paths start from: --image-root."
                raise UserError(f"{self.path}, line {line}: there is no image {os.path.join(folder, name)}. {fix}")
            if label_of.setdefault(file, label) != label:
                raise UserError(
                    f"{self.path}, line {line}: a second label for {file}: {label}, after {label_of[file]}. "
                    "Several labels for one image are not supported. Keep one."
                )
            yield Entry(label, file, folder)

    def _problem(self, row: TableRow, cells: list[str]) -> str:
        if "\t" in row.path:
            return " has a tab, but the other rows have another separator. Use one throughout."
        if not row.path or not row.label:
            return f": the {'label' if row.path else 'path'} is empty. Fill it, or drop the line."
        if "\n" in row.path or "\n" in row.label:
            return ": a path or label runs over several lines. Look for a stray quote."
        if self.header and any(cells[len(self.header) :]):
            return " has more cells than the header. Quote any that holds the separator."
        if not self.header and self.label_is_guessed and any(cells[len(self.sample[0]) :]):
            return " has more cells than the first row. Separate cells by commas, and quote any that holds one."
        if row.split and row.split not in SPLITS:
            return f": the split is {row.split!r}. Write train, val or test; or give --split-column, which may be none."
        return ""

    def _settled(self) -> tuple[int, Column, Column | None]:
        if not self.sample:
            raise UserError(f"{self.path} lists no images. Write the header path,label and then one image a line.")
        if self.path_column is None:
            raise self._question("cannot tell which column names the images", "--path-column (and --image-root)")
        if self.label is None:
            raise self._question("cannot tell which column holds the label", "--label-column (or top-folder)")
        if self.split is None and self.request.names_split_column:
            raise self._question("cannot tell which column holds the split", "--split-column")
        return self.path_column, self.label, self.split

    def _question(self, problem: str, flag: str) -> UserError:
        first = self.header or self.sample[0]
        shown = ", ".join(f"{number} {cell[:40]!r}" for number, cell in enumerate(first[:SEARCHED_COLUMNS], 1))
        return UserError(f"{self.path}: {problem}. Its columns begin: {shown}. Give a heading or number as {flag}.")

    def _cells_that_may_be_paths(self, sample: list[list[str]]) -> set[str]:
        if wanted := self.request.path_column:
            columns = [position for cells in sample if (position := _position_of(wanted, cells)) is not None]
            return {_cell(cells, columns[0]) for cells in sample if columns} - {""}
        images = {cell for cells in sample for cell in cells if is_image(cell)}
        return images or {cell for cells in sample for cell in cells[:SEARCHED_COLUMNS] if cell}

    def _header(self, sample: list[list[str]], first_path: int) -> tuple[int, list[str]]:
        """Where the images begin, and the row before them. Titles may stand above that."""
        known = {position: len(self._headed(cells)) for position, cells in enumerate(sample[:first_path])}
        positions = [position for position in known if known[position] > 1][:1] or [
            position for position in known if known[position]
        ][-1:]
        if positions or first_path == len(sample):
            return (positions[0] + 1, sample[positions[0]]) if positions else (0, [])
        width = sum(map(bool, sample[first_path]))
        start = next((position for position in known if sum(map(bool, sample[position])) >= width), first_path)
        below = {cell for cells in sample[first_path:] for cell in cells if cell}
        # A row that shares a label with later ones is no header: its image is missing.
        return (start + 1, sample[start]) if below.isdisjoint(sample[start]) else (start, [])

    def _headed(self, cells: list[str]) -> dict[str, int]:
        words = list(map(_plain, cells))
        found = {}
        for role, usual in HEADINGS.items():
            given = getattr(self.request, f"{role}_column")
            if known := [word for word in ([_plain(given)] if given else usual.split()) if word in words]:
                found[role] = words.index(known[0])
        return found

    def _path_column(self, paths: set[str]) -> int | None:
        if self.request.path_column:
            return _position_of(self.request.path_column, self.header)
        width = max(map(len, self.sample), default=0)
        counts = [len(paths & {_cell(cells, position) for cells in self.sample}) for position in range(width)]
        headed = self._headed(self.header)
        if not any(counts):
            return headed.get("path") if "label" in headed else None
        return max(range(width), key=lambda position: (counts[position], position == headed.get("path")))

    def _label_column(self) -> tuple[Column | None, bool]:
        if wanted := self.request.label_column or ("folder" if self._is_cub() else None):
            column = self._named(wanted)
        elif "label" in (headed := self._headed(self.header)):
            column = self._column_at(headed["label"])
        else:
            others = self._other_places()
            if len(others) == 1:
                return self._as_label(self._column_at(others[0])), True
            in_folders = not others and all("/" in _cell(cells, self.path_column) for cells in self.sample)
            column = self._named("folder") if in_folders else None
        return column and self._as_label(column), False

    def _other_places(self) -> list[int]:
        """The columns that could hold the label, where no heading says so."""
        first = next((cells for cells in self.sample if sum(map(bool, cells)) > 1), [])
        taken = (self.path_column, self._split_position(None))
        others = [position for position, cell in enumerate(first) if cell and position not in taken]
        folders = [labels.folders_in(_cell(cells, self.path_column)) for cells in self.sample]
        rows = list(zip(self.sample, folders, strict=True))
        as_folders = [position for position in others if all(_cell(cells, position) in own for cells, own in rows)]
        # Without a header, a name among numbers, such as the corners of a box.
        names = [] if self.header else [position for position in others if not first[position].isdecimal()]
        return as_folders[:1] or names or others

    def _as_label(self, column: Column) -> Column:
        @cache
        def label(cell: str) -> str:
            # A spreadsheet writes 3 as 3.0, but 1,000 is a thousand.
            return labels.composed(re.sub(r"^(\d+)[.,](0{1,2}|0{4,})$", r"\1", cell))

        if column.title == "PredictionString":  # Kaggle's: a synset, then the corners of its boxes
            return Column(column.title, lambda cells: column.value(cells).partition(" ")[0])
        return Column(column.title, lambda cells: label(column.value(cells)))

    def _split_column(self) -> Column | None:
        if wanted := self.request.split_column or (CUB_SPLIT if self._is_cub() else None):
            column = self._named(wanted)
        else:
            position = self._split_position(self.label)
            column = None if position is None else self._column_at(position)
        if column is None:
            return None
        yes = next(iter(splits_in(column.title)), "")  # in is_valid, 1 says val

        @cache
        def split(cell: str) -> str:
            if yes and cell.lower() in YES_OR_NO:
                return yes if YES_OR_NO[cell.lower()] else "val" if yes == "train" else "train"
            return split_of(cell) or cell

        return Column(column.title, lambda cells: split(column.value(cells)))

    def _split_position(self, label: Column | None) -> int | None:
        """By its heading, or else by holding nothing but the names of splits."""
        if self.request.split_column:
            return _position_of(self.request.split_column, self.header)
        if "split" in (headed := self._headed(self.header)):
            return headed["split"]
        if self.sample and len(self.sample[0]) > 2:
            for position in range(len(self.sample[0])):
                taken = position == self.path_column or (label and label.title == self._column_at(position).title)
                if not taken and all(split_of(_cell(cells, position)) for cells in self.sample):
                    return position
        return None

    def _named(self, wanted: str) -> Column | None:
        """A heading or number; a part of the path; or a file beside the table, whose rows begin with the same id."""
        if (position := _position_of(wanted, self.header)) is not None:
            return self._column_at(position)
        if wanted in labels.FROM_PATH:

            def from_path(cells: list[str]) -> str:
                path = _cell(cells, self.path_column).replace("\\", "/")
                return labels.from_path(labels.folders_in(path), path.rpartition("/")[2], wanted)

            return Column(f"the {wanted}", from_path)
        if (file := self.path.parent / wanted).is_file():
            self.scanner.use(file)
            by_id = {cells[0]: cells[-1] for _, cells in cells_of(file)}
            return Column(wanted, lambda cells: by_id.get(cells[0], "") or _lacking(file, cells[0]))
        return None

    def _column_at(self, position: int) -> Column:
        return Column(_cell(self.header, position) or f"column {position + 1}", lambda cells: _cell(cells, position))

    def _is_cub(self) -> bool:
        return self.path.name == CUB_LIST and self.path.with_name(CUB_SPLIT).exists()


def stem_of(path: str) -> str:
    name = path.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if is_image(name) else name


def _position_of(wanted: str, header: list[str]) -> int | None:
    if wanted in header:
        return header.index(wanted)
    if wanted.isdecimal() and int(wanted) > 0:
        return int(wanted) - 1
    return next((position for position, cell in enumerate(header) if _plain(cell) == _plain(wanted)), None)


def _lacking(file: Path, key: str) -> str:
    raise UserError(f"{file} has no row that begins with {key}. Add it.")


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""
