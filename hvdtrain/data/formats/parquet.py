"""The hub's Parquet layout: shards named after their split, with an image's bytes and its class number in each row."""

import json
import re
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.data.columns import IMAGE_NAMES, LABEL_NAMES, only_one
from hvdtrain.data.formats import parquet_rows
from hvdtrain.data.formats.entries import Entries, labels_of
from hvdtrain.data.formats.labels import check_typed
from hvdtrain.data.formats.reading import Reading, Request, split_of, splits_in
from hvdtrain.data.formats.scanning import Entry, Scanner
from hvdtrain.errors import UserError

SHARD_NUMBER = re.compile(r"(\d+)-of-(\d+)(-[0-9a-f]+)?")
DEPTH = 3
NO_LABEL = (None, -1, "")
FIRST_SYNSET = "n01440764"
FIRST_IMAGENET_NAME = "tench"
SLOW_GROUP_BYTES = 2**20


@dataclass
class Shard:
    path: Path
    column: str  # the one that holds the images' bytes
    classes: list[str]
    labels: list[str]  # of each row; empty for none
    splits: list[str]


def read(scanner: Scanner, request: Request) -> Reading | None:
    if not (paths := _files_at(scanner, request.root)):
        return None
    shards = []
    has_val_dir = request.val_dir is not None
    if request.data_dir or request.train_dir:
        shards = _shards(scanner, request, paths, "train")
    sources = {"train": (shards, "train")} if shards else {}
    if request.val_dir:
        if not (paths := _files_at(scanner, request.val_dir)):
            raise UserError(f"{request.root} holds Parquet files, so --val-dir must name some too.")
        val_shards = _shards(scanner, request, paths, "val")
    else:
        val_shards = shards
    present = {split for each in val_shards for split, label in zip(each.splits, each.labels, strict=True) if label}
    candidates = ("val", "test", "train") if has_val_dir else ("val", "test")
    name = next((split for split in candidates if split in present), None)
    if name:
        sources["val"] = (val_shards, name)
    if name == "test" and not has_val_dir:
        scanner.use_test_split("the test split")
    every = list({shard.path: shard for shard in shards + val_shards}.values())
    _count_rows(scanner, every, {(shard.path, name) for used, name in sources.values() for shard in used})
    return _reading(scanner, request, sources)


def _files_at(scanner: Scanner, root: Path) -> dict[Path, str]:
    """Each with the split that its name, or its folder's, stands for."""
    if not root.is_dir():
        return {root: ""} if root.suffix == ".parquet" else {}
    paths = {path: path.relative_to(root) for path in _below(scanner, root, DEPTH)}
    splits = {path: next(iter(splits_in(name.name) or splits_in(str(name.parent))), "") for path, name in paths.items()}
    for split in set(splits.values()):
        sets = {_without_number(name): path for path, name in paths.items() if splits[path] == split}
        if split and len(sets) > 1:
            raise UserError(
                f"{root} holds several sets of {split} files: {', '.join(sorted(sets)[:4])}. "
                "Name the folder of one with --data-dir, or its files' folders with --train-dir and --val-dir."
            )
    _check_whole(list(paths))
    return splits


def _below(scanner: Scanner, folder: Path, depth: int) -> Iterator[Path]:
    folders, files = scanner.listing(folder)
    yield from (folder / name for name in files if name.endswith(".parquet"))
    if depth:
        for inner in folders:
            yield from _below(scanner, inner, depth - 1)


def _without_number(name: Path) -> str:
    return str(name.with_name(re.sub(r"\d+(?=\.parquet$)", "*", SHARD_NUMBER.sub("*", name.name))))


def _check_whole(paths: list[Path]) -> None:
    numbered = [(path, found) for path in paths if (found := SHARD_NUMBER.search(path.name))]
    for (name, total), count in Counter((_without_number(path), int(found[2])) for path, found in numbered).items():
        if count != total:
            raise UserError(f"{name} should be {total} files, but there are {count}. Download the data set again.")


def _shards(scanner: Scanner, request: Request, paths: dict[Path, str], role: str) -> list[Shard]:
    """Where no file is named for the role, those that are there take it."""
    named = set(paths.values())
    if len(named) == 1:
        paths = dict.fromkeys(paths, role)
    elif role == "train" and "train" not in named:
        raise UserError(f"No Parquet file in {request.root} is named train. Name them with --train-dir and --val-dir.")
    for path in (path for path, split in paths.items() if not split):
        scanner.pass_over(path, "Parquet files of another split than train, validation and test", warn=True)
    return [_shard(scanner, request, path, split, len(named) == 1) for path, split in paths.items() if split]


def _shard(scanner: Scanner, request: Request, path: Path, split: str, may_hold_splits: bool) -> Shard:
    scanner.use(path)
    scanner.tick()
    with _opened(path) as file:
        columns = {each.path: each.physical_type for each in file.schema}
        images = [name.removesuffix(".bytes") for name, kind in columns.items() if kind == "BYTE_ARRAY"]
        images = [name for name in images if f"{name}.bytes" in columns or _is_binary(file, name)]
        features = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        classes = {name: each["names"] for name, each in features.get("features", {}).items() if "names" in each}
        names = file.schema_arrow.names
        image = _column(path, "--path-column", request.path_column, images, images, IMAGE_NAMES)
        label = _column(path, "--label-column", request.label_column, names, list(classes), LABEL_NAMES)
        divider = None
        if request.names_split_column:
            divider = _column(path, "--split-column", request.split_column, names, [], ())
        elif request.split_column is None and may_hold_splits and "split" in names:
            divider = "split"
        cells = file.read([label, divider] if divider else [label]).to_pydict()
    class_names = _distinct(classes.get(label, []))
    labels = [_label(path, cell, class_names) for cell in cells[label]]
    splits = [_split(path, cell) for cell in cells[divider]] if divider else [split] * len(labels)
    return Shard(path, image if image in columns else f"{image}.bytes", class_names, labels, splits)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pyarrow

    try:
        with parquet_rows.open_file(str(path)) as file:
            yield file
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise UserError(f"{path} is not a whole Parquet file: {error} Download it again.") from None


