"""The life of a job: what must come before MPI starts, and how every way out ends in one message."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from hvdtrain.cluster import containers
from hvdtrain.cluster.connect import connect, disconnect, expects_gpu, horovod_is_running, prepare_environment
from hvdtrain.cluster.launcher import Launch, detect
from hvdtrain.cluster.network import nccl_log
from hvdtrain.cluster.network.choice import Choice
from hvdtrain.cluster.network.site import read_site
from hvdtrain.cluster.supervision.batch_script import Note
from hvdtrain.cluster.supervision.blame import Failure
from hvdtrain.cluster.supervision.pulse import Pulse
from hvdtrain.cluster.supervision.stopping import StopSignals, leave, stop_signals_blocked
from hvdtrain.cluster.supervision.watchdog import Watchdog
from hvdtrain.cluster.terminal import terminal_width
from hvdtrain.config import Config
from hvdtrain.data.workers import start_forkserver
from hvdtrain.errors import HostFault, JobError, UserError
from hvdtrain.runs.console import Console
from hvdtrain.runs.tracking.beside import Beside

if TYPE_CHECKING:  # torch is imported only once the forkserver is importing its own
    from hvdtrain.cluster.topology import Topology
    from hvdtrain.cluster.world import World


@dataclass(frozen=True)
class Job:
    """What a rank has once all have connected. Each part keeps its own state."""

    launch: Launch
    network: Choice
    world: "World"
    topology: "Topology"
    pulse: Pulse
    watchdog: Watchdog
    signals: StopSignals
    console: Console
    cleanup: ExitStack  # unwound after any failure has been recorded
    has_forkserver: bool
    tracker: Beside


@contextmanager
def start_job(
    config: Config, signals: StopSignals, with_workers: bool = True, quiet: bool = False, trains: bool = False
) -> Iterator[Job]:
    """A JobError comes out on every rank, already reported. Any other error on one of many ranks ends the process."""
    launch, pulse = detect(), Pulse()
    network = prepare_environment(config, launch)
    needs_forkserver = with_workers and wants_workers(config)
    has_forkserver = needs_forkserver and start_forkserver(stop_signals_blocked, horovod_is_running())
    if launch.local_rank == 0:
        Note.HOST.leave(network.interface, suffix=os.uname().nodename)
    run_dir = config.run_dir or Path("runs").absolute()
    if trains:
        containers.require_lasting(run_dir)
    meeting_place = run_dir / f".start-{launch.token if launch.size > 1 else os.getpid()}"
    with ExitStack() as cleanup:
        tracker = cleanup.enter_context(closing(Beside(config.track if trains and launch.rank == 0 else None)))
        if launch.size > 1:
            cleanup.enter_context(nccl_log.of_this_process().capturing(read_site().settings))
        watchdog = Watchdog(launch, pulse, signals, meeting_place, config, str(network.interface))
        cleanup.callback(watchdog.close)
        try:
            world = connect(launch, network, pulse, meeting_place)
        except UserError:
            raise
        except Exception as error:
            watchdog.fail_with(error)
        console = _console(config, world.is_root, quiet)
        try:
            from hvdtrain.cluster.topology import survey

            topology = survey(world, config.device, network)
            watchdog.watch_ranks(topology)
            if world.size > 1 and (address := network.interface.address):
                watchdog.ring.join(str(address.ip), world.rank, lambda own: world.gather(own, "ring"))
            yield Job(
                launch, network, world, topology, pulse, watchdog, signals, console, cleanup, has_forkserver, tracker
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


def _console(config: Config, speaks: bool, quiet: bool) -> Console:
    width = None
    if speaks and config.progress != "lines":
        width = terminal_width() or (100 if config.progress == "bar" else None)
    return Console(speaks=speaks, width=width, stream=sys.stderr if quiet else sys.stdout)


def wants_workers(config: Config) -> bool:
    """Decoding threads would slow the launching of GPU kernels. On a CPU they cost nothing, and save a process."""
    if config.num_workers != "auto":
        return config.num_workers > 0
    return expects_gpu(config)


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
