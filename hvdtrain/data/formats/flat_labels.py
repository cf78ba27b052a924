"""Labels for a flat folder or tar, such as ImageNet's validation split: from the devkit, a table, or a list."""

import gzip
import io
import re
import tarfile
import zlib
from dataclasses import replace
from pathlib import Path, PurePosixPath

from hvdtrain.data.formats.cells import MAX_TABLE_BYTES
from hvdtrain.data.formats.joining import Joins, stem_of
from hvdtrain.data.formats.labels import composed
from hvdtrain.data.formats.reading import NO_GROUPS, Request
from hvdtrain.data.formats.scanning import Entry, Scanner
from hvdtrain.data.formats.tables import Table
from hvdtrain.errors import UserError
from hvdtrain.files import read_text

MAX_DEVKIT_BYTES = 2**26
GROUND_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
LABEL_FILE = re.compile(
    r"LOC_val_solution\.csv|ILSVRC2012_devkit_t12(\.tar\.gz|\.tgz)?|ILSVRC2012_validation_ground_truth\.txt"
    r"|(.*[-_])?val(id|idation)?([-_].*(label|annotation|map).*)?\.(csv|tsv|txt)|labels\.(csv|tsv|txt)",
    re.IGNORECASE,
)


def find(scanner: Scanner, split: Path) -> Path:
    """Looks in the split and beside it; for Kaggle's tree, up to the folder that holds ILSVRC/."""
    above = list(split.parents)[: 4 if split.parent.name == "CLS-LOC" else 1]
    for folder in [split, *above] if split.is_dir() else above:
        folders, files = scanner.listing(folder)
        names = [name for name in files + [each.name for each in folders] if LABEL_FILE.fullmatch(name)]
        if names:
            return folder / min(
                names, key=lambda name: ("LOC_" not in name, "devkit" not in name, name == GROUND_TRUTH)
            )
    raise UserError(
        f"The images in {split} are not in class folders, and no labels lie beside it. Give --val-labels: the devkit "
        "(ILSVRC2012_devkit_t12.tar.gz), Kaggle's LOC_val_solution.csv, or a list with one class name a line."
    )


def attach(scanner: Scanner, request: Request, entries: list[Entry], source: Path) -> list[Entry]:
    scanner.remember(source)
    entries = sorted(entries, key=lambda entry: _natural(stem_of(entry.name)))
    stems = [stem_of(entry.name) for entry in entries]
    if source.is_dir() or source.name.endswith((".tar.gz", ".tgz", GROUND_TRUTH)):
        labels = _in_order(scanner, stems, _from_devkit(scanner, source), source)
    elif table := _table_of(scanner, request, source, set(stems)):
        labels = _by_name(scanner, stems, table)
    else:
        scanner.use(source)
        lines = [line.strip() for line in read_text(source, MAX_TABLE_BYTES).split("\n")]
        labels = _in_order(scanner, stems, [composed(line) for line in lines if line], source)
    return [entry._replace(label=label) for entry, label in zip(entries, labels, strict=True)]


def _table_of(scanner: Scanner, request: Request, source: Path, stems: set[str]) -> Table | None:
    if not source.is_file():
        return None
    request = replace(request, group_column=NO_GROUPS)
    join = Joins(scanner, request).for_table(source)
    table = Table(scanner, source, request, join, lambda cell: stem_of(cell) in stems)
    return table if table.lists_images and table.has_columns else None


def _by_name(scanner: Scanner, stems: list[str], table: Table) -> list[str]:
    wanted = set(stems)
    labels = dict[str, str]()
    for row in table.rows():
        stem = stem_of(row.path)
        if row.split == "train" or stem not in wanted:
            scanner.leave_out("rows", "of no validation image", f"{table.path.name}, line {row.line}")
        elif labels.setdefault(stem, row.label) != row.label:
            raise UserError(f"{table.path}, line {row.line}: a second label for {stem}. List only validation.")
    if missing := [stem for stem in stems if stem not in labels]:
        raise UserError(f"{table.path} has no label for {len(missing)} images, such as {missing[0]}. Add them.")
    return [labels[stem] for stem in stems]


def _in_order(scanner: Scanner, stems: list[str], labels: list[str], source: Path) -> list[str]:
    scanner.found["rows"] += len(labels)
    numbers = [int(match[1]) for stem in stems if (match := re.fullmatch(r"ILSVRC2012_val_(\d+)", stem))]
    is_imagenet = len(numbers) == len(stems) and len(labels) in (len(stems), 50000)
    if is_imagenet and all(0 < number <= len(labels) for number in numbers):
        if unused := len(labels) - len(set(numbers)):
            scanner.leave_out("rows", "of no validation image", source.name, unused)
        return [labels[number - 1] for number in numbers]
    if len(labels) != len(stems):
        raise UserError(f"{source} has {len(labels)} labels for {len(stems)} images. Give one a line, in name order.")
    as_text = dict(zip(sorted(stems), labels, strict=True))
    if [as_text[stem] for stem in stems] != labels:
        scanner.ask(
            f"{source} names no images, and theirs sort in two ways, as text or by number. "
            "So put each image's file name before its label."
        )
    return labels


def _from_devkit(scanner: Scanner, devkit: Path) -> list[str]:
    """The devkit's class numbers are its own, and meta.mat turns them into synsets."""
    from scipy.io import loadmat

    try:
        files = _devkit_files(scanner, devkit)
        synsets = loadmat(io.BytesIO(files["meta.mat"]), squeeze_me=True)["synsets"]
        names = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        return [names[int(number)] for number in files[GROUND_TRUTH].decode("utf-8-sig").split()]
    except (OSError, EOFError, KeyError, ValueError, tarfile.TarError, zlib.error) as error:
        raise UserError(
            f"{devkit} is not a whole devkit with meta.mat and {GROUND_TRUTH} ({error}). "
            "Give ILSVRC2012_devkit_t12.tar.gz as --val-labels."
        ) from None


def _devkit_files(scanner: Scanner, devkit: Path) -> dict[str, bytes]:
    wanted = ("meta.mat", GROUND_TRUTH)
    if devkit.name.endswith((".tar.gz", ".tgz")) and devkit.is_file():
        scanner.use(devkit)
        with gzip.open(devkit) as packed:
            content = packed.read(MAX_DEVKIT_BYTES)
            if packed.read(1):
                raise ValueError(f"it unpacks to more than {MAX_DEVKIT_BYTES:,} bytes")
        with tarfile.TarFile(fileobj=io.BytesIO(content)) as tar:
            members = {name: each for each in tar if (name := PurePosixPath(each.name).name) in wanted}
            return {name: content[each.offset_data : each.offset_data + each.size] for name, each in members.items()}
    if devkit.is_file():
        folder = devkit.parent
    elif (devkit / "data").is_dir():
        folder = devkit / "data"
    else:
        folder = devkit
    for name in wanted:
        scanner.use(folder / name)
    return {name: (folder / name).read_bytes() for name in wanted}


def _natural(name: str) -> list[str]:
    """img2 comes before img10, as in a file manager.

    Stored runs got their labels in this order. natsort has another for accents and superscripts.
    """
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
