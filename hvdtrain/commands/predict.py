"""Predicts classes, labels or numbers for images with a trained model, on any number of ranks."""

import argparse
import shutil
import signal
import sys
import tempfile
import textwrap
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from hvdtrain.commands.arguments import ARRAYS_HELP, CLASSES_HELP, Parser, path, positive
from hvdtrain.config import Config, load_config
from hvdtrain.config.flags import read_flags
from hvdtrain.data.loading import WORKER_MODULE
from hvdtrain.errors import EXIT_BAD_INPUT, JobError, missing_path
from hvdtrain.evaluation.output_files import OutputFiles
from hvdtrain.files import to_json
from hvdtrain.runtime.ranks.launcher import detect
from hvdtrain.runtime.supervision.stopping import StopSignals, leave, say_error
from hvdtrain.runtime.text import show

if TYPE_CHECKING:
    from hvdtrain.evaluation.predictions import Prediction
    from hvdtrain.runtime.job import Job

SHOWN_CLASSES = 3
UNLIMITED_SECONDS = 1e9
SETTINGS = {
    "--model": "the architecture, if the weights do not record it",
    "--image-size --val-image-size": "the size of the centre crop in pixels [default: from the weights]",
    "--val-resize": "resize the shorter side to this size before the centre crop [default: from the weights]",
    "--resize-mode": "how an image is fitted to the size: crop, squash or pad [default: from the weights]",
    "--interpolation": "the interpolation for resizing: bilinear or bicubic [default: from the weights]",
    "--mean": "the mean of each channel, for normalising [default: from the weights]",
    "--std": "the standard deviation of each channel, for normalising [default: from the weights]",
    "--test-views": "test-time augmentation: one (off), mirror or mirror_shift [default: from the weights]",
    "--path-column": "a table's column of image paths: its heading, or its number from 1",
    "--label-column": "a table's column of labels, if it has one",
    "--image-root": "the folder that the image paths in a table are relative to",
    "--device": "the device to compute on: auto, cpu or cuda",
    "--precision": "the floating-point precision: fp32, fp16 or bf16 [default: fp32]",
    "--batch-size": "the most images in one forward pass [default: 32]",
    "--num-workers": "the number of data loader processes",
    "--interface": "the network interface or subnet for traffic between ranks",
    "--stall-timeout": "end a job of several ranks after this many seconds without progress [default: 600]",
}


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    parser = Parser("predict", __doc__)
    parser.add_argument("weights", metavar="RUN", help="a run folder, a file or a name, as for --pretrained")
    parser.add_argument("images", nargs="+", type=Path, help="image files; or folders, packs, tars or tables of them")
    parser.add_argument(
        "--top", type=positive, help="the number of classes to list for each image [default: 3, or 1 in the CSV file]"
    )
    parser.add_argument("--json", action="store_true", help="print the predictions as JSON")
    parser.add_argument(
        "--predictions",
        type=path,
        metavar="FILE.csv",
        help="write the predictions to this file, with a row for each image",
    )
    parser.add_argument("--arrays", type=path, metavar="FILE.npz", help=ARRAYS_HELP)
    parser.add_argument("--classes", type=path, help=CLASSES_HELP)
    names = [parser.add_argument(*flags.split(), help=meaning).dest for flags, meaning in SETTINGS.items()]
    parser.add_argument(
        "--model-options",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="keyword arguments for the function that builds the model",
    )
    names.append(parser.add_argument("--offline", action="store_true", help="never download weights").dest)
    options = parser.parse(arguments)
    given = {name: getattr(options, name) for name in names if getattr(options, name)}
    _, model_options = read_flags([f"--model-options={pair}" for pair in options.model_options])
    defaults: dict[str, Any] = {"precision": "fp32"}
    if detect().size == 1:
        defaults["stall_timeout"] = UNLIMITED_SECONDS  # it may wait for a pager or a download
    config = load_config(**defaults | given | model_options)
    for image_path in options.images:
        if not image_path.exists():
            raise missing_path("The image", image_path)
    from hvdtrain.runtime.job import exit_job, start_job

    try:
        # JSON is buffered until the end, so that no message lands in the middle of it.
        with (
            start_job(config.runtime, signals, WORKER_MODULE, quiet=True) as job,
            tempfile.TemporaryFile("w+") as json_buffer,
        ):
            printer = Printer(options, json_buffer)
            command_checksums = job.world.gather(zlib.crc32(repr(arguments).encode()), "command")
            if len(set(command_checksums)) == 1:
                errors = _predict(job, config, options, printer)
            else:
                errors = _predict_alone(job, config, options, printer)
    except JobError as error:
        exit_job(error.exit_code)
    exit_job(EXIT_BAD_INPUT if errors else 0)


