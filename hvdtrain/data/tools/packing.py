"""Writes a data set as WebDataset shards with an index. A shard is whole or absent, so packing resumes."""

import errno
import hashlib
import io
import json
import tarfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.config.schema import DEFAULTS
from hvdtrain.config.tasks import CLASSIFICATION
from hvdtrain.data.annotations import Annotator
from hvdtrain.data.augment.policies import resize
from hvdtrain.data.formats.archives import PACK_FORMAT, PACK_MANIFEST, shard_index_path
from hvdtrain.data.formats.pack_annotations import ANNOTATIONS
from hvdtrain.data.formats.scanning import LOOSE_FILE
from hvdtrain.data.index import Index
from hvdtrain.data.index_cache import NEW, Begun
from hvdtrain.data.loading.decoding import JPEG_START, Picture, UnreadableImage, encode_jpeg, to_pil
from hvdtrain.data.loading.reader import Skipped
from hvdtrain.data.loading.skipping import check_unreadable, classes_of
from hvdtrain.data.splits import identities
from hvdtrain.errors import UserError
from hvdtrain.files import PARTIAL_SUFFIX, atomic_write, locked, read_json, write_json
from hvdtrain.migrations.readings import reading_version_of
from hvdtrain.permissions import EVERYONE, Readers
from hvdtrain.runtime.text import shell_word

LOCK = ".lock"
MAX_JPEG_SIDE = 65_500


@dataclass(frozen=True)
class Packing:
    shorter_side: int | None
    quality: int
    shard_images: int
    threads: int
    max_skipped_share: float = DEFAULTS["max_skipped_share"]


def begun_in(target: Path) -> Begun:
    manifest = read_json(target / PACK_MANIFEST)
    return Begun(manifest["source"], reading_version_of(manifest)) if "source" in manifest else NEW


def pack(index: Index, target: Path, packing: Packing, on_progress: Callable[[int], object]) -> list[Skipped]:
    """Returns the unreadable images, which are left out. With too many of them, the pack stays unfinished."""
    index = Index(index.path, with_test=True)
    if (headings := index.facts["likely_groups"]) and begun_in(target) is NEW:
        raise UserError(
            f"The column {headings[0]!r} looks like a group, which a hold-out from the pack would split. To keep the "
            f"groups in the pack, pass --group-column {shell_word(headings[0])}; or else --group-column none."
        )
    shards = dict(_shards(index, packing.shard_images))
    settings = {"source": index.facts["fingerprint"], "shorter_side": packing.shorter_side, "quality": packing.quality}
    kinds = Annotator(index).kinds
    manifest: dict[str, Any] = {"format_version": PACK_FORMAT if kinds else 1, **settings, "classes": index.classes}
    manifest["shards"] = list(shards)
    if kinds:
        manifest[ANNOTATIONS] = kinds
    _refuse_other_files(target, manifest)
    (target / "index").mkdir(parents=True, exist_ok=True)
    with _alone_in(target, on_progress):
        _refuse_other_files(target, manifest)  # the command that we waited for may have made them
        # These change no shard, so they are no reason to refuse a pack that has begun.
        manifest["validates_on_test"] = index.facts["validates_on_test"]
        manifest["reading_version"] = begun_in(target).reading_version
        for leftover in target.rglob(f".*{PARTIAL_SUFFIX}"):
            leftover.unlink()
        return _write_shards(index, target, packing, shards, manifest, on_progress)


def _refuse_other_files(target: Path, manifest: dict[str, Any]) -> None:
    names = {path.name for path in target.glob("*")} | {path.name for path in target.glob("index/*")}
    earlier = read_json(target / PACK_MANIFEST)  # after the listing, since another command writes it before its shards
    is_occupied = any(not name.endswith(PARTIAL_SUFFIX) for name in names - {"index", LOCK})
    if is_occupied and _without_test({key: earlier.get(key) for key in manifest}) != _without_test(manifest):
        raise UserError(f"{target} holds other files, or a pack of other data or settings. Choose an empty folder.")


def _without_test(manifest: dict[str, Any]) -> dict[str, Any]:
    """A test split may be added to a pack."""
    return manifest | {"shards": [name for name in manifest["shards"] or () if not name.startswith("test")]}


@contextmanager
def _alone_in(target: Path, on_progress: Callable[[int], object]) -> Iterator[None]:
    with ExitStack() as lock:
        try:
            lock.enter_context(locked(target / LOCK, lambda: on_progress(0)))
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # some file systems have no locks
                raise
        yield


