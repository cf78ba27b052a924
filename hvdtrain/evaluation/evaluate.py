"""A trained or pretrained model scored class by class, with what the figure rests on."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch

from hvdtrain.config import Config
from hvdtrain.data.sources import Dataset
from hvdtrain.errors import JobError
from hvdtrain.evaluation import classifier
from hvdtrain.evaluation.classes import match_classes
from hvdtrain.evaluation.scoring import NO_ANSWER, Scorer
from hvdtrain.evaluation.validation import Validator
from hvdtrain.job import datasets, devices, unseen
from hvdtrain.job.lifecycle import Job
from hvdtrain.job.unreadable import SkippedImages
from hvdtrain.job.votes import Votes
from hvdtrain.models import pretrained
from hvdtrain.models.card import Card

BATCH_SIZE = 32
CONFUSED_PAIRS = 10
DATA = {"data_dir", "train_dir", "val_dir"}


def evaluate(job: Job, config: Config, name: str, classes: Path | None, among_data: bool) -> dict[str, Any]:
    """`among_data` lets the model choose only among the data's classes."""
    world, device = job.world, job.topology.device
    world.on_root(lambda: datasets.check_paths(config, may_lack_training=True), "paths")
    source = world.on_root(lambda: pretrained.fetch(name, config.model, config.offline), "weights")
    torch.set_num_threads(job.topology.cores if config.threads == "auto" else config.threads)
    world.on_each(lambda: devices.configure(config, device), "device.ready")
    loaded = world.on_each(lambda: classifier.load(source, config, device, classes), "model")
    model, card = loaded.model, loaded.card
    dataset = _dataset(job, config, card, set(config.origin.overrides))
    outputs, notes = match_classes(dataset.classes, card.classes, loaded.names_classes)
    renamed = {} if loaded.names_classes else dict(zip(outputs, dataset.classes, strict=True))
    names = [renamed.get(number, name) for number, name in enumerate(card.classes)]
    notes = loaded.notes + notes + _scope(config, len(outputs), len(names), among_data)
    doubts = [note for note in notes if note.startswith("WARNING")]
    label_map = torch.tensor(outputs)
    if among_data:
        label_map, names = torch.arange(len(outputs)), [names[number] for number in outputs]

    skipped_rows: list[int] = []
    skipped = SkippedImages(job, skipped_rows, len(dataset.val_rows), config.max_skipped_share)
    batch_size = config.val_batch_size or (BATCH_SIZE if config.batch_size == "auto" else config.batch_size)
    loader = datasets.make_loader(job, config, dataset, card)
    scorer = Scorer(job, config, card, loader, batch_size, label_map, outputs if among_data else None)
    validator, own_pairs = Validator(scorer, dataset.val_rows, skipped), Counter[tuple[int, int]]()
    validator.after_round = lambda answers: own_pairs.update(
        pair for pair in zip(answers.labels.tolist(), answers.guesses[:, 0].tolist(), strict=True) if pair[0] >= 0
    )
    validator.overlap = unseen.overlap(unseen.recall(card, dataset), dataset)
    figures, _ = validator.run(model, Votes, doubts)
    pairs = sum(world.gather(own_pairs, "pairs"), Counter[tuple[int, int]]())
    facts = {"model": source.origin, "dataset": dataset.name, **figures, "skipped_images": len(skipped_rows)}
    return facts | {"notes": [note for note in notes if note not in doubts]} | _by_class(pairs, names)


def _scope(config: Config, in_data: int, in_model: int, among_data: bool) -> list[str]:
    if config.synthetic:
        return ["WARNING: The images are random pixels. To score real ones, pass --val-dir without --synthetic."]
    if in_data == in_model:
        return []
    if among_data:
        return [f"The model chose among the data's {in_data:,} classes, of its {in_model:,}."]
    return [
        f"The model chose among all its {in_model:,} classes, of which the data has {in_data:,}. "
        "--among-data-classes scores as ImageNet-A and -R are published."
    ]


def _dataset(job: Job, config: Config, card: Card, overridden: set[str]) -> Dataset:
    dataset = datasets.open_dataset(job, config, classes=tuple(card.classes))
    if config.synthetic:
        return dataset
    is_lost = card.trained_on not in ("", dataset.fingerprint) and not card.held_out_images
    if is_lost and not DATA & overridden and (card.val_holdout or not dataset.val_rows):
        raise JobError("The run's data has changed, so which images it held out is no longer known. Name --val-dir.")
    val_holdout = config.val_holdout if {"val_holdout", "val_dir"} & overridden else card.val_holdout
    return unseen.for_evaluation(dataset, card, val_holdout)


def _by_class(pairs: Counter[tuple[int, int]], classes: list[str]) -> dict[str, Any]:
    def name(number: int) -> str:
        return classes[number] if number < len(classes) else str(number)

    samples = Counter[int]()
    for (label, _), count in pairs.items():
        samples[label] += count
    mistakes = sorted(
        (pair for pair in pairs if pair[1] not in (pair[0], NO_ANSWER)), key=lambda pair: (-pairs[pair], pair)
    )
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
