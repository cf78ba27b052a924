"""CIFAR-10 for a user who named no folder: from disk, else a mirror."""

from collections.abc import Callable
from pathlib import Path

from hvdtrain.data.downloads.downloading import Download
from hvdtrain.errors import UserError
from hvdtrain.files import cache_dir

MIRRORS = ("https://www.cs.toronto.edu/~kriz/",)
ARCHIVE = "cifar-10-python.tar.gz"
UNPACKED = "data/cifar-10-batches-py"  # where torchvision's examples leave it
MD5 = {
    "data_batch_1": "c99cafc152244af753f735de768cd75f",
    "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
    "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
    "data_batch_4": "634d18415352ddfa80567beed471001a",
    "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
    "test_batch": "40351d587109b95175f43aff81a1287e",
    "batches.meta": "5ff9c542aee3614f3951f8cda6e48888",
}


def locate(offline: bool, mirror: str | None, tell: Callable[[str], None], on_progress: Callable[[], None]) -> Path:
    folder = cache_dir() / "cifar10"
    for candidate in (folder, Path(UNPACKED).absolute()):
        if all((candidate / name).is_file() for name in MD5):
            return candidate
    download = Download(folder, checksums=MD5, tell=tell, on_progress=on_progress, archive=ARCHIVE)
    why = download.run([mirror] if mirror else MIRRORS, offline)
    if why:
        raise UserError(
            f"CIFAR-10 is not on disk, and {why}. Unpack {ARCHIVE} in ./data, or name any copy with --data-dir."
        )
    return folder
