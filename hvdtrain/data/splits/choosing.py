"""Chooses the images that a run or an evaluation is scored on."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from hvdtrain.config import Config
from hvdtrain.config.schema import DEFAULTS
from hvdtrain.config.tasks import REGRESSION
from hvdtrain.data.annotations import NO_GROUP
from hvdtrain.data.sources import SYNTHETIC, Dataset
from hvdtrain.data.splits import folds, holdout
from hvdtrain.data.splits.identities import among, from_text
from hvdtrain.errors import JobError
from hvdtrain.models.card import Card
from hvdtrain.runtime.text import shell_word

DEFAULT_HOLDOUT = 0.1
BY_CONTENT = "content"
BY_POSITION = "position"
BY_LIST = "list"


def for_training(dataset: Dataset, config: Config, resumed: Card | None = None, start: Card | None = None) -> Dataset:
    """Holds images out where that is asked for or needed. A resumed run keeps the rows that it began with.

    `start` describes the pretrained weights of a new run, with the images that they have seen.
    """
    chooses_by_test = bool(resumed.held_out_rows) if resumed else dataset.validates_on_test and _chooses(config)
    is_asked_for = config.val_holdout or config.folds or chooses_by_test
    if dataset.fingerprint == SYNTHETIC or (dataset.val_rows and not is_asked_for):
        return dataset
    check_holdout(config.val_holdout, len(dataset.train_labels))
    if resumed and resumed.trained_on == dataset.fingerprint:
        return _split(dataset, own_hold_out(dataset, resumed), resumed.held_out_by)
    rule = BY_CONTENT if dataset.by_content else BY_POSITION
    held = _new_fold(dataset, config, start) if config.folds else _new_hold_out(dataset, config, rule)
    if not resumed:
        refuse_split_groups(dataset.likely_groups, held)
    if start and dataset.by_content and (unseen := _without_seen(held, dataset, start)) is not held:
        return _split(dataset, unseen, BY_LIST)
    return _split(dataset, held, BY_LIST if config.folds else rule)


def _new_hold_out(dataset: Dataset, config: Config, rule: str) -> np.ndarray:
    held = _draw(dataset, rule, config.val_holdout or DEFAULT_HOLDOUT, config.seed_of_split)
    if not held.any():
        what = "lies in one group" if len(dataset.groups) else "has one image, or only duplicates of one"
        raise JobError(f"Each class {what}, so none can be held out. Name validation images with --val-dir.")
    return held


def _new_fold(dataset: Dataset, config: Config, start: Card | None) -> np.ndarray:
    assert config.folds
    if not config.fold:
        raise JobError(f"Say which of the {config.folds} folds this run validates on, with --fold.")
    count = len(dataset.train_labels)
    strata = dataset.train_labels
    if config.task == REGRESSION:
        strata = folds.quantiles(dataset.source.targets[:count, 0], config.folds)
    has_groups = bool(len(dataset.groups))
    units = (dataset.groups if has_groups else dataset.identities)[:count]
    held = folds.assign(strata, units, config.folds, config.seed_of_split, has_groups) == config.fold
    if not held.any():
        raise JobError(f"The groups are too few or too uneven for {config.folds} folds. Lower --folds.")
    if start and dataset.by_content and among(dataset.identities[:count][held], from_text(start.trained_images)).any():
        raise JobError(
            f"The --pretrained weights were trained on images of fold {config.fold}, so its result would be too good. "
            "Start from weights that have not seen this data."
        )
    return held


def refuse_split_groups(likely_groups: Mapping[str, np.ndarray], held: np.ndarray) -> None:
    for heading, groups in likely_groups.items():
        if shared := int(among(groups[held], groups[~held & (groups != NO_GROUP)]).sum()):
            raise JobError(
                f"The column {heading!r} looks like a group, and {shared:,} of the {int(held.sum()):,} images to be "
                "held out are in the same group as a training image. That leakage would make the result too good. "
                f"To keep each group on one side, pass --group-column {shell_word(heading)}. If its images are "
                "independent, pass --group-column none."
            )


def check_holdout(amount: float, images: int) -> None:
    if amount >= images:
        raise JobError(f"val_holdout is {amount:g}, but there are only {images} images. Lower it.")


def for_evaluation(dataset: Dataset, card: Card, val_holdout: float) -> Dataset:
    """What the run held out, wherever those images now lie; or else the validation split; or else all."""
    labels = dataset.train_labels
    is_own = card.trained_on == dataset.fingerprint
    dataset = replace(dataset, train_rows=range(0), val_rows=dataset.val_rows or dataset.train_rows)
    if dataset.val_rows[0] >= len(labels) and not val_holdout:
        return dataset
    identities = dataset.identities[: len(labels)]
    recorded = from_text(card.held_out_images)
    if val_holdout and val_holdout != card.val_holdout:
        rule = BY_POSITION if is_own and card.held_out_by == BY_POSITION else BY_CONTENT
        held = _draw(dataset, rule, val_holdout, card.split_seed)
    elif is_own and (not len(recorded) or among(identities, recorded).any()):
        held = own_hold_out(dataset, card)
    elif among(recorded, identities).sum() > len(recorded) / 2 and _knows_any(card, identities):
        held = among(identities, recorded)
    else:
        return dataset
    return _validating_on(dataset, held) if held.any() else dataset


def own_hold_out(dataset: Dataset, card: Card) -> np.ndarray:
    """By their rows, which stay the same when a damaged image is fixed. Without those, by the rule that drew them."""
    if card.held_out_rows:
        return among(np.arange(len(dataset.train_labels), dtype=np.uint64), from_text(card.held_out_rows))
    if card.held_out_by == BY_LIST:
        raise JobError(
            "Only the file seen-images.npz in their run folder tells which images these weights held out. "
            "Name that run, or name other images with --val-dir."
        )
    return _draw(dataset, card.held_out_by, card.val_holdout or DEFAULT_HOLDOUT, card.split_seed)


def _chooses(config: Config) -> bool:
    """Whether the user has asked for a decision by the metric, which a test split must not make."""
    usual = (DEFAULTS | config.implied)["best_by"]
    return bool(config.patience) or config.best_by != usual or "best_by" in config.origin.overrides


def _draw(dataset: Dataset, rule: str, amount: float, seed: int) -> np.ndarray:
    labels = dataset.train_labels
    if len(dataset.groups):
        count = amount if amount >= 1 else max(1, round(amount * len(labels)))  # a few draws would miss a fraction
        return holdout.by_identity(labels, dataset.groups[: len(labels)], count, seed)
    if rule == BY_POSITION:
        return holdout.by_position(labels, amount, seed)
    return holdout.by_identity(labels, dataset.identities[: len(labels)], amount, seed)


def _without_seen(held: np.ndarray, dataset: Dataset, start: Card) -> np.ndarray:
    """The images that the starting weights held out take the place of those that they trained on."""
    labels = dataset.train_labels
    identities = dataset.identities[: len(labels)]
    seen = among(identities, from_text(start.trained_images))
    if not (held & seen).any():
        return held
    unseen = (held | among(identities, from_text(start.held_out_images))) & ~seen
    if len(groups := dataset.groups[: len(labels)]):
        unseen &= ~among(groups, groups[~unseen])
    unseen &= np.isin(labels, labels[~unseen])  # every class keeps something to train on
    if not unseen.any():
        raise JobError(
            "The --pretrained weights were trained on all the images that could be held out, so the accuracy would be "
            "too high. Name other validation images with --val-dir."
        )
    return unseen


def _knows_any(card: Card, identities: np.ndarray) -> bool:
    return bool(among(identities, from_text(card.trained_images)).any())


def _validating_on(dataset: Dataset, held: np.ndarray) -> Dataset:
    return replace(dataset, val_rows=np.flatnonzero(held).astype(np.int32), validates_on_test=False)


def _split(dataset: Dataset, held: np.ndarray, rule: str) -> Dataset:
    return replace(_validating_on(dataset, held), train_rows=np.flatnonzero(~held).astype(np.int32), held_out_by=rule)
