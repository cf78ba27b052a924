"""NumPy's .npz files, as Keras, MedMNIST and KMNIST publish them. Shapes tell images from labels; names, the split."""

import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hvdtrain.data.formats.idx import MAX_BYTES
from hvdtrain.data.formats.labels import sort_classes
from hvdtrain.data.formats.reading import Pixels, Reading, Request, splits_in
from hvdtrain.data.formats.scanning import Scanner
from hvdtrain.data.loading.decoding import UnreadableImage, to_8_bits
from hvdtrain.errors import UserError

CLASS_NAMES = ("classes", "class_names", "label_names")
CHANNELS = (1, 3)


class StoredArray(NamedTuple):
    name: str  # FILE:KEY
    split: str
    values: np.ndarray

    def __str__(self) -> str:
        return f"{self.name} {self.values.shape}"


def read(scanner: Scanner, request: Request) -> Reading | None:
    if not (arrays := _arrays_at(scanner, request.root)):
        return None
    chosen = {"train": _of_split(arrays, "train", "")} if request.data_dir or request.train_dir else {}
    if not request.val_dir:
        chosen["val"] = _of_split(arrays, "val", "test")
    else:
        val_arrays = arrays
        if request.val_dir != request.root:
            val_arrays = _arrays_at(scanner, request.val_dir)
            arrays = arrays + val_arrays
        if not val_arrays:
            raise UserError(f"{request.root} holds .npz arrays, so --val-dir must name some too.")
        chosen["val"] = _of_split(val_arrays, "val", "test", "", "train")
    if not chosen.get("train", True):
        raise UserError(f"No array in {request.root} is named train. Name the files with --train-dir and --val-dir.")
    pairs = {split: _pair(candidates, request) for split, candidates in chosen.items() if candidates}
    if not request.val_dir and "val" in pairs and pairs["val"][0].split == "test":
        scanner.use_test_split("the test split")
    names = [array for array in arrays if array.name.rpartition(":")[2] in CLASS_NAMES][:1]
    _count(scanner, arrays, [*names, *(array for pair in pairs.values() for array in pair)])
    splits = {split: Pixels(_images(images), _labels(labels)) for split, (images, labels) in pairs.items()}
    classes = names[0].values.astype(str).tolist() if names else []
    if any(split.labels.dtype.kind == "U" for split in splits.values()):
        classes = classes or sort_classes(set(next(iter(splits.values())).labels.astype(str).tolist()))
        numbers = {name: number for number, name in enumerate(classes)}
        for split, (images, labels) in splits.items():
            splits[split] = Pixels(images, np.array([numbers.get(str(label), -1) for label in labels.tolist()]))
    used = "; ".join(f"{images.name} with {labels.name}" for images, labels in pairs.values())
    return Reading(f"NumPy arrays, {used}", splits, classes, request.root.name.removesuffix(".npz"))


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
                    arrays.append(StoredArray(f"{path.name}:{key}", [*splits_in(f"{key} {path.stem}"), ""][0], values))
        except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(f"{path} is not a whole .npz of plain arrays: {error}. Copy or save it again.") from None
    return arrays


def _of_split(arrays: list[StoredArray], *splits: str) -> list[StoredArray]:
    """Those of the first of the splits that has images."""
    for split in splits:
        found = [array for array in arrays if array.split == split and array.name.rpartition(":")[2] not in CLASS_NAMES]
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


def _images(array: StoredArray) -> np.ndarray:
    images = array.values[..., None] if array.values.ndim == 3 else array.values
    if images.shape[3] not in CHANNELS and images.shape[1] in CHANNELS:
        images = images.transpose(0, 2, 3, 1)
    if images.shape[3] not in CHANNELS or images.dtype.kind not in "iuf":
        raise UserError(f"{array} is not grey or RGB images. Save N x height x width x 1 or 3 numbers.")
    if images.dtype.kind != "f" and images.min() >= 0 and images.max() <= 255:
        return images.astype(np.uint8, copy=False)
    try:
        return to_8_bits(images)
    except UnreadableImage as error:
        raise UserError(f"{array.name} cannot be read as images: {error}.") from None


def _labels(array: StoredArray) -> np.ndarray:
    labels = array.values.reshape(len(array.values), -1)
    if labels.shape[1] > 1:
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
            raise UserError(f"{array} gives several labels for one image. Each image must have one class.")
        return np.asarray(labels.argmax(1))
    if labels.dtype.kind in "SU":
        return labels[:, 0].astype(str)
    if labels.dtype.kind not in "biuf" or not (labels >= 0).all() or (labels % 1).any():
        raise UserError(f"{array.name} has labels that are no classes. Number them from 0, and drop unlabelled images.")
    return labels[:, 0].astype(np.int64)