def _predict_alone(job: "Job", config: Config, options: argparse.Namespace, printer: "Printer") -> int:
    """A script has given each rank a command of its own."""
    from hvdtrain.runtime.ranks.world import World

    try:
        return _predict(replace(job, world=World(job.heartbeat)), config, options, printer)
    except JobError as error:  # which no other rank knows of
        say_error(str(error))
        return 1


def _predict(job: "Job", config: Config, options: argparse.Namespace, printer: "Printer") -> int:
    from hvdtrain.evaluation.predict import Predictor
    from hvdtrain.evaluation.predictions import FLAG, CsvFile

    world = job.world
    outputs = OutputFiles({FLAG: options.predictions, "--arrays": options.arrays})

    def check_outputs() -> None:
        outputs.check_writable()
        outputs.protect(options.images)
        outputs.protect_weights(options.weights, options.classes)

    world.on_root(check_outputs, "outputs")
    predictor = Predictor(job, config, options.weights, options.classes, options.top or SHOWN_CLASSES)
    world.on_root(outputs.protect_code, "outputs.code")
    if world.is_root:
        show(*predictor.notes, file=sys.stderr)

    def take_in(predictions: list["Prediction"]) -> None:
        table.add(predictions)
        printer.add(predictions, predictor.head.task)

    with CsvFile(world, options.predictions, predictor.head, predictor.top if options.top else 1) as table:
        predictor.run(options.images, take_in, outputs, options.arrays)
    return world.on_root(printer.finish, "printed")


class Printer:
    def __init__(self, options: argparse.Namespace, json_buffer: TextIO) -> None:
        self._as_json = options.json
        self._files = [file for file in (options.predictions, options.arrays) if file]
        self._top = options.top or SHOWN_CLASSES
        self._json_buffer = json_buffer
        self._images = 0
        self._errors = 0

    def add(self, predictions: list["Prediction"], task: str) -> None:
        from hvdtrain.evaluation.predict import as_json

        for result in (as_json(each, task) for each in predictions):
            if "error" in result:
                say_error(f"{result['image']} is left out: {result['error']}")
            if self._as_json:
                self._json_buffer.write(",\n" if self._images else "[\n")
                self._json_buffer.write(textwrap.indent(to_json(result), "  "))
            elif "error" not in result and not self._files:
                with _exit_on_broken_pipe():
                    show(result["image"], *(f"  {_describe(guess)}" for guess in self._shown(result["predictions"])))
            self._images += 1
            self._errors += "error" in result

    def finish(self) -> int:
        """Returns the number of images that have no prediction."""
        for file in self._files:
            show(f"Wrote {self._images:,} rows to {file}", file=sys.stderr)
        with _exit_on_broken_pipe():
            if self._as_json:
                self._json_buffer.write("\n]\n")
                self._json_buffer.seek(0)
                shutil.copyfileobj(self._json_buffer, sys.stdout)
            sys.stdout.flush()
        return self._errors

    def _shown(self, guesses: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The likeliest, with any other label that is likelier than not. Targets have no probability."""
        return [each for place, each in enumerate(guesses) if place < self._top or each.get("probability", 1) > 0.5]


@contextmanager
def _exit_on_broken_pipe() -> Iterator[None]:
    """When the output is piped into head, this rank exits quietly, and the launcher ends any other ranks."""
    try:
        yield
    except BrokenPipeError:
        leave(128 + signal.SIGPIPE)


def _describe(guess: dict[str, Any]) -> str:
    if "target" in guess:
        return f"{guess['value']:10.6g}  {guess['target']}"
    return f"{guess['probability']:7.2%}  {guess['class']} {guess.get('name', '')}".rstrip()
