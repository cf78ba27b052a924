"""The Hugging Face Hub's Parquet layout: shards named after their split, with an image and its class in each row."""

import json
import re
import shlex
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.config.tasks import CLASSIFICATION
from hvdtrain.data.formats import headings, parquet_rows
from hvdtrain.data.formats.columns import Column, Reading, Samples, as_list, label_column
from hvdtrain.data.formats.entries import Entries
from hvdtrain.data.formats.labels import from_value
from hvdtrain.data.formats.reading import NAME_THE_SPLITS, SPLITS, Request, several_headings, split_reader, splits_in
from hvdtrain.data.formats.scanning import Entry, Scanner
from hvdtrain.errors import UserError

SHARD_NUMBER = re.compile(r"(\d+)-of-(\d+)(-[0-9a-f]+)?")
OTHER_NUMBER = re.compile(r"^part-\d+-.*|\d+(?=(\.\w+)?\.parquet$)")  # Spark's, or a plain one
HUB_SPLITS = {"dev": "val", "eval": "test", "evaluation": "test"}
DEPTH = 3
NO_LABEL = (None, -1)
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
    label_names: list[str]
    has_lists: bool
    others: dict[str, list[str]]  # the group, --extra-columns, and the columns that look like groups


def read(scanner: Scanner, request: Request) -> Reading | None:
    if not (paths := _files_at(scanner, request, request.root)):
        return None
    shards = {}
    if request.data_dir or request.train_dir:
        shards["train"] = _shards(scanner, request, paths, "train")
    if request.val_dir:
        if not (paths := _files_at(scanner, request, request.val_dir)):
            raise UserError(f"{request.root} holds Parquet files, so --val-dir must name some too.")
        shards["val"] = _shards(scanner, request, paths, "val")
    labelled = [shard for of_role in shards.values() for shard in of_role if any(shard.labels)]
    if not labelled:
        raise UserError(f"No row in {request.root} has a label. Name a split that has, or another --label-column.")
    first, *others = labelled
    if odd := next((shard for shard in others if shard.classes != first.classes), None):
        raise UserError(f"{odd.path} has other classes than {first.path}. Take all files from one data set.")
    table = array("Q")
    parts = [_samples(scanner, request, role, of_role, first.classes, table) for role, of_role in shards.items()]
    rows = np.frombuffer(table, np.int64).reshape(-1, len(parquet_rows.ParquetRow._fields))
    return Reading("Parquet files", parts, arrays={parquet_rows.TABLE: rows})


def _files_at(scanner: Scanner, request: Request, root: Path) -> dict[Path, str]:
    """Each with the split that its name, or its folder's, stands for."""
    if not root.is_dir():
        return {root: ""} if root.suffix == ".parquet" else {}
    paths = {path: path.relative_to(root) for path in _below(scanner, root, DEPTH)}
    splits = {path: next(iter(splits_in(name.name) or splits_in(str(name.parent))), "") for path, name in paths.items()}
    other_words = request.split_of_value or {word: to for word, to in HUB_SPLITS.items() if to not in splits.values()}
    for path, name in paths.items():
        words = [word for word in re.split(r"[-./=]", str(name)) if word in other_words]
        splits[path] = other_words[words[0]] if words else splits[path]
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
    return str(name.with_name(OTHER_NUMBER.sub("*", SHARD_NUMBER.sub("*", name.name))))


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
        classes = {name: found for name, each in features.get("features", {}).items() if (found := _class_names(each))}
        names = file.schema_arrow.names
        image = _column(path, "--path-column", request.path_column, images, images, headings.IMAGE_NAMES)
        label_names = _label_columns(request, path, names, list(classes))
        divider = _split_column(request, path, names, may_hold_splits)
        others = _other_columns(request, path, [name for name in names if name not in (*label_names, divider)])
        cells = file.read(list({*label_names, divider, *others} - {None})).to_pydict()
    class_names = _distinct(classes.get(label_names[0], [])) if len(label_names) == 1 else []
    values = cells[label_names[0]]
    if len(label_names) > 1:
        values = list(zip(*(_named(path, cells[name], classes.get(name, [])) for name in label_names), strict=True))
    has_lists = any(isinstance(value, list | tuple) for value in values)
    if has_lists:
        labels = Column.of(_list_cell(path, value, class_names) for value in values)
    else:
        no_label = NO_LABEL if request.task == CLASSIFICATION else ()
        labels = label_column((None if value in no_label else value for value in values), class_names, path)
    return Shard(
        path=path,
        column=image if image in columns else f"{image}.bytes",
        classes=class_names,
        labels=[labels.cells[number] for number in labels.numbers.tolist()],
        splits=_splits(request, path, divider, cells[divider]) if divider else [split] * len(labels.numbers),
        label_names=label_names,
        has_lists=has_lists,
        others={name: list(map(from_value, cells[name])) for name in others},
    )


def _class_names(feature: Any) -> list[str]:
    """Of a ClassLabel, or of a list of them."""
    if isinstance(feature, list):
        return _class_names(feature[0])
    return list(feature.get("names") or (_class_names(feature["feature"]) if "feature" in feature else []))


