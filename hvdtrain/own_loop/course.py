"""The position of a user's loop, and what happens between its steps and epochs: counting, saving and stopping."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from typing import Any

from hvdtrain.config import Config
from hvdtrain.errors import UserError
from hvdtrain.own_loop.boundaries import Boundaries
from hvdtrain.own_loop.components import OWN_NAMES
from hvdtrain.own_loop.cuts import Cuts
from hvdtrain.runtime.console import format_duration
from hvdtrain.runtime.gradients.sync import diverged
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.seeding import seed_generators
from hvdtrain.runtime.state.checkpointer import Checkpointer
from hvdtrain.runtime.state.run_state import RunState
from hvdtrain.runtime.supervision.heartbeat import Phase
from hvdtrain.runtime.supervision.votes import Voter, Votes
from hvdtrain.runtime.timing import STEP_PHASES, PhaseTimer

OWN_CODE = "the script's own code"


class Purpose(IntEnum):
    """What the generators are seeded for. It follows the run's seed, and the number of a step or an epoch."""

    STEP = 1
    BACKWARD = 2
    AFTER_CALL = 3
    EPOCH = 4
    SAMPLES = 5
    AFTER_BATCHES = 6
    EVALUATION = 7
    AFTER_EVALUATION = 8
    AFTER_LOOP = 9


@dataclass
class Position:
    epoch: int = 0
    batch: int = 0  # of that epoch
    has_begun_epoch: bool = False  # the code before its inner loop has run
    left_early: int | None = None  # the length of a loop that was left by `break`
    loader: list[int] = field(default_factory=list)  # its samples and its global batch size
    metrics: dict[str, float] = field(default_factory=dict)  # the latest of each

    def go_to_next_epoch(self) -> None:
        self.epoch += 1
        self.batch = 0
        self.has_begun_epoch = False

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def summary_fields(self) -> dict[str, Any]:
        return {"metrics": self.metrics}


