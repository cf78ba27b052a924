"""Opens the split that `hvdtrain evaluate` scores."""

from dataclasses import replace

import numpy as np

from hvdtrain.config import Config
from hvdtrain.data import datasets
from hvdtrain.data.index import Index
from hvdtrain.data.index_cache import NEW, Begun
from hvdtrain.data.sources import Dataset
from hvdtrain.data.splits import choosing
from hvdtrain.data.splits.identities import among
from hvdtrain.errors import JobError
from hvdtrain.models.card import Card
from hvdtrain.runs.evaluations import TEST
from hvdtrain.runtime.job import Job

DATA = {"data_dir", "train_dir", "val_dir"}


def open_split(job: Job, config: Config, card: Card, split: str) -> Dataset:
    """The images are its `val_rows`."""
    overridden = set(config.origin.overrides)
    begun = Begun(card.trained_on, card.reading_version) if card.trained_on else NEW
    dataset = datasets.open_dataset(job, config, classes=tuple(card.classes), begun=begun)
    if config.synthetic:
        return dataset
    if split == TEST:
        return _test_split(dataset, is_named="val_dir" in overridden)
    is_lost = card.trained_on not in ("", dataset.fingerprint) and not card.held_out_images
    if is_lost and not DATA & overridden and (card.val_holdout or not dataset.val_rows):
        raise JobError("The run's data has changed, so which images it held out is no longer known. Name --val-dir.")
    val_holdout = config.val_holdout if {"val_holdout", "val_dir"} & overridden else card.val_holdout
    return choosing.for_evaluation(dataset, card, val_holdout)


def _test_split(dataset: Dataset, is_named: bool) -> Dataset:
    index = dataset.source
    assert isinstance(index, Index)
    if not (is_named or dataset.validates_on_test):
        if not index.test_rows:
            raise JobError(
                f"{dataset.name} has no test split with labels. Name one with --test-dir. "
                "`hvdtrain inspect` says which splits were found, and what was left out."
            )
        dataset = replace(datasets.of_index(Index(index.path, index.staged, with_test=True)), val_rows=index.test_rows)
    _refuse_shared_groups(dataset.groups, dataset.val_rows[0])
    return replace(dataset, train_rows=range(0), validates_on_test=True)


def _refuse_shared_groups(groups: np.ndarray, first_test_row: int) -> None:
    tested = groups[first_test_row:]
    if shared := int((among(tested, groups[:first_test_row]) & (tested != 0)).sum()):
        raise JobError(
            f"{shared:,} of the {len(tested):,} test images share their group with a training or validation image, "
            "so the result would be too good. Keep each group in one split; or, to score a published split as it is, "
            "pass --group-column none."
        )
