"""A trained or pretrained model scored class by class, with what the figure rests on."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from hvdtrain.config import Config
from hvdtrain.data import datasets
from hvdtrain.data.loading.unreadable import SkippedImages
from hvdtrain.data.sources import Dataset, Source
from hvdtrain.data.splits import choosing, leakage
from hvdtrain.errors import JobError
from hvdtrain.evaluation import classifier
from hvdtrain.evaluation.predictions import CsvFile, class_name, in_words
from hvdtrain.evaluation.scoring import Answers, Scorer
from hvdtrain.evaluation.validation import Validator, without_leaked
from hvdtrain.models import pretrained
from hvdtrain.models.card import Card
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.supervision.votes import Votes
from hvdtrain.tasks.classification.classes import match_classes
from hvdtrain.tasks.classification.metrics import Totals
from hvdtrain.tasks.classification.mistakes import Mistakes

CONFUSED_PAIRS = 10
DATA = {"data_dir", "train_dir", "val_dir"}


@dataclass(frozen=True)
class Evaluation:
    """Only rank 0's has the mistakes."""

    facts: dict[str, Any]  # as --json prints them
    classes: list[str]
    totals: Totals
    mistakes: Mistakes
    source: Source


def evaluate(
    job: Job, config: Config, name: str, classes: Path | None, among_data: bool, predictions: Path | None = None
) -> Evaluation:
    """`among_data` lets the model choose only among the data's classes."""
    world = job.world
    world.on_root(lambda: _check_paths(config, name), "paths")
    source, loaded = classifier.load_on_ranks(job, config, name, classes)
    model = loaded.model
    card = loaded.card
    config = replace(config, channels_last=loaded.channels_last)
    dataset = _dataset(job, config, card, set(config.origin.overrides))
    outputs, notes = match_classes(dataset.classes, card.classes, loaded.names_classes)
    renamed = {} if loaded.names_classes else dict(zip(outputs, dataset.classes, strict=True))
    names = [renamed.get(number, name) for number, name in enumerate(card.classes)]
    notes = loaded.notes + notes + _scope(config, len(outputs), len(names), among_data)
    doubts = [note for note in notes if note.startswith("WARNING")]
    label_map = torch.tensor(outputs)
    if among_data:
        label_map = torch.arange(len(outputs))
        names = [names[number] for number in outputs]

    skipped_rows: list[int] = []
    skipped = SkippedImages(job, skipped_rows, dataset, config.max_skipped_share)
    loader = datasets.make_loader(job, config, dataset, card)
    micro_batch_size = classifier.micro_batch_size(config)
    scorer = Scorer(job, config, card, loader, micro_batch_size, label_map, outputs if among_data else None)
    leaked = leakage.find(leakage.recall(card, dataset), dataset)
    mistakes = Mistakes()
    labels = [names[number] for number in label_map.tolist()]

    def take_in(shares: list[Answers]) -> None:
        mistakes.add([without_leaked(answers, leaked) for answers in shares])
        table.add(in_words(shares, dataset.source, labels, names))

    validator = Validator(
        scorer, dataset.val_rows, skipped, leaked, dataset.val_split, after_round=scorer.on_root(take_in)
    )
    with CsvFile(world, predictions) as table:
        figures, totals = validator.run(model, Votes, doubts)
    facts = {"model": source.origin, "step": source.step if source.card else None, "dataset": dataset.name, **figures}
    facts |= {"val_top1_interval": totals.top1_interval(), "skipped_images": len(skipped_rows)}
    facts |= {"notes": [note for note in notes if note not in doubts]} | _by_class(totals, mistakes, names)
    return Evaluation(facts, names, totals, mistakes, dataset.source)


def _check_paths(config: Config, name: str) -> None:
    """A mistyped run would have named the data, so that is the first thing to say."""
    pretrained.check_name(name)
    datasets.check_paths(config, may_lack_training=True)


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
    return choosing.for_evaluation(dataset, card, val_holdout)


def _by_class(totals: Totals, mistakes: Mistakes, classes: list[str]) -> dict[str, Any]:
    shares = {"top1": totals.recall, "precision": totals.precision, "recall": totals.recall, "f1": totals.f1}
    return {
        "per_class": [
            {"class": classes[number], "samples": int(totals.samples[number])}
            | {name: float(values[number]) for name, values in shares.items()}
            for number in totals.samples.nonzero()[0]
        ],
        "most_confused": [
            {"class": classes[label], "predicted": class_name(guess, classes), "count": mistakes.pairs[label, guess]}
            for label, guess in mistakes.commonest()[:CONFUSED_PAIRS]
        ],
    }
