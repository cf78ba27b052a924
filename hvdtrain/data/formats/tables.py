"""Tables of image paths and labels, as data sets publish them and spreadsheets save them."""

import os
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hvdtrain.config.tasks import CLASSIFICATION, MULTILABEL
from hvdtrain.data.formats import headings, labels
from hvdtrain.data.formats.cells import cells_of
from hvdtrain.data.formats.columns import Column, Samples, as_list
from hvdtrain.data.formats.entries import Entries, Numbering
from hvdtrain.data.formats.joining import ImageFile, Join
from hvdtrain.data.formats.reading import (
    NAME_THE_SPLITS,
    NO_SPLIT_COLUMN,
    SPLITS,
    Request,
    several_headings,
    split_in_path,
    split_reader,
)
from hvdtrain.data.formats.scanning import Entry, Scanner, is_image
from hvdtrain.data.formats.table_shape import ONES, SEARCHED_COLUMNS, ZEROS, Shape, cell_at
from hvdtrain.errors import UserError, did_you_mean

SAMPLE_ROWS = 40
SHOWN_HEADINGS = 4
SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
CUB_LIST = "images.txt"
CUB_SPLIT = "train_test_split.txt"


class TableRow(NamedTuple):
    line: int
    path: str
    label: str
    split: str
    group: str
    others: list[str]  # of the further columns


class Field(NamedTuple):
    """Where a row's label, split or group comes from."""

    title: str
    value: Callable[[list[str]], str]
    position: int | None = None
    names: Sequence[str] = ()  # the headings, where it has several columns


