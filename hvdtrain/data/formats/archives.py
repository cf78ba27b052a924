"""Finds where each image lies inside a tar: ImageNet's tar of tars, WebDataset shards, or tarred class folders."""

import io
import json
import os
import posixpath
import tarfile
from collections.abc import Iterator
from pathlib import Path

from hvdtrain.data.formats.accounting import why_unused
from hvdtrain.data.formats.scanning import HIDDEN, LEFTOVER, Entry, Scanner, is_image
from hvdtrain.errors import UserError
from hvdtrain.files import read_json

MAX_HEADER_BYTES = 2**20
MAX_MEMBERS = 20_000_000
COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip", ".7z", ".rar")
PACK_MANIFEST = "hvdtrain-pack.json"
PACK_FORMAT = 2  # a pack without annotations is still written in format 1


class _Guarded(io.BufferedReader):
    """tarfile reads a long name or an extended header whole, however large it claims to be."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= MAX_HEADER_BYTES:
            raise tarfile.ReadError(f"it has a header or a label of more than {MAX_HEADER_BYTES:,} bytes")
        return super().read(size)


def shard_index_path(shard: Path) -> Path:
    return shard.parent / "index" / f"{shard.stem}.json"


def read(scanner: Scanner, path: Path, classes: list[str]) -> list[Entry]:
    """Names keep their folders. Labels come from a .cls or .json member, or from an inner tar's name."""
    scanner.use(path)
    scanner.tick()
    listed = read_json(shard_index_path(path)) if classes else {}
    container = str(path)
    try:
        if listed.get("bytes") == path.stat().st_size:
            entries = [Entry(str(label), name, container, at, size) for name, label, at, size in listed["samples"]]
            scanner.found["members"] += 2 * len(entries)
        else:
            _check_format(path)
            with _Guarded(io.FileIO(path), buffer_size=2 * tarfile.BLOCKSIZE) as file:
                entries = _scan(scanner, file, container, 0, path.stat().st_size, label="")
        return [entry._replace(label=classes[int(entry.label)]) for entry in entries] if classes else entries
    except (OSError, tarfile.TarError, ValueError, IndexError, RecursionError) as error:
        fix = "Copy it again; or, if it is compressed, unpack it to a plain .tar."
        raise UserError(f"{path} is not a whole, uncompressed tar: {error}. {fix}") from None


def packed(scanner: Scanner, folder: Path) -> tuple[list[str], list[str]]:
    """The names behind the numbers in the .cls members, and the shards, where `hvdtrain pack` wrote the folder."""
    path = folder / PACK_MANIFEST
    scanner.remember(path)
    try:
        manifest = json.loads(path.read_bytes())
        manifest = {key: manifest[key] for key in ("format_version", "complete", "shards", "classes")}
    except (OSError, ValueError, KeyError, TypeError) as error:
        if isinstance(error, FileNotFoundError) and not os.path.lexists(path):
            return [], []
        raise UserError(f"Cannot read {path}, which names the classes: {error}. Try again, or pack again.") from None
    for file in (path, *(shard_index_path(folder / shard) for shard in manifest["shards"])):
        if file.exists():
            scanner.use(file)
    if manifest["format_version"] > PACK_FORMAT:
        raise UserError(f"{folder} was packed by a newer hvdtrain. Upgrade, or pack it again.")
    if not manifest["complete"]:
        raise UserError(f"Packing {folder} was interrupted. Run the same `hvdtrain pack` command again to finish it.")
    if missing := [shard for shard in manifest["shards"] if not (folder / shard).exists()]:
        raise UserError(f"{folder} lacks {len(missing)} of its shards, such as {missing[0]}. Copy or pack it again.")
    return list(manifest["classes"]), list(manifest["shards"])


def is_packed_from_test_split(val_shard: Path) -> bool:
    manifest = read_json(val_shard.parent / PACK_MANIFEST)
    return bool(manifest.get("validates_on_test")) and val_shard.name in manifest["shards"]


def compressed_error(path: Path) -> UserError:
    return UserError(f"{path} is compressed, so it cannot be read in place. Unpack it first.")


def _check_format(path: Path) -> None:
    if path.name.endswith(COMPRESSED_SUFFIXES):
        raise compressed_error(path)
    with path.open("rb") as file:
        if path.suffix != ".tar" and file.read(262)[257:] != b"ustar":
            raise UserError(f"{path} is of an unknown format. docs/reference/data.md lists those that are read.")


def packed_content(shard: str) -> dict[int, tuple[int, int]]:
    """By where a pack's image lies in its shard: the identity of its original, and its own, or 0 if none was noted."""
    listed = read_json(shard_index_path(Path(shard)))
    if "identities" not in listed or listed["bytes"] != os.path.getsize(shard):
        return {}
    offsets = [sample[2] for sample in listed["samples"]]
    own = listed.get("packed_identities") or ["0"] * len(offsets)
    return {at: (int(a, 16), int(b, 16)) for at, a, b in zip(offsets, listed["identities"], own, strict=True)}


