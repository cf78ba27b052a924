"""A model's buffers, such as BatchNorm's running statistics: passes change them, whether or not the step counts."""

from collections.abc import Callable, Mapping

import torch
from torch import nn

from hvdtrain.cluster.world import World

Place = tuple[nn.Module, str]  # not the tensor, since a module may replace a buffer


def infinite_by_design(model: nn.Module) -> set[str]:
    """The names of a new model's buffers that hold infinity, such as an attention mask. They show no divergence."""
    return {name for name, buffer in model.named_buffers(remove_duplicate=False) if buffer.isinf().any()}


class Statistics:
    """Keeps them as they were before the step."""

    def __init__(self, model: nn.Module) -> None:
        self._groups = [_Group(places) for places in _places_by_type(model, lambda place: True)]
        self._remembers = False

    def remember(self) -> None:
        for group in self._groups:
            _copy(group.before_parts, _buffers(group.places))
        self._remembers = True

    def forget(self) -> None:
        self._remembers = False

    def as_remembered(self, module: nn.Module, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """`state` has tensors of `module`, by name."""
        if not self._remembers:
            return dict(state)
        before: dict[object, torch.Tensor] = {}
        for group in self._groups:
            before.update(zip(group.places, group.before_parts, strict=True))
        owners = dict(module.named_modules(remove_duplicate=False))
        places = {path: (owners.get(path.rpartition(".")[0]), path.rpartition(".")[2]) for path in state}
        return dict(state) | {path: before[place].clone() for path, place in places.items() if place in before}

    def restore(self) -> None:
        for group in self._groups:
            _copy(_buffers(group.places), group.before_parts)

    def restore_unless(self, keep: torch.Tensor) -> None:
        """The device decides, so the host need not wait to read `keep`."""
        for group in self._groups:
            buffers = _buffers(group.places)
            _copy(group.after_parts, buffers)
            torch.where(keep, group.after, group.before, out=group.after)
            _copy(buffers, group.after_parts)


class SharedStatistics:
    """Gives every rank those of rank 0, which are the run's, so that any rank can save the run.

    Horovod negotiates a broadcast through rank 0 every time, but caches a sum. So their bytes are summed as
    integers, with zeros from the other ranks, which is exact.
    """

    def __init__(self, world: World, model: nn.Module, wire: torch.device) -> None:
        # The widest type first, so that each starts on a multiple of its width.
        groups = sorted(_places_by_type(model, _is_saved), key=lambda places: -_buffers(places)[0].itemsize)
        sizes = [sum(buffer.nbytes for buffer in _buffers(places)) for places in groups]
        self._world, self._wire = world, wire
        self._words = torch.zeros(-(-sum(sizes) // 4), dtype=torch.int32, device=next(model.parameters()).device)
        raws = self._words.view(torch.uint8)[: sum(sizes)].split(sizes) if groups else []
        self._groups = [
            (places, _views(raw.view(_buffers(places)[0].dtype), _buffers(places)))
            for places, raw in zip(groups, raws, strict=True)
        ]
        self._arrived: Callable[[], torch.Tensor] | None = None
        self.send()  # NCCL takes its memory at the first use
        self.receive()

    def send(self) -> None:
        """All in one message, which travels while the ranks wait for the gradients."""
        if not self._groups:
            return
        if self._world.is_root:
            for places, parts in self._groups:
                _copy(parts, _buffers(places))
        else:
            self._words.zero_()
        self._arrived = self._world.begin_sum(self._words.to(self._wire), "statistics")

    def receive(self) -> None:
        if not self._arrived:
            return
        words = self._arrived()
        if not self._world.is_root:
            self._words.copy_(words)
            for places, parts in self._groups:
                _copy(_buffers(places), parts)


class _Group:
    """Buffers of one type, which one kernel can copy."""

    def __init__(self, places: list[Place]) -> None:
        self.places, buffers = places, _buffers(places)
        length = sum(buffer.numel() for buffer in buffers)
        self.before, self.after = buffers[0].new_empty(length), buffers[0].new_empty(length)
        self.before_parts, self.after_parts = _views(self.before, buffers), _views(self.after, buffers)


def _places_by_type(model: nn.Module, wanted: Callable[[Place], bool]) -> list[list[Place]]:
    places: dict[torch.dtype, list[Place]] = {}
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if wanted((module, name)):
                places.setdefault(buffer.dtype, []).append((module, name))
    return list(places.values())


def _is_saved(place: Place) -> bool:
    return place[1] not in place[0]._non_persistent_buffers_set


def _buffers(places: list[Place]) -> list[torch.Tensor]:
    return [module._buffers[name] for module, name in places]  # type: ignore[misc]


def _views(flat: torch.Tensor, like: list[torch.Tensor]) -> list[torch.Tensor]:
    parts = flat.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


@torch.no_grad()
def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)
