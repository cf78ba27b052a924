"""A model's answers for images, which all ranks share and rank 0 receives round by round, in order."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hvdtrain.config import Config
from hvdtrain.config.tasks import CLASSIFICATION, REGRESSION
from hvdtrain.data import loader_setup, shared_index
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.formats.scanning import Scanner
from hvdtrain.data.index import Index
from hvdtrain.data.sources import Dataset
from hvdtrain.data.tools import listing
from hvdtrain.evaluation import classifier
from hvdtrain.evaluation.arrays import ArrayFile
from hvdtrain.evaluation.inference import Inference, hand_to_root
from hvdtrain.evaluation.output_files import NO_FILES, OutputFiles
from hvdtrain.evaluation.predictions import Prediction, in_words
from hvdtrain.models.class_names import imagenet_names
from hvdtrain.runtime.job import Job
from hvdtrain.tasks.model_call import ModelCall
from hvdtrain.tasks.outputs import Head, Outputs

UNNAMED = "The weights name no classes, so these are the numbers of their outputs. --classes names them."


class Predictor:
    def __init__(self, job: Job, config: Config, weights: str, classes: Path | None, top: int) -> None:
        source, loaded = classifier.load_on_ranks(job, config, weights, classes)
        config = replace(config, channels_last=loaded.channels_last, task=loaded.card.task)
        self._job = job
        self._config = config
        self._model = loaded.model
        self._card = loaded.card
        self.head = Head.of(loaded.card)
        self.top = min(top, len(loaded.card.classes))
        self.notes = [f"Model: {source.origin}", *loaded.notes, *([] if loaded.names_classes else [UNNAMED])]

    def run(
        self,
        places: list[Path],
        take_in: Callable[[list[Prediction]], None],
        outputs: OutputFiles = NO_FILES,
        arrays: Path | None = None,
    ) -> None:
        """Only rank 0 calls `take_in`."""
        job = self._job
        array_file = ArrayFile(arrays, self.head) if arrays else None
        with job.heartbeat.doing("indexing"):
            listed = job.world.on_root(lambda: self._list(places), "listed")
        for path, is_data_set in listed:
            if is_data_set:
                index = shared_index.open_index(
                    job, replace(self._config, data_dir=path), classes=tuple(self._card.classes)
                )
            else:
                index = Index(shared_index.reach_every_node(job, path))
                job.cleanup.callback(index.path.unlink, missing_ok=True)
            job.world.on_root(partial(outputs.protect_data, index), "outputs.data")
            with job.heartbeat.doing("predicting"):
                self._predict(index, take_in, array_file)
        if array_file:
            job.world.on_root(array_file.finish, "arrays")

    def _list(self, places: list[Path]) -> list[tuple[Path, bool]]:
        """The path of an index, or of a data set that needs one."""
        config = self._config
        scanner = Scanner(lambda files: self._job.heartbeat.beat())
        of_tables = {name: getattr(config, name) for name in ("path_column", "label_column", "image_root")}
        request = Request(classes=tuple(self._card.classes), task=config.task, **of_tables)
        listed = listing.list_images(scanner, places, request)
        return [(each, True) if isinstance(each, Path) else (listing.store(each), False) for each in listed]

    def _predict(self, index: Index, take_in: Callable[[list[Prediction]], None], arrays: ArrayFile | None) -> None:
        job = self._job
        config = self._config
        card = self._card
        rows = range(len(index.labels))
        loader = loader_setup.make_loader(job, config, Dataset("", "", index.classes, index, range(0), rows), card)
        call = ModelCall(config, card, job.topology.device, outputs=slice(len(card.classes)), embeds=bool(arrays))

        def take_in_words(outputs: Outputs) -> None:
            predictions = list(in_words(outputs, self.head, index, index.classes, self.top))
            take_in(predictions)
            if arrays:
                arrays.add(outputs, [each.path for each in predictions])

        for done in Inference(job, loader, call, classifier.micro_batch_size(config)).rounds(self._model, rows):
            hand_to_root(job.world, take_in_words, done.outputs)
        loader.close()


def as_json(prediction: Prediction, task: str = CLASSIFICATION) -> dict[str, Any]:
    if prediction.error:
        return {"image": prediction.path, "error": prediction.error}
    if task == REGRESSION:
        found = [{"target": name, "value": value} for name, value in prediction.guesses]
    else:
        found = [_guess(*guess) for guess in sorted(prediction.guesses, key=lambda guess: -guess[1])]
    return {"image": prediction.path, "predictions": found}


def _guess(label: str, probability: float) -> dict[str, Any]:
    name = imagenet_names().get(label)
    return {"class": label, "probability": probability} | ({"name": name} if name else {})
