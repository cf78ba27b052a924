"""Scores a model on a validation split, on any number of ranks."""

import argparse
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvdtrain import extras
from hvdtrain.commands.arguments import CLASSES_HELP, Parser, path
from hvdtrain.config import Config
from hvdtrain.config.flags import read_flags
from hvdtrain.config.loading import combine, load, read_file, with_bases
from hvdtrain.config.schema import DATA_PATHS, SETTINGS, Layer
from hvdtrain.config.scope import refuse_unused
from hvdtrain.data.loading import WORKER_MODULE
from hvdtrain.errors import JobError, UserError
from hvdtrain.evaluation.output_files import OutputFiles
from hvdtrain.files import to_json, write_json, write_text, writing
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.supervision.stopping import StopSignals

if TYPE_CHECKING:
    from hvdtrain.evaluation.evaluate import Evaluation

# A run's own values for these suited the machine that trained it.
OF_THE_MACHINE = ("device", "memory_limit", "threads", "interface", "require_infiniband", "stage_dir", "batch_size")


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    epilog = "MODEL is a run folder, a file or a name, as for --pretrained. Flags of `hvdtrain train` also apply."
    parser = Parser("evaluate MODEL", __doc__, epilog)
    parser.add_argument("--json", action="store_true", help="print JSON, with every class")
    parser.add_argument("--output", type=path, help="write that JSON to a file")
    parser.add_argument("--predictions", type=path, metavar="FILE.csv", help="write a row for each image")
    parser.add_argument("--report", type=path, metavar="FILE.html", help="write a page of curves and mistakes")
    parser.add_argument("--classes", type=path, help=CLASSES_HELP)
    parser.add_argument("--among-data-classes", action="store_true", help="let the model choose among those only")
    options, flags = parser.parse_known_args(arguments)
    name = flags.pop(0) if flags and not flags[0].startswith("-") else None
    config, name = settings_for(name, flags)
    outputs = OutputFiles(
        {"--output": options.output, "--predictions": options.predictions, "--report": options.report}
    )
    from hvdtrain.runtime.job import exit_job, start_job

    try:
        with start_job(config.runtime, signals, WORKER_MODULE, quiet=options.json) as job:
            from hvdtrain.evaluation.evaluate import evaluate

            job.world.on_root(lambda: _check_outputs(outputs, options, config, name, flags), "outputs")
            found = evaluate(
                job, config, name, options.classes, options.among_data_classes, options.predictions, outputs
            )
            job.world.on_root(lambda: _show(found.facts, options.json, options.output), "shown")
            if options.report:
                job.world.on_root(lambda: _write_report(found, options.report), "report")
    except JobError as error:
        exit_job(error.exit_code)
    exit_job(0)


def settings_for(name: str | None, flags: Sequence[str]) -> tuple[Config, str]:
    files, overrides = read_flags(flags)
    name = name or overrides.pop("pretrained", None) or overrides.pop("run_dir", None)
    if not name:
        raise UserError(
            "Name the model first: a run folder, a file of weights, or a name such as timm/resnet50.a1_in1k."
        )
    refuse_unused("evaluate", overrides)
    place = Path(os.path.expanduser(name))
    run = RunFolder.holding(place) if place.exists() or "#" in place.name or place.stem == "best" else None
    if files or not run:
        return load(files, overrides), str(name)
    # The weights name their own model. Taken from here, it would pass for the user's choice.
    left_out = {*OF_THE_MACHINE, *(key for key, setting in SETTINGS.items() if setting.metadata["group"] == "model")}
    written = {key: value for key, value in read_file(run.config).items() if key not in left_out}
    if "val_dir" in overrides:  # then the run's own data need not be here
        gone = [key for key in ("data_dir", "train_dir") if not os.path.exists(written.get(key) or ".")]
        written = {key: value for key, value in written.items() if key not in (*gone, "val_holdout", "val_labels")}
    return combine([Layer(written)], overrides), str(name)


def _check_outputs(
    outputs: OutputFiles, options: argparse.Namespace, config: Config, name: str, flags: Sequence[str]
) -> None:
    if options.report:
        extras.require("report", "--report")
    outputs.check_writable()
    config_files, _ = read_flags(flags)
    outputs.protect([*with_bases(config_files), *(getattr(config, setting) for setting in DATA_PATHS)])
    outputs.protect_weights(name, options.classes)


def _write_report(found: "Evaluation", file: Path) -> None:
    from hvdtrain.evaluation.report import render

    page = render(found)
    with writing(file, "--report"):
        write_text(file, page)


def _show(report: dict[str, Any], as_json: bool, output: Path | None) -> None:
    from hvdtrain.tasks.classification.results import describe

    with suppress(BrokenPipeError):  # piped into head
        print(to_json(report) if as_json else describe(report), flush=True)
    if output:
        with writing(output, "--output"):
            write_json(output, report)
