"""Puts a timeout on every wait, and has one rank report each failure."""

import faulthandler
import os
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from hvdtrain import shared_files
from hvdtrain.errors import FailureReason, UserError, lack_of_room
from hvdtrain.files import before_writing, read_json, write_json
from hvdtrain.runtime.network import nccl_log
from hvdtrain.runtime.options import RuntimeOptions
from hvdtrain.runtime.ranks.connect import is_horovod_error
from hvdtrain.runtime.ranks.launcher import Launch
from hvdtrain.runtime.supervision import batch_script, blame
from hvdtrain.runtime.supervision.batch_script import Note
from hvdtrain.runtime.supervision.blame import Failure
from hvdtrain.runtime.supervision.heartbeat import Heartbeat, Phase
from hvdtrain.runtime.supervision.rescue import Rescue
from hvdtrain.runtime.supervision.ring import Disconnection, Ring
from hvdtrain.runtime.supervision.stopping import StopSignals, leave, say_error, wait_until

if TYPE_CHECKING:
    from hvdtrain.runtime.ranks.topology import Topology

TICK_SECONDS = 0.2
ROLL_CALL_SECONDS = 4
LISTEN_SECONDS = 1  # a rank that has waited so long looks this often for another's roll call
LINK_SECONDS = 20  # NCCL has done its own retrying by the time that it warns
IMPORT_SECONDS = 8  # until the first step ends, a short --stall-timeout must not take a slow import for a stall
FAILURE_FILE = "failure.json"