def _label_columns(request: Request, path: Path, names: list[str], with_classes: list[str]) -> list[str]:
    given = request.label_column
    if not given and request.task != CLASSIFICATION and request.classes and set(request.classes) <= set(names):
        return list(request.classes)
    wanted: Sequence[str | None] = several_headings(given) if given and given not in names else [given]
    return [_column(path, "--label-column", each, names, with_classes, headings.LABEL_NAMES) for each in wanted]


def _other_columns(request: Request, path: Path, names: list[str]) -> list[str]:
    groups = [] if request.group_column else headings.likely_groups(names)
    if request.group_heading:
        groups = [_column(path, "--group-column", request.group_heading, names, [], ())]
    return [*groups, *(name for name in request.extra_headings if name in names)]


def _list_cell(path: Path, values: Any, classes: list[str]) -> str:
    return "" if values is None else as_list(_named(path, values, classes))


def _named(path: Path, values: list[Any], classes: list[str]) -> list[str]:
    """Where a column names its classes, -1 is none of them."""
    column = label_column((None if classes and value in NO_LABEL else value for value in values), classes, path)
    return [column.cells[number] for number in column.numbers.tolist()]


def _split_column(request: Request, path: Path, names: list[str], may_hold_splits: bool) -> str | None:
    if request.names_split_column:
        return _column(path, "--split-column", request.split_column, names, [], ())
    position = headings.usual_position("split", names)
    return names[position] if position is not None and may_hold_splits and not request.split_column else None


def _splits(request: Request, path: Path, heading: str, cells: list[Any]) -> list[str]:
    read = split_reader(heading, request)
    splits = [read(from_value(cell)) for cell in cells]
    if unknown := set(splits) - set(SPLITS):
        raise UserError(f"{path} has rows whose {heading} is {min(unknown)!r:.50}. {NAME_THE_SPLITS}")
    return splits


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
    name = given or headings.only_one(fit, usual) or (sure[0] if len(sure) == 1 else None)
    if not fit:
        raise UserError(f"No column of {path} holds images. If it lists image files, save it as a CSV.")
    if name not in fit:
        raise UserError(f"Say with {flag} which column of {path} is meant: {', '.join(fit)}.")
    return name


def _distinct(names: list[str]) -> list[str]:
    """ImageNet has two classes called crane."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(names)]


def _samples(
    scanner: Scanner, request: Request, role: str, shards: list[Shard], classes: list[str], table: "array[int]"
) -> Samples:
    """Adds where each image lies to `table`."""
    splits = list[str]()
    others = {name: list[str]() for name in shards[0].others}
    slowest = 0

    def entries_of(shard: Shard) -> Iterator[Entry]:
        nonlocal slowest
        scanner.found["rows"] += len(shard.labels)
        if not any(shard.labels):
            scanner.leave_out("rows", "without a label", str(shard.path), len(shard.labels))
            return
        with _opened(shard.path) as file:
            for number, (row, size, group_bytes) in enumerate(parquet_rows.survey(file, shard.path, shard.column)):
                scanner.tick()
                if not size:
                    scanner.leave_out("rows", "without an image's bytes", f"{shard.path}, row {number}", warn=True)
                    continue
                yield Entry(shard.labels[number], f"row {number:07}", str(shard.path), len(table) // len(row), size)
                table.extend(row)
                splits.append(shard.splits[number])
                for name, cells in others.items():
                    cells.append(shard.others[name][number] if name in shard.others else "")
                slowest = max(slowest, 0 if row.stored else group_bytes)

    entries = Entries(entry for shard in shards for entry in entries_of(shard))
    place = request.val_dir if role == "val" and request.val_dir else request.root
    if slowest > SLOW_GROUP_BYTES:
        scanner.notices.append(
            f"WARNING: to read one image, a row group of up to {slowest / 2**20:,.0f} MiB has to be unpacked, which "
            f"makes training slow. Pack the data first: hvdtrain pack {shlex.quote(str(place))} NEW_FOLDER"
        )
    renamed = dict(zip(classes, _as_synsets(scanner, classes, request), strict=True))
    columns = {name: Column.of(cells) for name, cells in others.items()}
    return replace(
        Samples.of_entries(place, role, entries, "rows", is_typed=True).relabelled(renamed),
        splits=Column.of(splits),
        groups=columns.get(request.group_heading or ""),
        label_names=shards[0].label_names,
        has_lists=any(shard.has_lists for shard in shards),
        columns=columns,
        classes=list(renamed.values()),
    )


def _as_synsets(scanner: Scanner, classes: list[str], request: Request) -> list[str]:
    """ImageNet on the Hugging Face Hub names its classes in words, and a model may have synsets in the same order."""
    is_imagenet = len(classes) == len(request.classes) == 1000 and classes[0].startswith(FIRST_IMAGENET_NAME)
    if is_imagenet and request.classes[0] == FIRST_SYNSET:
        scanner.notices.append(f"The classes are taken to be ImageNet's, in order: {classes[0]} is {FIRST_SYNSET}.")
        return list(request.classes)
    return classes
