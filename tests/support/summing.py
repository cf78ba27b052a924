"""Runs on every rank: watches gradients being summed by real Horovod. Rank 0 writes what it saw to seen.json."""

import json
import socket
import sys
import time
from pathlib import Path

import psutil
import torch
from torch import nn

from hvdtrain import UserError
from hvdtrain.runtime.devices import surviving_out_of_memory
from hvdtrain.runtime.gradients import buckets
from hvdtrain.runtime.options import RuntimeOptions
from hvdtrain.runtime.ranks import connect, launcher
from hvdtrain.runtime.supervision import heartbeat
from hvdtrain.training.compiling import compiled

launch = launcher.detect()
world = connect.connect(
    launch, connect.prepare_environment(RuntimeOptions(), launch), heartbeat.Heartbeat(), Path("meeting")
)
buckets.BUCKET_BYTES = buckets.FIRST_LAYERS_BYTES = 600  # one block each
WIRE = buckets.WireFormat(half=False, device=torch.device("cpu"))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.second, self.first = nn.Linear(8, 8), nn.Linear(8, 8)  # so backward does not go by their order

    def forward(self, inputs):
        return inputs + self.second(self.first(inputs).tanh())


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block(), Block())

    def forward(self, inputs):
        return self.blocks(inputs).sum()


def first_node(node):
    """Where forward began, and so where backward's arithmetic ends."""
    earlier = [each for each, _ in node.next_functions if each and each.next_functions]
    return first_node(earlier[0]) if earlier else node


def backward_order(prepare, passes):
    """When buckets left, and when backward reached the model's first block."""
    torch.compiler.reset()
    model, events = Blocks(), []
    summing, forward = buckets.GradientSum(world, list(model.parameters()), WIRE), prepare(model)
    send = summing._send
    summing._send = lambda bucket: (events.append("sent"), send(bucket))
    for number in range(passes):
        summing.before_backward(is_last=number == passes - 1)
        loss = forward(torch.ones(2, 8))
        first_node(loss.grad_fn).register_prehook(lambda _: events.append("first block"))
        loss.backward()
    summing.receive(summing.send_rest())
    return events


def overlap():
    torch.compiler.set_stance(force_backend="aot_eager")  # the graphs are the same, without minutes of C++
    return {
        "eager": backward_order(lambda model: model, passes=2),
        "by block": backward_order(lambda model: compiled(model, by_block=True), passes=1),
        "whole": backward_order(lambda model: compiled(model, by_block=False), passes=1),
    }


def broken_sum():
    class Lossy(buckets.WireFormat):
        def decompress(self, summed, flat):
            flat[-1] -= world.rank  # one element, on one rank
            return flat

    try:
        buckets.GradientSum(world, list(Blocks().parameters()), Lossy(half=False, device=torch.device("cpu")))
    except UserError as error:
        return str(error)


def out_of_memory_in_sending():
    """The sum of a bias's gradient, after one rank had no room for a bucket's copy on the wire."""

    class Cramped(buckets.WireFormat):
        is_full = False

        def compress(self, flat):
            if self.is_full:
                raise MemoryError
            return super().compress(flat)

    model, wire = nn.Linear(1, 1), Cramped(half=True, device=torch.device("cpu"))
    summing = buckets.GradientSum(world, list(model.parameters()), wire)
    summing.before_backward(is_last=True)
    wire.is_full = world.is_root
    _, words = surviving_out_of_memory(model(torch.ones(1)).backward)
    wire.is_full = False
    summing.receive(summing.send_rest())
    return [words, model.bias.grad.item()]


def idle_wakings():
    before = _thread_switches()
    time.sleep(1)
    return _thread_switches() - before


def _thread_switches():
    lines = [line for path in Path("/proc/self/task").glob("*/status") for line in path.read_text().splitlines()]
    return sum(int(line.split()[1]) for line in lines if line.startswith("voluntary_ctxt_switches"))


def peers_of_small_sums():
    """The sums, and how many connections carried them."""

    def sent():
        table = psutil.Process().net_connections()
        return {each.fd: _bytes_sent(each.fd) for each in table if each.status == "ESTABLISHED"}

    for _ in range(2):  # the first time, Horovod also negotiates through rank 0
        before = sent()
        sums = [world.sum(torch.arange(length) + world.rank, f"small.{length}").tolist() for length in (1, 5)]
        used = sum(count > before[fd] for fd, count in sent().items())
        world.barrier("counted")
    return {"sums": sums, "peers": used}


def _bytes_sent(fd):
    with socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM) as connection:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
    return int.from_bytes(info[200:208], sys.byteorder)  # tcpi_bytes_sent


seen = {name: globals()[name]() for name in sys.argv[1:]}
world.barrier("seen")
if world.is_root:
    Path("seen.json").write_text(json.dumps(seen))
