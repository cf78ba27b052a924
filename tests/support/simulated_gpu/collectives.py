"""NCCL's place in Horovod. Its Python sees device tensors, and its compiled part gets the CPU tensors behind them."""

import horovod.torch as hvd
from horovod.torch import mpi_ops

from tests.support.simulated_gpu import runtime
from tests.support.simulated_gpu.tensors import each, held_by


class CompiledPart:
    def __init__(self, real):
        self._real, self._in_flight = real, {}

    def __getattr__(self, name):
        function = getattr(self._real, name.replace("_torch_cuda_", "_torch_"))
        if "_torch_cuda_" not in name:
            return function

        def on_device(*args):
            if runtime.device_count() < hvd.local_size():
                raise RuntimeError("ncclCommInitRank failed: invalid usage (ranks share a GPU)")
            handle = function(*each(held_by, args))
            self._in_flight[handle] = args
            return handle

        return on_device

    def horovod_torch_wait_and_clear(self, handle):
        self._real.horovod_torch_wait_and_clear(handle)
        # Only now does the output of an allgather or an alltoall have its size.
        each(lambda tensor: tensor.is_cuda and tensor.follow_held(), self._in_flight.pop(handle, ()))


def install():
    mpi_ops.mpi_lib = CompiledPart(mpi_ops.mpi_lib)
    hvd.nccl_built = lambda: True
