"""Records which images weights were trained on, and keeps those out of the validation metrics."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hvdtrain.data.sources import SYNTHETIC, Dataset
from hvdtrain.data.splits import choosing
from hvdtrain.data.splits.identities import among, from_text, to_text
from hvdtrain.models.card import Card

# Of the validation images. Published splits have a few duplicates: Tiny ImageNet has 7 in 10,000.
ALARMING_FRACTION = 0.01
MAX_RECORDED = 2**21


@dataclass(frozen=True)
class Leakage:
    facts: dict[str, Any] = field(default_factory=dict)  # they go with every metric
    excluded_rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    is_total: bool = False  # every validation image was trained on, so none can be excluded
    is_unknown: bool = False  # the weights may have been trained on them, and nothing lists their images


def record(card: Card, dataset: Dataset, earlier: Card | None) -> Card:
    """Adds the run's images to those of the weights that it starts or resumes from."""
    held_out = np.asarray(dataset.val_rows if dataset.holds_out else [], np.int64)
    card = replace(card, held_out_rows=to_text(held_out), held_out_by=dataset.held_out_by)
    if dataset.holds_out and len(dataset.identities) > len(dataset.train_labels):  # in place of a test split
        card = replace(card, val_holdout=card.val_holdout or choosing.DEFAULT_HOLDOUT)
    if earlier:
        earlier = recall(earlier, dataset)
        trained_on_more = earlier.trained_on_more and _knows_classes(earlier, dataset)
        card = replace(card, trained_images=earlier.trained_images, trained_on_more=trained_on_more)
    if not dataset.by_content:
        return card
    trained = np.sort(np.concatenate([_trained(card), dataset.identities_of(dataset.train_rows)]))
    trained = trained[np.append(True, trained[1:] != trained[:-1])][:MAX_RECORDED]  # np.unique takes a second
    return replace(card, trained_images=to_text(trained), held_out_images=to_text(dataset.identities[held_out]))


def recall(card: Card, dataset: Dataset) -> Card:
    """Fills in a card that lists no images, which only the run's own data can do."""
    if card.trained_images or card.trained_on in ("", SYNTHETIC) or not dataset.by_content:
        return card
    trained = dataset.identities[: len(dataset.train_labels)]
    holds_out = card.val_holdout or len(trained) == len(dataset.identities)
    is_hold_out_lost = holds_out and card.held_out_by == choosing.BY_LIST and not card.held_out_rows
    if card.trained_on != dataset.fingerprint or is_hold_out_lost:
        return replace(card, trained_on_more=_knows_classes(card, dataset))
    if not holds_out:
        return replace(card, trained_images=to_text(trained))
    held = choosing.own_hold_out(dataset, card)
    return replace(card, trained_images=to_text(trained[~held]), held_out_images=to_text(trained[held]))


def find(card: Card, dataset: Dataset) -> Leakage:
    """A few leaked images stay in, so that the metrics on a published split can be compared with other people's."""
    if not len(dataset.identities):
        return Leakage()
    trained = _trained(card)
    if not dataset.by_content or len(trained) == MAX_RECORDED:
        trained = np.concatenate([trained, dataset.identities_of(dataset.train_rows)])
    is_leaked = among(dataset.identities_of(dataset.val_rows), trained)
    facts: dict[str, Any] = {"val_trained_on": int(is_leaked.sum())} if len(trained) else {}
    if is_leaked.all():
        facts["val_warning"] = (
            f"WARNING: All {len(is_leaked):,} scored images were trained on, so this is the accuracy on training data."
        )
        return Leakage(facts, is_total=True)
    if is_leaked.mean() >= ALARMING_FRACTION:
        return Leakage(facts, excluded_rows=np.asarray(dataset.val_rows)[is_leaked])
    if card.trained_on_more and _in_training_split(dataset) >= ALARMING_FRACTION:
        facts["val_warning"] = (
            "WARNING: It is not known which images these weights were trained on, and these may be among them. "
            "Name images that they have not seen with --val-dir."
        )
        return Leakage(facts, is_unknown=True)
    return Leakage(facts)


def _trained(card: Card) -> np.ndarray:
    return from_text(card.trained_images)


def _in_training_split(dataset: Dataset) -> float:
    """The fraction of the scored images that lie there, held out or not."""
    return float(among(dataset.identities_of(dataset.val_rows), dataset.identities[: len(dataset.train_labels)]).mean())


def _knows_classes(card: Card, dataset: Dataset) -> bool:
    return set(dataset.classes) <= set(card.classes)
