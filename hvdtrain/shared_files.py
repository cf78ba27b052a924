"""Looks at files that another node writes. Whoever waits for such a file asks through here."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from hvdtrain import files


def exists(path: Path) -> bool:
    """Sees a file as soon as another node has written it.

    An NFS client remembers for up to a minute that a name was absent, unless its folder is listed. That holds for
    the folder's own name too, so listing begins at the nearest ancestor that the client knows.
    """
    if os.path.exists(path):
        return True
    folder = path.absolute().parent
    if not exists(folder):
        return False
    with suppress(OSError):
        os.listdir(folder)
    return os.path.exists(path)


def read_json(path: Path) -> dict[str, Any]:
    """Empty where the file is absent or unfinished."""
    return files.read_json(path) if exists(path) else {}


def glob(folder: Path, pattern: str) -> list[Path]:
    with suppress(OSError):
        return sorted(folder.glob(pattern)) if exists(folder) else []
    return []
