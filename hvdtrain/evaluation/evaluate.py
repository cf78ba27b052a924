"""A trained or pretrained model put to use: loaded with its preprocessing, and scored class by class."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from hvdtrain.config import Config
from hvdtrain.data.sources import Dataset
from hvdtrain.errors import JobError, UserError, did_you_mean
from hvdtrain.evaluation.validation import Validator
from hvdtrain.job import datasets, devices, unseen
from hvdtrain.job.lifecycle import Job
from hvdtrain.job.model_card import IMAGENET
from hvdtrain.job.unreadable import SkippedImages
from hvdtrain.job.votes import Votes
from hvdtrain.models import building, pretrained
from hvdtrain.models.card import Card
from hvdtrain.models.pretrained import Pretrained

BATCH_SIZE = 32
CONFUSED_PAIRS = 10
DATA = {"data_dir", "train_dir", "val_dir"}
PREPROCESSING = {"image_size", "val_image_size", "val_resize"}


def card_for(source: Pretrained, config: Config, overridden: set[str]) -> Card:
    """The weights' own description, but for what the user has overridden."""
    crop, resize = config.val_side
    if source.card:
        card = replace(source.card, crop=crop, resize=resize) if overridden & PREPROCESSING else source.card
    else:
        outputs = max(
            (len(tensor) for name, tensor in source.weights.items() if name.endswith("fc.weight")), default=1000
        )
        classes = source.classes or (
            pretrained.imagenet_synsets() if outputs == 1000 else list(map(str, range(outputs)))
        )
        mean, std = (source.mean, source.std) if source.mean and source.std else IMAGENET
        card = Card("", classes, 3, crop, resize, crop, list(mean), list(std))
    if "mean" in overridden and config.mean and config.std:
        card = replace(card, mean=list(config.mean), std=list(config.std))
    if not (model := config.model or source.model):
        raise UserError(f"{source.origin} does not say which model it is. Name it with --model, such as resnet50.")
    return replace(card, model=model)


def load_model(source: Pretrained, card: Card, device: torch.device, channels_last: bool = True) -> nn.Module:
    model = building.build(card, Config())
    if not pretrained.load_into(model, source, card):
        raise UserError(f"The head of {source.origin} does not fit {card.model} with {len(card.classes)} classes.")
    return building.place(model, device, channels_last).eval()


def evaluate(job: Job, config: Config, name: str, overridden: set[str]) -> dict[str, Any]:
    world = job.world
    world.on_root(lambda: datasets.check_paths(config, may_lack_training=True), "paths")
    source = world.on_root(lambda: pretrained.fetch(name, config.model, config.offline), "weights")
    card = world.on_each(lambda: card_for(source, config, overridden), "card")
    torch.set_num_threads(job.topology.cores if config.threads == "auto" else config.threads)
    world.on_each(lambda: devices.configure(config, job.topology.device), "device.ready")
    model = world.on_each(lambda: load_model(source, card, job.topology.device, config.channels_last), "model")
    dataset = _dataset(job, config, card, overridden)
    skipped_rows: list[int] = []
    skipped = SkippedImages(job, skipped_rows, len(dataset.val_rows), config.max_skipped_share)
    batch_size = config.val_batch_size or (BATCH_SIZE if config.batch_size == "auto" else config.batch_size)
    loader = datasets.make_loader(job, config, dataset, card)
    validator = Validator(job, config, card, loader, dataset.val_rows, skipped, batch_size, _label_map(dataset, card))
    validator.overlap = unseen.overlap(unseen.recall(card, dataset), dataset)
    figures, own_pairs = validator.run(model, Votes)
    pairs = sum(world.gather(own_pairs, "pairs"), Counter[tuple[int, int]]())
    facts = {"model": source.origin, "dataset": dataset.name, **figures, "skipped_images": len(skipped_rows)}
    return facts | _by_class(pairs, card.classes)


def _dataset(job: Job, config: Config, card: Card, overridden: set[str]) -> Dataset:
    dataset = datasets.open_dataset(job, config, classes=tuple(card.classes))
    if config.synthetic:
        return dataset
    is_lost = card.trained_on not in ("", dataset.fingerprint) and not card.held_out_images
    if is_lost and not DATA & overridden and (card.val_holdout or not dataset.val_rows):
        raise JobError("The run's data has changed, so which images it held out is no longer known. Name --val-dir.")
    val_holdout = config.val_holdout if {"val_holdout", "val_dir"} & overridden else card.val_holdout
    return unseen.for_evaluation(dataset, card, val_holdout)


def _label_map(dataset: Dataset, card: Card) -> torch.Tensor:
    """By name, so that a folder with some of the classes scores as it should."""
    numbers = {name: number for number, name in enumerate(card.classes)}
    if not any(name.isdecimal() for name in card.classes):  # shards that carry only class numbers
        numbers |= {str(number): number for number in range(len(card.classes))} if "0" in dataset.classes else {}
    if unknown := [name for name in dataset.classes if name not in numbers]:
        raise JobError(
            f"The model does not know {len(unknown)} of the data's classes: {', '.join(unknown[:5])}."
            f"{did_you_mean(unknown[0], card.classes)} Its own begin: {', '.join(card.classes[:5])}."
        )
    return torch.tensor([numbers[name] for name in dataset.classes])


def _by_class(pairs: Counter[tuple[int, int]], classes: list[str]) -> dict[str, Any]:
    def name(number: int) -> str:
        return classes[number] if number < len(classes) else str(number)

    samples = Counter[int]()
    for (label, _), count in pairs.items():
        samples[label] += count
    mistakes = sorted((pair for pair in pairs if pair[0] != pair[1]), key=lambda pair: (-pairs[pair], pair))
    return {
        "per_class": [
            {"class": name(label), "samples": count, "top1": 100 * pairs[label, label] / count}
            for label, count in sorted(samples.items())
        ],
        "most_confused": [
            {"class": name(label), "predicted": name(predicted), "count": pairs[label, predicted]}
            for label, predicted in mistakes[:CONFUSED_PAIRS]
        ],
    }