def _scan(scanner: Scanner, file: _Guarded, container: str, start: int, end: int, label: str) -> list[Entry]:
    entries = []
    inner_tars = []
    labels: dict[str, str] = {}  # by the member that gives it
    extents: dict[str, tuple[int, int]] = {}
    for member in _members(scanner, file, start, end):
        if member.isdir():
            continue
        scanner.found["members"] += 1
        name = posixpath.normpath(member.name)
        # Tar stores a second name of one file as a link to the first.
        extent: tuple[int, int] | None = (member.offset_data, member.size)
        if member.islnk():
            extent = extents.get(posixpath.normpath(member.linkname))
        if not (member.isreg() or member.islnk()) or extent is None:
            if is_image(name):
                raise UserError(f"{container} holds {name} as a link only. Make the archive with `tar --dereference`.")
            scanner.leave_out("members", "links or devices", f"{name} in {container}")
            continue
        extents[name] = extent
        if any(LEFTOVER.fullmatch(part) for part in name.split("/")):
            scanner.leave_out("members", HIDDEN, f"{name} in {container}")
        elif is_image(name):
            entries.append(Entry(label, name, container, *extent))
        elif name.endswith(".tar") and not label:
            inner_tars.append((extent[0], extent[0] + extent[1], Path(name).stem))
        elif found := _label(file, name, *extent):
            if labels.setdefault(name, found) != found:
                raise UserError(f"{container} holds {name} twice, with different labels. Name each sample once.")
        else:
            reason, warn = why_unused(name)
            scanner.leave_out("members", reason, f"{name} in {container}", warn=warn)
    entries = _samples(scanner, container, entries, labels) if labels else entries
    for inner in inner_tars:
        entries += _scan(scanner, file, container, *inner)
    return entries


def _samples(scanner: Scanner, container: str, entries: list[Entry], labels: dict[str, str]) -> list[Entry]:
    """An image has the label of its own name; or else of its key, if that label has no image of its own."""
    by_stem = {_stem(name): name for name in sorted(labels, key=lambda name: name.endswith(".cls"))}
    taken = {_stem(entry.name) for entry in entries} & by_stem.keys()
    by_key: dict[str, list[str]] = {}
    for stem in by_stem.keys() - taken:
        by_key.setdefault(_key(stem), []).append(stem)
    samples: list[Entry] = []
    images: dict[str, str] = {}
    for entry in entries:
        stems = [stem] if (stem := _stem(entry.name)) in taken else by_key.get(_key(stem), [])
        if not stems and _key(stem) in taken:
            scanner.leave_out("members", "further images of a sample, such as masks", f"{entry.name} in {container}")
            continue
        if len(stems) > 1 or (stems and images.setdefault(stems[0], entry.name) != entry.name):
            rivals = sorted(by_stem[each] for each in stems) if len(stems) > 1 else [images[stems[0]], entry.name]
            raise UserError(
                f"{container} holds {rivals[0]} and {rivals[1]} for one sample. "
                "Name each image and its label alike, as 7.jpg and 7.cls."
            )
        samples.append(entry._replace(label=labels[by_stem[stems[0]]]) if stems else entry)
    for name in sorted(labels):
        if _stem(name) not in images or labels[name] != labels[by_stem[_stem(name)]]:
            scanner.leave_out("members", "labels that no image takes", f"{name} in {container}")
    return samples


def _members(scanner: Scanner, file: _Guarded, start: int, end: int) -> Iterator[tarfile.TarInfo]:
    file.seek(start)
    with tarfile.TarFile(fileobj=file) as tar:
        for count, member in enumerate(iter(tar.next, None)):
            tar.members.clear()  # type: ignore[attr-defined]
            scanner.tick()
            if member.offset_data + member.size > end or member.size < 0 or member.issparse():
                raise tarfile.ReadError(f"{member.name} is cut short")
            if count >= MAX_MEMBERS:
                raise tarfile.ReadError(f"it has more than {MAX_MEMBERS:,} members")
            yield member
        # tarfile takes a damaged or missing header for the end of the archive.
        if tar.offset >= end or os.pread(file.fileno(), tarfile.BLOCKSIZE, tar.offset) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"it is cut short or damaged at byte {tar.offset:,}")


def _key(name: str) -> str:
    """What WebDataset groups a sample's files by: the path up to the first dot of its last part."""
    folder, slash, base = name.rpartition("/")
    return folder + slash + base.partition(".")[0]


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _label(file: _Guarded, name: str, offset: int, size: int) -> str:
    if not (name.endswith(".cls") or (name.endswith(".json") and size < 2**16)):
        return ""
    file.seek(offset)
    content = file.read(size)
    if name.endswith(".cls"):
        label = content.decode().strip()
    else:
        try:
            fields = json.loads(content)
            label = fields.get("label", fields.get("cls"))
        except (ValueError, AttributeError):
            return ""
    if isinstance(label, list) and len(label) > 1:
        raise UserError(f"{name} in {file.name} gives several labels for one image. Each must have one class.")
    return "" if label is None else str(label)
