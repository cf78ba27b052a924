"""Trains a recipe under any launcher, or resumes its run."""

import gc
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from hvdtrain.config import Config
from hvdtrain.config.flags import config_from_flags, settings_help
from hvdtrain.errors import EXIT_FINISHED, EXIT_STOPPED, JobError, Status
from hvdtrain.runtime.job import exit_job, start_job
from hvdtrain.runtime.ranks.launcher import detect
from hvdtrain.runtime.supervision import streams
from hvdtrain.runtime.supervision.stopping import StopSignals
from hvdtrain.training.start import training_job

USAGE = "usage: hvdtrain train --config FILE [--setting VALUE ...]"
EXITS = "exit codes: 0 finished, 2 bad input or set-up, 75 stopped with a checkpoint, 1 anything else"


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    if {"-h", "--help"} & set(arguments):
        if detect().rank == 0:
            print(f"{USAGE}\n\n{__doc__}\n\n{settings_help()}\n\n{EXITS}")
        return EXIT_FINISHED
    config, name = config_from_flags(arguments)
    try:
        code = _dry_run(config, signals) if config.dry_run else _train(config, name, signals)
    except JobError as error:
        code = error.exit_code
    exit_job(code)


def _train(config: Config, name: str, signals: StopSignals) -> int:
    streams.forgive_failed_writes()
    gc.disable()  # the imports make no garbage, and looking for some delays every restart
    with training_job(config, signals) as (job, tracker):
        from hvdtrain.training import run

        gc.freeze()
        gc.enable()
        summary = run.train(job, tracker, config, name, run.Supplied())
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
