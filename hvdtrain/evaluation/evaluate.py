"""A trained or pretrained model scored class by class, with what the result rests on."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hvdtrain.config import Config
from hvdtrain.data import datasets
from hvdtrain.data.index import Index
from hvdtrain.data.index_cache import NEW, Begun
from hvdtrain.data.loading.unreadable import SkippedImages
from hvdtrain.data.sources import Dataset, Source
from hvdtrain.data.splits import choosing, leakage
from hvdtrain.errors import JobError
from hvdtrain.evaluation import classifier
from hvdtrain.evaluation.as_reported import notes_on_run
from hvdtrain.evaluation.inference import Inference, hand_to_root
from hvdtrain.evaluation.output_files import NO_FILES, OutputFiles
from hvdtrain.evaluation.predictions import CsvFile, in_words
from hvdtrain.evaluation.validation import Validator
from hvdtrain.models import pretrained
from hvdtrain.models.card import Card
from hvdtrain.runtime.job import Job
from hvdtrain.tasks.classification import results
from hvdtrain.tasks.classification.answers import Answers
from hvdtrain.tasks.classification.classes import match_classes
from hvdtrain.tasks.classification.evaluator import ClassEvaluator
from hvdtrain.tasks.classification.metrics import Totals
from hvdtrain.tasks.classification.mistakes import Mistakes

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
    job: Job,
    config: Config,
    name: str,
    classes: Path | None,
    among_data: bool,
    predictions: Path | None = None,
    output_files: OutputFiles = NO_FILES,
) -> Evaluation:
    """`among_data` lets the model choose only among the classes of the scored images."""
    world = job.world
    world.on_root(lambda: _check_paths(config, name), "paths")
    source, loaded = classifier.load_on_ranks(job, config, name, classes)
    world.on_root(output_files.protect_code, "outputs.code")
    model = loaded.model
    card = loaded.card
    config = replace(config, channels_last=loaded.channels_last)
    dataset = _dataset(job, config, card, set(config.origin.overrides))
    if isinstance(index := dataset.source, Index):
        world.on_root(lambda: output_files.protect_data(index), "outputs.data")
    outputs, notes = match_classes(dataset.classes, card.classes, loaded.names_classes)
    renamed = {} if loaded.names_classes else dict(zip(outputs, dataset.classes, strict=True))
    names = [renamed.get(number, name) for number, name in enumerate(card.classes)]
    scored = _scored_classes(dataset)
    scored_outputs = [outputs[number] for number in scored]
    notes = loaded.notes + notes + _scope(config, len(scored), len(names), among_data)
    warnings = [note for note in notes if note.startswith("WARNING")]
    label_map = torch.tensor(outputs)
    if among_data:
        label_map = torch.zeros_like(label_map)
        label_map[scored] = torch.arange(len(scored))
        names = [names[number] for number in scored_outputs]

    leaked = leakage.find(leakage.recall(card, dataset), dataset)
    chosen_among = scored_outputs if among_data else slice(None)
    evaluator = ClassEvaluator(config, card, job.topology.device, leaked.excluded_rows, label_map, chosen_among)
    skipped = SkippedImages(job, dataset, config.max_skipped_share)
    loader = datasets.make_loader(job, config, dataset, card)
    inference = Inference(job, loader, card.crop, classifier.micro_batch_size(config))
    validator = Validator(inference, dataset.val_rows, skipped, leaked, dataset.val_split)
    mistakes = Mistakes()
    labels = [names[number] for number in label_map.tolist()]

    def take_in(of_all_ranks: list[Answers]) -> None:
        mistakes.add([answers.without(leaked.excluded_rows) for answers in of_all_ranks])
        table.add(in_words(of_all_ranks, dataset.source, labels, names))

    with CsvFile(world, predictions) as table:
        metrics = validator.run(
            model, evaluator, about_model=warnings, after_round=partial(hand_to_root, world, take_in)
        )
    notes += world.on_root(lambda: notes_on_run(source, dataset, metrics), "as-reported")
    facts = {
        "model": source.origin,
        "step": source.step if source.card else None,
        "dataset": dataset.name,
        **metrics,
        **skipped.summary_fields(),
        "notes": [note for note in notes if note not in warnings],
        **results.details(evaluator.totals, mistakes, names),
    }
    return Evaluation(facts, names, evaluator.totals, mistakes, dataset.source)


def _check_paths(config: Config, name: str) -> None:
    """A mistyped run would have named the data, so that is the first thing to say."""
    pretrained.check_name(name)
    datasets.check_paths(config, may_lack_training=True)


def _scored_classes(dataset: Dataset) -> list[int]:
    """A data set has the classes of its training split, even where none of their images is scored."""
    labels = dataset.source.labels
    if not len(labels):  # random pixels
        return list(range(len(dataset.classes)))
    return np.unique(labels[np.asarray(dataset.val_rows)]).tolist()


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
    begun = Begun(card.trained_on, card.reading_version) if card.trained_on else NEW
    dataset = datasets.open_dataset(job, config, classes=tuple(card.classes), begun=begun)
    if config.synthetic:
        return dataset
    is_lost = card.trained_on not in ("", dataset.fingerprint) and not card.held_out_images
    if is_lost and not DATA & overridden and (card.val_holdout or not dataset.val_rows):
        raise JobError("The run's data has changed, so which images it held out is no longer known. Name --val-dir.")
    val_holdout = config.val_holdout if {"val_holdout", "val_dir"} & overridden else card.val_holdout
    return choosing.for_evaluation(dataset, card, val_holdout)
