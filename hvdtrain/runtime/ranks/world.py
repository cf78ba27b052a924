"""The collectives. Every rank must make the same calls, with the same names; one process needs no Horovod."""

import hmac
import io
import pickle
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from hvdtrain.errors import JobError, UserError
from hvdtrain.runtime.ranks.secret import SIGNATURE_BYTES, Secret
from hvdtrain.runtime.supervision.heartbeat import Heartbeat

T = TypeVar("T")
MESSAGE_BYTES = 2**26


class World:
    def __init__(self, heartbeat: Heartbeat, hvd: Any = None, secret: Secret | None = None) -> None:
        self.heartbeat = heartbeat
        self.hvd = hvd
        self._secret = secret or Secret()
        self.rank: int = hvd.rank() if hvd else 0
        self.size: int = hvd.size() if hvd else 1
        self.is_root = self.rank == 0
        self.uses_mpi = bool(hvd and hvd.mpi_enabled())
        self.has_nccl = bool(hvd and hvd.nccl_built())

    def sum(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        return self._call("allreduce", tensor, name, op=self.hvd and self.hvd.Sum)

    def largest(self, value: float, name: str) -> tuple[float, int]:
        """The largest of the ranks' values, to six decimals, and its rank. Both travel in one integer."""
        packed = torch.tensor([round(value * 1e6) * self.size + self.rank])
        largest = int(self._call("allreduce", packed, name, op=self.hvd and self.hvd.Max))
        millionths, rank = divmod(largest, self.size)
        return millionths / 1e6, rank

    def barrier(self, name: str) -> None:
        self.sum(torch.zeros(1, dtype=torch.int32), name)

    def gather(self, value: T, name: str) -> list[T]:
        """Every rank's small value, on every rank."""
        raw = _pickle(value)
        signed = torch.cat([self._sign(raw, name, self.rank), raw])
        sizes = self._call("allgather", torch.tensor([len(signed)]), f"{name}.sizes").tolist()
        values = []
        for sender, message in enumerate(self._call("allgather", signed, name).split(sizes)):
            signature = message[:SIGNATURE_BYTES]
            raw = message[SIGNATURE_BYTES:]
            _verify(signature, self._sign(raw, name, sender), name, sender)
            values.append(pickle.loads(raw.numpy().data))
        return values

    def broadcast(self, value: T, name: str) -> T:
        """Rank 0's value. Tensors in it must be on the CPU."""
        if not self.hvd:
            return value
        raw = _pickle(value if self.is_root else None)
        size = int(self._call("broadcast", torch.tensor([len(raw)]), f"{name}.size", root_rank=0))
        raw = raw if self.is_root else torch.empty(size, dtype=torch.uint8)
        for part in raw.split(MESSAGE_BYTES):
            self._wait(self.hvd.broadcast_async_(part, root_rank=0, name=name))
        # The signature follows the message, so that rank 0 and the others hash a checkpoint at the same time.
        expected = self._sign(raw, name, sender=0)
        offered = expected if self.is_root else torch.zeros_like(expected)
        _verify(self._call("broadcast", offered, f"{name}.signature", root_rank=0), expected, name, sender=0)
        return value if self.is_root else pickle.loads(raw.numpy().data)

    @torch.no_grad()
    def broadcast_tensors(self, tensors: Iterable[torch.Tensor], name: str) -> None:
        """Overwrites them with rank 0's. They travel as bytes, since Horovod refuses some types and strides."""
        if not self.hvd:
            return
        tensors = list(tensors)
        copies = [tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for tensor in tensors]
        raws = [each.view(-1).view(torch.uint8) for each in copies]
        handles = [self.hvd.broadcast_async_(raw, root_rank=0, name=f"{name}.{i}") for i, raw in enumerate(raws)]
        for tensor, handle in zip(tensors, handles, strict=True):
            tensor.copy_(self._wait(handle).view(tensor.dtype).view(tensor.shape))

    def begin_sum(self, tensor: torch.Tensor, name: str) -> Callable[[], torch.Tensor]:
        """Overwrites it with the sum, in the background. Call what is returned to wait for that."""
        if not self.hvd:
            return lambda: self.sum(tensor, name)
        handle = self.hvd.allreduce_async_(tensor, name=name, op=self.hvd.Sum)
        return lambda: self._wait(handle)

    def exchange(self, tensor: torch.Tensor, receivers: Sequence[int], name: str) -> list[torch.Tensor]:
        """Sends a flat tensor to `receivers` only. Returns what was sent here, in the order of the senders."""
        if not self.hvd:
            return [tensor] * len(receivers)
        splits = torch.zeros(self.size, dtype=torch.int32)
        splits[list(receivers)] = len(tensor)
        outgoing = tensor if len(receivers) == 1 else tensor.repeat(len(receivers))
        received, sizes = self._wait(self.hvd.alltoall_async(outgoing, splits=splits, name=name))
        return [part for part in received.split(sizes.tolist()) if len(part)]

    def on_root(self, work: Callable[[], T], name: str) -> T:
        """Rank 0 does the work; every rank gets its result, or raises its error."""
        outcome: tuple[Any, Any] = _attempt(work) if self.is_root else (None, None)
        result, error = self.broadcast(outcome, name)
        if error:
            raise JobError(*error)
        return result

    def on_each(self, work: Callable[[], T], name: str) -> T:
        """Each rank does the work, which holds no collective, and keeps its own result; all raise the first error."""
        result, error = _attempt(work)
        failed = int(self.sum(torch.tensor([int(error is not None)]), f"{name}.failed"))
        if failed:
            reports = self.gather((error, socket.gethostname()), name)
            rank = next(rank for rank, (reported, _) in enumerate(reports) if reported)
            (message, reason), host = reports[rank]
            raise JobError(message if failed == self.size else f"rank {rank} on {host}: {message}", reason)
        return result

    @contextmanager
    def timeline(self, path: Path) -> Iterator[None]:
        """Records Horovod's work, if HOROVOD_TIMELINE was DYNAMIC when it started."""
        with ExitStack() as recording:
            if self.hvd:
                self.hvd.start_timeline(str(path))
                recording.callback(self.hvd.stop_timeline)
            yield

    def _sign(self, raw: torch.Tensor, name: str, sender: int) -> torch.Tensor:
        signature = self._secret.sign(f"{name} from rank {sender}", raw.numpy().data)
        return torch.frombuffer(bytearray(signature), dtype=torch.uint8)

    def _call(self, operation: str, tensor: torch.Tensor, name: str, **options: Any) -> torch.Tensor:
        if not self.hvd:
            with self.heartbeat.collective():
                return tensor
        return self._wait(getattr(self.hvd, f"{operation}_async")(tensor, name=name, **options))

    def _wait(self, handle: int) -> Any:
        with self.heartbeat.collective():
            return self.hvd.synchronize(handle)


def _pickle(value: object) -> torch.Tensor:
    """`pickle.dumps` would cost one more copy, since torch wants a buffer that it can write."""
    buffer = io.BytesIO()
    pickle.dump(value, buffer)
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


def _verify(signature: torch.Tensor, expected: torch.Tensor, name: str, sender: int) -> None:
    """Call it before unpickling, which runs code. Neither MPI nor Gloo checks who has connected."""
    if not hmac.compare_digest(signature.numpy().data, expected.numpy().data):
        raise RuntimeError(
            f"The message '{name}' from rank {sender} is not signed with the secret of this launch. Either the network "
            "has damaged it, or a process outside the job has sent it. Report this to the cluster's administrators."
        )


def _attempt(work: Callable[[], Any]) -> tuple[Any, Any]:
    try:
        return work(), None
    except UserError as error:
        return None, (str(error), error.reason)
