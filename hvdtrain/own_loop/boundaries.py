"""Keeps a state that is fit to save at every moment at which a rank waits, although the loop's own code changes it.

A step changes nothing until its first backward has returned, and as a rule waits for no rank after that. So it needs
no copy. Any other code, and a step that does wait again, runs while checkpoints hold a copy from before it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from hvdtrain.runtime.state.run_state import RunState


class Boundaries:
    def __init__(self, state: RunState) -> None:
        self.copies: dict[str, Any] = {}
        self.is_locked = False  # the state is in the middle of a change, and there is no copy
        self._state = state
        self._copies_for_steps = True  # until a step has shown that it needs none
        self._has_waited_late = False
        self._lock = ExitStack()

    def begin(self, is_step: bool) -> None:
        if self._copies_for_steps or not is_step:
            self.copies = self._state.set_aside(*self._state.names)

    def copy_now(self) -> dict[str, Any]:
        """For a step or an epoch that has been left. Until it is known to count, checkpoints hold what they did."""
        if not (self.copies or self.is_locked):
            self.begin(is_step=False)
        return self._state.copies_of(*self._state.names)

    def before_change(self) -> None:
        """From here on, a step may change the state."""
        if not (self.copies or self.is_locked):
            self._lock.enter_context(self._state.changing())
            self.is_locked = True

    def note_late_wait(self) -> None:
        self._has_waited_late = True
        self._copies_for_steps = True

    @contextmanager
    def ending(self, is_step: bool, then_holding: dict[str, Any] | None = None) -> Iterator[None]:
        """All that has changed since `begin`, and inside this, counts together."""
        with self._state.committing(then_holding):
            yield
        self._lock.close()
        self.copies = then_holding or {}
        self.is_locked = False
        if is_step:
            self._copies_for_steps = self._has_waited_late

    def abandon(self, error: BaseException) -> None:
        """Lets go of the lock, so that a half-made change is known as such."""
        self._lock.__exit__(type(error), error, None)
