"""Trains a recipe under any launcher, or resumes its run."""

import gc
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from hvdtrain.config import Config
from hvdtrain.config.flags import settings_help
from hvdtrain.errors import EXIT_FINISHED, EXIT_STOPPED, JobError, Status
from hvdtrain.runs.command import Command
from hvdtrain.runs.reading_commands import read_command
from hvdtrain.runs.slurm_jobs import recording_refusal
from hvdtrain.runtime.job import exit_job, start_job
from hvdtrain.runtime.ranks.launcher import detect
from hvdtrain.runtime.supervision import streams
from hvdtrain.runtime.supervision.stopping import StopSignals
from hvdtrain.training.start import training_job

USAGE = """usage: hvdtrain train --config FILE [--setting VALUE ...]
       hvdtrain train --run-dir RUN                   resumes that run
       hvdtrain train --from RUN [--lr X --epochs N]  branches from it"""
EXITS = "exit codes: 0 finished, 2 bad input or set-up, 75 stopped with a checkpoint, 1 anything else"


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    if {"-h", "--help"} & set(arguments):
        if detect().rank == 0:
            print(f"{USAGE}\n\n{__doc__}\n\n{settings_help()}\n\n{EXITS}")
        return EXIT_FINISHED
    try:
        with recording_refusal(arguments):
            command = read_command(arguments)
            code = _dry_run(command.config, signals) if command.config.dry_run else _train(command, signals)
    except JobError as error:
        code = error.exit_code
    exit_job(code)


def _train(command: Command, signals: StopSignals) -> int:
    streams.forgive_failed_writes()
    gc.disable()  # the imports make no garbage, and looking for some delays every restart
    with training_job(command.config, signals) as (job, tracker):
        from hvdtrain.training import run

        gc.freeze()
        gc.enable()
        summary = run.train(job, tracker, command, run.Supplied())
    return EXIT_STOPPED if summary["status"] == Status.STOPPED else EXIT_FINISHED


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
