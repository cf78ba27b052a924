"""Matches the classes of the scored images to a model's outputs."""

from typing import NamedTuple

import numpy as np

from hvdtrain.config import Config
from hvdtrain.data.sources import Dataset
from hvdtrain.errors import JobError
from hvdtrain.evaluation.classifier import Classifier
from hvdtrain.tasks.classification.classes import match_classes
from hvdtrain.tasks.outputs import Head


class Match(NamedTuple):
    head: Head
    label_map: np.ndarray  # from the data's classes to the head's
    chosen_among: list[int] | None  # the model's outputs that the head has, if not all
    notes: list[str]  # the model's own, and what had to be assumed


def match(config: Config, dataset: Dataset, loaded: Classifier, among_data: bool) -> Match:
    head = Head.of(loaded.card)
    if dataset.num_targets:  # they were read in the model's order
        if among_data:
            raise JobError("--among-data-classes needs one class for each image. Leave it out.")
        return Match(head, np.arange(len(head.names)), None, loaded.notes)
    outputs, notes = match_classes(dataset.classes, head.names, loaded.names_classes)
    renamed = {} if loaded.names_classes else dict(zip(outputs, dataset.classes, strict=True))
    names = [renamed.get(number, name) for number, name in enumerate(head.names)]
    scored = _scored_classes(dataset)
    notes = loaded.notes + notes + _scope(config, len(scored), len(names), among_data)
    if not among_data:
        return Match(head._replace(names=names), np.array(outputs), None, notes)
    chosen = [outputs[number] for number in scored]
    label_map = np.zeros(len(outputs), np.int64)
    label_map[scored] = np.arange(len(scored))
    return Match(head._replace(names=[names[number] for number in chosen]), label_map, chosen, notes)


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
        "--among-data-classes limits it to those, as the published results on ImageNet-A and -R do."
    ]
