"""Counts under a reason each file that the reading did not use, and asks where that leaves out a part of the data."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from hvdtrain.data.formats.entries import Entries
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.formats.scanning import Scanner, is_image

OTHER_IMAGES = (".heic", ".heif", ".jp2", ".jxl", ".dcm", ".dng", ".cr2", ".nef", ".arw", ".exr", ".psd", ".svg")
OTHER_IMAGES_REASON = "images, which are not read; convert them, as `magick mogrify -format png` does"
TOLERATED_FRACTION = 0.02  # of the images


def ask_about_gap(scanner: Scanner, request: Request, problem_and_fix: str) -> None:
    if request.allow_partial_data:
        scanner.notices.append(f"WARNING: {problem_and_fix}.")
    else:
        scanner.ask(f"{problem_and_fix}; or go on without that part, with --allow-partial-data.")


def why_unused(name: str) -> tuple[str, bool]:
    """The reason for a file or an archive's member, and whether it deserves a warning."""
    suffix = os.path.splitext(name)[1].lower()
    if suffix in OTHER_IMAGES:
        return f"{suffix} {OTHER_IMAGES_REASON}", True
    if is_image(name):
        return "images outside the training and validation splits", False
    return "not images, and not needed for labels", False


def count_files(scanner: Scanner, request: Request, used: Iterable[tuple[Entries, np.ndarray]]) -> None:
    """Below the folders that the user named, and in any other that an image is taken from.

    `used` has the entries of each split, with the rows that it takes.
    """
    rows: dict[str, list[tuple[Entries, np.ndarray]]] = {}
    for entries, taken in used:
        is_taken = np.zeros(len(entries), bool)
        is_taken[taken] = True
        for container, own in entries.rows_by_container().items():
            if is_taken[own].any():
                rows.setdefault(os.path.realpath(container), []).append((entries, own[is_taken[own]]))
    holding_classes = {os.path.dirname(container) for container in rows}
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
        taken = {name for entries, own in rows.get(real, ()) for name in entries.names_at(own)}
        for name in files:
            if name not in taken and os.path.join(real, name) not in scanner.used:
                path = folder / name
                reason, warn = scanner.passed_over.get(path, why or why_unused(name))
                if not is_image(name) and not os.path.exists(path):  # it may have led to a class
                    reason = "broken links"
                    warn = True
                    if real in holding_classes and not path.suffix:
                        ask_about_gap(scanner, request, f"{path} is a link that leads nowhere. Mount its disk")
                scanner.leave_out("files", reason, str(path), warn=warn)
        return folders

    pending: list[tuple[Path, tuple[str, bool] | None]] = [
        (root, None) for root in request.places[::-1] if root.is_dir()
    ]
    while pending:  # a closure that called itself would keep the entries alive until the next garbage collection
        folder, why = pending.pop()
        why = scanner.passed_over.get(folder, why)
        pending += [(inner, why) for inner in reversed(count(folder, why))]
    for container in filter(os.path.isdir, rows):
        count(Path(container), None)
    scanner.found["files"] += sum(os.path.dirname(path) not in counted for path in scanner.used)


def ask_about_other_images(scanner: Scanner, request: Request, images: int) -> None:
    kinds = [kind for kind in scanner.left_out.values() if kind.reason.endswith(OTHER_IMAGES_REASON)]
    count = sum(kind.count for kind in kinds)
    if count > max(1, TOLERATED_FRACTION * (images + count)):
        ask_about_gap(
            scanner,
            request,
            f"{count:,} files beside the {images:,} images are in a format that is not read, such as "
            f"{kinds[0].examples[0]}. Convert them, as `magick mogrify -format png` does",
        )
