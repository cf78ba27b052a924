"""seen-images.npz lists the images that a run trained on and held out.

With it, a photo tells whether it was in the data. So it lies beside the weights and not in them, and is private.
"""

import os
import zipfile
from dataclasses import replace
from typing import Any

import numpy as np

from hvdtrain.errors import unwritable_run_dir
from hvdtrain.files import atomic_write
from hvdtrain.models.card import PRIVATE, Card
from hvdtrain.permissions import NOBODY
from hvdtrain.runtime.folder.run_folder import RunFolder

FILE = "seen-images.npz"


def write(run: RunFolder, card: Card) -> None:
    path = run.path / FILE
    if path.exists() and not os.access(path, os.R_OK):  # another user began the run
        return
    texts = {name: getattr(card, name) for name in PRIVATE} | {"run": _run_of(card)}
    arrays: dict[str, Any] = {name: np.frombuffer(text.encode(), np.uint8) for name, text in texts.items()}
    try:
        with atomic_write(path, readers=NOBODY) as file:
            np.savez(file, **arrays)
    except OSError as error:
        raise unwritable_run_dir(run.path, error) from None


def added_to(card: Card, run: RunFolder | None) -> Card:
    """The card of weights in that folder, with its lists if they are there."""
    if not run or card.trained_images:
        return card
    try:
        with np.load(run.path / FILE) as stored:
            texts = {name: stored[name].tobytes().decode() for name in (*PRIVATE, "run")}
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return card
    return replace(card, **texts) if texts.pop("run") == _run_of(card) else card


def _run_of(card: Card) -> str:
    """Weights may have been copied into another run's folder."""
    return f"{card.trained_on} {card.seed} {float(card.val_holdout)}"
