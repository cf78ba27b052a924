"""Starts the job of a training. It imports no torch, so that the forkserver can import its own meanwhile."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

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
    containers.require_lasting(config.run_dir or runs_folder())
    # Nothing may fork once MPI has started.
    is_root = detect().rank == 0
    if is_root:
        provenance.commits(os.getcwd())
    tracker = TrackerProcess(config.track if is_root else None)
    with closing(tracker), start_job(config.runtime, signals, WORKER_MODULE) as job:
        yield job, tracker
