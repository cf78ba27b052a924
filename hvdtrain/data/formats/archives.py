"""Finds where each image lies inside a tar: ImageNet's tar of tars, WebDataset shards, or tarred class folders."""

import io
import json
import os
import posixpath
import tarfile
from collections.abc import Iterator
from pathlib import Path

from hvdtrain.data.formats.scanning import LEFTOVER, Entry, Scanner, is_image
from hvdtrain.errors import UserError
from hvdtrain.files import read_json

MAX_HEADER_BYTES = 2**20
MAX_MEMBERS = 20_000_000
COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip")
PACK_MANIFEST = "hvdtrain-pack.json"
PACK_FORMAT = 1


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
    scanner.remember(path)
    scanner.tick()
    listed = read_json(shard_index_path(path)) if classes else {}
    container = str(path)
    try:
        if listed.get("bytes") == path.stat().st_size:
            entries = [Entry(str(label), name, container, at, size) for name, label, at, size in listed["samples"]]
        else:
            with _Guarded(io.FileIO(path), buffer_size=2 * tarfile.BLOCKSIZE) as file:
                entries = _scan(scanner, file, container, 0, path.stat().st_size, label="")
        return [entry._replace(label=classes[int(entry.label)]) for entry in entries] if classes else entries
    except (OSError, tarfile.TarError, ValueError, IndexError, RecursionError) as error:
        fix = "Copy it again; or, if it is compressed, unpack it to a plain .tar."
        raise UserError(f"{path} is not a whole, uncompressed tar: {error}. {fix}") from None


def packed_classes(scanner: Scanner, folder: Path) -> list[str]:
    """The names behind the numbers in the .cls members, where `hvdtrain pack` wrote the folder."""
    scanner.remember(folder / PACK_MANIFEST)
    if not (manifest := read_json(folder / PACK_MANIFEST)):
        return []
    if manifest["format_version"] > PACK_FORMAT:
        raise UserError(f"{folder} was packed by a newer hvdtrain. Upgrade, or pack it again.")
    if not manifest["complete"]:
        raise UserError(f"Packing {folder} was interrupted. Run the same `hvdtrain pack` command again to finish it.")
    if missing := [shard for shard in manifest["shards"] if not (folder / shard).exists()]:
        raise UserError(f"{folder} lacks {len(missing)} of its shards, such as {missing[0]}. Copy or pack it again.")
    return list(manifest["classes"])


def packed_identities(shard: str) -> dict[int, int]:
    """Those of the images that `hvdtrain pack` made a shard's from, by where these lie in it."""
    listed = read_json(shard_index_path(Path(shard)))
    if "identities" not in listed or listed["bytes"] != os.path.getsize(shard):
        return {}
    return {sample[2]: int(text, 16) for sample, text in zip(listed["samples"], listed["identities"], strict=True)}


def _scan(scanner: Scanner, file: _Guarded, container: str, start: int, end: int, label: str) -> list[Entry]:
    entries, labels, inner_tars = [], {}, []
    places: dict[str, tuple[int, int]] = {}
    for member in _members(scanner, file, start, end):
        name = posixpath.normpath(member.name)
        # Tar stores a second name of one file as a link to the first.
        place = places.get(posixpath.normpath(member.linkname)) if member.islnk() else (member.offset_data, member.size)
        if not (member.isreg() or member.islnk()) or place is None:
            if is_image(name) and not member.isdir():
                raise UserError(f"{container} holds {name} as a link only. Make the archive with `tar --dereference`.")
            continue
        places[name] = place
        if any(LEFTOVER.fullmatch(part) for part in name.split("/")):
            continue
        if is_image(name):
            entries.append(Entry(label, name, container, *place))
        elif name.endswith(".tar") and not label:
            inner_tars.append((place[0], place[0] + place[1], Path(name).stem))
        elif name.endswith(".cls") or (name.endswith(".json") and _key(name) not in labels and place[1] < 2**16):
            file.seek(place[0])
            if found := _label(name, file.read(place[1])):
                labels[_key(name)] = found
    entries = [entry._replace(label=labels.get(_key(entry.name), label)) for entry in entries] if labels else entries
    for inner in inner_tars:
        entries += _scan(scanner, file, container, *inner)
    return entries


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
    folder, _, base = name.rpartition("/")
    return f"{folder}/{base.partition('.')[0]}"


def _label(name: str, content: bytes) -> str:
    if name.endswith(".cls"):
        return content.decode().strip()
    try:
        fields = json.loads(content)
        return str(fields.get("label", fields.get("cls", "")))
    except (ValueError, AttributeError):
        return ""
