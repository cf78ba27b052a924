"""NumPy's .npz files, as Keras, MedMNIST and KMNIST publish them. Shapes tell images from labels; names, the split."""

import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.config.tasks import CLASSIFICATION
from hvdtrain.data.formats.accounting import ask_about_gap
from hvdtrain.data.formats.columns import Column, Reading, Samples, as_list, label_column
from hvdtrain.data.formats.idx import MAX_BYTES
from hvdtrain.data.formats.labels import from_value
from hvdtrain.data.formats.pixel_loss import FEWEST_LEVELS, SPREAD_THEM
from hvdtrain.data.formats.reading import Request, splits_in
from hvdtrain.data.formats.scanning import Scanner
from hvdtrain.data.loading.decoding import UnreadableImage, to_8_bits
from hvdtrain.errors import UserError

CLASS_NAMES = ("classes", "class_names", "label_names")
CHANNELS = (1, 3)


class StoredArray(NamedTuple):
    file: Path
    key: str
    split: str
    values: np.ndarray

    @property
    def name(self) -> str:
        return f"{self.file.name}:{self.key}"

    def __str__(self) -> str:
        return f"{self.name} {self.values.shape}"


def read(scanner: Scanner, request: Request) -> Reading | None:
    if not (arrays := _arrays_at(scanner, request.root)):
        return None
    chosen = {"train": _of_split(arrays, "train", "")} if request.data_dir or request.train_dir else {}
    if not request.val_dir:
        chosen["val"] = _of_split(arrays, "val")
        chosen["test"] = _of_split(arrays, "test")
    else:
        val_arrays = arrays
        if request.val_dir != request.root:
            val_arrays = _arrays_at(scanner, request.val_dir)
            arrays = arrays + val_arrays
        if not val_arrays:
            raise UserError(f"{request.root} holds .npz arrays, so --val-dir must name some too.")
        preferred = ("test", "val") if request.val_is_test else ("val", "test")
        chosen["val"] = _of_split(val_arrays, *preferred, "", "train")
    if "train" in chosen and not chosen["train"]:
        raise UserError(f"No array in {request.root} is named train. Name the files with --train-dir and --val-dir.")
    pairs = {}
    for role in filter(chosen.__getitem__, chosen):
        is_needed = role != "test" or "val" not in pairs
        try:
            pairs[role] = _pair(chosen[role], request)
        except UserError:
            if is_needed:
                raise
    names = [array for array in arrays if array.key in CLASS_NAMES]
    _count(scanner, arrays, [*names, *(array for pair in pairs.values() for array in pair)])
    parts = [_samples(scanner, request, role, *pair, names) for role, pair in pairs.items()]
    used = "; ".join(f"{images.name} with {labels.name}" for images, labels in pairs.values())
    return Reading(f"NumPy arrays, {used}", parts, request.root.name.removesuffix(".npz"))


def _samples(
    scanner: Scanner, request: Request, role: str, images: StoredArray, labels: StoredArray, names: list[StoredArray]
) -> Samples:
    """Labels count the classes that their own file names, or else those of the first file that names any."""
    own = [array for array in names if array.file == labels.file] or names
    classes = [from_value(name) for name in own[0].values.ravel().tolist()] if own else []
    scanner.found["rows"] += len(labels.values)
    pixels = _images(scanner, request, images)
    table = labels.values.reshape(len(labels.values), -1)
    if request.task != CLASSIFICATION or not (table.shape[1] == 1 or _is_one_hot(table)):
        names_outputs = len(classes) == table.shape[1]
        column = Column.of(as_list(row.tolist()) for row in table)
        return Samples(labels.file, role, pixels, column, label_names=classes if names_outputs else (), has_lists=True)
    values = _classes(table)
    if len(set(classes)) < len(classes):
        if len(classes) != len(values):
            raise UserError(f"{own[0].name} names a class twice. Give each its own name.")
        values = classes  # a name for each image
        classes = []
    column = label_column(values, classes, labels.file)
    if "" in column.cells and not request.drop_unlabelled:
        raise UserError(f"{labels.name} has empty labels. Fill them, or leave those images out with --drop-unlabelled.")
    return Samples(labels.file, role, pixels, column, classes=classes)


