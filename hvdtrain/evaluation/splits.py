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
    is_named_test = split == TEST and "val_dir" in overridden
    dataset = datasets.open_dataset(job, config, begun=begun, classes=tuple(card.classes), val_is_test=is_named_test)
    if config.synthetic:
        return dataset
    if split == TEST:
        dataset = _test_split(dataset, is_named_test)
        others = dataset.groups[: dataset.val_rows[0]]
        if is_named_test and len(others):  # its own validation split has been replaced
            as_trained = replace(config, val_dir=config.origin.written.get("val_dir"))
            own = datasets.open_dataset(job, as_trained, begun=begun, classes=tuple(card.classes))
            others = own.groups[: len(own.train_labels)] if own.validates_on_test else own.groups
        _refuse_shared_groups(dataset, others)
        return dataset
    is_lost = card.trained_on not in ("", dataset.fingerprint) and not card.held_out_images
    if is_lost and not DATA & overridden and (card.val_holdout or not dataset.val_rows):
        raise JobError("The run's data has changed, so which images it held out is no longer known. Name --val-dir.")
    val_holdout = config.val_holdout if {"val_holdout", "val_dir"} & overridden else card.val_holdout
    dataset = choosing.for_evaluation(dataset, card, val_holdout)
    if dataset.holds_out and len(dataset.groups):
        _refuse_shared_groups(dataset, np.delete(dataset.groups[: len(dataset.train_labels)], dataset.val_rows))
    return dataset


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
    return replace(dataset, train_rows=range(0), validates_on_test=True)


def _refuse_shared_groups(dataset: Dataset, others: np.ndarray) -> None:
    if not len(others):
        return
    scored = dataset.groups[np.asarray(dataset.val_rows)]
    if shared := int((among(scored, others) & (scored != 0)).sum()):
        raise JobError(
            f"{shared:,} of the {len(scored):,} {dataset.val_split} images share their group with an image that the "
            "run has used, so the result would be optimistic. Keep each group in one split, and train again; or, to "
            "score the split as it is, pass --group-column none."
        )
