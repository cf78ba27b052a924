"""Tensors that say `cuda`, and the rules that CUDA holds their operators to."""

import threading
from contextlib import contextmanager, nullcontext

import torch
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.simulated_gpu import runtime, streams
from tests.support.simulated_gpu.memory import allocator, is_pinned, pin

aten = torch.ops.aten
CPU = torch.device("cpu")
PLAIN = {int, float, bool, type(None)}
HALVES = ({torch.float16}, {torch.bfloat16})
# The host needs their result, or its size, so it waits for the device.
DRAINING = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten._unique2, aten.bincount}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# Tensor cores sum in fp32 and round once. That is also far quicker than a CPU's kernels for half precision.
ON_TENSOR_CORES = {aten.convolution, aten.convolution_backward, aten.mm, aten.addmm, aten.bmm}


class DeviceTensor(torch.Tensor):
    """`held` is the CPU tensor with its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held, device):
        allocator.claim(held)
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=device, **layout)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})

    def follow_held(self):
        """After something has resized `held`, or pointed it at other memory."""
        held = self.held
        if (self.shape, self.stride(), self.storage_offset()) != (held.shape, held.stride(), held.storage_offset()):
            self.data = DeviceTensor(held, self.device)

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.held = other.held

    def data_ptr(self):
        return self.held.data_ptr()

    def record_stream(self, stream):
        """Memory is never reused here."""

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"{self.held} on {self.device}"

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(twin, self.requires_grad)
        return twin.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)


def each(function, value):
    """Applies it to the tensors among an operator's arguments or results."""
    kind = type(value)
    if kind is dict:
        return {name: each(function, item) for name, item in value.items()}
    if kind is list or kind is tuple:
        return kind([item if type(item) in PLAIN else each(function, item) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def held_by(tensor):
    return tensor.held if isinstance(tensor, DeviceTensor) else tensor


def dispatch(operator, args, kwargs):
    kind, inputs = operator.overloadpacket, []
    if kind is aten.is_pinned:
        return not args[0].is_cuda and is_pinned(args[0])
    if kind is aten._pin_memory:
        return pin(args[0].clone())
    if kwargs.get("pin_memory"):
        return pin(dispatch(operator, args, kwargs | {"pin_memory": False}))
    each(inputs.append, (*args, *kwargs.values()))
    source = next((tensor.device for tensor in inputs if tensor.is_cuda), CPU)
    target = kwargs.get("device") or source
    if target.type == "meta" or source == target == CPU:
        return operator(*each(held_by, args), **kwargs)
    if target.type == "cuda":
        target = torch.device("cuda", runtime.index_of(target))
    if kind is aten.copy_ and args[0].device != args[1].device:
        return transfer(*args, **kwargs)
    if kind is aten._foreach_copy_ and len({tensor.device for tensor in inputs}) > 1:
        for pair in zip(args[0], args[1], strict=True):
            dispatch(aten.copy_.default, (*pair, *args[2:]), kwargs)
        return None
    if kind is aten._to_copy and source != target:
        return moved(args[0], target, kwargs)
    check_devices(kind, inputs, source)
    if drains(kind, args):
        streams.current_stream().synchronize()
    return compute(operator, args, kwargs, inputs, target)


def check_devices(kind, inputs, device):
    for tensor in inputs:
        may_stay = tensor.device == CPU and (tensor.dim() == 0 or (kind in INDEXING and tensor is not inputs[0]))
        if tensor.device != device and not may_stay:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {kind} got {tensor.device} too")


def drains(kind, args):
    if kind in INDEXING:  # a mask must be counted, and an index on the host must be copied
        return any(index is not None and (index.dtype == torch.bool or not index.is_cuda) for index in args[1])
    return kind in DRAINING


def compute(operator, args, kwargs, inputs, device):
    owners = {id(held_by(tensor)): tensor for tensor in inputs}

    def on_device(result):
        owner = owners.get(id(result))
        if owner is None:
            return DeviceTensor(result, device) if device != CPU else result
        if not owner.is_cuda:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} writes to the CPU")
        owner.follow_held()
        return owner

    args, kwargs = each(held_by, args), each(held_by, kwargs) | ({"device": CPU} if "device" in kwargs else {})
    if operator.overloadpacket in ON_TENSOR_CORES and {tensor.dtype for tensor in inputs} in HALVES and not kwargs:
        results = operator(*each(torch.Tensor.float, args))
        return each(lambda result: on_device(result.to(inputs[0].dtype)), results)
    with device_generator() if torch.Tag.nondeterministic_seeded in operator.tags else nullcontext():
        return each(on_device, operator(*args, **kwargs))


@contextmanager
def device_generator():
    """The device draws from a generator of its own, which seeding the CPU's does not reach."""
    host_state = torch.get_rng_state()
    torch.set_rng_state(runtime.generator.get_state())
    try:
        yield
    finally:
        runtime.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


def moved(tensor, device, options):
    blank = torch.empty_like(held_by(tensor), dtype=options.get("dtype"), memory_format=options.get("memory_format"))
    non_blocking = options.get("non_blocking", False)
    if device != CPU:
        blank = DeviceTensor(blank, device)
    elif non_blocking:
        pin(blank)
    return transfer(blank, tensor, non_blocking)


def transfer(target, source, non_blocking=False):
    streams.copy(held_by(target), held_by(source), not target.is_cuda, not non_blocking, is_pinned(held_by(target)))
    return target


class Simulation(TorchDispatchMode):
    """Catches the operators that have no device tensor among their arguments, but make one."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or each process would spend seconds importing the compiler

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})


def install():
    """For this thread, and every later one."""
    bootstrap = threading.Thread._bootstrap_inner

    def bootstrap_in_simulation(thread):
        with Simulation():
            torch._C._set_only_lift_cpu_tensors(True)
            bootstrap(thread)

    threading.Thread._bootstrap_inner = bootstrap_in_simulation
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # a parameter cannot change its class
    _foreach_utils._foreach_supported_types.append(DeviceTensor)
    torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(device=...) copies through an operator
    Simulation().__enter__()
