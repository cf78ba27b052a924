"""A model's buffers, such as BatchNorm's running statistics, as they were before a step that may not count."""

import torch
from torch import nn


class Statistics:
    def __init__(self, model: nn.Module) -> None:
        places: dict[torch.dtype, list[tuple[nn.Module, str]]] = {}
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                places.setdefault(buffer.dtype, []).append((module, name))
        self._groups = [_Group(each) for each in places.values()]

    @torch.no_grad()
    def remember(self) -> None:
        for group in self._groups:
            torch._foreach_copy_(group.before_parts, group.buffers())

    @torch.no_grad()
    def restore(self) -> None:
        for group in self._groups:
            torch._foreach_copy_(group.buffers(), group.before_parts)

    @torch.no_grad()
    def restore_unless(self, keep: torch.Tensor) -> None:
        """The device decides, so the host need not wait to read `keep`."""
        for group in self._groups:
            buffers = group.buffers()
            torch._foreach_copy_(group.after_parts, buffers)
            torch.where(keep, group.after, group.before, out=group.after)
            torch._foreach_copy_(buffers, group.after_parts)


class _Group:
    """Buffers of one type, which one kernel can copy. It holds their modules, since a module may replace a buffer."""

    def __init__(self, places: list[tuple[nn.Module, str]]) -> None:
        self._places = places
        self.before, self.before_parts = _flat_like(self.buffers())
        self.after, self.after_parts = _flat_like(self.buffers())

    def buffers(self) -> list[torch.Tensor]:
        return [module._buffers[name] for module, name in self._places]  # type: ignore[misc]


def _flat_like(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
    sizes = [tensor.numel() for tensor in tensors]
    flat = tensors[0].new_empty(sum(sizes))
    return flat, [part.view(tensor.shape) for part, tensor in zip(flat.split(sizes), tensors, strict=True)]
