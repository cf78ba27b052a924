"""Keeps an evaluation in its run, where `hvdtrain compare` finds it."""

from typing import Any

from hvdtrain.config import Config
from hvdtrain.config.scope import OF_RANKS
from hvdtrain.data.sources import Dataset
from hvdtrain.evaluation.scored import Scored
from hvdtrain.models.card import Card
from hvdtrain.runs import evaluations
from hvdtrain.runtime.folder.run_folder import RunFolder

# Flags with which the result is still that of the run as it was trained. The data may have moved.
HARMLESS = {*OF_RANKS, "threads", "offline", "stage_dir", "model", "model_options", "metric", "metric_options"}
HARMLESS |= {"data_dir", "train_dir", "image_root", "group_column", "max_skipped_share"}


def is_runs_own(config: Config, card: Card, dataset: Dataset) -> bool:
    """Its own validation images, or a test split, prepared as the run prepares them."""
    flags = set(config.origin.overrides) - HARMLESS
    if dataset.val_split == evaluations.TEST and "val_dir" in flags:
        return flags == {"val_dir"}
    return not flags and not config.synthetic and card.trained_on == dataset.fingerprint


def keep(run: RunFolder, facts: dict[str, Any], scored: Scored | None) -> str:
    """Returns a note. Somebody else's run can be evaluated too."""
    file = evaluations.file_of(run, facts)
    try:
        run.evaluations.mkdir(exist_ok=True)
        file.unlink(missing_ok=True)  # so that it never stands beside another evaluation's outputs
        if scored:
            scored.save(file.with_suffix(".npz"))
        evaluations.keep(run, facts | {"has_outputs": bool(scored)})
    except OSError as error:
        return f"The result could not be kept in the run: {error.strerror}."
    return f"The result is kept in the run, as {file.relative_to(run.path)}."
