"""Small data sets that a model can learn in a few steps."""

import gzip
import io
import os
import shlex
import shutil
import struct
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = ("n01", "n02", "n03")


def idx_bytes(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def digit_arrays(count, seed):
    random = np.random.RandomState(seed)
    labels, images = np.arange(count) % 10, random.randint(0, 60, (count, 28, 28))
    for image, label in zip(images, labels, strict=True):
        image[4 + 2 * label : 6 + 2 * label, 4:24] += 190
    return images.astype(np.uint8), labels


def write_idx(folder, train=640, val=101, name="{split}-{part}-idx{rank}-ubyte.gz"):
    for split, count in (("train", train), ("t10k", val)):
        for part, array in zip(("images", "labels"), digit_arrays(count, seed=count), strict=True):
            path = folder / name.format(split=split, part=part, rank=array.ndim)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(gzip.compress(idx_bytes(array)) if path.suffix == ".gz" else idx_bytes(array))
    return folder


def photo(label, seed, size=None):
    random = np.random.RandomState(seed)
    pixels = random.randint(0, 90, (6, 6, 3))
    pixels[..., label % 3] += 150
    return Image.fromarray(pixels.astype(np.uint8)).resize(size or tuple(random.randint(40, 64, 2)), Image.BICUBIC)


def encoded(image, kind="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def photo_files(split, per_class):
    """(class, file name, bytes), under ImageNet's kind of names."""
    for number in range(per_class * len(CLASSES)):
        label = number % len(CLASSES)
        name = f"{CLASSES[label]}_{number:03d}.JPEG" if split == "train" else f"ILSVRC2012_val_{number + 1:08d}.JPEG"
        yield CLASSES[label], name, encoded(photo(label, number + 1000 * (split == "val")))


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def write_folders(folder, train=16, val=5):
    splits = {"train": photo_files("train", train), "val": photo_files("val", val)}
    return write_files(
        folder, {f"{s}/{c}/{name}": content for s, files in splits.items() for c, name, content in files}
    )


def tar_bytes(files, mode="w", **options):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode, **options) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def path_with(*real, **printing):
    """A PATH that has only these programs: real ones, and stand-ins that print a text."""
    folder = Path("only-these").absolute()
    folder.mkdir()
    for name in real:
        (folder / name).symlink_to(shutil.which(name))
    for name, text in printing.items():
        (folder / name).write_text(f"#!/bin/sh\necho {shlex.quote(text)}\n")
        (folder / name).chmod(0o755)
    return str(folder)


def put_on_path(programs):
    """Scripts that stand in for programs, by name."""
    for program in write_files(Path("bin"), programs).iterdir():
        program.chmod(0o755)
    os.environ["PATH"] = f"bin:{os.environ['PATH']}"
