"""Keeps a figure about unseen images: chooses them, records what weights trained on, and says when the two meet."""

from dataclasses import replace
from typing import Any

import numpy as np

from hvdtrain.config import Config
from hvdtrain.data import holdout
from hvdtrain.data.identities import among, from_text, to_text
from hvdtrain.data.sources import SYNTHETIC, Dataset
from hvdtrain.errors import JobError
from hvdtrain.models.card import Card

DEFAULT_HOLDOUT = 0.1
ALARMING_SHARE = 0.01  # of the scored images. Published splits have a few copies: Tiny ImageNet's, 7 in 10,000
MAX_RECORDED = 2**21  # they lie in the header of model.safetensors, which readers limit


def for_training(dataset: Dataset, config: Config, resumed: Card | None = None) -> Dataset:
    """Holds images out where that is asked for or needed. A resumed run keeps the rows that it began with."""
    if dataset.fingerprint == SYNTHETIC or (dataset.val_rows and not config.val_holdout):
        return dataset
    labels, amount = dataset.train_labels, config.val_holdout or DEFAULT_HOLDOUT
    if amount >= len(labels):
        raise JobError(f"val_holdout is {amount:g}, but there are only {len(labels)} images. Lower it.")
    if resumed and resumed.trained_on == dataset.fingerprint:
        held = _own_hold_out(dataset, resumed)
    elif dataset.by_content:
        held = holdout.by_identity(labels, dataset.identities[: len(labels)], amount, config.seed)
    else:
        held = holdout.by_position(labels, amount, config.seed)
    if not held.any():
        raise JobError(
            "Each class has one image, or copies of one, so none can be held out. "
            "Name validation images with --val-dir."
        )
    return _split(dataset, held)


def for_evaluation(dataset: Dataset, card: Card, val_holdout: float) -> Dataset:
    """What the run held out, wherever those images now lie; or else the validation split; or else all."""
    labels, is_own = dataset.train_labels, card.trained_on == dataset.fingerprint
    dataset = replace(dataset, train_rows=range(0), val_rows=dataset.val_rows or dataset.train_rows)
    if dataset.val_rows[0] >= len(labels) and not val_holdout:
        return dataset
    identities, recorded = dataset.identities[: len(labels)], from_text(card.held_out_images)
    if val_holdout and val_holdout != card.val_holdout:
        if is_own and not card.trained_images:
            held = holdout.by_position(labels, val_holdout, card.seed)
        else:
            held = holdout.by_identity(labels, identities, val_holdout, card.seed)
    elif is_own and (not len(recorded) or among(identities, recorded).any()):
        held = _own_hold_out(dataset, card)
    elif among(recorded, identities).sum() > len(recorded) / 2 and among(identities, _trained(card)).any():
        held = among(identities, recorded)
    else:
        return dataset
    return replace(dataset, val_rows=np.flatnonzero(held)) if held.any() else dataset


def record(card: Card, dataset: Dataset, earlier: Card | None) -> Card:
    """Adds the run's images to those of the weights that it starts or resumes from."""
    held_out = np.asarray(dataset.val_rows if dataset.holds_out else [], np.int64)
    card = replace(card, held_out_rows=to_text(held_out))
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
    if card.trained_images or card.trained_on in ("", SYNTHETIC) or not len(dataset.identities):
        return card
    if card.trained_on != dataset.fingerprint:
        return replace(card, trained_on_more=_knows_classes(card, dataset))
    trained = dataset.identities[: len(dataset.train_labels)]
    if card.val_holdout or len(trained) == len(dataset.identities):
        trained = trained[~_own_hold_out(dataset, card)]
    return replace(card, trained_images=to_text(trained)) if dataset.by_content else card


def overlap(card: Card, dataset: Dataset) -> dict[str, Any]:
    """What goes with every figure: how many of its images were trained on, and a warning if they are many."""
    if not len(dataset.identities):
        return {}
    trained = _trained(card)
    if not dataset.by_content or len(trained) == MAX_RECORDED:
        trained = np.concatenate([trained, dataset.identities_of(dataset.train_rows)])
    count, scored = int(among(dataset.identities_of(dataset.val_rows), trained).sum()), len(dataset.val_rows)
    facts: dict[str, Any] = {"val_trained_on": count} if len(trained) else {}
    if count >= ALARMING_SHARE * scored:
        facts["val_warning"] = (
            f"WARNING: {count:,} of the {scored:,} scored images were trained on, so this figure is not about "
            "unseen images. Name others with --val-dir."
        )
    elif card.trained_on_more and _in_training_split(dataset) >= ALARMING_SHARE:
        facts["val_warning"] = (
            "WARNING: the weights do not list all the images that they were trained on, and these may be among them. "
            "Name images that they have not seen with --val-dir."
        )
    return facts


def remark(facts: dict[str, Any]) -> str:
    """The overlap in words, if there is any."""
    count = facts.get("val_trained_on")
    return facts.get("val_warning") or (
        f"Scored images that are copies of training images: {count:,}." if count else ""
    )


def _trained(card: Card) -> np.ndarray:
    return from_text(card.trained_images)


def _in_training_split(dataset: Dataset) -> float:
    """The share of the scored images that lie there, held out or not."""
    return float(among(dataset.identities_of(dataset.val_rows), dataset.identities[: len(dataset.train_labels)]).mean())


def _knows_classes(card: Card, dataset: Dataset) -> bool:
    return set(dataset.classes) <= set(card.classes)


def _own_hold_out(dataset: Dataset, card: Card) -> np.ndarray:
    """By their rows, which stay the same when a damaged image is mended."""
    if not card.held_out_rows:
        return holdout.by_position(dataset.train_labels, card.val_holdout or DEFAULT_HOLDOUT, card.seed)
    return among(np.arange(len(dataset.train_labels), dtype=np.uint64), from_text(card.held_out_rows))


def _split(dataset: Dataset, held: np.ndarray) -> Dataset:
    train_rows, val_rows = (np.flatnonzero(mask).astype(np.int32) for mask in (~held, held))
    return replace(dataset, train_rows=train_rows, val_rows=val_rows)
