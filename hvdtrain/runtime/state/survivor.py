"""Saves the last finished step from this rank alone. All ranks hold it, since none changes anything before the vote."""

import copy
from dataclasses import replace

from hvdtrain import shared_files
from hvdtrain.runs import history
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.state import checkpoints
from hvdtrain.runtime.state.checkpointer import Checkpointer, on_host
from hvdtrain.runtime.state.checkpoints import LearnerState
from hvdtrain.runtime.supervision.rescue import OFFER_SECONDS
from hvdtrain.runtime.supervision.stopping import wait_until
from hvdtrain.training.learner import Learner
from hvdtrain.training.state import RunState

BEST_FIELDS = ("best_by", "best_step", "best_value", "best_top1")


class Survivor:
    def __init__(self, learner: Learner, checkpointer: Checkpointer, run: RunFolder, state: RunState) -> None:
        self._learner = learner
        self._checkpointer = checkpointer
        self._run = run
        self._state = self._before_best = copy.copy(state)
        self._held: LearnerState | None = None

    def remember(self, state: RunState) -> None:
        """Before each step. Whatever a validation adds later is left out, and done again after a restart."""
        if state.best_step != self._state.best_step:
            self._before_best = self._state
        self._state = copy.copy(state)

    def has_unsaved_steps(self) -> bool:
        step = self._learner.finished_step
        return step is not None and not self._is_saved(step)

    def hold(self, seconds: float) -> bool:
        if not self._learner.gate.shut(seconds):
            return False
        state = on_host(self._learner.state_dict())
        if all(tensor.isfinite().all() for tensor in self._learner.must_be_finite(state)):
            self._held = state
        return self._held is not None

    def release(self) -> None:
        self._held = None

    def save(self) -> str:
        step = self._learner.finished_step
        world = self._learner.sync.world
        assert step is not None and self._held is not None
        kept_bytes = history.length_until(self._run, step, self._state.validated_step)
        state = replace(self._state, step=step, metrics_bytes=kept_bytes)
        saved = f"Rank {world.rank} saved step {step}, the last that was finished."
        if not self._has_weights_of(state.best_step):
            saved += f" The best weights so far, of step {state.best_step}, were lost while they were being saved."
            state = replace(state, **{name: getattr(self._before_best, name) for name in BEST_FIELDS})
        self._checkpointer.save_alone(state, self._held)
        if self._learner.config.sync == "gossip" and world.size > 1:
            saved += " It is that rank's own replica: what the others had not yet passed on to it is lost."
        return saved

    def _has_weights_of(self, step: int | None) -> bool:
        """Rank 0 may still be writing them, or may have died in doing so."""
        if step is None or self._state.best_step == self._before_best.best_step:
            return True
        if step == self._learner.finished_step and not self._learner.needs_eval_mode(step):
            return True
        return wait_until(lambda: self._is_saved(step), OFFER_SECONDS)

    def _is_saved(self, step: int) -> bool:
        return shared_files.exists(checkpoints.path_for(self._run, step))
