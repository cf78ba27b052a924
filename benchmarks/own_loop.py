"""The step of each ported example, beside the same loop under tuned DDP. python -m benchmarks.own_loop"""

import argparse
import io
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import hvdtrain
from benchmarks.harness import describe_machine, execute
from benchmarks.rounds import in_turn, print_table

EXAMPLES = Path(__file__).resolve().parents[1] / "examples/own_loop"
ARGUMENTS = {
    "language_model": ["--steps", "20"],
    "gan": ["--epochs", "1", "--images", "768"],
    "segmentation": ["--epochs", "1", "--images", "640"],
}
RANKS = 2  # with which each example has one micro-batch for each rank
WARMUP_STEPS = 4


class _Loss(nn.Module):
    def __init__(self, model: nn.Module, loss_of: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.model = model
        self.forward = loss_of  # type: ignore[method-assign]


class _OwnRows:
    """A batch of this rank, whose length is that of the global batch."""

    def __init__(self, collated: Any) -> None:
        self.tensors = collated if isinstance(collated, list) else [collated]

    def __len__(self) -> int:
        return len(self.tensors[0]) * RANKS


class DdpRun:
    """Gives a ported loop what DDP would: no checkpoint, no vote, no sum of the loss and no merging of buffers."""

    device = torch.device("cpu")

    def __init__(self) -> None:
        self._wrapped: dict[nn.Module, DistributedDataParallel] = {}

    def restore(self, **objects: Any) -> None:
        pass

    def steps(self, length: int) -> range:
        return range(length)

    epochs = steps

    def loader(self, dataset: Any, batch_size: int) -> Iterator[_OwnRows]:
        sampler: Any = DistributedSampler(dataset)
        return map(_OwnRows, DataLoader(dataset, batch_size // RANKS, sampler=sampler, drop_last=True))

    def backward(self, model: nn.Module, loss_of: Callable[..., torch.Tensor], *inputs: Any) -> torch.Tensor:
        if model not in self._wrapped:
            tuning: dict[str, Any] = {"gradient_as_bucket_view": True, "broadcast_buffers": False}
            self._wrapped[model] = DistributedDataParallel(_Loss(model, loss_of), **tuning)
        own = [each.tensors if isinstance(each, _OwnRows) else [each.chunk(RANKS)[dist.get_rank()]] for each in inputs]
        model.zero_grad()
        loss = self._wrapped[model](*(tensor for tensors in own for tensor in tensors))
        loss.backward()
        return loss.detach()

    @torch.no_grad()
    def evaluate(self, function: Callable[..., torch.Tensor], *inputs: Any) -> torch.Tensor:
        """It is not timed."""
        return function(*(inputs if torch.is_tensor(inputs[0]) else inputs[0][:2]))

    def log(self, **metrics: Any) -> None:
        for value in metrics.values():
            float(value)


def step_ms(
    example: str, opening: Callable[..., AbstractContextManager[Any]], run_dirs: Iterator[Path]
) -> tuple[float]:
    """A step lasts from one line of the log to the next."""
    times = []

    @contextmanager
    def opened(_: str, **settings: Any) -> Iterator[Any]:
        with opening(next(run_dirs), **settings) as run:
            log = run.log

            def timed_log(**metrics: Any) -> None:
                log(**metrics)
                times.append(time.perf_counter())

            run.log = timed_log
            yield run

    hvdtrain.open_run = opened  # type: ignore[assignment]
    sys.argv = [example, *ARGUMENTS[example]]
    with redirect_stdout(io.StringIO()):
        runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")
    return (1e3 * statistics.median(b - a for a, b in pairwise(times[WARMUP_STEPS:])),)


def be_a_rank(examples: list[str], rounds: int, folder: Path) -> None:
    """The two take short turns in the same processes, since the machine's speed drifts within seconds."""
    dist.init_process_group("gloo")
    sys.path.insert(0, str(EXAMPLES))
    run_dirs = (folder / str(number) for number in count())
    openings: dict[str, Any] = {"hvdtrain": hvdtrain.open_run, "tuned DDP": lambda *_, **__: nullcontext(DdpRun())}
    for example in examples:
        contestants = {peer: partial(step_ms, example, opening, run_dirs) for peer, opening in openings.items()}
        with redirect_stderr(io.StringIO()):
            results = in_turn(contestants, rounds)
        if dist.get_rank() == 0:
            print(f"\n{example}:\n")
            print_table(results, ["ms a step"], "first / this")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", nargs="+", choices=ARGUMENTS, default=list(ARGUMENTS))
    parser.add_argument("--launcher", default="mpirun", help="[mpirun]")
    parser.add_argument("--rounds", type=int, default=16, help="[16]")
    parser.add_argument("--as-rank-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank_in:
        be_a_rank(options.examples, options.rounds, options.as_rank_in)
        return
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        launch = [sys.executable, "-m", "hvdtrain", "launch", "-np", RANKS, "--launcher", options.launcher]
        output = execute([*launch, "-m", "benchmarks.own_loop", *sys.argv[1:], "--as-rank-in", folder]).output
    print(output.partition("\n")[2])


if __name__ == "__main__":
    main()
