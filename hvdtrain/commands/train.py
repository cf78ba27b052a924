"""Trains a model, or resumes a run. To use several GPUs or nodes, see `hvdtrain launch`."""

import gc
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from hvdtrain.config import Config
from hvdtrain.config.flags import common_help, settings_help
from hvdtrain.data.loading import WORKER_MODULE
from hvdtrain.errors import EXIT_FINISHED, EXIT_STOPPED, JobError, Status
from hvdtrain.runs import folds
from hvdtrain.runs.command import Command
from hvdtrain.runs.reading_commands import read_command
from hvdtrain.runs.slurm_jobs import recording_refusal
from hvdtrain.runtime.job import exit_job, start_job
from hvdtrain.runtime.options import RuntimeOptions
from hvdtrain.runtime.ranks.launcher import detect
from hvdtrain.runtime.supervision import batch_script, streams
from hvdtrain.runtime.supervision.stopping import StopSignals
from hvdtrain.runtime.text import shell_word
from hvdtrain.training.start import trackers_for, training_job

USAGE = """usage: hvdtrain train --config FILE [--setting VALUE ...]
       hvdtrain train --run-dir RUN                   resumes that run
       hvdtrain train --config FILE --folds K         trains a run for each fold, in turn
       hvdtrain train --from RUN [--lr X --epochs N]  starts a new run as a branch of RUN"""
EXITS = "Exit codes: 0 finished, 2 bad input or set-up, 75 stopped with a checkpoint, 1 any other failure."


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    if {"-h", "--help"} & set(arguments):
        if detect().rank == 0:
            print(f"{USAGE}\n\n{__doc__}\n\n{common_help()}\n\n{settings_help()}\n\n{EXITS}")
        return EXIT_FINISHED
    try:
        with recording_refusal(arguments):
            command = read_command(arguments)
            if command.config.dry_run:
                code = _dry_run(folds.first(command).config, signals)
            else:
                streams.forgive_failed_writes()
                gc.disable()  # the imports make no garbage, and looking for some delays every restart
                code = _train_folds(command, signals) if folds.numbers(command.config) else _train(command, signals)
    except JobError as error:
        code = error.exit_code
    exit_job(code)


def _train(command: Command, signals: StopSignals) -> int:
    with training_job(command.config, signals) as (job, tracker):
        from hvdtrain.training import run

        _collect_garbage_again()
        summary = run.train(job, tracker, command, run.Supplied())
    return EXIT_STOPPED if summary["status"] == Status.STOPPED else EXIT_FINISHED


def _train_folds(command: Command, signals: StopSignals) -> int:
    """Each fold is a job of its own, on the same ranks. One that has finished is checked and left, as any run is."""
    config = command.config
    folds.refuse_array(config)
    folds.refuse_single_run(config)
    numbers = folds.numbers(config)
    options = config.runtime
    with trackers_for(config, len(numbers)) as trackers:
        for fold, tracker in zip(numbers, trackers, strict=True):
            with start_job(options, signals, WORKER_MODULE) as job:
                from hvdtrain.training import run

                _collect_garbage_again()
                command = run.with_folder(job, command)
                folder = shell_word(str(command.config.run_dir))
                job.console.say(f"Fold {fold} of {len(numbers)}, in {folder}")
                summary = run.train(job, tracker, folds.one(command, fold), run.Supplied())
                if summary["status"] == Status.STOPPED:
                    job.console.say(f"To go on with this fold and the later ones, use --run-dir {folder} instead.")
                    return EXIT_STOPPED
                if fold == numbers[-1]:
                    job.console.say(f"All {len(numbers)} folds are finished. Next: hvdtrain evaluate {folder}")
                elif job.world.is_root:  # before its lease ends, which `launch` would take for the end of the ranks
                    batch_script.forget_finished_run()
            options, signals = _for_next_run(options, signals)
    return EXIT_FINISHED


def _for_next_run(options: RuntimeOptions, signals: StopSignals) -> tuple[RuntimeOptions, StopSignals]:
    """Its cost is counted from now. The time limit and a stop signal hold for the whole command."""
    if options.time_limit_minutes is not None:
        options = replace(options, time_limit_minutes=options.time_limit_minutes - signals.seconds_since_start() / 60)
    later = StopSignals()
    if signals.received:
        later.received = signals.received
    return options, later


def _collect_garbage_again() -> None:
    """Once the imports are done. A later fold needs the memory of the one before it."""
    if gc.isenabled():
        gc.collect()
    else:
        gc.freeze()
        gc.enable()


def _dry_run(config: Config, signals: StopSignals) -> int:
    """It is often made on a login node, which has neither the job's GPUs nor its network."""
    signals.restore()
    options = replace(config.runtime, device="cpu" if config.device == "cpu" else "auto")
    if detect().size == 1:
        options = replace(options, interface=None)
    with start_job(options, signals, quiet=True) as job:
        from hvdtrain.training.dry_run import dry_run

        text = dry_run(job, config)
        if job.world.is_root:
            with suppress(BrokenPipeError):  # piped into head
                print(text, flush=True)
    return EXIT_FINISHED
