"""The loop. Whatever decides its course is a vote or the step number, so every rank takes the same path."""

from dataclasses import dataclass

from hvdtrain.data.loading.loader import Batch
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.gradients.sync import diverged
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.out_of_memory import OutOfMemory
from hvdtrain.runtime.state.run_state import RunState
from hvdtrain.runtime.supervision.votes import Stopped, StopReason, Voter, Votes
from hvdtrain.tasks.task import LearningMonitor
from hvdtrain.training.batches import Batches
from hvdtrain.training.hooks import Hooks
from hvdtrain.training.reporter import Reporter
from hvdtrain.training.saving import Saver
from hvdtrain.training.step import Trainer
from hvdtrain.training.validation import Validation

CURVE_POINTS = 50
MIN_STEPS_BETWEEN_POINTS = 3  # each point waits for the device, and for all ranks


@dataclass(frozen=True)
class Loop:
    job: Job
    schedule: Schedule
    state: RunState
    voter: Voter
    batches: Batches
    trainer: Trainer
    hooks: Hooks
    validation: Validation
    reporter: Reporter
    saver: Saver
    monitor: LearningMonitor

    def run(self) -> StopReason | None:
        """Returns why it stopped early, if it did. Either way the run has been saved."""
        config = self.schedule.config
        batches = self.batches.starting_at(self.state.step)
        stop_reason = None
        try:
            self._catch_up()
            while not self._is_finished():
                batch = next(batches)
                votes = self.trainer.step(batch, self._vote)
                self._note_step(batch, votes)
                if votes.log or self._is_every(config.log_steps):
                    self._log()
                elif self._is_curve_point_due():
                    self.reporter.log_training()
                self.hooks.after_step(self.validation.metrics)
                votes.raise_if_stopped()
                validates = self._is_validation_due()
                if validates:
                    self._validate()
                is_kept = self._is_every(self.schedule.keeping_steps)
                if validates or is_kept or votes.save or self._is_every(config.checkpoint_steps):
                    self._save()
        except Stopped as stop:
            stop_reason = stop.reason
        except OutOfMemory:
            self._save_at_end()
            raise
        finally:
            batches.close()
        self._save_at_end()
        return stop_reason

    def _catch_up(self) -> None:
        """A stop or a fault may have come between a step and its hooks or its validation."""
        self.voter.count().raise_if_stopped()
        if not (self.hooks.is_due() or self._is_validation_due()):
            return
        self.hooks.after_step(self.validation.metrics)
        if self._is_validation_due():
            self._validate()
        self._save()

    def _vote(self) -> Votes:
        votes = self.voter.cast()
        votes.skipped_samples = len(self.batches.skipped.unreported)
        return votes

    def _note_step(self, batch: Batch, votes: Votes) -> None:
        step = self.state.step
        if votes.diverged:
            raise diverged(step)
        if votes.skipped_samples:
            self.batches.skipped.report()
        self.job.watchdog.after_step(step)
        self.reporter.after_step(batch)
        self.monitor.after_step(step)
        self.saver.raise_if_failed()

    def _log(self) -> None:
        self.reporter.log_training()
        self.reporter.print_training()
        self.voter.note_log()

    def _validate(self) -> None:
        self._log()
        totals = self.validation.run(self.voter.cast)
        self.monitor.after_validation(self.state.step, self._is_finished(), totals)

    def _save(self) -> None:
        """Not while the loss is non-finite, which may be a divergence, unless the weights have just proved best."""
        if self._is_finished():  # the save at the end follows
            return
        if self.validation.best.step == self.state.step or not self.trainer.backward.non_finite_steps():
            self.saver.save()
            self.voter.note_save()

    def _save_at_end(self) -> None:
        if self.trainer.backward.non_finite_steps() > 1:  # one is an overflow, which fp16 survives
            raise diverged(self.state.step)
        self._log()
        self.saver.save()
        self.saver.wait()

    def ended_by(self) -> str:
        """What has finished the run ahead of its schedule, for good."""
        return self.hooks.ended_by or self.validation.ended_by

    def _is_finished(self) -> bool:
        return bool(self.ended_by()) or self.state.step >= self.schedule.last_step

    def _is_validation_due(self) -> bool:
        step = self.state.step
        return (self._is_finished() or self.schedule.validates_at(step)) and self.validation.step != step

    def _is_curve_point_due(self) -> bool:
        """The timer alone would leave a short run too few points to draw."""
        period = max(MIN_STEPS_BETWEEN_POINTS, self.schedule.last_step // CURVE_POINTS)
        return not self.schedule.config.log_steps and self._is_every(period)

    def _is_every(self, period: int | None) -> bool:
        return bool(period and self.state.step % period == 0)
