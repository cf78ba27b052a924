"""Finds where in a folder each split lies: in a folder, in tars, or in a table. Where that is unclear, it asks."""

import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from hvdtrain.data.formats import archives, labels, tables
from hvdtrain.data.formats.joining import Joins
from hvdtrain.data.formats.reading import SPLIT_WORD, SPLITS, Request, split_of, splits_in
from hvdtrain.data.formats.scanning import Scanner, is_image
from hvdtrain.data.formats.table_shape import cell_at
from hvdtrain.data.formats.tables import Table
from hvdtrain.errors import UserError

KAGGLE_TREE = ("ILSVRC", "Data", "CLS-LOC")
MAX_TABLES = 32  # more are notes on single images
MAX_OTHER_FOLDERS = 32  # more are classes, and hold no lists
UNREAD_DATA = (
    *(".json", ".xml", ".xlsx", ".xls", ".ods", ".mat", ".h5", ".hdf5", ".npy", ".pkl", ".pickle", ".bin"),
    *(".tfrecord", ".tfrec", ".rec", ".parquet", ".arrow", ".feather", ".mdb", ".pt"),
)
DATA_SUFFIXES = (*UNREAD_DATA, *archives.COMPRESSED_SUFFIXES, *tables.SUFFIXES, ".tar")
ABOUT_LABELS = re.compile("label|annot|truth", re.IGNORECASE)