class Course:
    def __init__(
        self,
        job: Job,
        config: Config,
        state: RunState,
        cuts: Cuts,
        checkpointer: Checkpointer,
        voter: Voter,
        progress: dict[str, Any],
    ) -> None:
        self.position = state.add("position", Position())
        self.boundaries = Boundaries(state)
        self.cuts = cuts
        self.voter = voter
        self.is_in_step = False
        self.calls = 0  # of run.backward(), in this step
        self.samples = 0  # in the global batch of the latest call
        self.last_step: int | None = None
        self._job = job
        self._config = config
        self._state = state
        self._checkpointer = checkpointer
        self._progress = progress
        self._votes = Votes()
        self._length: int | None = None  # of the loop, once it has begun
        self._has_ended = False
        self._has_left_loop = False
        self._as_left: dict[str, Any] | None = None  # the state where a loop was left, until that is known to count
        self._is_closed = False
        self._awaits_batches = False
        self._phase = ExitStack()
        self._timer = PhaseTimer(job)
        self._began = time.monotonic()

    def seed(self, *parts: int) -> None:
        seed_generators([self._config.seed, *parts], self._job.topology.device)

    def lift_time_limit(self) -> None:
        """The watchdog lets the script's own code take as long as it needs."""
        self._enter(self._job.watchdog.unlimited(OWN_CODE))

    def may_stop(self) -> bool:
        """Whether there is a state to save, and work that a resume would take up."""
        is_in_loop = self._length is not None and not (self._has_ended or self._has_left_loop)
        return is_in_loop and not self.boundaries.is_locked

    @property
    def step(self) -> int:
        return self._state.step

    @property
    def repeats_top_of_epoch(self) -> bool:
        return self._awaits_batches and self.position.has_begun_epoch

    def steps(self, count: int) -> Iterator[int]:
        self._begin_loop(count)
        self.last_step = count
        while self._state.step < count and self.position.left_early != count:
            self.begin_step()
            with self.leavable(is_whole_loop=True):
                yield self._state.step
            self.end_step()
        self._end_loop()

    def epochs(self, count: int) -> Iterator[int]:
        self._begin_loop(count)
        position = self.position
        while position.epoch < count and position.left_early != count:
            self._awaits_batches = True
            self.begin_own_code(position.epoch, Purpose.EPOCH)
            with self.leavable(is_whole_loop=True):
                yield position.epoch
            if self.is_in_step and not self._as_left:  # the loader's generator is still held somewhere
                self._note_leaving(is_whole_loop=False)
            self.settle()
            self._job.world.barrier("epoch")  # one rank may work on alone, and the epoch counts only with that
            with self._ending_own_code():
                position.go_to_next_epoch()
            self._awaits_batches = False
        self._end_loop()

    @contextmanager
    def leavable(self, is_whole_loop: bool) -> Iterator[None]:
        """Around a generator's yield. It is closed there by `break`, but also by an exception."""
        epoch = self.position.epoch
        try:
            yield
        except GeneratorExit:
            is_current = is_whole_loop or (self.is_in_step and epoch == self.position.epoch)
            if is_current and not self._is_closed:
                self._note_leaving(is_whole_loop)
            raise

    def settle(self) -> None:
        """The script has gone on, so it was a `break`, and all up to there counts."""
        as_left = self._as_left
        if not as_left:
            return
        self._as_left = None
        position = self.position
        with self.boundaries.ending(self.is_in_step, then_holding=as_left):
            if self.is_in_step and self.calls:
                self._state.step += 1
            if self._has_left_loop:
                position.left_early = self._length
                position.go_to_next_epoch()
            else:
                samples, batch_size = position.loader
                position.batch = samples // batch_size
            as_left["position"] = position.state_dict()
        self.is_in_step = False

    def _note_leaving(self, is_whole_loop: bool) -> None:
        self._as_left = self.boundaries.copy_now()
        self._has_left_loop = self._has_left_loop or is_whole_loop
        self.lift_time_limit()
        if is_whole_loop:
            self.seed(0, Purpose.AFTER_LOOP)
        else:
            self.seed(self.position.epoch, Purpose.AFTER_BATCHES)

    def begin_batches(self, samples: int, batch_size: int) -> None:
        """Ends the code at the top of an epoch. A resume has run that again, so what it has changed is put back."""
        position = self.position
        self.settle()
        if not self._awaits_batches or position.loader not in ([], [samples, batch_size]):
            raise UserError(self._misuse_of_loader(samples, batch_size))
        with self._ending_own_code():
            if position.has_begun_epoch:
                copies = self.boundaries.copies
                self._state.load({name: copies[name] for name in copies if name not in OWN_NAMES})
            position.has_begun_epoch = True
            position.loader = [samples, batch_size]
        self._awaits_batches = False  # an epoch has one such loop
        epochs_left = (self._length or 0) - position.epoch
        self.last_step = self._state.step + epochs_left * (samples // batch_size) - position.batch

    def begin_step(self) -> None:
        self._enter(self._job.heartbeat.doing(Phase.TRAINING))
        self.boundaries.begin(is_step=True)
        self.is_in_step = True
        self.calls = 0
        self.seed(self._state.step, Purpose.STEP)

    def note_votes(self, votes: Votes) -> None:
        """Each request stands until it has been met, so the step's last vote has them all."""
        self._votes = votes
        if votes.diverged:
            raise diverged(self._state.step + 1)

    def end_step(self) -> None:
        self.is_in_step = False
        with self.boundaries.ending(is_step=True):
            self._state.step += 1
            self.position.batch += 1
        votes = self._votes
        self._votes = Votes()
        step = self._state.step
        self._job.watchdog.after_step(step)
        self._checkpointer.raise_if_failed()
        self._show_progress(prints_line=bool(votes.log))
        votes.raise_if_stopped()
        period = self._config.checkpoint_steps
        if votes.save or (period and step % period == 0):
            self.save()

    def begin_own_code(self, *seed: int) -> None:
        """The script's own code may change the state, and take as long as it needs."""
        self.boundaries.begin(is_step=False)
        self.lift_time_limit()
        self.seed(*seed)

    def save(self) -> None:
        self._checkpointer.save(dict, has_room_for_copy=True)
        self.voter.note_save()

    def close(self, is_stopped: bool) -> None:
        """A loop that has ended has saved. Otherwise, what was set aside is what counts."""
        if self._length is not None and not self._has_ended:
            if not is_stopped:
                if not self._has_left_loop:  # its generator is still held somewhere
                    self._note_leaving(is_whole_loop=True)
                self.settle()
                self._job.world.barrier("left")
            self.save()
        self._is_closed = True
        self._job.world.barrier("closed")  # one rank may have worked on alone, for as long as it needed
        self._phase.close()
        self._job.world.on_root(self._checkpointer.wait, "saved")

    def abandon(self, error: Exception) -> None:
        self._is_closed = True
        self.boundaries.abandon(error)

    def _begin_loop(self, length: int) -> None:
        if self._length is not None:
            raise UserError(
                "A run has one loop over run.steps() or run.epochs(). For a second stage, open another run."
            )
        self._length = length
        self._phase.close()
        self._timer.restart()
        self._began = time.monotonic()
        self.voter.count().raise_if_stopped()

    def _end_loop(self) -> None:
        """What the script does to the model from here on is not saved."""
        self._phase.close()
        self._has_ended = True
        self.save()
        self.lift_time_limit()
        self.seed(0, Purpose.AFTER_LOOP)

    @contextmanager
    def _ending_own_code(self) -> Iterator[None]:
        self._phase.close()
        with self.boundaries.ending(is_step=False):
            yield

    def _enter(self, phase: AbstractContextManager[None]) -> None:
        self._phase.close()
        self._phase.enter_context(phase)

    def _misuse_of_loader(self, samples: int, batch_size: int) -> str:
        if not self._awaits_batches:
            return "Loop over a run.loader() once in each turn of `for epoch in run.epochs(N):`."
        first_samples, first_batch_size = self.position.loader
        return (
            f"The run began with {first_samples:,} samples in batches of {first_batch_size}, and its loader now has "
            f"{samples:,} in batches of {batch_size}. Use the same data and batch size, or use a new folder."
        )

    def _show_progress(self, prints_line: bool) -> None:
        step = self._state.step
        last_step = max(step, self.last_step or 0)
        done = step - self._state.first_step
        seconds = time.monotonic() - self._began
        step_seconds = self._timer.seconds(STEP_PHASES) / done
        seconds_left = round(seconds / done * (last_step - step))
        self._progress.update(
            step=step,
            last_step=last_step,
            seconds_left=seconds_left,
            step_seconds=step_seconds,
            images_per_second=self.samples * done / seconds,
            train_loss=self.position.metrics.get("loss"),
        )
        if prints_line:
            metrics = "".join(f"  {name} {value:.4g}" for name, value in self.position.metrics.items())
            self._job.console.say(f"step {step}/{last_step}{metrics}  {format_duration(seconds_left)} left")
            self.voter.note_log()
