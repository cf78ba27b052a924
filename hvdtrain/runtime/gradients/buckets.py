"""Sums gradients with Horovod's DistributedOptimizer, in a few flat buckets that leave while backward runs."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from hvdtrain.eager import eager
from hvdtrain.errors import FailureReason, JobError
from hvdtrain.runtime.exact import move_gradients_to_grid
from hvdtrain.runtime.gradients.cut import divide_up
from hvdtrain.runtime.ranks.world import World

BUCKET_BYTES = 25 * 2**20
FIRST_LAYERS_BYTES = 2**21  # backward reaches them last, so nothing is left to overlap with their sum
ALIGNMENT = 32  # elements; fused optimizers are slower on tensors that start just anywhere
LARGEST_COUNT_IN_FP16 = 2048


class Bucket:
    """The gradients of neighbouring parameters in one flat tensor, each laid out as its parameter is."""

    def __init__(self, parameters: list[nn.Parameter], is_exact: bool) -> None:
        self.parameters = parameters
        self._is_exact = is_exact
        padded_lengths = [divide_up(each.numel(), ALIGNMENT) * ALIGNMENT for each in parameters]
        *starts, length = accumulate(padded_lengths, initial=0)

        def views_of(flat: torch.Tensor) -> list[torch.Tensor]:
            return [
                flat.as_strided(each.shape, torch.empty_like(each, device="meta").stride(), start)
                for each, start in zip(parameters, starts, strict=True)
            ]

        self.result = parameters[0].new_zeros(length)  # as the optimizer gets it
        self.gradients = views_of(self.result)
        self.flat = self.result.to(torch.promote_types(self.result.dtype, torch.float64)) if is_exact else self.result
        self.views = views_of(self.flat)
        # To Horovod, the bucket is one parameter.
        self.stand_in = self.flat.detach().requires_grad_()
        self.stand_in.grad = self.flat
        self.reset()

    def reset(self) -> None:
        self.used = [False] * len(self.parameters)
        self.sent = False

    def missing(self) -> nn.Parameter | None:
        """A parameter that this backward has yet to reach."""
        return next((each for each in self.parameters if each.grad is None and each.requires_grad), None)

    @torch.no_grad()
    def collect(self) -> None:
        """Moves in the gradients that backward has left on the parameters."""
        arrived = {place: each.grad for place, each in enumerate(self.parameters) if each.grad is not None}
        is_empty = not any(self.used)
        if arrived and self.sent:
            raise RuntimeError("A gradient came twice in one backward. If you checkpoint, pass use_reentrant=False.")
        if is_empty and not self.sent and len(arrived) < len(self.parameters):
            self.flat.zero_()
        if arrived:
            if self._is_exact:
                move_gradients_to_grid(list(arrived.values()))
            move = torch._foreach_copy_ if is_empty else torch._foreach_add_
            move([self.views[place] for place in arrived], list(arrived.values()))
        for place in arrived:
            self.parameters[place].grad = None
            self.used[place] = True

    def hand_out(self, used_anywhere: Iterator[int]) -> None:
        """A parameter that no rank used gets no gradient: momentum and weight decay would move it by a zero one."""
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            parameter.grad = gradient if next(used_anywhere) else None

    def finish(self) -> None:
        """Call it once the sum is complete. An exact sum is rounded here, and only here."""
        if self.flat is not self.result:
            self.result.copy_(self.flat)
        self.reset()


class WireFormat:
    """A Horovod compressor: sends a bucket as it is, as fp16, or from host memory."""

    def __init__(self, half: bool, device: torch.device) -> None:
        self.half = half
        self.device = device

    def compress(self, flat: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return flat.to(self.device, torch.float16 if self.half else flat.dtype), flat

    def decompress(self, summed: torch.Tensor, flat: torch.Tensor) -> torch.Tensor:
        return flat if summed is flat else flat.copy_(summed)


class GradientSum:
    """In a step: `before_backward` for each, then `send_rest` and `receive`, even if one failed."""

    def __init__(
        self, world: World, trained: list[nn.Parameter], wire: WireFormat, is_exact: bool = False, name: str = "bucket"
    ) -> None:
        self._world = world
        self._is_last_backward = False
        self._is_under_way = False  # another sum may be watching the same parameters
        self._buckets = [Bucket(parameters, is_exact) for parameters in divide(trained)]
        named = [(f"{name}.{number}", bucket.stand_in) for number, bucket in enumerate(self._buckets)]
        # It is never stepped: wrapping rebuilds an optimizer without its state or its defaults, which would cost
        # the fused kernels their way of skipping an overflow without waiting for the device.
        unused = eager(torch.optim.SGD)([stand_in for _, stand_in in named])
        self._horovod = world.hvd.DistributedOptimizer(unused, named, compression=wire, op=world.hvd.Sum)
        self._senders = {bucket: self._horovod._make_hook(bucket.stand_in) for bucket in self._buckets}
        self._watched: dict[nn.Parameter, RemovableHandle] = {}
        for bucket in self._buckets:
            if (first := bucket.missing()) is not None:
                self._watch(first, bucket)
        self._warm_up()

    def close(self) -> None:
        for hook in self._watched.values():
            hook.remove()

    def before_backward(self, is_last: bool) -> None:
        self._is_last_backward = is_last
        self._is_under_way = True
        for bucket in self._buckets:
            if any(parameter.grad is not None for parameter in bucket.parameters):
                bucket.collect()

    def send_rest(self) -> list[bool]:
        """Returns whether this rank has a gradient for each parameter."""
        self._is_under_way = False
        self._horovod.set_backward_passes_per_step(1)  # it has counted any send that ran out of memory as made
        for bucket in reversed(self._buckets):
            bucket.collect()
            if not bucket.sent:
                self._send(bucket)
        return [used for bucket in self._buckets for used in bucket.used]

    def receive(self, used_anywhere: Iterable[int]) -> None:
        flags = iter(used_anywhere)
        for bucket in self._buckets:
            bucket.hand_out(flags)
        self._wait()

    def _watch(self, parameter: nn.Parameter, bucket: Bucket) -> None:
        if parameter not in self._watched:
            hook = parameter.register_post_accumulate_grad_hook(lambda _: self._on_gradient(bucket))
            self._watched[parameter] = hook

    def _on_gradient(self, bucket: Bucket) -> None:
        """A hook on every parameter would cost milliseconds, so a bucket watches only those that have come last."""
        if not self._is_under_way:
            return
        if (missing := bucket.missing()) is not None:
            self._watch(missing, bucket)
            return
        bucket.collect()
        if self._is_last_backward:
            self._send(bucket)

    def _send(self, bucket: Bucket) -> None:
        self._senders[bucket]()
        bucket.sent = True

    def _wait(self) -> None:
        with self._world.heartbeat.collective():
            self._horovod.synchronize()
        for bucket in self._buckets:
            bucket.finish()

    def _warm_up(self) -> None:
        """NCCL connects each algorithm, and takes its memory, at its first use; and nothing else checks its sums."""
        for bucket in self._buckets:
            bucket.flat.fill_(self._world.rank < LARGEST_COUNT_IN_FP16)
            self._send(bucket)
        self._wait()
        self._world.on_each(self._check_warm_up, "warm-up")

    def _check_warm_up(self) -> None:
        expected = min(self._world.size, LARGEST_COUNT_IN_FP16)
        for bucket in self._buckets:
            lowest, highest = (float(extreme) for extreme in bucket.flat.aminmax())
            if not lowest == highest == expected:
                raise JobError(
                    f"Summing gradients is broken: a 1 from each of {expected} ranks gave {lowest:g} to {highest:g}. "
                    "Run `hvdtrain install-horovod --rebuild`; if that does not help, suspect a GPU or the network.",
                    FailureReason.ERROR,
                )
            bucket.flat.zero_()


def divide(parameters: list[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    """Groups the parameters into buckets, each of one dtype."""
    room = FIRST_LAYERS_BYTES
    for _, alike in groupby(sorted(parameters, key=lambda each: str(each.dtype)), lambda each: each.dtype):
        bucket: list[nn.Parameter] = []
        for parameter in alike:
            if bucket and parameter.nbytes > room:
                yield bucket
                bucket = []
                room = BUCKET_BYTES
            bucket.append(parameter)
            room -= parameter.nbytes
        yield bucket
