"""Prints the likeliest classes of images, with their probabilities."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hvdtrain.cluster.supervision.stopping import StopSignals, say_error
from hvdtrain.commands.arguments import Parser, positive
from hvdtrain.config import Config, load_config
from hvdtrain.data.formats.scanning import Scanner
from hvdtrain.errors import EXIT_BAD_INPUT, UserError, missing_path


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    parser = Parser("predict", __doc__)
    parser.add_argument("weights", metavar="RUN", help="a run folder, a file or a name, as for --pretrained")
    parser.add_argument("images", nargs="+", type=Path, help="image files, or folders of them")
    parser.add_argument("--top", type=positive, default=3, help="classes to show for each image [3]")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--model", help="the architecture, where the weights do not name it")
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda")
    parser.add_argument("--offline", action="store_true", help="download nothing")
    options = parser.parse(arguments)
    config = load_config(model=options.model, device=options.device, **({"offline": True} if options.offline else {}))
    results = []
    for result in predict(options.weights, list(_files(options.images)), config, options.top):
        results.append(result)
        if "error" in result:
            say_error(f"{result['image']} is unreadable: {result['error']}")
        elif not options.json:
            guesses = (
                f"{each['probability']:7.2%}  {each['class']} {each.get('name', '')}" for each in result["predictions"]
            )
            print(result["image"], *(guess.rstrip() for guess in guesses), sep="\n  ")
    if options.json:
        print(json.dumps(results, indent=2))
    return EXIT_BAD_INPUT if any("error" in result for result in results) else 0


def _files(given: list[Path]) -> Iterator[str]:
    for path in given:
        if not path.exists():
            raise missing_path("The image", path)
        found = (
            [os.path.join(e.container, e.name) for e in Scanner().images_below(path, "")]
            if path.is_dir()
            else [str(path)]
        )
        if not found:
            raise UserError(f"There are no images in {path}.")
        yield from found


def predict(weights: str, files: list[str], config: Config, top: int) -> Iterator[dict[str, Any]]:
    import torch

    from hvdtrain.cluster.topology import pick_device
    from hvdtrain.data.augment import central_crop
    from hvdtrain.data.decoding import Picture, UnreadableImage, read_bytes
    from hvdtrain.evaluation.evaluate import card_for, load_model
    from hvdtrain.models import pretrained

    device = pick_device(config.device, 0, torch.cuda.device_count() if torch.cuda.is_available() else 0)
    source = pretrained.fetch(weights, config.model, config.offline)
    card = card_for(source, config, set())
    model = load_model(source, card, device)
    names = dict(line.split("\t") for line in pretrained.imagenet_synsets("imagenet_synset_to_lemma.txt"))

    def guess(number: int, probability: float) -> dict[str, Any]:
        label = card.classes[number]
        return {"class": label, "probability": probability} | (
            {"name": names[label].split(",")[0]} if label in names else {}
        )

    for file in files:
        try:
            pixels = central_crop(Picture(read_bytes(file)).exact(), card.crop, card.resize)
        except UnreadableImage as error:
            yield {"image": file, "error": str(error)}
            continue
        with torch.no_grad():
            scores = model(card.normalise(torch.from_numpy(pixels)[None].to(device)))[0, : len(card.classes)]
        best = scores.softmax(0).topk(min(top, len(card.classes)))
        yield {"image": file, "predictions": list(map(guess, best.indices.tolist(), best.values.tolist()))}