class Watchdog:
    """Ranks that cannot talk to each other still share `folder`. Nothing is written there until something is wrong."""

    def __init__(
        self,
        launch: Launch,
        heartbeat: Heartbeat,
        signals: StopSignals,
        folder: Path,
        options: RuntimeOptions,
        interface: str,
    ) -> None:
        self.launch = launch
        self.heartbeat = heartbeat
        self.signals = signals
        self._folder = folder
        self._interface = interface
        self._stall_timeout = options.stall_timeout
        self._timeout = min(options.start_timeout, options.stall_timeout + IMPORT_SECONDS)
        self._connected = False
        self._on_failure: Callable[[Failure], None] = lambda _: None
        presumed_host = socket.gethostname() if launch.on_one_node else "its node"
        self._hosts = list(launch.hosts) or [presumed_host] * launch.size
        self.ring = Ring()
        self._rescue: Rescue | None = None  # once there are steps to lose
        self._local_pids: dict[int, int] = {}
        self._folder_is_temporary = True
        self._nccl = nccl_log.of_this_process()
        self._passed_on = 0.0
        self._last_listened = 0.0
        self._unlimited_since: float | None = None
        self._last_reminder = 0.0
        self._ended = threading.Event()
        self._failing = threading.RLock()
        if launch.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)  # an earlier launch may have had the same token
        self._earlier_reports = self._read_reports()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def watch_ranks(self, topology: "Topology") -> None:
        self._connected = True
        self._timeout = self._stall_timeout + IMPORT_SECONDS
        if self.launch.size > 1:
            self.heartbeat.share_in(self._folder, self._stall_timeout)
        self._hosts = topology.hosts
        members = topology.members
        visible = [rank for rank in topology.neighbours if members[rank].pid_namespace == topology.me.pid_namespace]
        self._local_pids = {rank: members[rank].pid for rank in visible if rank != topology.rank}

    def after_step(self, step: int) -> None:
        self.heartbeat.step = step
        self._timeout = self._stall_timeout

    def move_to(self, folder: Path, on_failure: Callable[[Failure], None]) -> None:
        """Once the run has a folder."""
        self._crash_file = blame.crash_file(folder, self.launch.rank).open("w")
        faulthandler.enable(self._crash_file)
        self._folder = folder
        self._on_failure = on_failure
        self._folder_is_temporary = False
        self.heartbeat.share_in(folder, self._stall_timeout)

    @contextmanager
    def allowing(self, seconds: float) -> Iterator[None]:
        """For a wait that has an end of its own."""
        self._timeout += seconds
        yield
        self._timeout -= seconds

    @contextmanager
    def unlimited(self, phase: str) -> Iterator[None]:
        """For a user's code, which gives no sign of progress. It is no stall while this process runs."""
        self._unlimited_since = time.monotonic()
        with self.heartbeat.doing(phase):
            yield
        self._unlimited_since = None
        self.heartbeat.beat()

    def rescue_with(self, rescue: Rescue) -> None:
        self._rescue = rescue

    def expect_exits(self) -> None:
        """Call it before the last collective, after which a neighbour's exit is no failure."""
        self.ring.stop_watching()

    def close(self) -> None:
        self.ring.close()
        self._ended.set()
        if not self._folder_is_temporary:
            faulthandler.disable()
            self._crash_file.close()
            Path(self._crash_file.name).unlink(missing_ok=True)
        elif self.launch.rank == 0:
            shutil.rmtree(self._folder, ignore_errors=True)

    def report(self, failure: Failure) -> None:
        """For a failure that all ranks know of. One of them calls it, while the others wait."""
        self._speak(failure)
        if self._rescue:
            self._rescue.run(failure, alone=True)
        Note.EXIT_CODE.leave(failure.reason.exit_code)

    def _speak(self, failure: Failure) -> None:
        with suppress(Exception):  # a full disk must not hide the message
            self._on_failure(failure)
        say_error(failure.message, failure.details)

    def describe(self, error: BaseException) -> Failure:
        rank = self.launch.rank
        host = socket.gethostname()
        error = lack_of_room(error) or error
        if isinstance(error, UserError):
            return Failure(f"rank {rank} on {host}: {error}", error.reason, rank, host)
        where = f"rank {rank} on {host} failed in {self.heartbeat.phase} at step {self.heartbeat.step}"
        details = "".join(traceback.format_exception(error))
        return Failure(f"{where}: {type(error).__name__}: {error}", FailureReason.ERROR, rank, host, details)

    def fail_with(self, error: BaseException) -> NoReturn:
        """For an exception that only this rank may know of."""
        with self._failing:
            if not self._connected and self.heartbeat.phase == Phase.CONNECTING:
                self.fail(blame.unconnected(self._roll_call(), self._hosts, f"could not connect ({error})"))
            if not is_horovod_error(error):
                self.fail(self.describe(error))
            # "Horovod has been shut down" is the echo of a failure elsewhere.
            if cause := self._neighbour_death(wait=0.2) or blame.crashed(self._folder, self._hosts):
                self.fail(cause)
            if "nccl" in str(error).lower():
                self._fail_for_nccl(str(error), self._nccl_warnings())
            reports = self._roll_call()
            if "cuda" in str(error).lower() and len(reports) == self.launch.size:  # so it is this rank's own GPU
                self.fail(self.describe(error))
            self.fail(blame.with_nccl_warnings(blame.lost(reports, self._hosts, str(error)), reports))

    def fail(self, failure: Failure) -> NoReturn:
        """The first rank to get here speaks for the job; the others leave in silence once it has."""
        with self._failing:
            self._nccl.read()
            claim = self._folder / FAILURE_FILE
            before_writing(claim)
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                claim.touch(exist_ok=False)
            except FileExistsError:
                self._follow()
            except OSError:
                pass  # better said twice than never
            self._speak(failure)
            with suppress(OSError):
                write_json(claim, asdict(failure), durable=False)
            self._wind_up(failure)
            if self._folder_is_temporary:
                time.sleep(1)  # for the others to read the claim
                shutil.rmtree(self._folder, ignore_errors=True)
            leave(failure.reason.exit_code)

    def _follow(self) -> NoReturn:
        """Leaving sooner would make the launcher kill the rank that is still reporting."""
        claim = self._folder / FAILURE_FILE
        wait_until(lambda: bool(shared_files.read_json(claim)), ROLL_CALL_SECONDS)
        failure = Failure.from_report(read_json(claim))
        self._wind_up(failure)
        if self._folder_is_temporary:
            time.sleep(1.5)
        leave(failure.reason.exit_code)

    def _wind_up(self, failure: Failure) -> None:
        """The note comes last, since whoever reads it ends the ranks that are left."""
        self.ring.close()
        if self._rescue:
            self._rescue.run(failure)
        # A bare launcher ends a frozen rank itself, and would report our signal as the job's exit code.
        would_linger = not self.launch.ends_job_on_failure or batch_script.folder()
        if failure.reason is FailureReason.STALL and would_linger and failure.rank in self._local_pids:
            with suppress(OSError):
                os.kill(self._local_pids[failure.rank], signal.SIGKILL)
        Note.EXIT_CODE.leave(failure.reason.exit_code)

    def _watch(self) -> None:
        while not self._ended.is_set():
            if death := self._neighbour_death(wait=TICK_SECONDS):
                self.fail(death)
            self._vouch_for_unlimited_work()
            if self.heartbeat.stalled_for(self._timeout) and not self._ended.is_set():
                self._on_stall()
            self._answer_roll_call()
            self._listen_to_nccl()

    def _vouch_for_unlimited_work(self) -> None:
        """It may hang all the same, so the user hears of it once in every stall timeout."""
        since = self._unlimited_since
        if since is None:
            return
        self.heartbeat.beat()
        now = time.monotonic()
        if now - max(since, self._last_reminder) < self._stall_timeout:
            return
        self._last_reminder = now
        where = f"rank {self.launch.rank} on {socket.gethostname()} has been in {self.heartbeat.phase}"
        with suppress(OSError):
            print(f"WARNING: {where} for {now - since:.0f} s. The job waits for it.", file=sys.stderr, flush=True)

    def _listen_to_nccl(self) -> None:
        """A warning and then no progress: a broken link ends the job, and any other warning is passed on."""
        warnings = self._nccl_warnings()
        if not warnings or not self.heartbeat.stalled_for(LINK_SECONDS) or self._ended.is_set():
            return
        rank = self.launch.rank
        host = socket.gethostname()
        if broken := list(filter(nccl_log.BROKEN_LINK.search, warnings)):
            self._fail_for_nccl(f"a link broke, and nothing has moved for {LINK_SECONDS} s", broken)
        if self._passed_on < self.heartbeat.last_beat:
            self._passed_on = time.monotonic()
            print(f"WARNING: still waiting.{blame.quote_nccl(rank, host, warnings)}", file=sys.stderr, flush=True)

    def _fail_for_nccl(self, what: str, warnings: list[str]) -> NoReturn:
        """The rank that NCCL complains on is only a witness, if another has gone."""
        with self._failing:
            reports = self._roll_call()
            cause = blame.nccl_failed(self.launch.rank, socket.gethostname(), what, warnings)
            if len(reports) < self.launch.size:
                cause = blame.with_nccl_warnings(blame.lost(reports, self._hosts, what), reports)
            self.fail(blame.crashed(self._folder, self._hosts) or cause)

    def _nccl_warnings(self) -> list[str]:
        """Those that the job has not outlived. The host runs ahead of the GPU, so it may beat on for a moment."""
        return self._nccl.warnings(since=self.heartbeat.last_beat - LINK_SECONDS / 2)

    def _on_stall(self) -> None:
        is_importing = not self._connected and self.heartbeat.phase != Phase.CONNECTING
        if is_importing and not self.heartbeat.stalled_for(5 * self._timeout):
            return  # importing torch from a shared file system can take minutes
        with self._failing:
            reports = self._roll_call()
            if not self._connected:
                self.fail(blame.unconnected(reports, self._hosts, f"did not connect within {self._timeout:g} s"))
            stall = blame.with_nccl_warnings(blame.stalled(reports, self._hosts, self._timeout), reports)
            self.fail(blame.crashed(self._folder, self._hosts) or stall)

    def _neighbour_death(self, wait: float) -> Failure | None:
        if not (disconnection := self.ring.wait_for_disconnection(wait)):
            return None
        rank = self.ring.next_rank
        if disconnection is Disconnection.SILENT:
            return blame.unreachable(rank, self._hosts[rank])
        after_sigterm = self.signals.received == signal.SIGTERM
        return blame.crashed(self._folder, self._hosts) or blame.killed(rank, self._hosts[rank], after_sigterm)

    def _roll_call(self) -> blame.Reports:
        """Says where this rank is, and reads what the others say."""
        own = self._whereabouts()
        try:
            self._write_report(own)
        except OSError:  # then the others' silence means nothing
            others = dict.fromkeys(range(self.launch.size), own | {"in_collective": True})
            return others | {self.launch.rank: own}
        deadline = time.monotonic() + ROLL_CALL_SECONDS
        while time.monotonic() < deadline and len(self._report_files()) < self.launch.size:
            if shared_files.exists(self._folder / FAILURE_FILE):
                self._follow()
            time.sleep(TICK_SECONDS)
        return self._new_reports() | {self.launch.rank: own}

    def _answer_roll_call(self) -> None:
        """A rank that only waits may have noticed nothing, and its silence would be taken for its death."""
        is_due = time.monotonic() - self._last_listened > LISTEN_SECONDS
        is_quiet = self._unlimited_since is not None or self.heartbeat.stalled_for(LISTEN_SECONDS)
        if not (self._connected and is_due and is_quiet):
            return
        self._last_listened = time.monotonic()
        calls = {path.name for path in self._report_files()}
        if calls and f"rank-{self.launch.rank}.json" not in calls and not self._ended.is_set():
            with suppress(OSError):
                self._write_report(self._whereabouts())

    def _whereabouts(self) -> dict[str, Any]:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        return {
            "host": socket.gethostname(),
            "interface": self._interface,
            "phase": self.heartbeat.phase,
            "step": self.heartbeat.step,
            "in_collective": self.heartbeat.in_collective,
            "stack": "".join(traceback.format_stack(frame, limit=12)),
            "nccl": self._nccl_warnings(),
            "time": time.time(),
        }

    def _write_report(self, report: dict[str, Any]) -> None:
        before_writing(self._folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        write_json(self._folder / f"rank-{self.launch.rank}.json", report, durable=False)

    def _report_files(self) -> list[Path]:
        return shared_files.glob(self._folder, "rank-*.json")

    def _read_reports(self) -> blame.Reports:
        return {int(path.stem.removeprefix("rank-")): read_json(path) for path in self._report_files()}

    def _new_reports(self) -> blame.Reports:
        found = self._read_reports()
        return {rank: report for rank, report in found.items() if report and report != self._earlier_reports.get(rank)}
