"""The secret of one launch. Rank 0 makes it, and the other ranks read it from a file that only their user can read.

So being a rank of the job means being that user, under any launcher, and no launcher has to carry the secret.
"""

import hashlib
import hmac
import json
import os
import secrets
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from hvdtrain import shared_files
from hvdtrain.errors import UserError
from hvdtrain.files import cache_dir
from hvdtrain.permissions import owner_of_new_files

SIGNATURE_BYTES = hashlib.sha256().digest_size
SHARING_ADVICE = "Choose a --run-dir that every node shares, on a file system that keeps file permissions."


@dataclass(frozen=True)
class Secret:
    key: str = field(default_factory=secrets.token_hex, repr=False)

    def sign(self, purpose: str, message: bytes | memoryview = b"") -> bytes:
        """A signature is valid for one purpose, and tells nothing about the key."""
        signature = hmac.new(self.key.encode(), f"{purpose}\0".encode(), hashlib.sha256)
        signature.update(message)
        return signature.digest()


class SecretFile:
    """It lies in the launch's shared folder, or in the user's cache where that folder cannot hold a private file."""

    def __init__(self, shared_folder: Path) -> None:
        self.path = shared_folder / "secret.json"
        digest = hashlib.sha256(os.fsencode(shared_folder.absolute())).hexdigest()
        self._paths = (self.path, cache_dir() / f"secret-{digest[:16]}.json")
        self._is_written = False

    def write(self, secret: Secret, rendezvous: tuple[str, int] | None = None) -> None:
        problems = []
        for path in self._paths:
            try:
                _write_private(path, {"key": secret.key, "rendezvous": rendezvous})
            except OSError as error:
                problems.append(f"{path} ({error.strerror or error})")
            else:
                self.path = path
                self._is_written = True
                return
        raise UserError(f"Cannot write the secret of this launch to {' or '.join(problems)}. {SHARING_ADVICE}")

    def read(self) -> tuple[Secret, tuple[str, int]] | None:
        """The secret, and the address of our rendezvous, if any. A file that another user could know is ignored."""
        for path in filter(shared_files.exists, self._paths):
            with suppress(OSError, ValueError), path.open() as file:
                if _is_private(file, path.parent):
                    content = json.load(file)
                    return Secret(content["key"]), tuple(content["rendezvous"] or ())
        return None

    def close(self) -> None:
        if self._is_written:
            self.path.unlink(missing_ok=True)


def _write_private(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "w") as file:
            if not _is_private(file, path.parent):
                raise PermissionError("other users could read it")
            json.dump(content, file)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _is_private(file: IO[str], folder: Path) -> bool:
    status = os.fstat(file.fileno())
    if status.st_mode & 0o077:
        return False
    return status.st_uid == os.geteuid() or status.st_uid == owner_of_new_files(folder)