def _is_binary(file: Any, name: str) -> bool:
    return name in file.schema_arrow.names and "binary" in str(file.schema_arrow.field(name).type)


def _column(path: Path, flag: str, given: str | None, fit: list[str], sure: list[str], usual: tuple[str, ...]) -> str:
    """The one that the user gave; or the one with a usual name; or the only one that is surely of its kind."""
    name = given or only_one(fit, usual) or (sure[0] if len(sure) == 1 else None)
    if not fit:
        raise UserError(f"No column of {path} holds images. If it lists image files, save it as a CSV.")
    if name not in fit:
        raise UserError(f"Say with {flag} which column of {path} is meant: {', '.join(fit)}.")
    return name


def _distinct(names: list[str]) -> list[str]:
    """ImageNet has two classes called crane."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(names)]


def _label(path: Path, cell: Any, classes: list[str]) -> str:
    if cell in NO_LABEL:
        return ""
    if isinstance(cell, list):
        raise UserError(f"{path} gives several labels for one image. Name a column with one class: --label-column.")
    if not isinstance(cell, int | str) or (classes and cell not in range(len(classes))):
        raise UserError(f"{path} has the label {cell!r:.50}, which is no class. Choose another --label-column.")
    return classes[int(cell)] if classes else str(cell)


def _split(path: Path, cell: Any) -> str:
    if not (split := split_of(str(cell))):
        raise UserError(f"{path} has rows in the split {cell!r:.50}. A --split-column says train, val or test.")
    return split


def _count_rows(scanner: Scanner, shards: list[Shard], used: set[tuple[Path, str]]) -> None:
    for shard in shards:
        scanner.found["rows"] += len(shard.labels)
        for (split, labelled), count in Counter(zip(shard.splits, map(bool, shard.labels), strict=True)).items():
            if not labelled:
                scanner.leave_out("rows", "without a label", str(shard.path), count, warn=(shard.path, split) in used)
            elif (shard.path, split) not in used:
                scanner.leave_out("rows", f"in the {split} split, which --val-dir can name", str(shard.path), count)


def _reading(scanner: Scanner, request: Request, sources: dict[str, tuple[list[Shard], str]]) -> Reading:
    splits = {role: Entries() for role in sources}
    table = array("Q")
    slowest = 0
    used = [(role, name, shard) for role, (shards, name) in sources.items() for shard in shards if name in shard.splits]
    if not used or (odd := next((shard for *_, shard in used if shard.classes != used[0][2].classes), None)):
        raise UserError(
            f"{odd.path} has other classes than {used[0][2].path}. Take all files from one data set."
            if used and odd
            else f"No row in {request.root} has a label. Name a split that has, or another --label-column."
        )
    classes = used[0][2].classes
    renamed = dict(zip(classes, _as_synsets(scanner, classes, request), strict=True))
    for role, name, shard in used:
        with _opened(shard.path) as file:
            for number, (row, size, group_bytes) in enumerate(parquet_rows.survey(file, shard.path, shard.column)):
                scanner.tick()
                if not (label := shard.labels[number]) or shard.splits[number] != name:
                    continue
                if not size:
                    scanner.leave_out("rows", "without an image's bytes", f"{shard.path}, row {number}", warn=True)
                    continue
                place = len(table) // len(row)
                splits[role].append(Entry(renamed.get(label, label), f"row {number:07}", str(shard.path), place, size))
                table.extend(row)
                slowest = max(slowest, 0 if row.stored else group_bytes)
    _check_labels(scanner, request, splits, named=bool(classes))
    if slowest > SLOW_GROUP_BYTES:
        scanner.notices.append(
            f"WARNING: to read one image, a row group of up to {slowest / 2**20:,.0f} MiB has to be unpacked, which "
            f"makes training slow. Pack the data first: hvdtrain pack {request.root} NEW_FOLDER"
        )
    rows = np.frombuffer(table, np.int64).reshape(-1, len(parquet_rows.ParquetRow._fields))
    return Reading("Parquet files", splits, list(renamed.values()), arrays={parquet_rows.TABLE: rows})


def _as_synsets(scanner: Scanner, classes: list[str], request: Request) -> list[str]:
    """The hub's ImageNet has words where a model that is to be scored on it has synsets, in the same order."""
    is_imagenet = len(classes) == len(request.classes) == 1000 and classes[0].startswith(FIRST_IMAGENET_NAME)
    if is_imagenet and request.classes[0] == FIRST_SYNSET:
        scanner.notices.append(f"The classes are taken to be ImageNet's, in order: {classes[0]} is {FIRST_SYNSET}.")
        return list(request.classes)
    return classes


def _check_labels(scanner: Scanner, request: Request, splits: dict[str, Entries], named: bool) -> None:
    if empty := [role for role, entries in splits.items() if not len(entries)]:
        raise UserError(f"No {empty[0]} row in {request.root} has both an image and a label. Check the download.")
    labels = {role: labels_of(entries) for role, entries in splits.items()}
    if named:
        return
    check_typed(scanner, set().union(*labels.values()), request.root)
    if unknown := sorted(labels.get("val", set()) - labels.get("train", labels.get("val", set()))):
        raise UserError(f"Validation has classes that training lacks: {', '.join(unknown[:5])}. Remove their rows.")
