"""NCCL's place in Horovod. Its Python sees device tensors, and its compiled part gets the CPU tensors behind them.

With SIMULATED_NCCL set, sums go through Horovod's own CUDA and NCCL code instead, down to the mock in nccl.c.
"""

import ctypes

import horovod.torch as hvd
import torch
from horovod.torch import mpi_ops

from tests.support.simulated_gpu import runtime
from tests.support.simulated_gpu.tensors import each, held_by

CYCLES_A_SECOND = 2e9


class CompiledPart:
    def __init__(self, real, has_mock):
        self._real, self._has_mock, self._in_flight = real, has_mock, {}

    def __getattr__(self, name):
        function = getattr(self._real, name.replace("_torch_cuda_", "_torch_"))
        if "_torch_cuda_" not in name:
            return function

        def on_device(*args):
            if runtime.device_count() < hvd.local_size():
                raise RuntimeError("ncclCommInitRank failed: invalid usage (ranks share a GPU)")
            if self._has_mock and "allreduce" in name:
                handle = getattr(self._real, name)(*each(as_device_memory, args))
            else:
                handle = function(*each(held_by, args))
            self._in_flight[handle] = args
            return handle

        return on_device

    def horovod_torch_wait_and_clear(self, handle):
        self._real.horovod_torch_wait_and_clear(handle)
        # Only now does the output of an allgather or an alltoall have its size.
        each(lambda tensor: tensor.is_cuda and tensor.follow_held(), self._in_flight.pop(handle, ()))


def as_device_memory(tensor):
    """A true CUDA tensor, but that its address is the host's."""
    storage = torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), tensor.device, tensor.nbytes)
    layout = {"size": tensor.shape, "stride": tensor.stride(), "storage_offset": 0, "dtype": tensor.dtype}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)


def install(mock):
    mpi_ops.mpi_lib = CompiledPart(mpi_ops.mpi_lib, has_mock=mock is not None)
    if mock:
        torch.cuda._sleep = lambda cycles: mock.keep_device_busy(ctypes.c_double(cycles / CYCLES_A_SECOND))
    hvd.nccl_built = lambda: True
