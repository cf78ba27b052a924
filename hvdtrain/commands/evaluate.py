"""Computes a model's metrics on its validation or test split, on any number of ranks."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvdtrain import extras
from hvdtrain.commands.arguments import ARRAYS_HELP, CLASSES_HELP, Parser, path
from hvdtrain.config import Config
from hvdtrain.config.flags import read_flags
from hvdtrain.config.loading import combine, load, read_file, with_bases
from hvdtrain.config.schema import DATA_PATHS, SETTINGS, Layer
from hvdtrain.config.scope import refuse_unused
from hvdtrain.data.loading import WORKER_MODULE
from hvdtrain.errors import JobError, UserError
from hvdtrain.evaluation.output_files import OutputFiles
from hvdtrain.files import to_json, write_json, write_text, writing
from hvdtrain.runs.evaluations import TEST, VALIDATION
from hvdtrain.runs.run_sets import are_all_folds, finished_runs_in
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.supervision.stopping import StopSignals
from hvdtrain.runtime.text import show

if TYPE_CHECKING:
    from hvdtrain.evaluation.evaluate import Evaluation
    from hvdtrain.evaluation.suspects import Suspect
    from hvdtrain.runtime.job import Job

# A run's own values for these suited the machine that trained it.
OF_THE_MACHINE = ("device", "memory_limit", "threads", "interface", "require_infiniband", "stage_dir", "batch_size")
# Only the user may name code to import. The weights know which fold they held out.
NOT_FROM_A_RUN = (*OF_THE_MACHINE, "metric", "metric_options", "folds", "fold")
FILES = ("output", "predictions", "arrays", "report", "suspects")
EPILOG = """MODEL is a run folder, a file or a name, as for --pretrained. It may also be a folder of runs,
such as the folds of a cross-validation, whose results are then pooled. Flags of `hvdtrain train` also apply."""


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    options, flags = _parser().parse_known_args(arguments)
    name = flags.pop(0) if flags and not flags[0].startswith("-") else None
    if options.test_dir:
        if options.split == VALIDATION or "val_dir" in read_flags(flags)[1]:
            raise UserError("--test-dir names the images to score. Leave out --val-dir and --split.")
        flags += ["--val-dir", str(options.test_dir)]
    options.split = TEST if options.test_dir or options.split == TEST else VALIDATION
    folder = Path(os.path.expanduser(name or ""))
    runs = finished_runs_in(folder) if name else []
    pools = bool(runs) and options.split == VALIDATION and are_all_folds(runs)
    if runs:
        _refuse_files_of_one_model(options, folder, pools)
    models = [settings_for(str(run.path), flags) for run in runs] or [settings_for(name, flags)]
    from hvdtrain.runtime.job import exit_job, start_job

    try:
        with start_job(models[0][0].runtime, signals, WORKER_MODULE, quiet=options.json or bool(runs)) as job:
            found = [_evaluate(job, config, name, options, flags, is_alone=not runs) for config, name in models]
            with job.heartbeat.doing("writing the results"):
                job.world.on_root(lambda: _conclude(found, folder if runs else None, pools, options), "shown")
    except JobError as error:
        exit_job(error.exit_code)
    exit_job(0)


def _parser() -> Parser:
    parser = Parser("evaluate MODEL", __doc__, EPILOG)
    parser.add_argument("--split", choices=[VALIDATION, "val", TEST], help="which images to score [validation]")
    parser.add_argument("--test-dir", type=path, metavar="PATH", help="score these images, as the test split")
    parser.add_argument("--json", action="store_true", help="print JSON, with every class")
    parser.add_argument("--output", type=path, help="write that JSON to a file")
    parser.add_argument("--predictions", type=path, metavar="FILE.csv", help="write a row for each image")
    parser.add_argument("--arrays", type=path, metavar="FILE.npz", help=ARRAYS_HELP)
    parser.add_argument("--suspects", type=path, metavar="FILE.csv", help="list the labels that are likely wrong")
    parser.add_argument(
        "--report", type=path, metavar="FILE.html", help="write an HTML report on the model and its run"
    )
    parser.add_argument("--classes", type=path, help=CLASSES_HELP)
    parser.add_argument(
        "--among-data-classes", action="store_true", help="let the model predict only the classes that the data has"
    )
    return parser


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
    # The weights name their own model. A model taken from the run's config would count as the user's choice.
    left_out = {*NOT_FROM_A_RUN, *(key for key, setting in SETTINGS.items() if setting.metadata["group"] == "model")}
    written = {key: value for key, value in read_file(run.config).items() if key not in left_out}
    if "val_dir" in overrides:  # then the run's own data need not be here
        gone = [key for key in ("data_dir", "train_dir") if not os.path.exists(written.get(key) or ".")]
        written = {key: value for key, value in written.items() if key not in (*gone, "val_holdout", "val_labels")}
    return combine([Layer(written)], overrides), str(name)


def _refuse_files_of_one_model(options: argparse.Namespace, folder: Path, pools: bool) -> None:
    for name in ("arrays",) if pools else ("predictions", "arrays", "report", "suspects"):
        if getattr(options, name):
            others = "" if pools or name == "arrays" else ", or a folder with just the folds of one cross-validation"
            raise UserError(f"--{name} works on one model, but {folder} holds several runs. Name one of them{others}.")
    if pools and options.report:
        extras.require("suspects", "The report of a cross-validation")


def _evaluate(
    job: "Job", config: Config, name: str, options: argparse.Namespace, flags: Sequence[str], is_alone: bool
) -> "Evaluation":
    from hvdtrain.evaluation.evaluate import Asked, evaluate

    outputs = OutputFiles({f"--{file}": getattr(options, file) for file in FILES})
    job.world.on_root(lambda: _check_outputs(outputs, options, config, name, flags), "outputs")
    predictions = options.predictions if is_alone else None
    asked = Asked(options.split, options.classes, options.among_data_classes, predictions, options.arrays, outputs)
    found = evaluate(job, config, name, asked)
    if job.world.is_root and not (is_alone or options.json):
        from hvdtrain.evaluation.results import headline

        _print(headline(found.facts))
    return found


def _check_outputs(
    outputs: OutputFiles, options: argparse.Namespace, config: Config, name: str, flags: Sequence[str]
) -> None:
    for extra in ("report", "suspects"):
        if getattr(options, extra):
            extras.require(extra, f"--{extra}")
    outputs.check_writable()
    config_files, _ = read_flags(flags)
    outputs.protect([*with_bases(config_files), *(getattr(config, setting) for setting in DATA_PATHS)])
    outputs.protect_weights(name, options.classes)


def _conclude(found: list["Evaluation"], folder: Path | None, pools: bool, options: argparse.Namespace) -> None:
    """`folder` holds the runs, if several were asked for."""
    from hvdtrain.evaluation.pooling import pooled
    from hvdtrain.evaluation.results import describe

    if folder and not pools:
        _show({"runs": [each.facts for each in found]}, "", options)
        return
    whole = pooled(folder, found) if folder else found[0]
    blank_line = "\n" if pools else ""  # after the line of each fold
    _show(whole.facts, blank_line + describe(whole.facts, whole.totals), options)
    if pools and options.predictions:
        _write_pooled_predictions(whole, options.predictions)
    suspects = None
    if options.suspects or (pools and options.report):
        suspects = _find_suspects(whole, options.suspects)
    if options.report:
        from hvdtrain.evaluation.report import render

        page = render(whole, suspects)
        with writing(options.report, "--report"):
            write_text(options.report, page)


def _write_pooled_predictions(whole: "Evaluation", file: Path) -> None:
    from hvdtrain.evaluation.predictions import CsvFile, in_words
    from hvdtrain.runtime.ranks.world import World
    from hvdtrain.runtime.supervision.heartbeat import Heartbeat

    assert whole.scored
    head = whole.scored.head
    with CsvFile(World(Heartbeat()), file, head, split=whole.facts["val_split"]) as table:
        table.add(in_words(whole.scored.outputs, head, whole.source, head.names))


def _find_suspects(whole: "Evaluation", file: Path | None) -> list["Suspect"]:
    from hvdtrain.evaluation import suspects
    from hvdtrain.evaluation.scored import MAX_LOGITS

    if not whole.scored:
        raise UserError(
            f"--suspects needs real images, with at most {MAX_LOGITS:,} logits in all. Score fewer at once."
        )
    found = suspects.find(whole.scored)
    if file:
        with writing(file, suspects.FLAG):
            write_text(file, suspects.as_csv(found, whole.source, whole.facts["task"], whole.facts["val_split"]))
        with suppress(BrokenPipeError):
            show(f"Wrote {len(found):,} suspect labels to {file}", file=sys.stderr)
    return found


def _show(facts: dict[str, Any], text: str, options: argparse.Namespace) -> None:
    if options.json or text:
        _print(to_json(facts) if options.json else text)
    if options.output:
        with writing(options.output, "--output"):
            write_json(options.output, facts)


def _print(text: str) -> None:
    with suppress(BrokenPipeError):  # piped into head
        print(text, flush=True)
