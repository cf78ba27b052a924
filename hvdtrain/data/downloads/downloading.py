"""Fetches a well-known data set's files from the first mirror that has them whole."""

import base64
import gzip
import hashlib
import http.client
import tarfile
import urllib.parse
import urllib.request
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO

from hvdtrain.credentials import hide_credentials
from hvdtrain.files import atomic_write, locked

TIMEOUT_SECONDS = 10
MAX_FILE_BYTES = 2**26
MAX_MEMBERS = 32
FAILURES = (OSError, EOFError, ValueError, zlib.error, tarfile.TarError, http.client.HTTPException)


@dataclass(frozen=True)
class Download:
    folder: Path
    checksums: Mapping[str, str]  # each file's MD5 once it is unpacked, since mirrors pack them differently
    tell: Callable[[str], None]
    on_progress: Callable[[], None]
    archive: str | None = None  # the .tar.gz that holds them all; or else each is a .gz

    def run(self, mirrors: Sequence[str], offline: bool) -> str:
        """Returns why it failed, or nothing."""
        if offline:
            return "the run is offline"
        self.folder.mkdir(parents=True, exist_ok=True)
        failures = []
        with ExitStack() as stack:
            with suppress(OSError):  # without flock two jobs may both download, and the renames keep that harmless
                stack.enter_context(locked(self.folder / ".lock", self.on_progress))
            for mirror in mirrors:
                try:
                    self._fetch_missing(mirror.rstrip("/"))
                    return ""
                except FAILURES as error:
                    failures.append(hide_credentials(f"{mirror}: {error}"))
        return f"the download failed ({'; '.join(failures)})"

    def _missing(self) -> list[str]:
        return [name for name in self.checksums if not (self.folder / name).exists()]

    def _fetch_missing(self, mirror: str) -> None:
        if self.archive and self._missing():
            with self._open(f"{mirror}/{self.archive}") as response:
                for name, member in _members(response):
                    if name in self._missing():
                        self._keep(name, member)
            if self._missing():
                raise ValueError(f"{self.archive} has no {self._missing()[0]}")
        for name in self._missing():
            with self._open(f"{mirror}/{name}.gz") as response, gzip.GzipFile(fileobj=response) as file:
                self._keep(name, file)

    def _open(self, url: str) -> http.client.HTTPResponse:
        self.tell(f"Downloading {hide_credentials(url)}")
        parts = urllib.parse.urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        request = urllib.request.Request(parts._replace(netloc=host).geturl())
        if login:  # urllib would take it for a part of the host's name, and quote it in its error
            encoded = base64.b64encode(urllib.parse.unquote_to_bytes(login if ":" in login else f"{login}:"))
            request.add_unredirected_header("Authorization", f"Basic {encoded.decode()}")
        return urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)

    def _keep(self, name: str, file: IO[bytes] | gzip.GzipFile) -> None:
        content = bytearray()
        while len(content) < MAX_FILE_BYTES and (block := file.read(2**18)):
            content += block
            self.on_progress()
        if md5(content) != self.checksums[name]:
            raise ValueError(f"{name} has the wrong checksum")
        with atomic_write(self.folder / name) as output:
            output.write(content)


def _members(stream: http.client.HTTPResponse) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(fileobj=stream, mode="r|gz") as archive:
        for member in islice(archive, MAX_MEMBERS):
            if member.size > MAX_FILE_BYTES:
                raise ValueError(f"{member.name} is larger than any file of the data set")
            if member.isfile() and (file := archive.extractfile(member)):
                yield PurePosixPath(member.name).name, file


def md5(content: bytes | bytearray) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()