@dataclass
class Places:
    scanner: Scanner
    request: Request
    joins: Joins
    root: Path | None = None  # the folder that holds the splits
    splits: dict[str, list[Path]] = field(default_factory=dict)
    unread: list[Path] = field(default_factory=list)  # files that may say otherwise than the folders
    class_of_label: dict[str, str] = field(default_factory=dict)  # from a list of the training folders' images
    _tables: dict[Path, Table] = field(default_factory=dict)

    def find(self) -> None:
        request = self.request
        named = {split: [path] for split, path in (("train", request.train_dir), ("val", request.val_dir)) if path}
        if request.data_dir:
            self._search(request.data_dir, [split for split in SPLITS if split not in named])
        self.splits |= named

    def table(self, path: Path) -> Table:
        if path not in self._tables:
            self._tables[path] = Table(self.scanner, path, self.request, self.joins.for_table(path))
        return self._tables[path]

    def refuse_missed_validation(self, classes: set[str]) -> None:
        """Before images are held out: something unread may be the published validation split."""
        if self.root is None:
            return
        train = self.splits["train"][0]
        home = self.root if train.is_dir() else train.parent
        folders, files = self.scanner.listing(home)
        missed = [home / name for name in files if splits_in(name) == ["val"] and name.endswith(DATA_SUFFIXES)]
        if train.is_dir() and train != self.root:
            others = [each for each in folders if each != train and each not in self.scanner.passed_over]
            missed += [each for each in others if {one.name for one in self.scanner.look(each)[0]} == classes]
        if missed := [path for path in missed if path != train]:
            first = "Unpack it" if missed[0].name.endswith(archives.COMPRESSED_SUFFIXES) else "Give it as --val-dir"
            raise UserError(
                f"{missed[0]} looks like a validation split, but was not read as one. "
                f"{first}; or give --train-dir {shlex.quote(str(train))} to hold out training images instead."
            )

    def _search(self, root: Path, wanted: list[str]) -> None:
        if not root.is_dir():
            self.splits = {"train": [root]}
            return
        for start in range(len(KAGGLE_TREE)):
            if (inner := root.joinpath(*KAGGLE_TREE[start:])).is_dir():
                return self._search(inner, wanted)
        folders, files = self.scanner.listing(root)
        self.unread += [root / name for name in files if _may_hold_labels(name)]
        found = self._tables_in(root, files) or self._split_lists_in(folders)
        self.root = root
        self.splits = {split: paths for split in wanted if (paths := self._find(split, root, folders, files, found))}
        if "train" in self.splits:
            return
        unnamed = [table for table in found if not _split_of(table.path)]
        classes = [folder for folder in folders if not split_of(folder.name)]
        if table := self._choose(unnamed, root if len(classes) > 1 else None, sole_csv_wins=True):
            self.splits["train"] = [table]
            return
        if len(folders) == 1 and not any(is_image(name) or name.endswith(".tar") for name in files):
            inner_folders, inner_files = self.scanner.listing(folders[0])
            if inner_folders or not all(map(is_image, inner_files)):  # the extra level that unzipping adds
                return self._search(folders[0], wanted)
        self.splits = {"train": [root]}

    def _find(self, split: str, root: Path, folders: list[Path], files: list[str], found: list[Table]) -> list[Path]:
        tars = [root / name for name in files if name.endswith(".tar") and split_of(name[:-4]) == split]
        lists = [table for table in found if _split_of(table.path) == split]
        sorted_out = []
        flat = []
        named = [folder for folder in folders if split_of(folder.name) == split]
        for folder in sorted(named, key=lambda each: len(each.name)):
            inner_folders, inner_files = self.scanner.listing(folder)
            lists += self._tables_in(folder, inner_files)
            if len(inner_folders) > 1 or any(file.endswith(".tar") for file in inner_files):
                sorted_out.append(folder)
            # A folder of images named "train" is a class, as in CIFAR-100.
            elif inner_folders or (inner_files and (split != "train" or self.request.label_column == "file-name")):
                flat.append(folder)
        if split == "val" and self.request.val_labels and (sorted_out or tars or flat):
            lists = []
        if len(sorted_out) > 1 and not SPLIT_WORD.fullmatch(sorted_out[0].name):
            raise _several(split, sorted_out)
        if sorted_out:
            lists += [each for each in found if not _split_of(each.path) and _begins_in(each, sorted_out[0])]
            return [self._choose(list(dict.fromkeys(lists)), sorted_out[0]) or sorted_out[0]]
        if (tars or flat) and not any(table.shape.joins for table in lists):
            return tars or flat[:1]
        return [table] if (table := self._choose(lists, None)) else flat[:1]

    def _choose(self, found: list[Table], class_folders: Path | None, sole_csv_wins: bool = False) -> Path | None:
        """The table to read; or nothing, where the class folders say all that the tables do."""
        request = self.request
        if class_folders:
            for table in found:
                if not table.shape.joins and table.label:
                    self.scanner.pass_over(table.path, "tables whose images are elsewhere; see --image-root", warn=True)
            found = [table for table in found if table.shape.joins]
        found = [table for table in found if table.label and table.shape.joins] or found
        found = [table for table in found if split_of(table.path.stem)] or found
        asked_for = request.path_column or request.split_column or request.label_column not in (None, *labels.FROM_PATH)
        is_sole = sole_csv_wins and len(found) == 1 and found[0].label and found[0].spells_folders
        if class_folders and not asked_for and not (is_sole and (found[0].path.suffix != ".txt" or found[0].split)):
            for table in found:
                if self._says_otherwise(table, class_folders):
                    self.scanner.ask(_table_or_folders(table, class_folders))
            return None
        if len(found) > 1:
            raise _several(_split_of(found[0].path) or "train", [table.path for table in found])
        return found[0].path if found else None

    def _says_otherwise(self, table: Table, class_folders: Path) -> bool:
        """Whether its labels are other than the folders' names, or than one number for each folder."""
        if not table.label:
            return table.has_columns and self.request.label_column not in labels.FROM_PATH
        pairs = set[tuple[str, tuple[str, ...]]]()
        splits = set[str]()
        rows = 0
        for row in table.rows(counted=False):
            for folder, _ in table.join.find(row.path, row.split or _split_of(table.path) or "train")[:1]:
                below = os.path.relpath(folder, class_folders).split("/")
                pairs.add((row.label, tuple(labels.folders_in("/".join([*below, ""])))))
                if row.split not in map(split_of, [class_folders.name, *below]):
                    splits.add(row.split)
                rows += 1
        class_of = {label: folders[0] for label, folders in pairs if folders}
        numbered = len({(label, folders[:1]) for label, folders in pairs}) == len(class_of) == len({*class_of.values()})
        if numbered and _split_of(table.path) == "train":
            self.class_of_label = class_of
        agrees = numbered or all(label in (*folders, "/".join(folders)) for label, folders in pairs)
        is_no_label = len({label for label, _ in pairs}) == rows  # such as a checksum
        return len(splits - {""}) > 1 or not (agrees or is_no_label)

    def _tables_in(self, folder: Path, files: Iterable[str]) -> list[Table]:
        names = [name for name in files if name.lower().endswith(tables.SUFFIXES) and "submission" not in name.lower()]
        names = [name for name in names if name != tables.CUB_SPLIT or tables.CUB_LIST not in names]
        if len(names) > MAX_TABLES:
            names = [name for name in names if splits_in(name) or not name.endswith(".txt")][:MAX_TABLES]
        try:
            found = [self.table(folder / name) for name in names]
        except UserError as error:
            raise UserError(f"{error} To ignore that file, name the splits with --train-dir and --val-dir.") from None
        for table in found:
            if not table.lists_images and split_of(table.path.stem):
                self.scanner.pass_over(table.path, "named for a split, but listing no images", warn=True)
        return [table for table in found if table.lists_images]

    def _split_lists_in(self, folders: list[Path]) -> list[Table]:
        """Such as meta/train.txt, in a folder without images."""
        if len(folders) > MAX_OTHER_FOLDERS:
            return []
        found = []
        for folder in folders:
            if not split_of(folder.name) and os.access(folder, os.R_OK):
                inner, files, _ = self.scanner.look(folder)
                if not inner and not any(map(is_image, files)):
                    self.scanner.listing(folder)
                    found += self._tables_in(folder, filter(splits_in, files))
        return found


def _may_hold_labels(name: str) -> bool:
    return name.lower().endswith(UNREAD_DATA) and bool(splits_in(name) or ABOUT_LABELS.search(name))


def _begins_in(table: Table, folder: Path) -> bool:
    found = table.join.find(cell_at(table.shape.sample[0], table.shape.path))
    return any(Path(image.folder).is_relative_to(folder) for image in found)


def _table_or_folders(table: Table, folders: Path) -> str:
    flags = f"--train-dir {shlex.quote(str(table.path))}" + ("" if table.label else " --label-column COLUMN")
    return (
        f"{table.path} lists these images, and labels or splits them otherwise than the folders in {folders} do. "
        f"Its columns begin: {table.describe_columns()}. "
        f"Choose: {flags}, or --train-dir {shlex.quote(str(folders))}; likewise --val-dir."
    )


def _split_of(table: Path) -> str:
    splits = set(splits_in(table.stem))
    return split_of(table.stem) or (splits.pop() if len(splits) == 1 else "")


def _several(split: str, paths: list[Path]) -> UserError:
    flag = "--train-dir" if split == "train" else "--val-dir"
    names = ", ".join(path.name for path in paths[:5])
    return UserError(
        f"{paths[0].parent} holds several candidates for the {split} split: {names}. Name one with {flag}."
    )
