"""A model's buffers, such as BatchNorm's running statistics: forward changes them, whether or not the step counts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hvdtrain.runtime.ranks.world import World
from hvdtrain.runtime.state.copying import copied
from hvdtrain.runtime.state.modules import EXTRA_STATE, State, buffer_names, has_extra_state
from hvdtrain.runtime.state.run_state import Stateful

BufferSlot = tuple[nn.Module, str]  # not the tensor, since a module may replace a buffer


def infinite_by_design(model: nn.Module) -> set[str]:
    """The names of a new model's buffers that hold infinity, such as an attention mask. They show no divergence."""
    return {name for name, buffer in model.named_buffers(remove_duplicate=False) if buffer.isinf().any()}


class Layout:
    """Where the buffers are, by type. A buffer may change its shape, or be None until the first input."""

    def __init__(self, slots: list[BufferSlot]) -> None:
        self.slots = slots
        by_type: dict[torch.dtype, list[BufferSlot]] = {}
        for slot, buffer in zip(slots, _buffers(slots), strict=True):
            if buffer is not None:
                by_type.setdefault(buffer.dtype, []).append(slot)
        self.groups = list(by_type.values())
        self._watched = [slot for slot in slots if not isinstance(slot[0], nn.modules.batchnorm._NormBase)]
        self._forms = self._current_forms()

    def is_outdated(self) -> bool:
        return self._current_forms() != self._forms

    def _current_forms(self) -> list[object]:
        return [None if buffer is None else (buffer.shape, buffer.dtype) for buffer in _buffers(self._watched)]


class BufferSnapshot:
    """Keeps them, and what get_extra_state() gives, as they were before the step."""

    def __init__(self, model: nn.Module) -> None:
        self._lay_out(_slots(model))
        self._extra_states: dict[nn.Module, Any] = dict.fromkeys(filter(has_extra_state, model.modules()))
        self._remembers = False

    def remember(self) -> None:
        if self._layout.is_outdated():
            self._lay_out(self._layout.slots)
        for group in self._groups:
            _copy(group.before_parts, _buffers(group.slots))
        for module in self._extra_states:
            self._extra_states[module] = copied(module.get_extra_state())
        self._remembers = True

    def forget(self) -> None:
        self._remembers = False

    def as_remembered(self, module: nn.Module, state: Mapping[str, torch.Tensor]) -> State:
        """`state` has tensors of `module`, by name."""
        if not self._remembers:
            return dict(state)
        before = self._before()
        owners = dict(module.named_modules(remove_duplicate=False))
        remembered = dict(state)
        for path in state:
            owner, _, name = path.rpartition(".")
            if name == EXTRA_STATE and owners.get(owner) in self._extra_states:
                remembered[path] = self._extra_states[owners[owner]]
            elif owner in owners and (slot := (owners[owner], name)) in before:
                if (buffer := before[slot]) is None:
                    del remembered[path]
                else:
                    remembered[path] = buffer.clone()
        return remembered

    def restore(self) -> None:
        for module, extra_state in self._extra_states.items():
            module.set_extra_state(extra_state)
        if self._layout.is_outdated():
            for (module, name), buffer in self._before().items():
                setattr(module, name, None if buffer is None else buffer.clone())
        for group in self._groups:
            _copy(_buffers(group.slots), group.before_parts)

    def restore_unless(self, keep: torch.Tensor) -> None:
        """The device decides, so the host need not wait to read `keep`."""
        if self._layout.is_outdated():
            if not keep:
                self.restore()
            return
        for group in self._groups:
            buffers = _buffers(group.slots)
            _copy(group.after_parts, buffers)
            torch.where(keep, group.after, group.before, out=group.after)
            _copy(buffers, group.after_parts)

    def _lay_out(self, slots: list[BufferSlot]) -> None:
        self._layout = Layout(slots)
        self._groups = [_Group(of_one_type) for of_one_type in self._layout.groups]

    def _before(self) -> dict[BufferSlot, torch.Tensor | None]:
        before: dict[BufferSlot, torch.Tensor | None] = dict.fromkeys(self._layout.slots)
        for group in self._groups:
            before.update(zip(group.slots, group.before_parts, strict=True))
        return before


