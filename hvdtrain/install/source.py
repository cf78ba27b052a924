"""Horovod's source release: fetched, checked and unpacked."""

import hashlib
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import patch_ng

from hvdtrain.errors import UserError, missing_path
from hvdtrain.files import atomic_write, cache_dir, write_json
from hvdtrain.runtime.ranks.horovod_build import RECORD_FILE, patch_digests, patch_files

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
ARCHIVE = f"horovod-{VERSION}.tar.gz"


def obtain(local_file: Path | None) -> Path:
    """The checked archive: the user's file, the cached one, or a download from the index that pip is set to."""
    if local_file is not None:
        if not local_file.is_file():
            raise missing_path("--source", local_file)
        if not _is_release(local_file):
            raise UserError(f"{local_file} is not PyPI's {ARCHIVE} (sha256 {SHA256}). Download it again.")
        return local_file
    cached = cache_dir() / "horovod" / ARCHIVE
    if not (cached.is_file() and _is_release(cached)):
        _download(cached)
    return cached


def unpack(archive: Path, folder: Path) -> Path:
    """The patched source tree, with the record of its patches."""
    with tarfile.open(archive) as tar:
        tar.extraction_filter = lambda member, _: member  # the checksum vouches for it
        tar.extractall(folder)
    tree = folder / f"horovod-{VERSION}"
    for patch in patch_files():
        changes = patch_ng.fromfile(str(patch))
        if not (changes and changes.apply(strip=1, root=str(tree))):
            raise UserError(f"{patch} does not apply to Horovod {VERSION}. Undo any edit to it, or reinstall hvdtrain.")
    write_json(tree / "horovod" / RECORD_FILE, patch_digests(), durable=False)
    return tree


def _is_release(path: Path) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == SHA256


def _download(target: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # With the hash in a requirements file, pip checks it before it runs the archive's setup.py.
        requirements = Path(folder, "requirements.txt")
        requirements.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
        options = ["--no-deps", "--no-build-isolation", "--no-binary=horovod", "--dest", folder, "-r", requirements]
        pip = subprocess.run([sys.executable, "-m", "pip", "download", *map(str, options)], capture_output=True)
        if pip.returncode:
            reason = "\n".join(pip.stderr.decode(errors="replace").strip().splitlines()[-3:])
            raise UserError(
                f"pip could not download {ARCHIVE}. "
                f"Fetch it from PyPI on another machine, and run: hvdtrain install-horovod --source {ARCHIVE}",
                details=reason,
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target) as file, Path(folder, ARCHIVE).open("rb") as downloaded:
            shutil.copyfileobj(downloaded, file)
