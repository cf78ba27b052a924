"""Writes a data set as WebDataset shards with an index. A shard is whole or absent, so packing resumes."""

import io
import os
import tarfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from hvdtrain.config.schema import DEFAULTS
from hvdtrain.data.augment.policies import resize
from hvdtrain.data.formats.archives import PACK_FORMAT, PACK_MANIFEST, shard_index_path
from hvdtrain.data.formats.scanning import LOOSE_FILE
from hvdtrain.data.index import Index
from hvdtrain.data.loading.decoding import Picture, UnreadableImage, encode_jpeg
from hvdtrain.data.loading.reader import Skipped
from hvdtrain.data.loading.skipping import check_unreadable
from hvdtrain.errors import UserError
from hvdtrain.files import PARTIAL_SUFFIX, atomic_write, read_json, write_json
from hvdtrain.permissions import EVERYONE, Readers


def pack(
    index: Index,
    target: Path,
    shorter_side: int | None,
    quality: int,
    shard_images: int,
    threads: int,
    on_progress: Callable[[int], object],
    max_skipped_share: float = DEFAULTS["max_skipped_share"],
) -> list[Skipped]:
    """Returns the unreadable images, which are left out. With too many of them, the pack stays unfinished."""
    shards = dict(_shards(index, shard_images))
    settings = {"source": index.facts["fingerprint"], "shorter_side": shorter_side, "quality": quality}
    manifest = {"format_version": PACK_FORMAT, **settings, "classes": index.classes, "shards": list(shards)}
    earlier = read_json(target / PACK_MANIFEST)
    occupied = target.exists() and any(not name.endswith(PARTIAL_SUFFIX) for name in os.listdir(target))
    if occupied and {key: earlier.get(key) for key in manifest} != manifest:
        raise UserError(f"{target} holds other files, or a pack of other data or settings. Choose an empty folder.")
    if index.question and not occupied:
        raise UserError(index.question)
    # This changes no shard, so it is no reason to refuse a pack that has begun.
    manifest["validates_on_test"] = index.facts.get("validates_on_test", False)
    target.mkdir(parents=True, exist_ok=True)
    write_json(target / PACK_MANIFEST, manifest | {"complete": False})
    (target / "index").mkdir(exist_ok=True)
    for leftover in target.rglob(f".*{PARTIAL_SUFFIX}"):
        leftover.unlink()

    def encode(row: int) -> tuple[str, bytes] | Skipped:
        try:
            return _encode(index.load(row)[0], shorter_side, quality)
        except UnreadableImage as error:
            return Skipped(row, index.name(row), str(error))

    skipped = []
    identities = index.identities(lambda _: on_progress(0))
    source_readers = EVERYONE.who_may_read([*index.facts["stamps"], *index.facts["containers"]])
    pool = ThreadPoolExecutor(threads)
    try:
        for name, rows in shards.items():
            shard = target / name
            listed = read_json(shard_index_path(shard))
            readers = source_readers.who_may_read(_loose_files(index, rows))
            is_whole = shard.exists() and listed.get("bytes") == shard.stat().st_size and _rows_of(listed) == set(rows)
            # An image that was left out may have been repaired since.
            if is_whole and all(isinstance(encode(row), Skipped) for row, *_ in listed["skipped"]):
                on_progress(len(rows))
            else:
                images = pool.map(encode, rows)
                listed = _write_shard(shard, readers, index, identities, rows, images, on_progress)
            for file in (shard, shard_index_path(shard)):
                readers.restrict(file)
            skipped += [Skipped(*image) for image in listed["skipped"]]
            _check_skipped(index, skipped, max_skipped_share)
    finally:
        pool.shutdown(cancel_futures=True)
    write_json(target / PACK_MANIFEST, manifest | {"complete": True})
    return skipped


def _check_skipped(index: Index, skipped: list[Skipped], max_fraction: float) -> None:
    for split, rows in (("training", index.train_rows), ("validation", index.val_rows)):
        lost = [image for image in skipped if image.row in rows]
        lost_labels = [int(index.labels[image.row]) for image in lost]
        labels = index.labels[rows.start : rows.stop]
        cause = check_unreadable(split, labels, lost_labels, index.classes, max_fraction)
        if cause:
            raise UserError(
                f"{cause} One unreadable image is {lost[-1].name} ({lost[-1].reason}), and "
                "`hvdtrain doctor --check-data` lists them all. The pack is unfinished. Repair those images, or "
                "raise --max-skipped-share, and run the command again."
            )


def _loose_files(index: Index, rows: list[int]) -> Iterator[str]:
    if index.reads_files:
        yield from (index.name(row) for row in rows if index.arrays["offsets"][row] == LOOSE_FILE)


def _shards(index: Index, shard_images: int) -> Iterator[tuple[str, list[int]]]:
    """Training shards are shuffled, for readers that stream them. Keys are row numbers, which keep our order."""
    shuffled = np.random.RandomState(0).permutation(len(index.train_rows)).tolist()
    for split, rows in (("train", shuffled), ("val", list(index.val_rows))):
        rows = index.in_reading_order(rows)
        for number, first in enumerate(range(0, len(rows), shard_images)):
            yield f"{split}-{number:06d}.tar", rows[first : first + shard_images]


def _rows_of(listed: dict[str, Any]) -> set[int]:
    """An interrupted command may have had another --shard-images."""
    packed = {int(name.partition(".")[0]) for name, *_ in listed["samples"]}
    skipped = {row for row, *_ in listed["skipped"]}
    return packed | skipped


def _write_shard(
    shard: Path,
    readers: Readers,
    index: Index,
    identities: np.ndarray,
    rows: list[int],
    images: Iterator[tuple[str, bytes] | Skipped],
    on_progress: Callable[[int], object],
) -> dict[str, list[Any]]:
    listed: dict[str, list[Any]] = {"samples": [], "identities": [], "skipped": []}
    with (
        atomic_write(shard, readers=readers) as file,
        tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as tar,
    ):
        for row, image in zip(rows, images, strict=True):
            on_progress(1)
            if isinstance(image, Skipped):
                listed["skipped"].append(image)
                continue
            suffix, content = image
            label = int(index.labels[row])
            listed["samples"].append((f"{row:010d}.{suffix}", label, tar.offset + tarfile.BLOCKSIZE, len(content)))
            listed["identities"].append(f"{identities[row]:016x}")
            for name, data in ((f"{row:010d}.{suffix}", content), (f"{row:010d}.cls", str(label).encode())):
                member = tarfile.TarInfo(name)
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    write_json(shard_index_path(shard), {"bytes": shard.stat().st_size, **listed})
    return listed


def _encode(content: bytes | np.ndarray, shorter_side: int | None, quality: int) -> tuple[str, bytes]:
    picture = Picture(content)
    pixels = picture.exact()
    shorter = min(picture.height, picture.width)
    if shorter_side and shorter > shorter_side:
        pixels = resize(pixels, *(round(length * shorter_side / shorter) for length in pixels.shape[:2]))
        return "jpg", encode_jpeg(pixels, quality)
    if isinstance(content, bytes) and content.startswith(b"\xff\xd8"):
        return "jpg", content
    lossless = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(lossless, "PNG")
    return "png", lossless.getvalue()
