"""Reads a data set's files into the facts and arrays of an index."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict
from itertools import chain
from typing import cast

import numpy as np

from hvdtrain.data import annotations
from hvdtrain.data.downloads import mnist
from hvdtrain.data.formats import accounting, pixel_loss
from hvdtrain.data.formats.assembling import Assembled, assemble
from hvdtrain.data.formats.columns import Split
from hvdtrain.data.formats.entries import Entries
from hvdtrain.data.formats.reading import Request, split_of
from hvdtrain.data.formats.recognition import recognise
from hvdtrain.data.formats.scanning import Scanner
from hvdtrain.data.index import Arrays, Facts, Images
from hvdtrain.runtime.allocator import return_freed_memory


def scan(scanner: Scanner, request: Request) -> Images:
    """Only a sample of the images is opened here."""
    images = _arranged(scanner, request)
    if images.reads_files:
        accounting.ask_about_other_images(scanner, request, len(images.all_rows))
        pixel_loss.check(scanner, request, range(len(images.labels)), images.read, images.name)
    images.facts |= {
        "places": [str(place) for place in request.places],
        "notices": list(dict.fromkeys(scanner.notices)),
        "question": " ".join(dict.fromkeys(scanner.questions)),
        "validates_on_test": scanner.validates_on_test,
        "found": scanner.found,
        "left_out": [asdict(kind) for kind in scanner.left_out.values()],
        "stamps": scanner.stamps,
    }
    return images


def _arranged(scanner: Scanner, request: Request) -> Images:
    facts, images, arrays = _read_in_row_order(scanner, request)
    return_freed_memory()  # the entries as they were read, which are as large as an index
    return Images(facts, (images.arrays() if isinstance(images, Entries) else {"pixels": images}) | arrays)


def _read_in_row_order(scanner: Scanner, request: Request) -> tuple[Facts, Entries | np.ndarray, Arrays]:
    """The facts, the entries or the pixels, and the other arrays."""
    reading = recognise(scanner, request)
    data = assemble(scanner, request, reading.parts)
    has_entries = all(isinstance(split.samples.images, Entries) for split in data.splits.values())
    used = [split for name, split in data.splits.items() if name != "test" and has_entries]
    accounting.count_files(scanner, request, [(cast(Entries, split.samples.images), split.rows) for split in used])
    scanner.forget_listings()

    splits = {name: _in_row_order(split, data.classes) for name, split in data.splits.items()}
    sizes = {name: len(split.rows) for name, split in splits.items()}
    num_train = sizes.get("train", 0)
    num_used = num_train + sizes.get("val", 0)
    labels = np.concatenate([split.class_numbers(data.classes) for split in splits.values()])
    root = request.root
    name = reading.name or (root.parent.name if split_of(root.name) == "train" else root.name)
    return_freed_memory()  # the listings, before the entries are copied
    images: Entries | np.ndarray
    known_by: Iterable[bytes | memoryview]
    if has_entries:
        images = _joined(scanner, splits.values())
        containers = images.container_numbers.names
        known_by = images.file_names(num_used)
    else:
        pixels = np.concatenate([cast(np.ndarray, split.samples.images)[split.rows] for split in splits.values()])
        images = np.ascontiguousarray(pixels)
        containers = []
        known_by = [images[:num_used].data]
        name = _name_of_pixels(name, pixels[:num_train])
    about_annotations, annotated = annotations.collect(scanner, request, splits)
    learnt_from = [annotated[kind][:num_used].data for kind in ("targets", "extra_columns") if kind in annotated]
    facts: Facts = {
        "name": name,
        "layout": reading.layout,
        "classes": data.classes,
        **about_annotations,
        "train_samples": num_train,
        "test_samples": sizes.get("test", 0),
        "fingerprint": _fingerprint(data, num_train, labels[:num_used], chain(known_by, learnt_from)),
        "containers": containers,
    }
    return facts, images, {"labels": labels} | annotated | reading.arrays


def _in_row_order(split: Split, classes: list[str]) -> Split:
    images = split.samples.images
    if not isinstance(images, Entries):
        return split
    return Split(split.samples, np.concatenate(list(images.in_order(split.rows, split.class_numbers(classes)))))


def _joined(scanner: Scanner, splits: Iterable[Split]) -> Entries:
    entries = Entries()
    for split in splits:
        entries.add_from(cast(Entries, split.samples.images), split.rows, scanner.tick)
    return entries


def _name_of_pixels(name: str, train: np.ndarray) -> str:
    if mnist.is_mnist(train[..., 0]):
        return "mnist"
    return f"{name} (not the original)" if name.lower() == "mnist" else name


def _fingerprint(data: Assembled, num_train: int, labels: np.ndarray, known_by: Iterable[bytes | memoryview]) -> str:
    """Of the classes, the labels and the names, in order. It holds no folder's path, so the data may move."""
    digest = hashlib.sha256(json.dumps([data.classes, num_train]).encode())
    digest.update(labels.data)
    for buffer in known_by:
        digest.update(buffer)
    return digest.hexdigest()[:16]
