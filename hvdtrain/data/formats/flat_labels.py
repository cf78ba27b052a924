"""Labels for a flat folder or tar, such as ImageNet's validation split: from the devkit, a table, or a list."""

import gzip
import io
import re
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from hvdtrain.data.formats import tables
from hvdtrain.data.formats.scanning import Entry, Scanner, is_image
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


def attach(scanner: Scanner, entries: list[Entry], source: Path, classes: list[str]) -> list[Entry]:
    scanner.remember(source)
    entries = sorted(entries, key=lambda entry: _natural(_stem(entry.name)))
    if source.is_dir() or source.name.endswith((".tar.gz", ".tgz", GROUND_TRUTH)):
        labels = _in_order(entries, _from_devkit(scanner, source), source)
    else:
        lines = [line.strip() for line in read_text(source, tables.MAX_TABLE_BYTES).split("\n") if line.strip()]
        stems = {_stem(entry.name) for entry in entries}
        words = (word for line in lines[:20] for word in re.split(r'[\s,;"]+', line) if word != line)
        if any(is_image(word) or _stem(word) in stems for word in words):
            by_stem: dict[str, str] = {}
            for row in tables.read(source):
                if not row.split.startswith("train") and by_stem.setdefault(_stem(row.path), row.label) != row.label:
                    raise UserError(
                        f"{source}, line {row.line}: a second label for {_stem(row.path)}. List only validation."
                    )
            if missing := [entry.name for entry in entries if _stem(entry.name) not in by_stem]:
                raise UserError(f"{source} has no label for {len(missing)} images, such as {missing[0]}. Add them.")
            labels = [by_stem[_stem(entry.name)] for entry in entries]
        else:
            labels = _in_order(entries, lines, source)
    return [
        entry._replace(label=label)
        for entry, label in zip(entries, numbers_to_names(labels, classes, source), strict=True)
    ]


def numbers_to_names(labels: list[str], classes: list[str], source: Path) -> list[str]:
    """Numbers stand for the sorted class names, but only where they plainly count from 0."""
    if not all(label.isdecimal() for label in labels) or all(name.isdecimal() for name in classes):
        return labels
    numbers = [int(label) for label in labels]
    if min(numbers) != 0 or max(numbers) >= len(classes):
        raise UserError(
            f"{source} has labels from {min(numbers)} to {max(numbers)}, so which of the {len(classes)} classes "
            "each means is unclear. List class names instead; for ImageNet, give the whole devkit as --val-labels."
        )
    return [classes[number] for number in numbers]


def _in_order(entries: list[Entry], labels: list[str], source: Path) -> list[str]:
    numbered = [re.fullmatch(r"ILSVRC2012_val_(\d+)", _stem(entry.name)) for entry in entries]
    if all(match and 0 < int(match[1]) <= len(labels) for match in numbered) and len(labels) in (len(entries), 50000):
        return [labels[int(match[1]) - 1] for match in numbered if match]
    if len(labels) != len(entries):
        raise UserError(f"{source} has {len(labels)} labels for {len(entries)} images. Give one a line, in name order.")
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
        with gzip.open(devkit) as packed:
            content = packed.read(MAX_DEVKIT_BYTES)
            if packed.read(1):
                raise ValueError(f"it unpacks to more than {MAX_DEVKIT_BYTES:,} bytes")
        with tarfile.TarFile(fileobj=io.BytesIO(content)) as tar:
            members = {name: each for each in tar if (name := PurePosixPath(each.name).name) in wanted}
            return {name: content[each.offset_data : each.offset_data + each.size] for name, each in members.items()}
    folder = devkit.parent if devkit.is_file() else devkit / "data" if (devkit / "data").is_dir() else devkit
    for name in wanted:
        scanner.remember(folder / name)
    return {name: (folder / name).read_bytes() for name in wanted}


def _stem(name: str) -> str:
    base = name.replace("\\", "/").rpartition("/")[2]
    return base.rpartition(".")[0] if is_image(base) else base


def _natural(name: str) -> list[str]:
    """img2 comes before img10, as in a file manager."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
