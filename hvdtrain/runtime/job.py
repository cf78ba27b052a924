"""The life of a job: what must come before MPI starts, and how every way out ends in one message."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from hvdtrain.errors import HostFault, JobError, UserError
from hvdtrain.runtime.console import Console
from hvdtrain.runtime.forkserver import start_forkserver
from hvdtrain.runtime.network import nccl_log
from hvdtrain.runtime.network.choice import Choice
from hvdtrain.runtime.network.site import read_site
from hvdtrain.runtime.options import RuntimeOptions, runs_folder
from hvdtrain.runtime.ranks.connect import connect, disconnect, prepare_environment
from hvdtrain.runtime.ranks.launcher import Launch, detect
from hvdtrain.runtime.supervision.batch_script import Note
from hvdtrain.runtime.supervision.blame import Failure
from hvdtrain.runtime.supervision.heartbeat import Heartbeat
from hvdtrain.runtime.supervision.stopping import StopSignals, leave
from hvdtrain.runtime.supervision.watchdog import Watchdog
from hvdtrain.runtime.terminal import terminal_width

if TYPE_CHECKING:  # torch is imported only once the forkserver is importing its own
    from hvdtrain.runtime.ranks.topology import Topology
    from hvdtrain.runtime.ranks.world import World


@dataclass(frozen=True)
class Job:
    """What a rank has once all have connected. Each member keeps its own state."""

    options: RuntimeOptions
    launch: Launch
    network: Choice
    world: "World"
    topology: "Topology"
    heartbeat: Heartbeat
    watchdog: Watchdog
    signals: StopSignals
    console: Console
    cleanup: ExitStack  # unwound after any failure has been recorded
    has_forkserver: bool


@contextmanager
def start_job(
    options: RuntimeOptions, signals: StopSignals, worker_module: str = "", quiet: bool = False
) -> Iterator[Job]:
    """Connects the ranks, and watches over them. With a `worker_module`, the job can start worker processes.

    A JobError comes out on every rank, already reported. Any other error on one of many ranks ends the process.
    """
    launch = detect()
    heartbeat = Heartbeat()
    network = prepare_environment(options, launch)
    has_forkserver = bool(worker_module) and options.wants_workers and start_forkserver(worker_module)
    if launch.local_rank == 0:
        Note.HOST.leave(network.interface, suffix=os.uname().nodename)
    run_dir = options.run_dir or runs_folder()
    meeting_place = run_dir / f".start-{launch.token if launch.size > 1 else os.getpid()}"
    with ExitStack() as cleanup:
        if launch.size > 1:
            cleanup.enter_context(nccl_log.of_this_process().capturing(read_site().settings))
        watchdog = Watchdog(launch, heartbeat, signals, meeting_place, options, str(network.interface))
        cleanup.callback(watchdog.close)
        try:
            world = connect(launch, network, heartbeat, meeting_place)
        except UserError:
            raise
        except Exception as error:
            watchdog.fail_with(error)
        console = _console(options, world.is_root, quiet)
        try:
            from hvdtrain.runtime.ranks.topology import survey

            topology = survey(world, options.device, network)
            watchdog.watch_ranks(topology)
            if world.size > 1 and (address := network.interface.address):
                watchdog.ring.join(str(address.ip), world.rank, world.gather)
            yield Job(
                options=options,
                launch=launch,
                network=network,
                world=world,
                topology=topology,
                heartbeat=heartbeat,
                watchdog=watchdog,
                signals=signals,
                console=console,
                cleanup=cleanup,
                has_forkserver=has_forkserver,
            )
        except JobError as error:
            console.close_bar()
            if world.is_root:
                _report(error, watchdog)
            _end_together(world, watchdog)
            raise
        except Exception as error:
            console.close_bar()
            if world.size > 1:
                watchdog.fail_with(error)
            failure = watchdog.describe(error)
            watchdog.report(failure)
            raise JobError(failure.message, failure.reason) from error
        _end_together(world, watchdog)


def _report(error: JobError, watchdog: Watchdog) -> None:
    host = None
    if isinstance(error, HostFault):
        Note.BAD_HOSTS.leave(" ".join(error.hosts))
        host = error.hosts[0]
    watchdog.report(Failure(str(error), error.reason, host=host))


def _console(options: RuntimeOptions, speaks: bool, quiet: bool) -> Console:
    width = None
    if speaks and options.progress != "lines":
        width = terminal_width() or (100 if options.progress == "bar" else None)
    return Console(speaks=speaks, width=width, stream=sys.stderr if quiet else sys.stdout)


def _end_together(world: "World", watchdog: Watchdog) -> None:
    """No rank leaves before rank 0 has saved and spoken, since a launcher kills the rest when one does."""
    watchdog.expect_exits()
    try:
        world.barrier("end")
    except Exception as error:
        watchdog.fail_with(error)


def exit_job(code: int) -> NoReturn:
    """For the command line, after the job has ended on all ranks."""
    if detect().rank == 0:
        Note.EXIT_CODE.leave(code)
    disconnect(on_delay=lambda: leave(code))
    leave(code)