class SharedBuffers:
    """Gives every rank those of rank 0, which are the run's, so that any rank can save the run.

    Horovod negotiates a broadcast through rank 0 every time, but caches a sum. So their bytes are summed as
    integers, with zeros from the other ranks, which is exact.
    """

    def __init__(self, world: World, model: nn.Module, wire: torch.device) -> None:
        self._world = world
        self._wire = wire
        self._device = next(model.parameters()).device
        self._arrived: Callable[[], torch.Tensor] | None = None
        self._lay_out([slot for slot in _slots(model) if _is_saved(slot)])
        self.send()  # NCCL takes its memory at the first use
        self.receive(reshaped_anywhere=False)

    def send(self) -> bool:
        """All in one message, which travels while the ranks wait for the gradients. Returns if any was reshaped."""
        is_reshaped = self._layout.is_outdated()
        if not self._groups:
            return is_reshaped
        if self._world.is_root and not is_reshaped:
            for slots, parts in self._groups:
                _copy(parts, _buffers(slots))
        else:
            self._words.zero_()
        self._arrived = self._world.begin_sum(self._words.to(self._wire), "statistics")
        return is_reshaped

    def receive(self, reshaped_anywhere: bool) -> None:
        words = self._arrived() if self._groups and self._arrived else self._words
        if reshaped_anywhere:
            self._broadcast_with_shapes()
        elif not self._world.is_root:
            self._words.copy_(words)
            for slots, parts in self._groups:
                _copy(_buffers(slots), parts)

    def _broadcast_with_shapes(self) -> None:
        slots = self._layout.slots
        own = [None if buffer is None else buffer.detach().cpu() for buffer in _buffers(slots)]
        for (module, name), buffer in zip(slots, self._world.broadcast(own, "reshaped"), strict=True):
            current = module._buffers[name]
            if buffer is None or current is None or (current.shape, current.dtype) != (buffer.shape, buffer.dtype):
                setattr(module, name, None if buffer is None else buffer.to(self._device))
            else:
                _copy([current], [buffer])
        self._lay_out(slots)

    def _lay_out(self, slots: list[BufferSlot]) -> None:
        self._layout = Layout(slots)
        # The widest type first, so that each starts on a multiple of its width.
        groups = sorted(self._layout.groups, key=lambda group: -_buffers(group)[0].itemsize)
        sizes = [sum(buffer.nbytes for buffer in _buffers(group)) for group in groups]
        self._words = torch.zeros(-(-sum(sizes) // 4), dtype=torch.int32, device=self._device)
        raws = self._words.view(torch.uint8)[: sum(sizes)].split(sizes) if sum(sizes) else []
        self._groups = [
            (group, _views(raw.view(_buffers(group)[0].dtype), _buffers(group)))
            for group, raw in zip(groups, raws, strict=False)
        ]


@dataclass(frozen=True)
class BeforeStep:
    """A module's component of a RunState. While a step is under way, its state has the buffers from before that."""

    component: Stateful
    module: nn.Module
    snapshot: BufferSnapshot

    def state_dict(self) -> State:
        return self.snapshot.as_remembered(self.module, self.component.state_dict())

    def load_state_dict(self, state: State) -> None:
        self.component.load_state_dict(state)


class _Group:
    """Buffers of one type, which one kernel can copy."""

    def __init__(self, slots: list[BufferSlot]) -> None:
        self.slots = slots
        buffers = _buffers(slots)
        length = sum(buffer.numel() for buffer in buffers)
        self.before = buffers[0].new_empty(length)
        self.after = buffers[0].new_empty(length)
        self.before_parts = _views(self.before, buffers)
        self.after_parts = _views(self.after, buffers)


def _slots(model: nn.Module) -> list[BufferSlot]:
    return [(module, name) for module in model.modules() for name in buffer_names(module)]


def _is_saved(slot: BufferSlot) -> bool:
    return slot[1] not in slot[0]._non_persistent_buffers_set


def _buffers(slots: list[BufferSlot]) -> list[torch.Tensor]:
    return [module._buffers[name] for module, name in slots]  # type: ignore[misc]


def _views(flat: torch.Tensor, like: list[torch.Tensor]) -> list[torch.Tensor]:
    parts = flat.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


@torch.no_grad()
def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)
