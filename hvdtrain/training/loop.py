"""The loop. Whatever decides its course is a vote or the step number, so every rank takes the same path."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from hvdtrain.data.loading.loader import Batch
from hvdtrain.data.loading.unreadable import SkippedImages
from hvdtrain.evaluation.scoring import Interrupted
from hvdtrain.evaluation.validation import Validator
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.gradients.micro_batches import OutOfMemory, note_out_of_memory, smaller
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.state.checkpointer import Checkpointer, diverged
from hvdtrain.runtime.state.survivor import Survivor
from hvdtrain.runtime.supervision import votes
from hvdtrain.runtime.supervision.heartbeat import Phase
from hvdtrain.runtime.supervision.votes import StopReason, Voter, Votes
from hvdtrain.tasks.classification.chance import ChanceWatch
from hvdtrain.training import best
from hvdtrain.training.hooks import Hooks
from hvdtrain.training.learner import Learner, Outcome
from hvdtrain.training.reporter import Reporter
from hvdtrain.training.state import RunState


@dataclass
class Loop:
    job: Job
    schedule: Schedule
    state: RunState
    learner: Learner
    validator: Validator
    checkpointer: Checkpointer
    survivor: Survivor
    reporter: Reporter
    skipped: SkippedImages
    voter: Voter
    hooks: Hooks
    chance: ChanceWatch

    def run(self, batches: Iterator[Batch]) -> StopReason | None:
        """Returns why it stopped early, if it did. Either way the run has been saved."""
        state = self.state
        config = self.schedule.config
        stop_reason = votes.count(self.job.world, self.voter.cast(), name="first.votes").votes.stop_reason
        try:
            while not stop_reason:
                self.hooks.after_step()  # here, so that a resume makes up for a call that a stop came before
                if self._validation_due():
                    self._validate()
                    if not self._is_finished():
                        self._save_unless_in_doubt()
                if self._is_finished():
                    break
                decided = self._step(batches)
                if decided.log or _every(config.log_steps, state.step):
                    self._log()
                stop_reason = decided.stop_reason
                if (decided.save or _every(config.checkpoint_steps, state.step)) and not stop_reason:
                    self._save_unless_in_doubt()
        except Interrupted as interruption:
            stop_reason = StopReason(*interruption.args)
        except OutOfMemory:
            state.hardware = ""  # the next start chooses its pass size anew
            self._save_and_wait()
            raise
        self._save_and_wait()
        return stop_reason

    def _step(self, batches: Iterator[Batch]) -> Votes:
        self.survivor.remember(self.state)
        with self.job.heartbeat.doing(Phase.LOADING_DATA):
            batch = next(batches)
        self.skipped.note(batch.skipped)
        while (outcome := self._try_step(batch)).votes.out_of_memory:
            self._shrink(outcome.ran_out_here)
        if outcome.votes.diverged:
            raise diverged(self.state.step)
        if outcome.votes.skipped_images:
            self.skipped.share()
        self.state.step += 1
        self.job.watchdog.after_step(self.state.step)
        self.reporter.after_step(batch)
        self.chance.after_step()
        self.checkpointer.raise_if_failed()
        return outcome.votes

    def _try_step(self, batch: Batch) -> Outcome:
        def voter() -> Votes:
            own = self.voter.cast()
            own.skipped_images = len(self.skipped.unshared)
            return own

        return self.learner.step(batch, self.state.step, self.state.batch_size, voter)

    def _shrink(self, words_here: str) -> None:
        state = self.state
        slice_size = self.schedule.largest_rank_batch(self.job.world.size)
        size = smaller(state.batch_size, slice_size, self.learner.floor)
        state.batch_size = note_out_of_memory(self.job, words_here, f"in step {state.step + 1}", size)
        state.has_spare_memory = False

    def _is_finished(self) -> bool:
        return self.state.is_finished(self.schedule.last_step)

    def _validation_due(self) -> bool:
        step = self.state.step
        return (self._is_finished() or self.schedule.validates_at(step)) and self.state.validated_step != step

    def _validate(self) -> None:
        state = self.state
        self._log()
        agreement = self.checkpointer.check_health(state.step)
        state.validation, totals = self.validator.run(self.learner.for_validation(state.step), self.voter.cast)
        self.learner.resume_training()
        state.validated_step = state.step
        self.hooks.after_validation()
        self.reporter.log_epoch(state.validation | agreement.figures())
        best.weigh(state, self.schedule.config, self.schedule.validates_at(state.step), self.job.console.say)
        self.chance.after_validation(totals)

    def _log(self) -> None:
        self.reporter.log_training()
        self.voter.last_log = time.monotonic()

    def _save_unless_in_doubt(self) -> None:
        """Not while a loss is non-finite, unless the weights have just proved best; and not just before validation."""
        in_doubt = self._ranks_non_finite_for(1) and self.state.best_step != self.state.step
        if not in_doubt and not self._validation_due():
            self._save()

    def _ranks_non_finite_for(self, steps: int) -> int:
        with self.job.heartbeat.doing(Phase.COMPUTING):
            self.learner.tally.settle()
        in_doubt = self.learner.tally.non_finite_steps >= steps
        return int(self.job.world.sum(torch.tensor([int(in_doubt)]), "in-doubt"))

    def _save(self) -> None:
        self.reporter.note_position()
        self.checkpointer.save(self.state)
        self.voter.last_save = time.monotonic()

    def _save_and_wait(self) -> None:
        self.learner.resume_training()  # a validation may have been cut short
        if self._ranks_non_finite_for(2):  # once is an overflow, which fp16 survives
            raise diverged(self.state.step)
        self._log()
        self._save()
        self.job.world.on_root(self.checkpointer.wait, "saved")


def _every(period: int | None, step: int) -> bool:
    return bool(period and step % period == 0)
