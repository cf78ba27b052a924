"""The installed Horovod: whether it loads, what it was built with, and whether it has this release's patches."""

import hashlib
import importlib.util
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from hvdtrain.errors import UserError
from hvdtrain.files import read_json

PATCH_FOLDER = Path(__file__).with_name("horovod_patches")
RECORD_FILE = "hvdtrain_patches.json"  # in the installed package
INSTALL = "Run: hvdtrain install-horovod"
SECURITY_PATCHES = ("12-private-command-lines", "13-rendezvous-token")


def patch_files() -> list[Path]:
    """In the order in which they apply."""
    return sorted(PATCH_FOLDER.glob("*.patch"))


def patch_digests() -> dict[str, str]:
    """Of the changes alone, so that a better explanation above them asks for no rebuild."""
    changes = {patch.stem: patch.read_bytes().partition(b"\n--- ")[2] for patch in patch_files()}
    return {name: hashlib.sha256(change).hexdigest() for name, change in changes.items()}


def outdated_patches() -> list[str]:
    """Those that the installed Horovod lacks, has in another version, or should no longer have."""
    recorded = read_json(_package_folder() / RECORD_FILE)
    return sorted({name for name, _ in recorded.items() ^ patch_digests().items()})


def require_security_patches() -> None:
    """For Gloo, and for horovodrun."""
    lacking = [name for name in outdated_patches() if name in SECURITY_PATCHES]
    if lacking:
        raise UserError(
            f"Horovod was built without the patches that keep other users out of a job ({', '.join(lacking)}). "
            f"{INSTALL}"
        )


def import_horovod() -> Any:
    import torch

    built_for = read_json(_package_folder() / "metadata.json").get("pytorch")
    if built_for != torch.__version__:
        raise UserError(f"Horovod was built for torch {built_for}, and this is torch {torch.__version__}. {INSTALL}")
    try:
        with redirect_stdout(None):  # it prints advice for its own installer
            import horovod.torch as hvd
        hvd.init  # noqa: B018 (absent when the compiled part is)
    except Exception as error:
        fix = f"Load the MPI module that it was built with, or rebuild it. {INSTALL}"
        raise UserError(f"Horovod does not load: {error}. {fix}") from None
    return hvd


def horovod_libraries() -> list[str]:
    """The communication libraries that Horovod was built with."""
    hvd = import_horovod()
    built = {"MPI": hvd.mpi_built(), "Gloo": hvd.gloo_built(), "NCCL": hvd.nccl_built()}
    return [name for name in built if built[name]]


def _package_folder() -> Path:
    spec = importlib.util.find_spec("horovod")
    if spec is None or spec.origin is None:
        raise UserError(f"Several ranks need Horovod, which {sys.executable} does not have. {INSTALL}")
    return Path(spec.origin).parent