def _arrays_at(scanner: Scanner, root: Path) -> list[StoredArray]:
    paths = [root / name for name in scanner.listing(root)[1]] if root.is_dir() else [root]
    arrays = []
    size = 0
    for path in (path for path in paths if path.suffix == ".npz"):
        scanner.use(path)
        try:
            with zipfile.ZipFile(path) as archive:
                size += sum(member.file_size for member in archive.infolist())
                if size > MAX_BYTES:
                    raise UserError(f"{root} holds over {MAX_BYTES:,} bytes of arrays. Save the images as files.")
                for member in archive.namelist():
                    scanner.tick()
                    key = member.removesuffix(".npy")
                    with archive.open(member) as file:
                        values = np.lib.format.read_array(file, allow_pickle=False)
                    arrays.append(StoredArray(path, key, [*splits_in(f"{key} {path.stem}"), ""][0], values))
        except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(f"{path} is not a whole .npz of plain arrays: {error}. Copy or save it again.") from None
    return arrays


def _of_split(arrays: list[StoredArray], *splits: str) -> list[StoredArray]:
    """Those of the first of the splits that has images."""
    for split in splits:
        found = [array for array in arrays if array.split == split and array.key not in CLASS_NAMES]
        if any(array.values.ndim >= 2 for array in found) and (split != "test" or len(found) > 1):
            return found
    return [] if any(array.split for array in arrays) or "" not in splits else arrays


def _pair(arrays: list[StoredArray], request: Request) -> tuple[StoredArray, StoredArray]:
    def only(fit: list[StoredArray], what: str, flag: str, given: str | None) -> StoredArray:
        fit = [array for array in fit if not given or given in array.name]
        if len(fit) != 1:
            raise UserError(
                f"{len(fit) or 'None'} of these could be the {what}: {', '.join(map(str, arrays))}. "
                f"Name one file, or give {flag} a part of the array's name."
            )
        return fit[0]

    shaped = [array for array in arrays if array.values.ndim in (3, 4) and array.values.size]
    images = only(shaped, "images, N x height x width (x channels)", "--path-column", request.path_column)
    fit = [array for array in arrays if array.values.ndim in (1, 2) and len(array.values) == len(images.values)]
    return images, only(fit, "labels, one for each image", "--label-column", request.label_column)


def _count(scanner: Scanner, arrays: list[StoredArray], used: list[StoredArray]) -> None:
    scanner.found["members"] += len(arrays)
    for array in arrays:
        if not any(array is each for each in used):
            reason = f"arrays of the {array.split} split that are not needed" if array.split else "arrays of no split"
            scanner.leave_out("members", reason, array.name, warn=array.values.ndim >= 3 and not array.split)


def _images(scanner: Scanner, request: Request, array: StoredArray) -> np.ndarray:
    images = array.values[..., None] if array.values.ndim == 3 else array.values
    if images.shape[3] not in CHANNELS and images.shape[1] in CHANNELS:
        images = images.transpose(0, 2, 3, 1)
    if images.shape[3] not in CHANNELS or images.dtype.kind not in "iuf":
        raise UserError(f"{array} is not grey or RGB images. Save N x height x width x 1 or 3 numbers.")
    if images.dtype.kind != "f" and images.min() >= 0 and images.max() <= 255:
        return images.astype(np.uint8, copy=False)
    try:
        pixels = to_8_bits(images)
    except UnreadableImage as error:
        raise UserError(f"{array.name} cannot be read as images: {error}.") from None
    if np.ptp(pixels) < FEWEST_LEVELS and np.ptp(images):
        values = f"The values of {array.name} run from {images.min():g} to {images.max():g}"
        ask_about_gap(scanner, request, f"{values}, which leaves {np.ptp(pixels) + 1} of 256 levels. {SPREAD_THEM}")
    return pixels


def _is_one_hot(table: np.ndarray) -> bool:
    return bool(np.isin(table, (0, 1)).all() and (table.sum(1) == 1).all())


def _classes(table: np.ndarray) -> list[Any]:
    if table.shape[1] == 1:
        return list(table[:, 0].astype(int if table.dtype == bool else table.dtype).tolist())
    return list(table.argmax(1).tolist())
