"""A trained or pretrained model scored class by class, with what the result rests on."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.config import Config
from hvdtrain.config.tasks import CLASSIFICATION
from hvdtrain.data import datasets, loader_setup
from hvdtrain.data.index import Index
from hvdtrain.data.loading.unreadable import SkippedImages
from hvdtrain.data.sources import Dataset, Source
from hvdtrain.data.splits import leakage
from hvdtrain.data.splits.identities import from_text
from hvdtrain.errors import JobError
from hvdtrain.evaluation import classifier, keeping, results
from hvdtrain.evaluation.arrays import ArrayFile
from hvdtrain.evaluation.as_reported import notes_on_run
from hvdtrain.evaluation.inference import Inference, hand_to_root
from hvdtrain.evaluation.matching import match
from hvdtrain.evaluation.output_files import NO_FILES, OutputFiles
from hvdtrain.evaluation.predictions import CsvFile, in_words
from hvdtrain.evaluation.scored import MAX_LOGITS, Scored
from hvdtrain.evaluation.splits import open_split
from hvdtrain.evaluation.validation import Validator
from hvdtrain.models import pretrained
from hvdtrain.models.card import Card
from hvdtrain.runs.evaluations import VALIDATION
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.job import Job
from hvdtrain.tasks.classification.confusions import Confusions
from hvdtrain.tasks.evaluator import Evaluator
from hvdtrain.tasks.model_call import ModelCall
from hvdtrain.tasks.outputs import Outputs, joined
from hvdtrain.tasks.own_metric import find_own_metric
from hvdtrain.tasks.totals import Totals


@dataclass(frozen=True)
class Asked:
    """What the command's own options ask for."""

    split: str = VALIDATION
    classes: Path | None = None
    among_data: bool = False  # the model chooses only among the classes of the scored images
    predictions: Path | None = None
    arrays: Path | None = None
    output_files: OutputFiles = NO_FILES


@dataclass(frozen=True)
class Evaluation:
    """Only rank 0's has the confusions and the scored images."""

    facts: dict[str, Any]  # as --json prints them
    totals: Totals
    confusions: Confusions
    scored: Scored | None  # None for random pixels, and over MAX_LOGITS
    source: Source
    runs: list[RunFolder]  # the one that holds the weights, if any; or one for each fold


def evaluate(job: Job, config: Config, name: str, asked: Asked) -> Evaluation:
    world = job.world
    world.on_root(lambda: _check_paths(config, name), "paths")
    weights, loaded = classifier.load_on_ranks(job, config, name, asked.classes)
    card = loaded.card
    config = _for_model(config, card, loaded.channels_last)
    metric = world.on_each(lambda: find_own_metric(config), "metric")
    world.on_root(asked.output_files.protect_code, "outputs.code")
    dataset = open_split(job, config, card, asked.split)
    if isinstance(index := dataset.source, Index):
        world.on_root(lambda: asked.output_files.protect_data(index), "outputs.data")
    head, label_map, chosen_among, notes = match(config, dataset, loaded, asked.among_data)
    warnings = [note for note in notes if note.startswith("WARNING")]

    leaked = leakage.find(leakage.recall(card, dataset), dataset)
    evaluator = Evaluator(head, len(dataset.val_rows), leaked.excluded_rows, metric)
    skipped = SkippedImages(job, dataset, config.max_skipped_share)
    loader = loader_setup.make_loader(job, config, dataset, card)
    call = ModelCall(
        config, card, job.topology.device, dataset.num_targets, label_map, chosen_among, bool(asked.arrays)
    )
    inference = Inference(job, loader, call, classifier.micro_batch_size(config))
    validator = Validator(inference, dataset.val_rows, skipped, leaked, dataset.val_split)
    arrays = ArrayFile(asked.arrays, head, dataset.val_split) if asked.arrays else None
    confusions = Confusions()
    counted: list[Outputs] = []
    holds_outputs = len(dataset.identities) and len(dataset.val_rows) * len(head.names) <= MAX_LOGITS
    labels = [head.names[number] for number in label_map.tolist()]

    def take_in(outputs: Outputs) -> None:
        own = evaluator.counted(outputs._replace(embeddings=outputs.embeddings[:, :0]))
        if head.task == CLASSIFICATION:
            confusions.add(own)
        if holds_outputs:
            counted.append(own)
        table.add(in_words(outputs, head, dataset.source, labels))
        if arrays:
            arrays.add(outputs, list(map(dataset.source.name, outputs.rows.tolist())))

    with CsvFile(world, asked.predictions, head, split=dataset.val_split) as table:
        after_round = partial(hand_to_root, world, take_in)
        metrics = validator.run(loaded.model, evaluator, about_model=warnings, after_round=after_round)
    loader.close()
    if arrays:
        world.on_root(arrays.finish, "arrays")
    run = classifier.run_of(weights)
    scored = Scored.of(head, joined(counted), dataset) if counted else None

    def conclude() -> dict[str, Any]:
        facts = {
            "model": weights.origin,
            "step": weights.step if weights.card else None,
            "task": head.task,
            "dataset": dataset.name,
            **_fold(card, dataset),
            **metrics,
            **skipped.summary_fields(),
            "notes": [*(note for note in notes if note not in warnings), *notes_on_run(weights, dataset, metrics)],
            **results.details(evaluator.totals, confusions, scored),
        }
        has_own_classes = not (asked.classes or asked.among_data)
        if run and has_own_classes and keeping.is_runs_own(run, name, config, card, dataset):
            facts["notes"] = [*facts["notes"], keeping.keep(run, facts, scored, dataset)]
        return facts

    with job.heartbeat.doing("resampling"):
        facts = world.on_root(conclude, "concluded")
    return Evaluation(facts, evaluator.totals, confusions, scored, dataset.source, [run] if run else [])


def _check_paths(config: Config, name: str) -> None:
    """A mistyped run would have named the data, so that is the first thing to say."""
    pretrained.check_name(name)
    datasets.check_paths(config, may_lack_training=True)


def _for_model(config: Config, card: Card, channels_last: bool) -> Config:
    if config.origin.overrides.get("task", card.task) != card.task:
        raise JobError(f"These weights are for --task {card.task}, and not for {config.task}. Leave out that flag.")
    if config.synthetic and card.task != CLASSIFICATION:
        raise JobError(f"--synthetic has only classes, and these weights are for --task {card.task}. Name --val-dir.")
    return replace(config, channels_last=channels_last, task=card.task)


def _fold(card: Card, dataset: Dataset) -> dict[str, int]:
    is_its_fold = card.folds and np.array_equal(dataset.val_rows, from_text(card.held_out_rows))
    return {"folds": card.folds, "fold": card.fold} if is_its_fold else {}
