"""One rank of a user's script. The script is a child process, and this one watches it and the next rank's guard."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil

from hvdtrain.errors import EXIT_FAILED, EXIT_STOPPED
from hvdtrain.runtime.options import RuntimeOptions
from hvdtrain.runtime.ranks import script_variables, spawn
from hvdtrain.runtime.ranks.connect import choose_network
from hvdtrain.runtime.ranks.launcher import detect
from hvdtrain.runtime.ranks.rendezvous import Met, meeting
from hvdtrain.runtime.ranks.resources import raise_soft_limits
from hvdtrain.runtime.ranks.secret import SecretFile
from hvdtrain.runtime.scripts import failures
from hvdtrain.runtime.scripts.connecting import variables_for_script
from hvdtrain.runtime.supervision import blame
from hvdtrain.runtime.supervision.batch_script import ASKED, Note
from hvdtrain.runtime.supervision.ring import Disconnection, Ring
from hvdtrain.runtime.supervision.stopping import StopSignals, leave, wait_until

PR_SET_CHILD_SUBREAPER = 36
TICK_SECONDS = 0.05
LOOK_SECONDS = 1  # between looks at the shared folder
GRACE_SECONDS = 5  # for a script to end by itself, before it is killed
PROGRESS_SECONDS = 600  # a script that has run so long is taken to have saved new work
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def run_rank(words: list[str], options: RuntimeOptions, resumes: bool, signals: StopSignals, job_dir: Path) -> int:
    """Returns the job's exit code, once the script has ended on all ranks or has failed on one."""
    launch = detect()
    raise_soft_limits()
    network = choose_network(options, launch)
    assert network.interface.address is not None
    address = str(network.interface.address.ip)
    Note.HOST.leave(network.interface, suffix=os.uname().nodename)
    with ExitStack() as cleanup:
        ring = cleanup.enter_context(closing(Ring()))
        with _time_limit_to_connect(launch.rank, str(network.interface), options.start_timeout):
            secret_file = cleanup.enter_context(closing(SecretFile(job_dir / f".start-{launch.token}")))
            met = cleanup.enter_context(meeting(launch, address, secret_file))
            variables = variables_for_script(launch, network, met, address)
            if launch.size > 1:
                ring.join(address, met.rank, met.gather)
        if met.rank == 0:
            if resumes:
                Note.RESUMES.leave(ASKED)
            Note.SCRIPT_BEGAN.leave()
        return Guard(_start(words, met.rank, variables), met, ring, signals, resumes).watch()


@contextmanager
def _time_limit_to_connect(rank: int, interface: str, seconds: float) -> Iterator[None]:
    def give_up() -> None:
        tried = f"{failures.who(rank)} tried {interface}"
        advice = "Check that all ranks start and share this folder, or pass --interface before the script's name."
        failures.report(rank, f"The ranks did not connect within {seconds:g} s: {tried}. {advice}")
        Note.EXIT_CODE.leave(EXIT_FAILED)
        leave(EXIT_FAILED)

    timer = threading.Timer(seconds, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _start(words: list[str], rank: int, variables: dict[str, str]) -> "subprocess.Popen[bytes]":
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # so that a dead script's own children can be found
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "hvdtrain.runtime.scripts.main", str(rank), *words],
        env=script_variables.environment_with(variables),
        close_fds=False,  # MPICH hands a rank its connection as a descriptor
        preexec_fn=lambda: spawn.end_with_parent(signal.SIGKILL),
    )


