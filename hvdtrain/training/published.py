"""The weights that are validated and go into model.safetensors: the EMA, the ranks' average, or just the model's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from hvdtrain.models.card import Card
from hvdtrain.optim.ema import Ema
from hvdtrain.runtime.out_of_memory import OutOfMemory
from hvdtrain.runtime.state.copying import copied_to_host
from hvdtrain.runtime.state.modules import State, load_state, modes_of, set_modes
from hvdtrain.runtime.supervision.votes import Stopped
from hvdtrain.training.step import Trainer


class PublishedWeights:
    def __init__(self, trainer: Trainer, card: Card) -> None:
        self._trainer = trainer
        self._state = trainer.state
        self._sync = trainer.backward.sync
        self._card = card.without_image_lists()
        self._kept: State | None = None
        self._kept_step: int | None = None

    def card(self) -> Card:
        ema = self._ema()
        return replace(self._card, average_step=ema.schedule.mean_step(self._state.step) if ema else None)

    @contextmanager
    def in_model(self) -> Iterator[nn.Module]:
        """Afterwards, all that was done to the model is undone, such as folding an adapter or calibrating a layer."""
        model = self._trainer.model
        weights = self._agreed()
        modes = modes_of(model)
        own = self._state.set_aside("model")["model"]
        load_state(model, weights)
        del weights

        def restore() -> None:
            set_modes(modes)
            with self._state.committing():
                load_state(model, own)

        try:
            yield model
        except (Stopped, OutOfMemory):  # the run is saved after these exceptions
            restore()
            raise
        restore()

    def copy(self) -> State:
        """On the host. Every rank must call it."""
        return copied_to_host(self._agreed())

    def keep(self, weights: State) -> None:
        """They stand for this step, whatever a hook has done to the model since they were validated."""
        self._kept = None if _equal(weights, self._on_this_rank()) else weights
        self._kept_step = self._state.step

    def agreed_states(self) -> dict[str, State]:
        """For a checkpoint that all ranks save together. Every rank must call it."""
        trainer = self._trainer
        states = {"published": self._agreed(), "model": self._sync.agreed(self._state.state_of("model"))}
        if trainer.ema:
            states["ema"] = self._sync.agreed(trainer.ema.state)
        if kept := self._kept_for_this_step():
            states["published"] = kept
        return states

    def state_dict(self) -> State:
        return self._kept_for_this_step() or self._on_this_rank()

    def load_state_dict(self, state: State) -> None:
        self.keep(state)

    def _kept_for_this_step(self) -> State | None:
        return self._kept if self._kept_step == self._state.step else None

    def _agreed(self) -> State:
        """The same on every rank, and all must call it."""
        weights = self._on_this_rank()
        if not weights:
            with self._state.changing():
                weights = self._trainer.optimizer.state_in_eval_mode()
        return self._sync.agreed(weights)

    def _on_this_rank(self) -> State:
        """Empty where only the optimizer's eval() gives them, which a rank that saves alone cannot call."""
        ema = self._ema()
        if ema:
            return ema.state_dict()
        return {} if self._trainer.optimizer.has_eval_mode else self._state.state_of("model")

    def _ema(self) -> Ema | None:
        """Early in a run, it may still be little more than the initial weights."""
        ema = self._trainer.ema
        return ema if ema and not ema.schedule.lags_at(self._state.step) else None


def _equal(on_host: State, other: State) -> bool:
    if on_host.keys() != other.keys():
        return False
    return all(
        isinstance(each, torch.Tensor) and torch.equal(each, other[name].cpu()) for name, each in on_host.items()
    )
