"""A model's buffers, such as BatchNorm's running statistics: forward changes them, whether or not the step counts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any

import torch
from torch import nn

from hvdtrain.runtime.state.copying import copied
from hvdtrain.runtime.state.modules import EXTRA_STATE, State, buffer_names, has_extra_state
from hvdtrain.runtime.state.run_state import Stateful

BufferSlot = tuple[nn.Module, str]  # not the tensor, since a module may replace a buffer
MEAN = "running_mean"
VARIANCE = "running_var"
COUNTER = "num_batches_tracked"
JOINS: dict[int, Callable[..., torch.Tensor]] = {0: torch.stack, 1: torch.cat}  # by the dimensions of the buffers


def infinite_by_design(model: nn.Module) -> set[str]:
    """The names of a new model's buffers that hold infinity, such as an attention mask. They show no divergence."""
    return {name for name, buffer in model.named_buffers(remove_duplicate=False) if buffer.isinf().any()}


class Layout:
    """Where the buffers are, by type. A buffer may change its shape, or be None until the first input."""

    def __init__(self, slots: list[BufferSlot]) -> None:
        self.slots = slots
        by_type: dict[torch.dtype, list[BufferSlot]] = {}
        for slot, buffer in zip(slots, buffers_in(slots), strict=True):
            if buffer is not None:
                by_type.setdefault(buffer.dtype, []).append(slot)
        self.groups = list(by_type.values())
        self._watched = [slot for slot in slots if not isinstance(slot[0], nn.modules.batchnorm._NormBase)]
        self._forms = self._current_forms()

    def is_outdated(self) -> bool:
        return self._current_forms() != self._forms

    def _current_forms(self) -> list[object]:
        return [None if buffer is None else (buffer.shape, buffer.dtype) for buffer in buffers_in(self._watched)]


class BufferSnapshot:
    """Keeps some buffers, and what some modules' get_extra_state() gives, as they were at one moment."""

    def __init__(self, slots: list[BufferSlot], with_extra_state: Sequence[nn.Module] = ()) -> None:
        self.slots = slots
        self.extra_states: dict[nn.Module, Any] = dict.fromkeys(with_extra_state)
        self._lay_out()

    def remember(self) -> None:
        if self._layout.is_outdated():
            self._lay_out()
        for group in self.groups:
            group.remember()
        for module in self.extra_states:
            self.extra_states[module] = copied(module.get_extra_state())

    def as_remembered(self, module: nn.Module, state: Mapping[str, torch.Tensor]) -> State:
        """`state` has tensors of `module`, by name."""
        before = self._before()
        owners = dict(module.named_modules(remove_duplicate=False))
        remembered = dict(state)
        for path in state:
            owner, _, name = path.rpartition(".")
            if name == EXTRA_STATE and owners.get(owner) in self.extra_states:
                remembered[path] = self.extra_states[owners[owner]]
            elif owner in owners and (slot := (owners[owner], name)) in before:
                if (buffer := before[slot]) is None:
                    del remembered[path]
                else:
                    remembered[path] = buffer.clone()
        return remembered

    def restore(self) -> None:
        for module, extra_state in self.extra_states.items():
            module.set_extra_state(copied(extra_state))
        if self._layout.is_outdated():
            for (module, name), buffer in self._before().items():
                setattr(module, name, None if buffer is None else buffer.clone())
        for group in self.groups:
            copy_all(buffers_in(group.slots), group.before_views)

    def restore_unless(self, keep: torch.Tensor) -> None:
        """The device decides, so the host need not wait to read `keep`."""
        if self._layout.is_outdated():
            if not keep:
                self.restore()
            return
        for group in self.groups:
            torch.where(keep, group.read(), group.before, out=group.after)
            group.write()

    def _lay_out(self) -> None:
        self._layout = Layout(self.slots)
        self.groups = [BufferGroup(of_one_type) for of_one_type in self._layout.groups]

    def _before(self) -> dict[BufferSlot, torch.Tensor | None]:
        before: dict[BufferSlot, torch.Tensor | None] = dict.fromkeys(self._layout.slots)
        for group in self.groups:
            before.update(zip(group.slots, group.before_views, strict=True))
        return before


