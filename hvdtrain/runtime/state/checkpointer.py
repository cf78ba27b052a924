"""Saves a RunState, and knows none of its components by name. Rank 0 writes a copy of it in the background."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from hvdtrain.errors import EXIT_FAILED, FailureReason, UserError
from hvdtrain.runtime.allocator import return_freed_memory
from hvdtrain.runtime.devices import surviving_out_of_memory
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.gradients.sync import Agreement, Sync
from hvdtrain.runtime.state import checkpoints
from hvdtrain.runtime.state.checkpoints import Checkpoint
from hvdtrain.runtime.state.copying import copied_to_host
from hvdtrain.runtime.state.run_state import RunState
from hvdtrain.runtime.supervision.batch_script import Note
from hvdtrain.runtime.supervision.heartbeat import Phase


class SaveFailed(UserError):
    exit_code = EXIT_FAILED
    reason = FailureReason.SAVE_FAILED


class Checkpointer:
    def __init__(self, run: RunFolder, state: RunState, sync: Sync, after_write: Callable[[Checkpoint], None]) -> None:
        """`after_write` gets each checkpoint once it is on disk, on the writer's thread."""
        self.run = run
        self.agreement = Agreement()  # of the weights that were saved last
        self._state = state
        self._sync = sync
        self._world = sync.world
        self._after_write = after_write
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writer.submit(int).result()  # start its thread now, while there is surely memory for a stack
        self._pending: Future[None] | None = None

    def save(self, agreed_states: Callable[[], Mapping[str, Any]], has_room_for_copy: bool) -> None:
        """Every rank must call it. `agreed_states` gives those that take the place of rank 0's own."""
        with self._world.heartbeat.doing(Phase.SAVING):
            self.agreement = self._sync.check_weights(self._state.step)
            content = self._state.state_dict()
            replicas = self._sync.gather_replicas(self._state.replica_of(content))
            content |= agreed_states()
            if not self._world.is_root:
                return
            self.wait()  # so that there is only ever one copy
            return_freed_memory()  # the writer's thread cannot reuse what the steps have freed
            copy = None
            if has_room_for_copy:
                copy, _ = surviving_out_of_memory(lambda: copied_to_host(content))
            self._pending = self._writer.submit(self._write, (copy or content) | {"ranks": replicas})
            if copy is None:
                wait([self._pending])

    def save_alone(self, content: Checkpoint) -> None:
        """From any rank and thread, with no collective."""
        self._writer.submit(self._write, content | {"survivor": self._world.rank}).result()

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending = self._pending
        self._pending = None
        if pending:
            with self._world.heartbeat.doing(Phase.SAVING):
                pending.result()

    def _write(self, content: Checkpoint) -> None:
        step = content["step"]
        content["world_size"] = self._world.size
        try:
            checkpoints.write(self.run.checkpoint(step), content)
            if step > self._state.first_step:
                Note.ADVANCED.leave(step)
            self._after_write(content)
        except OSError as error:
            raise SaveFailed(
                f"Cannot save step {step} in {self.run.path}: {error.strerror or error}. "
                "Earlier checkpoints are unharmed. Make room, and run the same command again."
            ) from None
        return_freed_memory()  # or the gaps that each copy leaves in the heap would add up
