"""The run's lock. On NFS and Lustre flock may not reach other nodes, so it is a lease that rank 0 renews."""

import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hvdtrain import shared_files
from hvdtrain.errors import UserError, unwritable_run_dir
from hvdtrain.files import before_writing, read_kernel_file, write_json
from hvdtrain.runtime.folder.run_folder import Attempt, RunFolder
from hvdtrain.runtime.ranks.launcher import slurm_owner
from hvdtrain.runtime.supervision.heartbeat import Stopwatch
from hvdtrain.runtime.supervision.watchdog import FAILURE_FILE
from hvdtrain.runtime.text import shell_word

RENEW_SECONDS = 3
EXPIRY_SECONDS = 60


def read_lease(attempt: Attempt) -> dict[str, Any]:
    return shared_files.read_json(attempt.folder / "lease.json")


def has_ended(attempt: Attempt) -> bool:
    """Known to have ended, without waiting for its lease to run out."""
    if attempt.number == 0 or shared_files.exists(attempt.folder / FAILURE_FILE):
        return True
    lease = read_lease(attempt)
    if lease.get("ended") or (not lease and attempt.summary()):  # a crash of the node may leave the lease empty
        return True
    theirs = lease.get("slurm", "")
    ours = slurm_owner()
    if theirs and theirs != ours and theirs.partition(".")[0] == ours.partition(".")[0]:
        return True
    return lease.get("machine") == _machine() and _started_at(lease["pid"]) != lease["started"]


def is_alive(attempt: Attempt, may_wait: bool = True) -> bool:
    """For a report, which cannot wait for the lease to run out.

    A date that looks old may be another clock's, so if it `may_wait`, it watches for the next renewal.
    """
    if has_ended(attempt):
        return False
    renewed = read_lease(attempt).get("renewed") or attempt.folder.stat().st_mtime
    looks_recent = abs(time.time() - renewed) < EXPIRY_SECONDS
    return looks_recent or (may_wait and bool(_next_renewal(attempt, 2 * RENEW_SECONDS)))


def _next_renewal(attempt: Attempt, seconds: float) -> dict[str, Any]:
    """Empty if none comes. Watching for one needs no two clocks to agree."""
    first_seen = read_lease(attempt)
    waited = Stopwatch()
    while not has_ended(attempt) and waited.read() < seconds:
        time.sleep(0.25)
        if (lease := read_lease(attempt)) and lease != first_seen and not lease["ended"]:
            return lease
    return {}


class Lease:
    """Making the next attempt's folder takes the run: of two jobs that try at once, mkdir lets one succeed."""

    def __init__(
        self, run: RunFolder, tell: Callable[[str], None], progress: Callable[[], dict[str, Any]] = dict
    ) -> None:
        """Each renewal carries what `progress` then gives."""
        self._progress = progress
        self._released = threading.Event()
        self._writing = threading.Lock()
        self._owner = {"host": socket.gethostname(), "pid": os.getpid(), "slurm": slurm_owner()}
        self._owner |= {"machine": _machine(), "started": _started_at(os.getpid())}
        try:
            for folder in (run.logs, run.checkpoints, run.tensorboard):
                folder.mkdir(parents=True, exist_ok=True)
            for folder in (run.path, run.checkpoints, run.tensorboard):
                write_json(folder / ".writable", {}, durable=False)
                (folder / ".writable").unlink(missing_ok=True)
            self.attempt = self._take(run, tell)
            self._renew()
        except OSError as error:
            raise unwritable_run_dir(run.path, error) from None
        threading.Thread(target=self._keep, name="lease", daemon=True).start()

    def release(self) -> None:
        self._released.set()
        if self.attempt.owns_run():
            with suppress(OSError):
                self.attempt.reserve.unlink(missing_ok=True)
                self._renew()

    def _take(self, run: RunFolder, tell: Callable[[str], None]) -> Attempt:
        while True:
            previous = run.latest_attempt()
            lease = _next_renewal(previous, 2 * RENEW_SECONDS)
            if not lease and not has_ended(previous):
                tell(f"The last job in {run.path} has gone quiet. Waiting up to {EXPIRY_SECONDS} s to be sure.")
                lease = _next_renewal(previous, EXPIRY_SECONDS - 2 * RENEW_SECONDS)
            if lease:
                job = f", Slurm job {lease['slurm'].partition('.')[0]}" if lease["slurm"] else ""
                raise UserError(
                    f"{run.path} is in use by a live job (pid {lease['pid']} on {lease['host']}{job}). "
                    f"Choose another --run-dir, or stop that job: touch {shell_word(run.stop_file)}"
                )
            attempt = Attempt(run, previous.number + 1, secrets.token_hex(8))
            with suppress(FileExistsError):
                attempt.claim()
                return attempt

    def _keep(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            if not self.attempt.owns_run():
                before_writing(self.attempt.run.path)  # which ends the job
                continue
            with suppress(OSError):  # a full disk is reported by the next checkpoint
                self._renew()

    def _renew(self) -> None:
        with self._writing:
            lease = self._owner | self._progress() | {"renewed": time.time(), "ended": self._released.is_set()}
            write_json(self.attempt.folder / "lease.json", lease, durable=False)


def _machine() -> str:
    """A pid means something only on the same host, and in the same container."""
    return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"


def _started_at(pid: int) -> str | None:
    """In clock ticks since boot, which tells a process from a later one with its pid."""
    fields = read_kernel_file(Path(f"/proc/{pid}/stat")).rpartition(")")[2].split()
    return fields[19] if fields and fields[0] not in "ZX" else None