class StepStart:
    """All of a model's buffers and extra state, as they were before the step that is under way."""

    def __init__(self, model: nn.Module) -> None:
        slots = [(module, name) for module in model.modules() for name in buffer_names(module)]
        others = [slot for slot in slots if not _is_statistic(slot)]
        with_extra_state = list(filter(has_extra_state, model.modules()))
        self.statistics = BufferSnapshot(list(filter(_is_statistic, slots)))
        self.saved = BufferSnapshot(list(filter(_is_saved, others)), with_extra_state)
        self._snapshots = [self.statistics, self.saved, BufferSnapshot(list(filterfalse(_is_saved, others)))]
        self._remembers = False

    def remember(self) -> None:
        for snapshot in self._snapshots:
            snapshot.remember()
        self._remembers = True

    def forget(self) -> None:
        self._remembers = False

    def as_remembered(self, module: nn.Module, state: State) -> State:
        for snapshot in self._snapshots if self._remembers else ():
            state = snapshot.as_remembered(module, state)
        return state

    def restore(self) -> None:
        for snapshot in self._snapshots:
            snapshot.restore()

    def restore_unless(self, keep: torch.Tensor) -> None:
        for snapshot in self._snapshots:
            snapshot.restore_unless(keep)


@dataclass(frozen=True)
class BeforeStep:
    """A module's component of a RunState. While a step is under way, its state has the buffers from before that."""

    component: Stateful
    module: nn.Module
    start: StepStart

    def state_dict(self) -> State:
        return self.start.as_remembered(self.module, self.component.state_dict())

    def load_state_dict(self, state: State) -> None:
        self.component.load_state_dict(state)


class BufferGroup:
    """Buffers of one type, which one kernel can copy."""

    def __init__(self, slots: list[BufferSlot]) -> None:
        self.slots = slots
        buffers = buffers_in(slots)
        length = sum(buffer.numel() for buffer in buffers)
        self.before = buffers[0].new_empty(length)
        self.after = buffers[0].new_empty(length)
        self.before_views = views_of(self.before, buffers)
        self.after_views = views_of(self.after, buffers)
        dimensions = {buffer.dim() for buffer in buffers}
        is_on_one_device = len({buffer.device for buffer in buffers}) == 1
        self._join = JOINS.get(dimensions.pop()) if len(dimensions) == 1 and is_on_one_device else None

    def remember(self) -> None:
        """Copies the buffers to `before`."""
        self._gather(self.before, self.before_views)

    def read(self) -> torch.Tensor:
        """Copies the buffers to `after`, and returns that."""
        self._gather(self.after, self.after_views)
        return self.after

    def write(self) -> None:
        """Copies `after` to the buffers."""
        copy_all(buffers_in(self.slots), self.after_views)

    @torch.no_grad()
    def _gather(self, flat: torch.Tensor, views: list[torch.Tensor]) -> None:
        if self._join:  # on a CPU, several times quicker than a copy for each
            self._join(buffers_in(self.slots), out=flat)
        else:
            copy_all(views, buffers_in(self.slots))


def _is_statistic(slot: BufferSlot) -> bool:
    module, name = slot
    if not isinstance(module, nn.modules.batchnorm._NormBase) or name not in (MEAN, VARIANCE, COUNTER):
        return False
    return all(module._buffers.get(each) is not None for each in (MEAN, VARIANCE, COUNTER))


def _is_saved(slot: BufferSlot) -> bool:
    return slot[1] not in slot[0]._non_persistent_buffers_set


def buffers_in(slots: list[BufferSlot]) -> list[torch.Tensor]:
    return [module._buffers[name] for module, name in slots]  # type: ignore[misc]


def views_of(flat: torch.Tensor, like: list[torch.Tensor]) -> list[torch.Tensor]:
    parts = flat.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


@torch.no_grad()
def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)
