"""Horovod's DistributedOptimizer, given gradients in a form that it accepts."""

from typing import Any

import torch

from hvdtrain.cluster.world import World
from hvdtrain.eager import eager


class WireFormat:
    """A Horovod compressor: makes a gradient contiguous, and optionally fp16 or host memory, and undoes that."""

    def __init__(self, channels_last: bool, half: bool, device: torch.device) -> None:
        self.channels_last, self.half, self.device = channels_last, half, device

    def compress(self, gradient: torch.Tensor) -> tuple[torch.Tensor, tuple[torch.dtype, torch.device]]:
        # Every 4-D gradient, whatever its strides: Horovod fills a missing one with zeros in the other layout,
        # and all ranks must send their elements in the same order.
        wire = gradient.permute(0, 2, 3, 1) if self.channels_last and gradient.dim() == 4 else gradient
        dtype = torch.float16 if self.half else gradient.dtype
        return wire.contiguous().to(self.device, dtype), (gradient.dtype, gradient.device)

    def decompress(self, wire: torch.Tensor, original: tuple[torch.dtype, torch.device]) -> torch.Tensor:
        gradient = wire.to(original[1], original[0])
        return gradient.permute(0, 3, 1, 2) if self.channels_last and gradient.dim() == 4 else gradient


def distributed_optimizer(world: World, model: torch.nn.Module, wire: WireFormat) -> Any:
    """Sums gradients over the ranks while backward runs.

    It wraps a stand-in and is never stepped: wrapping rebuilds an optimizer without its state or its defaults,
    which would cost the fused kernels their way of skipping an overflow without waiting for the device.
    """
    trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    # Start NCCL and allocate the fusion buffer now: out of memory on Horovod's own thread cannot be survived.
    with world.pulse.collective():
        ones = [torch.ones(1, device=wire.device) for _ in range(2)]
        world.hvd.grouped_allreduce(ones, name="warm-up", op=world.hvd.Sum)
    stand_in = eager(torch.optim.SGD)([parameter for _, parameter in trained])
    return world.hvd.DistributedOptimizer(stand_in, named_parameters=trained, compression=wire, op=world.hvd.Sum)
