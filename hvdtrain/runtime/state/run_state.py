"""All that a checkpoint holds: the step, and the state of each component under its name.

After a fault, another thread may save it at any moment. So whatever must change together changes in one `changing()`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from hvdtrain.runtime.state.checkpoints import RESERVED_NAMES
from hvdtrain.runtime.state.copying import copied
from hvdtrain.runtime.state.lock import StateLock


class Stateful(Protocol):
    """Its state is tensors, numbers and text, in lists and dicts. It may also have `summary_fields()`."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


S = TypeVar("S", bound=Stateful)


@dataclass(frozen=True)
class Description:
    """Saved with every checkpoint for whoever plans the next attempt, and never loaded."""

    state_dict: Callable[[], Any]

    def load_state_dict(self, state: Any) -> None:
        pass


class RunState:
    def __init__(self, checkpoint: Mapping[str, Any] | None = None, rank: int = 0, size: int = 1) -> None:
        self._saved = dict(checkpoint or {})
        replicas = self._saved.pop("ranks", [])
        if len(replicas) == size:
            self._saved |= replicas[rank]
        self.first_step: int = self._saved.get("step", 0)  # of this attempt
        self.step = self.first_step  # how many are finished
        self.lock = StateLock()
        self._components: dict[str, Stateful] = {}
        self._trained: list[str] = []
        self._set_aside: dict[str, Any] = {}

    def add(self, name: str, component: S, is_trained: bool = False) -> S:
        """Loads what the checkpoint has under that name, if anything. From now on, every checkpoint has its state.

        What `is_trained` must stay finite, and may differ between the ranks. All else is the same on every rank.
        """
        assert name not in self._components and name not in RESERVED_NAMES, f"{name} is taken"
        saved = self._saved.pop(name, None)
        if saved is not None and not (isinstance(saved, dict) and not saved):
            component.load_state_dict(saved)
        self._components[name] = component
        if is_trained:
            self._trained.append(name)
        return component

    @property
    def names(self) -> list[str]:
        return list(self._components)

    def changing(self) -> AbstractContextManager[None]:
        """No checkpoint sees half of what happens inside. It should be quick."""
        return self.lock.changing()

    def set_aside(self, *names: str) -> dict[str, Any]:
        """Until `committing()`, checkpoints hold these components as they are now. Returns those copies.

        It is for work that is slow or may fail, and that a resume is to repeat.
        """
        copies = self.copies_of(*names)
        with self.changing():
            self._set_aside = copies
        return copies

    def copies_of(self, *names: str) -> dict[str, Any]:
        return {name: copied(self._components[name].state_dict()) for name in names}

    @contextmanager
    def committing(self, then_set_aside: dict[str, Any] | None = None) -> Iterator[None]:
        """The changes inside, and those to what was set aside, take effect together."""
        with self.changing():
            self._set_aside = then_set_aside or {}
            yield

    def load(self, states: Mapping[str, Any]) -> None:
        """Puts back what `set_aside` has returned."""
        for name, state in states.items():
            self._components[name].load_state_dict(state)

    def state_of(self, name: str) -> Any:
        """As a checkpoint would hold it now."""
        return self._set_aside[name] if name in self._set_aside else self._components[name].state_dict()

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step} | {name: self.state_of(name) for name in self._components}

    def replica_of(self, states: Mapping[str, Any]) -> dict[str, Any]:
        """The trained components of a `state_dict()`."""
        return {name: states[name] for name in self._trained}

    def summary_fields(self) -> dict[str, Any]:
        fields = {"step": self.step}
        for component in self._components.values():
            if hasattr(component, "summary_fields"):
                fields |= component.summary_fields()
        return fields
