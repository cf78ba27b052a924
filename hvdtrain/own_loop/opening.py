"""Opens the run of a user's loop, and closes it. It imports no torch, so that the forkserver can start first."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from hvdtrain.config import load_config
from hvdtrain.errors import EXIT_STOPPED, UserError, did_you_mean
from hvdtrain.runs import provenance
from hvdtrain.runtime.job import start_job
from hvdtrain.runtime.ranks import containers
from hvdtrain.runtime.ranks.launcher import detect
from hvdtrain.runtime.supervision import batch_script, streams
from hvdtrain.runtime.supervision.stopping import StopSignals

if TYPE_CHECKING:
    from hvdtrain.own_loop.run import Run

WORKER_MODULE = "hvdtrain.own_loop.loading"
SETTINGS = (
    *("seed", "micro_batch_size", "deterministic", "device", "threads", "num_workers"),
    *("checkpoint_minutes", "checkpoint_steps", "keep_checkpoints", "time_limit_minutes"),
    *("stall_timeout", "start_timeout", "interface", "host_allreduce", "require_infiniband"),
)


@contextmanager
def opened(run_dir: str | os.PathLike[str], settings: dict[str, Any]) -> Iterator["Run"]:
    if unknown := [name for name in settings if name not in SETTINGS]:
        hint = did_you_mean(unknown[0], SETTINGS) or f" It takes: {', '.join(SETTINGS)}."
        raise UserError(f"open_run has no setting {unknown[0]}.{hint}")
    config = load_config(**{"num_workers": 0, **settings}, run_dir=run_dir)
    assert config.run_dir
    containers.require_lasting(config.run_dir)
    streams.replace_closed()
    if detect().rank == 0:
        provenance.commits(os.getcwd())  # nothing may fork once MPI has started
    signals = StopSignals()
    try:
        with start_job(config.runtime, signals, WORKER_MODULE) as job:
            from hvdtrain.own_loop.run import Run
            from hvdtrain.runtime.supervision.votes import Stopped

            run = Run(job, config)
            stop_reason = None
            wants_to_exit = False
            try:
                yield run
            except Stopped as stop:
                stop_reason = stop.reason
            except SystemExit as request:
                if request.code:
                    raise
                wants_to_exit = True
            except Exception as error:
                run._fail(error)
                raise
            run._close(stop_reason)
    finally:
        signals.restore()
    if stop_reason:
        sys.exit(EXIT_STOPPED)  # what follows the block is for a run that has finished
    if job.world.is_root:
        batch_script.forget_finished_run()
    if wants_to_exit:
        sys.exit()
