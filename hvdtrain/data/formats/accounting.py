"""Walks the data once more after it was read, and counts under a reason each file that the reading did not use."""

import os
from pathlib import Path

import numpy as np

from hvdtrain.data.formats.entries import Entries
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.formats.scanning import Scanner, is_image

OTHER_IMAGES = (".heic", ".heif", ".jp2", ".jxl", ".dcm", ".dng", ".cr2", ".nef", ".arw", ".exr", ".psd", ".svg")


def why_unused(name: str) -> tuple[str, bool]:
    """The reason for a file or an archive's member, and whether it deserves a warning."""
    suffix = os.path.splitext(name)[1].lower()
    if suffix in OTHER_IMAGES:
        return f"{suffix} images, which are not read; convert them, as `magick mogrify -format png` does", True
    return "images that neither split holds" if is_image(name) else "not images, and not needed for labels", False


def count_files(scanner: Scanner, request: Request, entries: Entries) -> None:
    """Below the folders that the user named, and in any other that an image is taken from."""
    rows: dict[str, list[np.ndarray]] = {}
    for container, container_rows in entries.rows_by_container().items():
        rows.setdefault(os.path.realpath(container), []).append(container_rows)
    counted: set[str] = set()

    def count(folder: Path, why: tuple[str, bool] | None) -> list[Path]:
        if (real := os.path.realpath(folder)) in counted:
            return []
        counted.add(real)
        if not os.access(folder, os.R_OK | os.X_OK):
            scanner.found["files"] += 1
            scanner.leave_out("files", "folders that you may not list", str(folder), warn=True)
            return []
        folders, files, ignored = scanner.look(folder)
        scanner.found["files"] += len(files) + len(ignored)
        for name, reason in sorted(ignored.items()):
            scanner.leave_out("files", reason, str(folder / name))
        used = {name for container_rows in rows.get(real, ()) for name in entries.names_at(container_rows)}
        for name in files:
            if name not in used and os.path.join(real, name) not in scanner.used:
                path = folder / name
                reason, warn = scanner.passed_over.get(path, why or why_unused(name))
                if not is_image(name) and not os.path.exists(path):  # it may have led to a class
                    reason = "broken links"
                    warn = True
                scanner.leave_out("files", reason, str(path), warn=warn)
        return folders

    def count_below(folder: Path, why: tuple[str, bool] | None) -> None:
        why = scanner.passed_over.get(folder, why)
        for inner in count(folder, why):
            count_below(inner, why)

    for root in (request.data_dir, request.train_dir, request.val_dir, request.image_root):
        if root and root.is_dir():
            count_below(root, None)
    for container in filter(os.path.isdir, rows):
        count(Path(container), None)
    scanner.found["files"] += sum(os.path.dirname(path) not in counted for path in scanner.used)
