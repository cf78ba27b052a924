"""This start of the run, as the run folder records it: its lock, its log, and the summary that it ends with."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hvdtrain.config import Config
from hvdtrain.config.loading import refuse_credentials
from hvdtrain.errors import EXIT_BAD_INPUT, FailureReason, Status, UserError, unwritable_run_dir
from hvdtrain.files import before_writing, guarding, write_json
from hvdtrain.runs.foreign_files import refuse_foreign_files
from hvdtrain.runs.naming import default_run_dir
from hvdtrain.runtime.folder import cost
from hvdtrain.runtime.folder.lease import EXPIRY_SECONDS, Lease
from hvdtrain.runtime.folder.run_folder import Attempt, RunFolder
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.state import checkpoints
from hvdtrain.runtime.supervision.batch_script import Note
from hvdtrain.runtime.supervision.blame import Failure
from hvdtrain.runtime.supervision.rescue import Rescue, Survivor
from hvdtrain.runtime.supervision.stopping import fail_unconnected


class AttemptRecord:
    def __init__(self, job: Job, config: Config, name: str) -> None:
        self._job = job
        self.progress: dict[str, Any] = {}  # rank 0's lease carries it to `hvdtrain status`
        self.facts: dict[str, Any] = {"world_size": job.world.size}
        self._standing: Callable[[], dict[str, Any]] | None = None
        with job.heartbeat.doing("locking the run folder"), job.watchdog.allowing(EXPIRY_SECONDS):
            self.attempt = job.world.on_root(lambda: self._lock(config, name), "run-folder")
        self.run = self.attempt.run
        self._speaking = threading.RLock()
        self._is_leaving = False
        job.cleanup.enter_context(guarding(self.run.path, self._leave_unless_owner))
        job.world.on_each(self._report_failures_here, "attempt")

    def begin_training(self, standing: Callable[[], dict[str, Any]], step: int) -> None:
        """From here on, however the job ends, its summary says how far it came."""
        self._standing = standing
        self._job.heartbeat.step = step
        if self._job.world.is_root:
            cost.record(self.attempt, first_step=step)

    def rescue_by(self, survivor: Survivor) -> None:
        """From here on, a failure costs no finished step."""
        world = self._job.world
        self._job.watchdog.rescue = Rescue(survivor, self.attempt.folder, world.rank, world.size, self._tell_rescue)

    def summarise(self, status: Status, stop_reason: str, message: str, **more: Any) -> dict[str, Any]:
        summary = {"status": str(status), "stop_reason": str(stop_reason), "message": message} | self.facts
        summary |= (self._standing() if self._standing else {}) | more
        seconds = self._job.signals.seconds_since_start()
        cost.record_ending(self.attempt, summary, seconds, self.progress.get("step_seconds"))
        return self.attempt.write_summary(summary | cost.of_run(self.run))

    def _lock(self, config: Config, name: str) -> Attempt:
        job = self._job
        try:
            run = RunFolder(config.run_dir or default_run_dir(config, name))
        except OSError as error:
            raise UserError(f"Cannot make {Path('runs').absolute()}: {error.strerror}. Choose a --run-dir.") from None
        try:
            refuse_foreign_files(run, config)
            if not checkpoints.oldest_first(run):  # a run of an older release may have begun with them
                refuse_credentials(config)
        except OSError as error:
            raise unwritable_run_dir(run.path, error) from None
        lease = Lease(run, job.console.say)
        job.cleanup.callback(lease.release)
        lease.progress = self.progress
        lease.on_lost = lambda: before_writing(run.path)
        job.console.log_to(run.logs / "train.log")
        checkpoints.remove_unfinished(run)
        write_json(lease.attempt.folder / "ranks.json", {"hosts": job.topology.hosts}, durable=False)
        cost.record_beginning(lease.attempt, job.signals.started)
        Note.ATTEMPT.leave(lease.attempt.folder)
        return lease.attempt

    def _leave_unless_owner(self) -> None:
        """Comes before every write to the run folder, on any rank. The exit code is one that nothing restarts."""
        if self.attempt.owns_run():
            return
        with self._speaking:  # other threads wait here for the end
            if self._is_leaving:
                return  # for the note to the batch script, whose folder may lie in the run's
            self._is_leaving = True
            what = f"{self.run.path} was moved, removed or replaced"
            if self.attempt.has_successor():
                what = f"Another job took over {self.run.path}"
            self._job.console.close_bar()
            advice = "To go on from the last checkpoint, run again with the --run-dir that holds it."
            message = f"{what} while this job was using it, so this job writes nothing more. {advice}"
            fail_unconnected(self._job.launch, self._job.signals, message, EXIT_BAD_INPUT)

    def _report_failures_here(self) -> None:
        try:
            self.attempt.folder.mkdir(parents=True, exist_ok=True)  # NFS may not show it yet
            self._job.watchdog.move_to(self.attempt.folder, self._on_failure)
        except OSError as error:
            raise unwritable_run_dir(self.run.path, error) from None

    def _on_failure(self, failure: Failure) -> None:
        self._leave_unless_owner()
        self._job.console.close_bar()
        # A command that was refused has not touched the run, so the run's own summary stands.
        if self._standing or failure.reason is not FailureReason.BAD_INPUT or not self.run.summary.exists():
            self.summarise(**failure.summary_fields())
        self._log(f"{failure.details}\nerror: {failure.message}".lstrip())

    def _tell_rescue(self, outcome: str) -> None:
        with suppress(OSError):
            print(f"hvdtrain: {outcome}", file=sys.stderr, flush=True)
            self._log(outcome)
            if summary := self.attempt.summary():  # written before the save, so it counts those steps as lost
                write_json(self.run.summary, summary | cost.of_run(self.run))

    def _log(self, text: str) -> None:
        """From any rank: the console writes only on rank 0."""
        with (self.run.logs / "train.log").open("a", errors="backslashreplace") as log:
            log.write(f"{text}\n")
