"""This attempt, as the run folder records it: its lock, its log, and the summary that it ends with."""

import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from hvdtrain.errors import EXIT_BAD_INPUT, EXIT_FINISHED, EXIT_STOPPED, FailureReason, Status, unwritable_run_dir
from hvdtrain.files import before_writing, guarding, write_json
from hvdtrain.runtime.folder import cost
from hvdtrain.runtime.folder.lease import EXPIRY_SECONDS, Lease
from hvdtrain.runtime.folder.run_folder import Attempt, RunFolder
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.state import checkpoints
from hvdtrain.runtime.supervision.batch_script import Note
from hvdtrain.runtime.supervision.blame import Failure
from hvdtrain.runtime.supervision.heartbeat import Phase
from hvdtrain.runtime.supervision.rescue import Rescuable, Rescue
from hvdtrain.runtime.supervision.stopping import fail_unconnected
from hvdtrain.runtime.supervision.votes import StopReason
from hvdtrain.runtime.text import join_lines, keep_lines, printable, show
from hvdtrain.runtime.timing import PhaseTimer


class AttemptRecord:
    def __init__(self, job: Job, run: RunFolder, summary_keys: Sequence[str]) -> None:
        """Takes the run folder. Every rank must call it. A summary has all of `summary_keys`, even if as null."""
        self.run = run
        self.progress: dict[str, Any] = {}  # rank 0's lease carries it to `hvdtrain status`
        self._job = job
        self._standing: Callable[[], dict[str, Any]] | None = None
        self._since_first_step: PhaseTimer | None = None
        self._speaking = threading.RLock()
        self._is_leaving = False
        with job.heartbeat.doing("locking the run folder"), job.watchdog.allowing(EXPIRY_SECONDS):
            self.attempt = job.world.on_root(lambda: self._lock(summary_keys), "run-folder")
        job.cleanup.enter_context(guarding(run.path, self._leave_unless_owner))
        job.world.on_each(self._report_failures_here, "attempt")

    def begin_training(self, step: int, standing: Callable[[], dict[str, Any]], survivor: Rescuable) -> None:
        """From here on, a failure costs no finished step, and the summary has the fields that `standing` gives."""
        world = self._job.world
        self._standing = standing
        self._job.heartbeat.step = step
        self._job.watchdog.rescue_with(Rescue(survivor, self.attempt.folder, world.rank, world.size, self._tell_rescue))
        self._since_first_step = PhaseTimer(self._job)
        self.progress["step"] = step
        if world.is_root:
            cost.record(self.attempt, first_step=step)
            self._put_summary_away()

    def summarise(self, status: Status, stop_reason: str, message: str, **more: Any) -> dict[str, Any]:
        summary = {"status": str(status), "stop_reason": str(stop_reason), "message": message}
        summary |= self._fields() | more
        seconds = self._job.signals.seconds_since_start()
        cost.record_ending(self.attempt, summary, seconds, self.progress.get("step_seconds"))
        return self.attempt.write_summary(summary | cost.of_run(self.run))

    def note_ending(self, stop_reason: StopReason | None, step: int) -> None:
        """For the supervisor and the batch script. Call it before any rank can leave."""
        if stop_reason is StopReason.TIME_LIMIT:
            Note.OUT_OF_TIME.leave(step)
        Note.EXIT_CODE.leave(EXIT_STOPPED if stop_reason else EXIT_FINISHED)

    def _put_summary_away(self) -> None:
        """It tells of an earlier attempt, and would pass for this one's if all ranks died without a word."""
        before_writing(self.run.summary)
        with suppress(FileNotFoundError):
            self.run.summary.replace(self.attempt.earlier_summary)

    def _progress_now(self) -> dict[str, Any]:
        """The lease's thread calls it."""
        progress = self.progress | {"phase": str(self._job.heartbeat.activity)}
        if timer := self._since_first_step:
            progress["seconds_by_phase"] = {str(phase): timer.seconds([phase]) for phase in Phase}
        return progress

    def _fields(self) -> dict[str, Any]:
        standing = self._standing() if self._standing else {}
        return {"world_size": self._job.world.size} | standing

    def _lock(self, summary_keys: Sequence[str]) -> Attempt:
        job = self._job
        lease = Lease(self.run, job.console.say, self._progress_now)
        job.cleanup.callback(lease.release)
        attempt = lease.attempt
        job.console.log_to(self.run.train_log)
        checkpoints.remove_unfinished(self.run)
        write_json(attempt.folder / "ranks.json", {"hosts": job.topology.hosts}, durable=False)
        write_json(attempt.blank_summary, dict.fromkeys(summary_keys), durable=False)
        cost.record_beginning(attempt, job.signals.started)
        Note.ATTEMPT.leave(attempt.folder)
        Note.RESUMES.leave_if_first("run")
        return attempt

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
        details = [keep_lines(failure.details.strip())] if failure.details else []
        self._log(join_lines([*details, f"error: {failure.message}"]))

    def _tell_rescue(self, outcome: str) -> None:
        with suppress(OSError):
            show(f"hvdtrain: {outcome}", file=sys.stderr)
            self._log(outcome)
            if summary := self.attempt.summary():  # written before the save, so it counts those steps as lost
                write_json(self.run.summary, summary | self._fields() | cost.of_run(self.run))

    def _log(self, text: str) -> None:
        """From any rank: the console writes only on rank 0."""
        with self.run.train_log.open("a", errors="backslashreplace") as log:
            log.write(f"{printable(text)}\n")
