"""Saves the run: a checkpoint, and from that model.safetensors and best.safetensors."""

from typing import Any

from hvdtrain.models.card import Card, write_weights
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.state import checkpoints
from hvdtrain.runtime.state.checkpointer import Checkpointer
from hvdtrain.runtime.state.checkpoints import Checkpoint
from hvdtrain.training.hardware import Hardware
from hvdtrain.training.published import PublishedWeights
from hvdtrain.training.step import Trainer


class Saver:
    def __init__(
        self, run: RunFolder, trainer: Trainer, weights: PublishedWeights, hardware: Hardware, schedule: Schedule
    ) -> None:
        self.checkpointer = Checkpointer(run, trainer.state, trainer.backward.sync, self._after_write)
        self._run = run
        self._world = trainer.backward.sync.world
        self._weights = weights
        self.hardware = hardware
        self._schedule = schedule
        self._written_best_step: int | None = None

    def save(self) -> None:
        """Every rank must call it, as it must `wait`. The files are written in the background."""
        self.checkpointer.save(self._weights.agreed_states, self.hardware.has_room_for_checkpoint)

    def wait(self) -> None:
        self._world.on_root(self.checkpointer.wait, "saved")

    def raise_if_failed(self) -> None:
        self.checkpointer.raise_if_failed()

    def _after_write(self, checkpoint: Checkpoint) -> None:
        step = checkpoint["step"]
        card = Card(**checkpoint["card"])
        published = checkpoint["published"]
        best = checkpoint["best"]
        checkpoint.clear()  # writing a file takes a copy of its weights, in the room that the rest leaves
        period = self._schedule.keeping_steps
        if period and step and step % period == 0:
            checkpoints.keep_as(self._run.checkpoint(step), f"epoch-{step // self._schedule.steps_per_epoch}.pt")
        if published:
            write_weights(self._run.weights, published, card, step)
        if best["step"] != self._written_best_step:
            write_best_weights(self._run, best)
            self._written_best_step = best["step"]
        checkpoints.prune(self._run, self._schedule.config.keep_checkpoints, also_kept=best["step"])


def write_best_weights(run: RunFolder, best: dict[str, Any]) -> None:
    """From a checkpoint's state of BestWeights."""
    if best["weights"]:
        write_weights(run.best_weights, best["weights"], Card(**best["card"]), best["step"])
