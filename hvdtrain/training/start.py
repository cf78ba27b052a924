"""Starts the job of a training. It imports no torch, so that the forkserver can import its own meanwhile."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from hvdtrain.config import Config
from hvdtrain.data.loading import WORKER_MODULE
from hvdtrain.runs import provenance
from hvdtrain.runtime.job import Job, start_job
from hvdtrain.runtime.options import runs_folder
from hvdtrain.runtime.ranks import containers
from hvdtrain.runtime.ranks.launcher import detect
from hvdtrain.runtime.supervision.stopping import StopSignals
from hvdtrain.tracking.process import TrackerProcess


@contextmanager
def training_job(config: Config, signals: StopSignals) -> Iterator[tuple[Job, TrackerProcess]]:
    with trackers_for(config, runs=1) as (tracker,), start_job(config.runtime, signals, WORKER_MODULE) as job:
        yield job, tracker


@contextmanager
def trackers_for(config: Config, runs: int) -> Iterator[list[TrackerProcess]]:
    """One for each run of this process. Nothing may fork once MPI has started, so this comes before the first job."""
    containers.require_lasting(config.run_dir or runs_folder())
    is_root = detect().rank == 0
    if is_root:
        provenance.commits(os.getcwd())
    with ExitStack() as cleanup:
        tracker = config.track if is_root else None
        yield [cleanup.enter_context(closing(TrackerProcess(tracker))) for _ in range(runs)]
