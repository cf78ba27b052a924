"""Who may read a run's data, and so may see the sample images that the run logs."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from hvdtrain.config import Config
from hvdtrain.config.schema import DATA_PATHS
from hvdtrain.permissions import EVERYONE, NOBODY, Readers

# Every attempt checks this, so only a sample of a large data set is looked at.
MAX_PATHS = 2000
MAX_PATHS_IN_FOLDER = 40
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl")


def data_readers(config: Config) -> Readers:
    """Nobody, where the run's config does not lead to the images, as with a data set that is given in Python."""
    settings = {name: getattr(config, name) for name in DATA_PATHS}
    roots: list[Path] = [settings[name] for name in DATA_PATHS if settings.get(name)]
    if not settings.get("image_root"):
        tables = [settings.get(name) for name in ("data_dir", "train_dir")]
        roots += [table.parent for table in tables if table and _is_table(table)]
    paths = list(islice(_breadth_first(roots), MAX_PATHS))
    if not any(os.path.isfile(path) and not _is_table(path) for path in reversed(paths)):
        return NOBODY
    return EVERYONE.who_may_read(paths)


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES


def _breadth_first(roots: list[Path]) -> Iterator[Path]:
    yield from roots
    folders = deque(roots)
    while folders:
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            visible = (entry for entry in entries if not entry.name.startswith(".") and entry.name != "lost+found")
            for entry in islice(visible, MAX_PATHS_IN_FOLDER):
                yield Path(entry)
                if entry.is_dir():
                    folders.append(Path(entry))
