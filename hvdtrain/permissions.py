"""Keeps our copies of a data set's images from users who may not read the data set itself."""

import os
import stat
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.errors import UserError

READ = 0o044  # for the group and for others
ENTER = 0o011
ACL = "system.posix_acl_access"


@dataclass(frozen=True)
class Readers:
    """Who besides its owner may read a copy: everyone, one group, or nobody. The umask applies as well."""

    everyone: bool = False
    group: int | None = None

    @property
    def mode(self) -> int:
        if self.everyone:
            return 0o666
        return 0o600 if self.group is None else 0o660

    def who_may_read(self, paths: Iterable[str | Path]) -> "Readers":
        """Those of these readers who can also reach and read each of the paths that exists."""
        readers = self
        entered: set[Path] = set()
        for path in paths:
            if readers == NOBODY:
                break
            with suppress(OSError):  # what we cannot reach, we do not copy
                real = Path(os.path.realpath(path))
                readers = readers._allowed(real, READ)
                for folder in set(real.parents) - entered:
                    readers = readers._allowed(folder, ENTER)
                    entered.add(folder)
        return readers

    def open(self, path: str | Path, flags: int) -> int:
        """An `opener` for `open`, so that a new file is closed to others before it holds anything."""
        descriptor = os.open(path, flags, self.mode)
        self.restrict(path)
        return descriptor

    def restrict(self, path: str | Path) -> None:
        """Takes a file from all other users. It never makes one more readable than its mode says."""
        if self.everyone:
            return
        status = os.stat(path)
        mode = self.mode
        if self.group is not None and self.group != status.st_gid:
            try:
                os.chown(path, -1, self.group)
            except OSError:  # we are not in that group
                mode = NOBODY.mode
        if stat.S_IMODE(status.st_mode) & ~mode:
            with suppress(PermissionError):  # the file is another user's, or its file system has no modes
                os.chmod(path, status.st_mode & mode)

    def _allowed(self, path: Path, bits: int) -> "Readers":
        status = path.stat()
        granted = status.st_mode & bits
        if granted == bits:
            return self
        # With an ACL, the group's bits are only an upper limit for the users that it names.
        group_may_read = granted & stat.S_IRWXG and not _has_acl(path)
        if group_may_read and (self.everyone or self.group == status.st_gid):
            return Readers(group=status.st_gid)
        return NOBODY


EVERYONE = Readers(everyone=True)
NOBODY = Readers()


def private_folder(usual: Path) -> Path:
    """Makes or closes a folder for this user alone. Where another user has `usual`, it gets the user's id too."""
    for folder in (usual, usual.with_name(f"{usual.name}-{os.getuid()}")):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if close_if_own(folder):
            return folder
    raise UserError(f"{folder} belongs to another user, so it cannot hold your data. Choose a folder of your own.")


def close_if_own(folder: Path) -> bool:
    """Closes a folder to other users if it is this user's, and says whether it is."""
    status = folder.stat()
    owners = {status.st_uid, folder.lstat().st_uid}
    if owners != {os.getuid()} and owners != {owner_of_new_files(folder)}:
        return False
    if status.st_mode & 0o077:
        folder.chmod(stat.S_IMODE(status.st_mode) & ~0o077)
    return True


def owner_of_new_files(folder: Path) -> int | None:
    """A file system may give our files another id than ours, as NFS does for root."""
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
        return os.fstat(file.fileno()).st_uid
    return None


def _has_acl(path: Path) -> bool:
    with suppress(OSError):
        return ACL in os.listxattr(path)
    return False
