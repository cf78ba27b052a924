"""Saves the last finished step from this rank alone. All ranks hold it, since none changes anything before the vote."""

from hvdtrain import shared_files
from hvdtrain.runtime.gradients.sync import Sync
from hvdtrain.runtime.state.checkpointer import Checkpointer
from hvdtrain.runtime.state.checkpoints import Checkpoint
from hvdtrain.runtime.state.copying import moved_to_host
from hvdtrain.runtime.state.run_state import RunState


class Survivor:
    def __init__(self, state: RunState, sync: Sync, checkpointer: Checkpointer) -> None:
        self._state = state
        self._sync = sync
        self._checkpointer = checkpointer
        self._held: Checkpoint | None = None

    def has_unsaved_steps(self) -> bool:
        step = self._state.step
        path = self._checkpointer.run.checkpoint(step)
        return step > self._state.first_step and not shared_files.exists(path)

    def hold(self, seconds: float) -> bool:
        """Stops training for good, and copies the state to the host. False if that is not fit to save."""
        if not self._state.lock.halt(seconds):
            return False
        content = moved_to_host(self._state.state_dict())
        if self._sync.is_finite(self._state.replica_of(content)):
            self._held = content
        return self._held is not None

    def release(self) -> None:
        self._held = None

    def save(self) -> str:
        """Returns a sentence on what was saved."""
        assert self._held is not None
        self._checkpointer.save_alone(self._held)
        saved = f"Rank {self._sync.world.rank} saved step {self._state.step}, the last that was finished."
        return f"{saved} {self._sync.survivor_note}".rstrip()
