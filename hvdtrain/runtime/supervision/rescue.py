"""After a failure, one rank saves the last finished step, and no rank leaves before it has."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from hvdtrain import shared_files
from hvdtrain.errors import FailureReason
from hvdtrain.files import before_writing, write_json
from hvdtrain.runtime.supervision.blame import Failure
from hvdtrain.runtime.supervision.stopping import wait_until

RESCUE_FILE = "rescue.json"
RESCUE_SECONDS = 180
OFFER_SECONDS = 5  # for any rank to take the task, and so for an update that is under way to end
HEAD_START_SECONDS = 2
SURVIVORS_SECONDS = RESCUE_SECONDS + 20  # the most that they outlive the first rank to leave
NOTHING_TO_SAVE = (FailureReason.DIVERGED, FailureReason.DRIFT)


class Rescuable(Protocol):
    def has_unsaved_steps(self) -> bool: ...

    def hold(self, seconds: float) -> bool:
        """Stops training for good, and copies the state to the host. False if that is not fit to save."""

    def release(self) -> None:
        """Frees that copy."""

    def save(self) -> str:
        """Returns a sentence on what was saved."""


class Rescue:
    def __init__(self, survivor: Rescuable, folder: Path, rank: int, size: int, tell: Callable[[str], None]) -> None:
        self._survivor = survivor
        self._file = folder / RESCUE_FILE
        self._rank = rank
        self._size = size
        self._tell = tell
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="rescue")  # a broken GPU or mount may never answer
        self._thread.submit(int).result()  # start it now, while there is surely memory for a stack

    def run(self, failure: Failure, alone: bool = False) -> None:
        """`alone` says that the other ranks make no offer."""
        with suppress(OSError):  # a run folder that gives errors takes no save, and the rank must still leave
            if failure.reason not in NOTHING_TO_SAVE and self._survivor.has_unsaved_steps():
                self._take_part(failure, alone or self._size == 1)

    def _take_part(self, failure: Failure, alone: bool) -> None:
        if failure.rank == self._rank and not alone:  # its weights are the last choice: its hardware may be at fault
            wait_until(self._is_taken, HEAD_START_SECONDS)
        offer = self._thread.submit(self._offer)
        wait_until(lambda: offer.done() or self._is_over(), RESCUE_SECONDS)
        if not alone and offer.done() and wait_until(self._is_taken, OFFER_SECONDS):
            wait_until(self._is_over, RESCUE_SECONDS)
        if not self._is_over() and (obstacle := _obstacle(offer)):
            self._tell(f"Rank {self._rank} could not save the last finished step: {obstacle}")

    def _is_taken(self) -> bool:
        return shared_files.exists(self._file)

    def _is_over(self) -> bool:
        return bool(shared_files.read_json(self._file))

    def _offer(self) -> None:
        if self._is_taken() or not self._survivor.hold(OFFER_SECONDS):
            return
        before_writing(self._file)
        try:
            self._file.touch(exist_ok=False)
        except FileExistsError:  # another rank was quicker
            self._survivor.release()
            return
        self._save()

    def _save(self) -> None:
        try:
            outcome = self._survivor.save()
        except Exception as error:
            outcome = f"Rank {self._rank} could not save the last finished step: {error}"
        self._tell(outcome)
        write_json(self._file, {"rank": self._rank, "outcome": outcome}, durable=False)


def _obstacle(offer: Future[None]) -> str:
    if not offer.done():
        return f"its GPU or the run folder did not answer within {RESCUE_SECONDS} s."
    error = offer.exception()
    if not error:
        return ""
    return str(error).partition("\n")[0] or type(error).__name__
