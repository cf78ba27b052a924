"""The likeliest classes of images, which all ranks share and rank 0 receives round by round, in order."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hvdtrain.config import Config
from hvdtrain.data import datasets
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.formats.scanning import Scanner
from hvdtrain.data.index import Index
from hvdtrain.data.sources import Dataset
from hvdtrain.data.tools import listing
from hvdtrain.evaluation import classifier
from hvdtrain.evaluation.inference import Inference, hand_to_root
from hvdtrain.evaluation.output_files import NO_FILES, OutputFiles
from hvdtrain.evaluation.predictions import Prediction, in_words
from hvdtrain.models.class_names import imagenet_names
from hvdtrain.runtime.job import Job
from hvdtrain.tasks.classification.answers import Answers
from hvdtrain.tasks.classification.evaluator import ClassEvaluator

UNNAMED = "The weights name no classes, so these are the numbers of their outputs. --classes names them."


class Predictor:
    def __init__(self, job: Job, config: Config, weights: str, classes: Path | None, top: int) -> None:
        source, loaded = classifier.load_on_ranks(job, config, weights, classes)
        config = replace(config, channels_last=loaded.channels_last)
        self._job = job
        self._config = config
        self._model = loaded.model
        self._card = loaded.card
        self.top = min(top, len(loaded.card.classes))
        self.notes = [f"Model: {source.origin}", *loaded.notes, *([] if loaded.names_classes else [UNNAMED])]

    def run(
        self, places: list[Path], take_in: Callable[[list[Prediction]], None], outputs: OutputFiles = NO_FILES
    ) -> None:
        """Only rank 0 calls `take_in`."""
        job = self._job
        with job.heartbeat.doing("indexing"):
            listed = job.world.on_root(lambda: self._list(places), "listed")
        for path, is_data_set in listed:
            if is_data_set:
                index = datasets.open_index(job, replace(self._config, data_dir=path), tuple(self._card.classes))
            else:
                index = Index(datasets.reach_every_node(job, path))
                job.cleanup.callback(index.path.unlink, missing_ok=True)
            job.world.on_root(partial(outputs.protect_data, index), "outputs.data")
            with job.heartbeat.doing("predicting"):
                self._predict(index, take_in)

    def _list(self, places: list[Path]) -> list[tuple[Path, bool]]:
        """The path of an index, or of a data set that needs one."""
        config = self._config
        scanner = Scanner(lambda files: self._job.heartbeat.beat())
        of_tables = {name: getattr(config, name) for name in ("path_column", "label_column", "image_root")}
        request = Request(classes=tuple(self._card.classes), **of_tables)
        listed = listing.list_images(scanner, places, request)
        return [(each, True) if isinstance(each, Path) else (listing.store(each), False) for each in listed]

    def _predict(self, index: Index, take_in: Callable[[list[Prediction]], None]) -> None:
        job = self._job
        config = self._config
        classes = self._card.classes
        rows = range(len(index.labels))
        loader = datasets.make_loader(job, config, Dataset("", "", index.classes, index, range(0), rows), self._card)
        unscored = torch.zeros(len(index.classes), dtype=torch.int64)  # the labels need not be the model's
        evaluator = ClassEvaluator(
            config, self._card, job.topology.device, label_map=unscored, outputs=slice(len(classes)), top=self.top
        )

        def take_in_words(of_all_ranks: list[Answers]) -> None:
            take_in(list(in_words(of_all_ranks, index, index.classes, classes)))

        inference = Inference(job, loader, self._card.crop, classifier.micro_batch_size(config))
        for done in inference.rounds(self._model, evaluator, rows):
            hand_to_root(job.world, take_in_words, evaluator.decode(done.rows, done.outputs, done.unreadable))
        loader.close()


def as_json(prediction: Prediction) -> dict[str, Any]:
    if prediction.error:
        return {"image": prediction.path, "error": prediction.error}
    return {"image": prediction.path, "predictions": [_guess(*guess) for guess in prediction.guesses]}


def _guess(label: str, probability: float) -> dict[str, Any]:
    name = imagenet_names().get(label)
    return {"class": label, "probability": probability} | ({"name": name} if name else {})
