"""Gives every rank the saved buffers and the extra state of rank 0."""

from collections.abc import Callable

import torch

from hvdtrain.runtime.gradients.buffers import BufferSlot, BufferSnapshot, Layout, buffers_in, copy_all, views_of
from hvdtrain.runtime.gradients.cut import divide_up
from hvdtrain.runtime.ranks.world import World
from hvdtrain.runtime.state.modules import from_text, to_text


class SharedBuffers:
    """Horovod negotiates a broadcast through rank 0 every time, but caches a sum.

    So the buffers' bytes are summed as integers, with zeros from the other ranks, which is exact.
    """

    def __init__(self, world: World, saved: BufferSnapshot, device: torch.device, wire: torch.device) -> None:
        self._world = world
        self._wire = wire
        self._device = device
        self._with_extra_state = list(saved.extra_states)
        self._arrived: Callable[[], torch.Tensor] | None = None
        self._lay_out(saved.slots)
        self.send()  # NCCL takes its memory at the first use
        self.receive(reshaped_anywhere=False)

    def send(self) -> bool:
        """Sends all buffers at once, while the ranks wait for the gradients. Returns whether any was reshaped."""
        is_reshaped = self._layout.is_outdated()
        if not self._groups:
            return is_reshaped
        if self._world.is_root and not is_reshaped:
            for slots, views in self._groups:
                copy_all(views, buffers_in(slots))
        else:
            self._words.zero_()
        self._arrived = self._world.begin_sum(self._words.to(self._wire), "buffers.words")
        return is_reshaped

    def receive(self, reshaped_anywhere: bool) -> None:
        words = self._arrived() if self._groups and self._arrived else self._words
        if reshaped_anywhere:
            self._broadcast_with_shapes()
        elif not self._world.is_root:
            self._words.copy_(words)
            for slots, views in self._groups:
                copy_all(buffers_in(slots), views)
        if self._with_extra_state:
            self._broadcast_extra_state()

    def _broadcast_extra_state(self) -> None:
        own = {str(place): module.get_extra_state() for place, module in enumerate(self._with_extra_state)}
        text = self._world.broadcast(to_text(own), "extra-state")
        for module, state in zip(self._with_extra_state, from_text(text, self._device).values(), strict=True):
            module.set_extra_state(state)

    def _broadcast_with_shapes(self) -> None:
        slots = self._layout.slots
        own = [None if buffer is None else buffer.detach().cpu() for buffer in buffers_in(slots)]
        for (module, name), buffer in zip(slots, self._world.broadcast(own, "reshaped"), strict=True):
            current = module._buffers[name]
            if buffer is None or current is None or (current.shape, current.dtype) != (buffer.shape, buffer.dtype):
                setattr(module, name, None if buffer is None else buffer.to(self._device))
            else:
                copy_all([current], [buffer])
        self._lay_out(slots)

    def _lay_out(self, slots: list[BufferSlot]) -> None:
        self._layout = Layout(slots)
        # The widest type first, so that each starts on a multiple of its width.
        groups = sorted(self._layout.groups, key=lambda group: -buffers_in(group)[0].itemsize)
        sizes = [sum(buffer.nbytes for buffer in buffers_in(group)) for group in groups]
        self._words = torch.zeros(divide_up(sum(sizes), 4), dtype=torch.int32, device=self._device)
        raws = self._words.view(torch.uint8)[: sum(sizes)].split(sizes) if sum(sizes) else []
        self._groups = [
            (group, views_of(raw.view(buffers_in(group)[0].dtype), buffers_in(group)))
            for group, raw in zip(groups, raws, strict=False)
        ]