class Guard:
    def __init__(
        self, script: "subprocess.Popen[bytes]", met: Met, ring: Ring, signals: StopSignals, resumes: bool
    ) -> None:
        self._script = script
        self._met = met
        self._ring = ring
        self._signals = signals
        self._resumes = resumes
        self._began = time.monotonic()
        self._last_look = self._began
        self._is_stopping = False
        self._is_out_of_time = False

    def watch(self) -> int:
        while (code := self._script.poll()) is None:
            self._pass_on_signal()
            if self._has_job_failed():
                return self._end_after_failure()
        is_expected = code == 0 or str(code) == Note.EXIT_CODE.read() == str(EXIT_STOPPED)
        if not (is_expected or Note.SCRIPT_STOPPING.read() is not None):
            return self._after_own_failure(code)
        self._met.give(code, "ended")
        while not self._have_all_ended():
            if self._has_job_failed():
                return self._end_after_failure()
        return self._conclude(code)

    def _has_job_failed(self) -> bool:
        """Waits for one tick. It also passes on a request to stop."""
        disconnection = self._ring.wait_for_disconnection(TICK_SECONDS)
        if not disconnection and time.monotonic() - self._last_look < LOOK_SECONDS:
            return False
        self._last_look = time.monotonic()
        if failures.first_failure() or failures.has_run_reported():
            return True
        if not disconnection:
            self._pass_on_stop()
            return False
        self._ring.stop_watching()
        if failures.has_live_run() or Note.SCRIPT_ENDED.read() is not None:
            return False
        rank = self._ring.next_rank
        host = self._met.hosts[rank]
        failure = blame.gone(rank, host) if disconnection is Disconnection.CLOSED else blame.unreachable(rank, host)
        failures.report(self._met.rank, failure.message)
        return True

    def _pass_on_signal(self) -> None:
        number = self._signals.received
        self._signals.received = 0
        has_ended = number and (failures.first_failure() or Note.EXIT_CODE.read())  # then it is the launcher's clean-up
        if number in ENDING_SIGNALS and not has_ended:
            Note.STOP_SIGNAL.leave()
            self._stop(number)
        elif number:
            self._script.send_signal(number)

    def _pass_on_stop(self) -> None:
        """A run of hvdtrain's reads these notes itself. A script that cannot resume gets all the time that is left."""
        if self._is_stopping or Note.ATTEMPT.read() is not None:
            return
        self._is_out_of_time = self._resumes and Note.STOP_TIME_LIMIT.read() is not None
        if self._is_out_of_time or Note.STOP_SIGNAL.read() is not None:
            self._stop(signal.SIGTERM)

    def _stop(self, number: int) -> None:
        self._is_stopping = True
        Note.SCRIPT_STOPPING.leave("time limit" if self._is_out_of_time else "signal")
        self._script.send_signal(number)

    def _have_all_ended(self) -> bool:
        if self._met.rank == 0:
            return self._met.have_all_given("ended")
        return time.monotonic() - self._last_look < TICK_SECONDS and Note.SCRIPT_ENDED.read() is not None

    def _conclude(self, own_code: int) -> int:
        if self._met.rank == 0:
            codes = self._met.gather(own_code, "ended")
            code = spawn.as_exit_code(next(filter(None, codes), 0))
            if Note.SCRIPT_STOPPING.read() == "time limit":
                Note.ADVANCED.leave()
                Note.OUT_OF_TIME.leave()
                code = EXIT_STOPPED
            Note.EXIT_CODE.leave_if_first(str(code))
            Note.SCRIPT_ENDED.leave()
        return int(Note.EXIT_CODE.read() or spawn.as_exit_code(own_code))

    def _after_own_failure(self, code: int) -> int:
        if failures.has_live_run():  # the other ranks save and report, and must not be ended before that
            _kill_all_children()
            return spawn.as_exit_code(code)
        if not failures.has_run_reported():
            message = f"{failures.who(self._met.rank)} {_describe_exit(code)}"
            failures.report(self._met.rank, message, spawn.as_exit_code(code))
        return self._end_after_failure()

    def _end_after_failure(self) -> int:
        """The note of the exit code comes last, since whoever reads it ends the ranks that are left."""
        failure = failures.first_failure()
        self._ring.close()
        if failure and failure["reporter"] != self._met.rank:
            self._script.terminate()
        wait_until(lambda: self._script.poll() is not None, GRACE_SECONDS)
        _kill_all_children()
        if self._resumes and time.monotonic() - self._began > PROGRESS_SECONDS:
            Note.ADVANCED.leave()
        code = failure.get("exit_code", EXIT_FAILED)
        Note.EXIT_CODE.leave_if_first(str(code))
        return int(Note.EXIT_CODE.read() or code)


def _describe_exit(code: int) -> str:
    if code > 0:
        return f"exited with code {code}."
    if code == -signal.SIGKILL:
        return "was killed. The kernel's out-of-memory killer is the usual cause: see dmesg or sacct."
    return f"was ended by signal {-code}: {signal.strsignal(-code)}."


def _kill_all_children() -> None:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
