"""Prints the likeliest classes of images, with their probabilities."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from hvdtrain.cluster.supervision.stopping import StopSignals, say_error
from hvdtrain.commands.arguments import CLASSES_HELP, Parser, path, positive
from hvdtrain.config import load_config
from hvdtrain.data.formats.scanning import Scanner
from hvdtrain.errors import EXIT_BAD_INPUT, UserError, missing_path
from hvdtrain.files import to_json

SETTINGS = ("model", "device", "offline", "image_size", "val_resize", "mean", "std")


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    parser = Parser("predict", __doc__)
    parser.add_argument("weights", metavar="RUN", help="a run folder, a file or a name, as for --pretrained")
    parser.add_argument("images", nargs="+", type=Path, help="image files, or folders of them")
    parser.add_argument("--top", type=positive, default=3, help="classes to show for each image [3]")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--model", help="the architecture, where the weights do not name it")
    parser.add_argument("--classes", type=path, help=CLASSES_HELP)
    parser.add_argument("--image-size", "--val-image-size", help="the side of the crop, if not the weights' own")
    parser.add_argument("--val-resize", help="the shorter side before that crop")
    parser.add_argument("--mean", help="the channels' means, if not the weights' own")
    parser.add_argument("--std", help="the channels' deviations")
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda")
    parser.add_argument("--offline", action="store_true", help="download nothing")
    options = parser.parse(arguments)
    config = load_config(**{name: value for name in SETTINGS if (value := getattr(options, name))})
    files, results = list(_files(options.images)), []
    from hvdtrain.evaluation.predict import predict

    for result in predict(options.weights, files, config, options.top, options.classes, _tell):
        results.append(result)
        if "error" in result:
            say_error(f"{result['image']} is left out: {result['error']}")
        elif not options.json:
            guesses = (
                f"{each['probability']:7.2%}  {each['class']} {each.get('name', '')}" for each in result["predictions"]
            )
            print(result["image"], *(guess.rstrip() for guess in guesses), sep="\n  ")
    if options.json:
        print(to_json(results))
    return EXIT_BAD_INPUT if any("error" in result for result in results) else 0


def _tell(note: str) -> None:
    print(note, file=sys.stderr)


def _files(given: list[Path]) -> Iterator[str]:
    for place in given:
        if not place.exists():
            raise missing_path("The image", place)
        if not place.is_dir():
            yield str(place)
        elif found := list(Scanner().images_below(place, "")):
            yield from (os.path.join(entry.container, entry.name) for entry in found)
        else:
            raise UserError(f"There are no images in {place}.")