class Table:
    """With `names_image`, the images are known already, and the table only has to label them."""

    def __init__(
        self,
        scanner: Scanner,
        path: Path,
        request: Request,
        join: Join,
        names_image: Callable[[str], bool] | None = None,
    ) -> None:
        scanner.remember(path)
        self.path = path
        self.join = join
        self._scanner = scanner
        self._request = request
        self._names_image = names_image or (lambda cell: bool(join.find(cell)))
        self.shape = Shape([cells for _, cells in islice(cells_of(path), SAMPLE_ROWS)], request, self._names_image)
        self.label, self.label_is_guessed = self._label_field()
        self.split = self._split_field()
        self._group = self._named(request.group_heading) if request.group_heading else None
        self._others = self._other_fields()
        self._splits_in_paths = Counter[str]()

    @property
    def lists_images(self) -> bool:
        """Whether the table is meant to list images, even if they are not there."""
        return self.shape.path is not None and bool(self.shape.sample)

    @property
    def has_columns(self) -> bool:
        return any(len(cells) > 1 for cells in self.shape.sample)

    @property
    def spells_folders(self) -> bool:
        return all("/" in cell_at(cells, self.shape.path).replace("\\", "/") for cells in self.shape.sample)

    def describe(self) -> str:
        fields = {"paths": self._at(self.shape.path or 0), "labels": self.label, "splits": self.split}
        roles = ", ".join(f"{role} from {field.title}" for role, field in fields.items() if field)
        return f"the table {self.path.name} ({roles})"

    def describe_columns(self) -> str:
        first = self.shape.header or self.shape.sample[0]
        return ", ".join(f"{number} {cell[:40]!r}" for number, cell in enumerate(first[:SEARCHED_COLUMNS], 1))

    def rows(self, counted: bool = True) -> Iterator[TableRow]:
        self._check_fields()
        shape = self.shape
        scanner = self._scanner if counted else Scanner(lambda _: self._scanner.tick())
        scanner.use(self.path)
        for position, (line, cells) in enumerate(cells_of(self.path)):
            scanner.tick()
            if shape.header and position == shape.start - 1:
                continue
            scanner.found["rows"] += 1
            path = cell_at(cells, shape.path)
            is_comment = cells[0].startswith("#") and not is_image(path) and not self._names_image(path)
            if position < shape.start or cells == shape.header or is_comment:
                scanner.leave_out("rows", "titles, comments or repeated headers", f"{self.path.name}, line {line}")
                continue
            label, split, group = (
                field.value(cells) if field else "" for field in (self.label, self.split, self._group)
            )
            row = TableRow(line, path, label, split, group, [field.value(cells) for field in self._others.values()])
            if problem := self._problem(row, cells):
                raise UserError(f"{self.path}, line {line}{problem}")
            yield row

    def read(self, role: str) -> Samples:
        """A row that names no split is of the role."""
        lines = array("i")
        splits = array("b")
        groups = array("i")
        group_numbers = Numbering()
        others = [(Numbering(), array("i")) for _ in self._others]

        def as_entry(row: TableRow) -> Entry:
            folder, name = self.image_of(row, role)
            lines.append(row.line)
            self._splits_in_paths[split_in_path(row.path)] += 1
            splits.append(SPLITS.index(row.split or role))
            if self._group:
                groups.append(group_numbers[row.group])
            for cell, (numbering, numbers) in zip(row.others, others, strict=True):
                numbers.append(numbering[cell])
            return Entry(row.label, name, folder)

        entries = Entries(map(as_entry, self.rows()))
        self._check_repeats(entries, lines)
        is_guessed_class = self.label_is_guessed and self._request.task == CLASSIFICATION and role == "train"
        if is_guessed_class and 2 < len(entries) == len(entries.label_numbers):
            raise self._question("each row would be a class of its own", "--label-column (and --task regression)")
        assert self.label
        columns = (Column(numbering.names, np.asarray(numbers)) for numbering, numbers in others)
        return replace(
            Samples.of_entries(self.path, role, entries, "rows", is_typed=True),
            splits=Column(list(SPLITS), np.asarray(splits)),
            groups=Column(group_numbers.names, np.asarray(groups)) if self._group else None,
            label_names=self.label.names or [self.label.title],
            has_lists=bool(self.label.names),
            columns=dict(zip(self._others, columns, strict=True)),
        )

    def ask_about_splits_in_paths(self) -> None:
        """Call it after `read`, where nothing else has told the splits."""
        found = sorted(self._splits_in_paths)
        if self.split is None and not self._request.split_column and len(found) > 1 and all(found):
            self._scanner.ask(
                f"Every path in {self.path} names a split ({', '.join(found)}), but all would be trained on. To keep "
                f"those splits, give --split-column {(self.shape.path or 0) + 1}; to join them, --split-column none."
            )

    def image_of(self, row: TableRow, role: str) -> ImageFile:
        found = self.join.find(row.path, row.split or role)
        if len(found) == 1:
            return found[0]
        where = f"{self.path}, line {row.line}"
        if found:
            first, second = (os.path.join(*each) for each in found)
            fix = "Name the folder of the images with --image-root, or write more of each path."
            raise UserError(f"{where}: {row.path} could be {first} or {second}. {fix}")
        fix = "Fix the line." if self.shape.joins else "Name the folder that holds the images with --image-root."
        raise UserError(f"{where}: there is no image {row.path}. {fix}")

    def _check_repeats(self, entries: Entries, lines: "array[int]") -> None:
        repeats = 0
        for rows in entries.rows_by_container().values():
            self._scanner.tick(0)
            label_of = dict[str, str]()
            for row, (label, name, *_) in zip(rows.tolist(), entries.at(rows), strict=True):
                if label_of.setdefault(name, label) != label:
                    raise UserError(
                        f"{self.path}, line {lines[row]}: a second label for {name}: {label}, after {label_of[name]}. "
                        "Keep one row for each image. Its cell may hold several labels, with --task multilabel."
                    )
            repeats += len(rows) - len(label_of)
        if repeats:
            self._scanner.notices.append(f"{repeats:,} rows of {self.path.name} repeat an image. They are kept.")

    def _problem(self, row: TableRow, cells: list[str]) -> str:
        header = self.shape.header
        text = row.path + row.label
        if "\t" in row.path:
            return " has a tab, but the other rows have another separator. Use one throughout."
        if not row.path:
            return ": the path is empty. Fill it, or drop the line."
        if not (row.label or self._request.drop_unlabelled or self._request.empty_means_absent):
            problem = ": the label is empty. Fill it, or leave such rows out with --drop-unlabelled."
            if self._request.task == MULTILABEL:
                problem += " If such an image has no label, pass --empty-means-absent."
            return problem
        if self._group and not row.group:
            return ": the group is empty. Fill it, or drop the line."
        if "\n" in text:
            return ": a path or label runs over several lines. Look for a stray quote."
        if "\ufffd" in text or "\0" in row.label:
            return " is damaged, or in another encoding than the lines before it. Save the file as UTF-8."
        if header and any(cells[len(header) :]):
            return " has more cells than the header. Quote any that holds the separator."
        if not header and self.label and self.label.position is not None and self._has_more_words(cells):
            return " has more cells than the first row. Separate cells by commas, and quote any that holds one."
        if row.split and row.split not in SPLITS:
            return f": the split is {row.split!r}. {NAME_THE_SPLITS}"
        return ""

    def _has_more_words(self, cells: list[str]) -> bool:
        """Whether the row has more cells than the shortest of the first rows, and those may belong to the label.

        Numbers, such as the corners of a box, do not.
        """
        more = cells[max(2, min(map(len, self.shape.sample))) :]
        may_be_labels = self.label_is_guessed or self._request.task == MULTILABEL
        return any(more) if may_be_labels else not all(cell.isdecimal() for cell in more if cell)

    def _check_fields(self) -> None:
        request = self._request
        if not self.shape.sample:
            raise UserError(f"{self.path} lists no images. Write the header path,label and then one image a line.")
        if self.shape.path is None:
            raise self._unknown("names the images", request.path_column, "--path-column (and --image-root)")
        if self.label is None:
            raise self._no_label()
        if self.split is None and (request.names_split_column or request.split_values):
            raise self._unknown("holds the split", request.split_column, "--split-column")
        if self._group is None and request.group_heading:
            raise self._unknown("holds the group", request.group_heading, "--group-column")

    def _no_label(self) -> UserError:
        request = self._request
        if request.label_column:
            unknown = (each for each in several_headings(request.label_column) if not self._named(each))
            return self._unknown("holds the label", next(unknown, request.label_column), "--label-column")
        if len(positions := self.shape.binary_positions()) > 1 and request.task == CLASSIFICATION:
            return UserError(
                f"{self.path} has {len(positions)} columns of 0 and 1, and gives several labels for one image. To "
                f"learn all of them, pass --task multilabel. Or name one --label-column: {self.describe_columns()}."
            )
        question = self._unknown("holds the label", None, "--label-column")
        return UserError(f"{question} If the images lie in class folders, give --label-column top-folder.")

    def _unknown(self, role: str, given: str | None, flag: str) -> UserError:
        if not given:
            return self._question(f"cannot tell which column {role}", flag)
        guess = did_you_mean(given, self.shape.header)
        return UserError(f"{self.path} has no column {given!r}.{guess} Its columns begin: {self.describe_columns()}.")

    def _question(self, problem: str, flag: str) -> UserError:
        columns = self.describe_columns()
        return UserError(f"{self.path}: {problem}. Its columns begin: {columns}. Give a heading or number as {flag}.")

    def _label_field(self) -> tuple[Field | None, bool]:
        """Returns the field of the label, and whether that is only a guess."""
        shape = self.shape
        request = self._request
        if wanted := request.label_column or ("folder" if self._is_cub() else None):
            return self._as_label(self._named(wanted)) or self._several(several_headings(wanted)), False
        own = [each for each in shape.header if headings.spelt_as(each, request.classes) in request.classes]
        if own and request.task != CLASSIFICATION:  # the columns that the model was trained on
            return self._several(own), False
        binary = [shape.header[position] for position in shape.binary_positions() if request.task == MULTILABEL]
        if len(binary) > 1:
            return self._several(binary), False
        if (headed := headings.usual_position("label", shape.header)) is not None:
            return self._as_label(self._at(headed)), False
        if shape.path is None:
            return None, False
        others = shape.other_positions()
        folders = [labels.folders_in(self.join.spelt_out(cell_at(cells, shape.path))) for cells in shape.sample]
        if not others:
            return self._as_label(self._named("folder") if all(folders) else None), False
        if request.task == CLASSIFICATION and (positions := shape.one_hot_positions()):
            return self._one_hot(positions), False
        rows = list(zip(shape.sample, folders, strict=True))
        as_folders = [position for position in others if all(cell_at(cells, position) in own for cells, own in rows)]
        # Without a header, a name among numbers, such as the corners of a box.
        names = [] if shape.header else [each for each in others if not cell_at(shape.sample[0], each).isdecimal()]
        fitting = (as_folders[:1] or names or others) if request.task == CLASSIFICATION else others
        return (self._as_label(self._at(fitting[0])), True) if len(fitting) == 1 else (None, False)

    def _as_label(self, field: Field | None) -> Field | None:
        if field is None or self._request.task != CLASSIFICATION:
            return field
        if field.title == "PredictionString":  # Kaggle's: a synset, then the corners of its boxes
            return field._replace(value=lambda cells: field.value(cells).partition(" ")[0])
        label = cache(lambda cell: labels.from_cell(cell, self._request))
        return field._replace(value=lambda cells: label(field.value(cells)))

    def _several(self, wanted: Sequence[str]) -> Field | None:
        fields = list(filter(None, map(self._named, wanted)))
        if len(fields) < len(wanted) or len(fields) < 2:
            return fields[0] if len(fields) == len(wanted) == 1 else None
        names = [field.title for field in fields]
        title = ", ".join(names) if len(names) <= SHOWN_HEADINGS else f"{len(names)} columns, {names[0]} to {names[-1]}"
        return Field(title, lambda cells: as_list(field.value(cells) for field in fields), names=names)

    def _other_fields(self) -> dict[str, Field]:
        """Those of --extra-columns that it has; and, until the user has decided, those that look like groups."""
        request = self._request
        taken = [field.title for field in (self.label, self.split) if field]
        taken += [self.shape.title_at(self.shape.path or 0), *(self.label.names if self.label else ())]
        likely = [] if request.group_column else headings.likely_groups(self.shape.header)
        wanted = [*request.extra_headings, *(heading for heading in likely if heading not in taken)]
        return {heading: field for heading in wanted if (field := self._named(heading))}

    def _one_hot(self, positions: list[int]) -> Field:
        def heading_of_the_one(cells: list[str]) -> str:
            marked = [position for position in positions if cell_at(cells, position).lower() not in ZEROS]
            if len(marked) > 1 or any(cell_at(cells, position).lower() not in ONES for position in marked):
                raise UserError(
                    f"{self.path} has a column for each class, but gives {cell_at(cells, self.shape.path)} several "
                    "labels, or one that is not 1. To learn several, pass --task multilabel; or give --label-column."
                )
            return labels.composed(self.shape.header[marked[0]]) if marked else ""

        return Field(f"the {len(positions)} columns of 0 and 1", heading_of_the_one)

    def _split_field(self) -> Field | None:
        wanted = self._request.split_column or (CUB_SPLIT if self._is_cub() else None)
        if wanted == NO_SPLIT_COLUMN:
            return None
        if wanted:
            field = self._named(wanted)
        else:
            position = self.shape.split_position(self.label.position if self.label else None)
            field = None if position is None else self._at(position)
        if field is None:
            return None
        is_path = field.position is not None and field.position == self.shape.path
        read = (lambda cell: split_in_path(cell) or cell) if is_path else split_reader(field.title, self._request)
        return field._replace(value=lambda cells: read(field.value(cells)))

    def _named(self, wanted: str) -> Field | None:
        """A heading or number; a part of the path; or a file beside the table, whose rows begin with the same id."""
        if (position := headings.position_of(wanted, self.shape.header)) is not None:
            return self._at(position)
        if wanted in labels.FROM_PATH:

            def from_path(cells: list[str]) -> str:
                cell = cell_at(cells, self.shape.path).replace("\\", "/")
                path = cell if wanted == "file-name" else self.join.spelt_out(cell)
                return labels.from_path(labels.folders_in(path), path.rpartition("/")[2], wanted)

            return Field(f"the {wanted}", from_path)
        if (file := self.path.parent / wanted).is_file():
            self._scanner.use(file)
            by_id = {cells[0]: cells[-1] for _, cells in cells_of(file)}
            return Field(wanted, lambda cells: by_id.get(cells[0], "") or _lacking(file, cells[0]))
        return None

    def _at(self, position: int) -> Field:
        return Field(self.shape.title_at(position), lambda cells: cell_at(cells, position), position)

    def _is_cub(self) -> bool:
        return self.path.name == CUB_LIST and self.path.with_name(CUB_SPLIT).exists()


def is_table(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def _lacking(file: Path, key: str) -> str:
    raise UserError(f"{file} has no row that begins with {key}. Add it.")