def _write_shards(
    index: Index,
    target: Path,
    packing: Packing,
    shards: dict[str, list[int]],
    manifest: dict[str, Any],
    on_progress: Callable[[int], object],
) -> list[Skipped]:
    def encode(row: int) -> tuple[str, bytes] | Skipped:
        try:
            return _encode(index.load(row)[0], packing.shorter_side, packing.quality)
        except UnreadableImage as error:
            return Skipped(row, index.name(row), str(error))

    skipped = []
    annotator = Annotator(index)
    source_readers = EVERYONE.who_may_read([*index.facts["stamps"], *index.facts["containers"]])
    is_complete = read_json(target / PACK_MANIFEST).get("complete")
    pool = ThreadPoolExecutor(packing.threads)
    try:
        for name, rows in shards.items():
            shard = target / name
            listed = read_json(shard_index_path(shard))
            readers = source_readers.who_may_read(_loose_files(index, rows))
            # An image that was left out may have been fixed since.
            if _holds(shard, listed, index, annotator, rows) and all(
                isinstance(encode(row), Skipped) for row, *_ in listed["skipped"]
            ):
                on_progress(len(rows))
            else:
                # The pack is marked as unfinished only now, since jobs may be reading one that is up to date.
                write_json(target / PACK_MANIFEST, manifest | {"complete": False})
                is_complete = False
                listed = _write_shard(shard, readers, index, annotator, rows, pool.map(encode, rows), on_progress)
            for file in (shard, shard_index_path(shard)):
                readers.restrict(file)
            skipped += [Skipped(*image) for image in listed["skipped"]]
            _check_skipped(index, skipped, packing.max_skipped_share)
    finally:
        pool.shutdown(cancel_futures=True)
    if not is_complete:
        write_json(target / PACK_MANIFEST, manifest | {"complete": True})
    return skipped


def _check_skipped(index: Index, skipped: list[Skipped], max_fraction: float) -> None:
    for split, rows in (("training", index.train_rows), ("validation", index.val_rows), ("test", index.test_rows)):
        lost = [image for image in skipped if image.row in rows]
        lost_labels = classes_of(index.labels[[image.row for image in lost]], index.targets.shape[1]).tolist()
        labels = index.labels[rows.start : rows.stop]
        cause = check_unreadable(split, labels, lost_labels, index.classes, max_fraction)
        if cause:
            raise UserError(
                f"{cause} One unreadable image is {lost[-1].name} ({lost[-1].reason}), and "
                "`hvdtrain doctor --check-data` lists them all. The pack is unfinished. Fix those images, or "
                "raise --max-skipped-share, and run the command again."
            )


def _loose_files(index: Index, rows: list[int]) -> Iterator[str]:
    if index.reads_files:
        yield from (index.name(row) for row in rows if index.arrays["offsets"][row] == LOOSE_FILE)


def _shards(index: Index, shard_images: int) -> Iterator[tuple[str, list[int]]]:
    """Training shards are shuffled, for readers that stream them. Keys are row numbers, which keep our order."""
    shuffled = np.random.RandomState(0).permutation(len(index.train_rows)).tolist()
    for split, rows in (("train", shuffled), ("val", list(index.val_rows)), ("test", list(index.test_rows))):
        rows = index.in_reading_order(rows)
        for number, first in enumerate(range(0, len(rows), shard_images)):
            yield f"{split}-{number:06d}.tar", rows[first : first + shard_images]


def _holds(shard: Path, listed: dict[str, Any], index: Index, annotator: Annotator, rows: list[int]) -> bool:
    """Whether it is whole, and was made of these rows as they are today."""
    if not shard.exists() or "sha256" not in listed:
        return False
    packed = [int(name.partition(".")[0]) for name, *_ in listed["samples"]]
    skipped = [row for row, *_ in listed["skipped"]]
    return (
        {*packed, *skipped} == set(rows)
        and listed["identities"] == [f"{identity:016x}" for identity in index.identities[packed].tolist()]
        and [label for _, label, *_ in listed["samples"]] == index.labels[packed].tolist()
        and listed.get(ANNOTATIONS, []) == [each for row in packed if (each := annotator.of_row(row))]
        and listed["sha256"] == _sha256(shard)
    )


def _sha256(shard: Path) -> str:
    with shard.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_shard(
    shard: Path,
    readers: Readers,
    index: Index,
    annotator: Annotator,
    rows: list[int],
    images: Iterator[tuple[str, bytes] | Skipped],
    on_progress: Callable[[int], object],
) -> dict[str, list[Any]]:
    listed: dict[str, list[Any]] = {"samples": [], "identities": [], "packed_identities": [], "skipped": []}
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
            listed["identities"].append(f"{index.identities[row]:016x}")
            listed["packed_identities"].append(f"{identities.of_content(content):016x}")
            members = {suffix: content}
            if index.task == CLASSIFICATION:
                members["cls"] = str(label).encode()
            if annotation := annotator.of_row(row):
                listed.setdefault(ANNOTATIONS, []).append(annotation)
                members["json"] = json.dumps(annotation).encode()  # for other readers of WebDataset
            for ending, data in members.items():
                member = tarfile.TarInfo(f"{row:010d}.{ending}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    write_json(shard_index_path(shard), {"bytes": shard.stat().st_size, "sha256": _sha256(shard), **listed})
    return listed


def _encode(content: bytes | np.ndarray, shorter_side: int | None, quality: int) -> tuple[str, bytes]:
    picture = Picture(content)
    pixels = picture.exact()
    shorter = min(picture.height, picture.width)
    if shorter_side and shorter > shorter_side:
        pixels = resize(pixels, *(round(length * shorter_side / shorter) for length in pixels.shape[:2]))
        if max(pixels.shape[:2]) <= MAX_JPEG_SIDE:
            return "jpg", encode_jpeg(pixels, quality)
    elif isinstance(content, bytes) and content.startswith(JPEG_START):
        return "jpg", content
    lossless = io.BytesIO()
    to_pil(pixels).save(lossless, "PNG")
    return "png", lossless.getvalue()
