"""Keeps an evaluation in its run, where `hvdtrain compare` finds it."""

from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.config import Config
from hvdtrain.config.scope import OF_RANKS
from hvdtrain.data.index import Index
from hvdtrain.data.sources import Dataset
from hvdtrain.data.splits.identities import of_rows
from hvdtrain.evaluation.scored import Scored
from hvdtrain.files import read_json
from hvdtrain.models.card import Card
from hvdtrain.runs import evaluations
from hvdtrain.runtime.folder.run_folder import RunFolder

# Flags with which the result is still that of the run as it was trained. The data may have moved.
HARMLESS = {*OF_RANKS, "threads", "offline", "stage_dir", "model", "model_options", "metric", "metric_options"}
HARMLESS |= {"data_dir", "train_dir", "image_root", "group_column", "max_skipped_share"}


def is_runs_own(run: RunFolder, name: str, config: Config, card: Card, dataset: Dataset) -> bool:
    """Whether the run's last or best weights are scored on its data or a named test split, with its preprocessing."""
    flags = set(config.origin.overrides) - HARMLESS
    part = Path(name).name.partition("#")[2]
    if part not in ("", "best") or config.synthetic or any(layer.file for layer in config.origin.layers):
        return False
    if dataset.val_split == evaluations.TEST and "val_dir" in flags:
        return flags == {"val_dir"}
    return not flags and card.trained_on == dataset.fingerprint and _has_runs_images(run, dataset)


def _has_runs_images(run: RunFolder, dataset: Dataset) -> bool:
    """A resized or corrupted copy has the same fingerprint."""
    assert isinstance(dataset.source, Index)
    digest = f"{of_rows(dataset.content, np.arange(dataset.source.val_rows.stop)):016x}"
    return bool(read_json(run.summary).get("data_content", digest) == digest)


def keep(run: RunFolder, facts: dict[str, Any], scored: Scored | None, dataset: Dataset) -> str:
    """Returns a note. Somebody else's run can be evaluated too."""
    file = evaluations.file_of(run, facts)
    content = dataset.val_content()
    earlier = evaluations.read(run, file)
    if earlier and earlier["val_content"] != content:
        return f"The result is not kept, since {file.relative_to(run.path)} has one on other images. Delete that first."
    try:
        run.evaluations.mkdir(exist_ok=True)
        file.unlink(missing_ok=True)  # so that it never stands beside another evaluation's outputs
        if scored:
            scored.save(file.with_suffix(".npz"))
        evaluations.keep(run, facts | {"has_outputs": bool(scored), "val_content": content})
    except OSError as error:
        return f"The result could not be kept in the run: {error.strerror}."
    return f"The result is kept in the run, as {file.relative_to(run.path)}."
