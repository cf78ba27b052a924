"""Measures training throughput on this machine and data, and suggests flags and an sbatch command. It saves no run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hvdtrain.commands.arguments import Parser, positive
from hvdtrain.config import Config
from hvdtrain.config.loading import flag
from hvdtrain.data.loading import WORKER_MODULE
from hvdtrain.errors import JobError, UserError
from hvdtrain.files import to_json
from hvdtrain.runs import folds
from hvdtrain.runs.reading_commands import read_command
from hvdtrain.runtime.console import format_duration
from hvdtrain.runtime.options import runs_folder
from hvdtrain.runtime.supervision.stopping import StopSignals
from hvdtrain.runtime.text import join_lines, shell_line

EPILOG = "Give it the flags of `hvdtrain train`. On several ranks: hvdtrain launch -np N tune FLAGS"
BOTTLENECKS = {
    "step": "the model's step. More ranks or a faster device would help, and more workers would not.",
    "loader": "the loader. Give each rank more cores, or try `hvdtrain pack` or --stage-dir.",
    "ranks": "ranks waiting for each other. Run `hvdtrain doctor`, or try fewer ranks or --fp16-allreduce.",
    "validating": "validation. Validate less often with --val-epochs, or on fewer images.",
    "saving": "saving. Save less often with --val-epochs, or put --run-dir on a faster disk.",
}


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    parser = Parser("tune", __doc__, EPILOG)
    parser.add_argument(
        "--seconds", type=positive, default=120, help="roughly how many seconds to measure for [default: 120]"
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    options, flags = parser.parse_known_args(arguments)
    config = folds.first(read_command(flags)).config
    if config.dry_run:
        raise UserError("--dry-run is for `hvdtrain train`. Leave it out, since tune saves no run anyway.")
    run_dir = config.run_dir or runs_folder()
    place = next(folder for folder in (run_dir, *run_dir.parents) if folder.is_dir())  # on the run's file system
    # Loader processes can only be tried if their server starts before MPI does.
    workers = config.num_workers if "num_workers" in config.origin.overrides else 1
    runtime = replace(config.runtime, run_dir=place, num_workers=workers)
    from hvdtrain.runtime.job import exit_job, start_job

    try:
        with start_job(runtime, signals, WORKER_MODULE, quiet=options.json) as job:
            from hvdtrain.tuning.search import Search

            search = Search(job, config, options.seconds, place)
            report = search.report(search.best())
            report["flags"] = [*flags, *as_flags(report["settings"], config)]
            if job.world.is_root:
                print(to_json(report) if options.json else describe(report, config, job.world.size), flush=True)
    except JobError as error:
        exit_job(error.exit_code)
    exit_job(0)


def as_flags(settings: dict[str, Any], config: Config) -> list[str]:
    words = []
    for name, value in settings.items():
        if value != getattr(config, name) and not (name == "batch_size" and name in config.origin.overrides):
            words += [flag(name if value else f"no_{name}")] if isinstance(value, bool) else [flag(name), str(value)]
    return words


def describe(report: dict[str, Any], config: Config, ranks: int) -> str:
    seconds = {name: format_duration(value) for name, value in report["seconds"].items()}
    total = seconds.pop("total")
    parts = ", ".join(f"{name} {time}" for name, time in seconds.items())
    options = [f"--{name}={value}" for name, value in report["sbatch"].items()]
    start = ["train"] if ranks == 1 else ["launch", "-np", str(ranks)]
    run = f"Fold {config.fold} of {config.folds}" if config.fold else "The whole run"
    lines = [
        "",
        f"The bottleneck is {BOTTLENECKS[report['bottleneck']]}",
        f"Flags to use: {shell_line(as_flags(report['settings'], config)) or 'those that you gave'}",
        f"{run} should take {'at most ' if config.patience else ''}{total} here: {parts}.",
    ]
    if (fraction := report["timed_share_of_a_step"]) < 1:
        lines.append(f"A step is slow, so only {fraction:.0%} of its images were timed, and this estimate is rough.")
    lines += ["", "Here:", f"  {shell_line(['hvdtrain', *start, *report['flags']])}"]
    lines += ["On nodes like these, with a margin (`hvdtrain init .` writes the script):"]
    return join_lines([*lines, f"  {shell_line(['sbatch', *options, 'slurm/train.sh', *report['flags']])}"])
