"""The likeliest classes of image files, one at a time and in one process."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from hvdtrain.cluster.topology import pick_device
from hvdtrain.config import Config
from hvdtrain.data.augment import central_crop
from hvdtrain.data.decoding import Picture, UnreadableImage, read_bytes
from hvdtrain.evaluation import classifier
from hvdtrain.evaluation.views import Viewed
from hvdtrain.models import pretrained


def predict(
    weights: str,
    files: list[str],
    config: Config,
    top: int,
    classes: Path | None = None,
    tell: Callable[[str], None] = print,
) -> Iterator[dict[str, Any]]:
    device = pick_device(config.device, 0, torch.cuda.device_count() if torch.cuda.is_available() else 0)
    source = pretrained.fetch(weights, config.model, config.offline)
    loaded = classifier.load(source, config, device, classes)
    model, card = Viewed(loaded.model, loaded.card.test_views), loaded.card
    for note in loaded.notes:
        if not source.card or note.startswith("WARNING"):  # nothing is assumed about weights with a card
            tell(note)
    if not loaded.names_classes:
        tell("The weights name no classes, so these are the numbers of their outputs. --classes names them.")
    names = dict(line.split("\t") for line in pretrained.imagenet_synsets("imagenet_synset_to_lemma.txt"))

    def guess(number: int, probability: float) -> dict[str, Any]:
        label = card.classes[number]
        name = {"name": names[label].split(",")[0]} if label in names else {}
        return {"class": label, "probability": probability} | name

    for file in files:
        try:
            pixels = central_crop(Picture(read_bytes(file)).exact(), card.crop, card.resize, card.interpolation)
        except UnreadableImage as error:
            yield {"image": file, "error": str(error)}
            continue
        with torch.no_grad():
            scores = model(card.normalise(torch.from_numpy(pixels)[None].to(device)))[0, : len(card.classes)]
        probabilities = scores.softmax(0)
        if not probabilities.isfinite().all():
            yield {"image": file, "error": "the model's scores for it are not finite"}
            continue
        best = probabilities.topk(min(top, len(card.classes)))
        yield {"image": file, "predictions": list(map(guess, best.indices.tolist(), best.values.tolist()))}
