"""What earlier releases left on a node's own disk."""

import shutil
from contextlib import suppress
from pathlib import Path

from hvdtrain.permissions import close_if_own

ANY_STAGED_FOLDER = f"hvdtrain-{'[0-9a-f]' * 16}-*"


def remove_staged_copies(stage_dir: Path) -> None:
    """They made one for each index, which may be stale, and readable by all."""
    for folder in stage_dir.glob(ANY_STAGED_FOLDER):
        with suppress(OSError):
            if close_if_own(folder):
                shutil.rmtree(folder)
