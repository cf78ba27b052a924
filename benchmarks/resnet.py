"""ResNet-50 on real JPEGs: hvdtrain and its peers take turns. python -m benchmarks.resnet CLASS_FOLDERS"""

import argparse
import socket
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path

import torch
from PIL import Image

from benchmarks.harness import CORES, PROJECT, TRAIN, describe_machine, launcher, linked_copies
from benchmarks.rounds import add_rounds_option, print_table, repeat
from benchmarks.turns import Contestant, take_turns

PEERS = {
    "plain Horovod": ("horovod", {}),
    "yielding Horovod": ("horovod", {"OMPI_MCA_mpi_yield_when_idle": "1"}),
    "plain DDP": ("ddp", {}),
    "tuned DDP": ("tuned-ddp", {}),
    "limit": ("limit", {}),
}
ON_CPU = {"ranks": 2, "side": 128, "batch": 8, "steps": 3, "turns": 6, "precision": "fp32"}
ON_GPU = {"ranks": 1, "side": 224, "batch": 256, "steps": 40, "turns": 2, "precision": "bf16"}
PRECISIONS = ("fp32", "bf16", "fp16")

Entrant = Callable[[Path], Contestant]  # is given an empty folder to write in


@dataclass(frozen=True)
class Work:
    ranks: int
    side: int
    batch: int
    steps: int  # of the warm-up, and of each turn
    turns: int
    precision: str
    compile: bool = False
    model: str = "resnet50"
    micro_batches: int = 1  # of `batch` images each, for a rank in a step

    @property
    def global_batch(self) -> int:
        return self.ranks * self.micro_batches * self.batch

    @property
    def all_steps(self) -> int:
        return self.steps * (1 + self.turns)

    def __str__(self) -> str:
        images = f"{self.ranks} ranks x {self.micro_batches} x {self.batch} images"
        return f"{images} at {self.side} px in {self.precision}{', compiled' * self.compile}"


def ours(work: Work, data: Path | None, extra_flags: list[str], folder: Path) -> Contestant:
    """Without `data`, the images cost nothing to load."""
    settings: dict[str, object] = (
        {"train-dir": data / "train", "val-dir": data / "val"} if data else {"synthetic": True}
    )
    settings |= {
        "model": work.model,
        "image-size": work.side,
        "batch-size": work.batch,
        "micro-batch-size": work.batch,
        "global-batch-size": work.global_batch,
        "precision": work.precision,
        "compile": work.compile,
        "max-steps": work.all_steps,
        "log-steps": work.steps,
        "checkpoint-minutes": 0,  # the timer would count the other contestants' turns
        "run-dir": folder,
    }
    return Contestant([*launcher(work.ranks), *TRAIN, "--config=resnet50.yaml", *_flags(settings), *extra_flags])


def peer(work: Work, data: Path | None, kind: str, variables: dict[str, str], folder: Path) -> Contestant:
    settings = {name: getattr(work, name) for name in ("side", "batch", "precision", "model")}
    settings |= {"steps": work.all_steps, "log-steps": work.steps, "cores": max(1, CORES // work.ranks)}
    settings["micro-batches"] = work.micro_batches
    settings |= (
        {"data": data / "train", "classes": len(list((data / "train").iterdir()))} if data else {"classes": 1000}
    )
    script = [sys.executable, PROJECT / "benchmarks/peer.py", kind, *["--compile"] * work.compile]
    return Contestant([*launcher(work.ranks), *script, *_flags(settings)], variables | {"MASTER_PORT": _free_port()})


def example(work: Work, data: Path, script: Path, folder: Path) -> Contestant:
    """Horovod's script runs unchanged for an epoch, and its progress bar counts the steps."""
    settings = {"train-dir": data / "train", "val-dir": data / "val", "batch-size": work.batch, "epochs": 1}
    settings |= {"log-dir": folder, "checkpoint-format": f"{folder}/{{epoch}}.pt"}
    bar = {"TQDM_BAR_FORMAT": "{desc} {n};", "TQDM_MININTERVAL": "0", "TQDM_MINITERS": "1"}
    command = [*launcher(work.ranks), sys.executable, script, *_flags(settings)]
    return Contestant(command, bar, step_pattern=r"Train Epoch +#1 (\d+);")


def play_round(work: Work, entrants: Mapping[str, Entrant], order: list[str]) -> dict[str, tuple[float, float]]:
    """The images a second of each, and its peak memory."""
    with tempfile.TemporaryDirectory() as scratch:
        contestants = {name: entrants[name](Path(tempfile.mkdtemp(dir=scratch))) for name in order}
        # A suspended job keeps its memory, of which a GPU has too little for all.
        groups = [{name: each} for name, each in contestants.items()] if torch.cuda.is_available() else [contestants]
        measured: dict[str, tuple[float, float]] = {}
        for group in groups:
            measured |= take_turns(group, work.steps, work.turns, work.steps)
    return {name: (work.global_batch / seconds, peak) for name, (seconds, peak) in measured.items()}


def link_data(work: Work, source: Path, data: Path) -> None:
    """An epoch that outlasts the timed steps, and one image to validate on."""
    images = list(source.absolute().glob("*/*"))
    needed = (work.all_steps + 4) * work.global_batch  # so that every loader is still working ahead at the end
    linked_copies(source, data / "train", -(-needed // len(images)))
    (data / "val" / images[0].parent.name).mkdir(parents=True)
    Image.new("RGB", (work.side, work.side)).save(data / "val" / images[0].parent.name / "unseen.jpg")


def _flags(settings: dict[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in settings.items()]


def _free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def _read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    for name, default in (ON_GPU if torch.cuda.is_available() else ON_CPU).items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="[%(default)s]")
    parser.add_argument("--micro-batches", type=int, default=1, help="for each rank in a step [1]")
    add_rounds_option(parser)
    parser.add_argument("--compile", action="store_true", help="torch.compile for hvdtrain and the tuned peers")
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    parser.add_argument("--example", type=Path, help="pytorch_imagenet_resnet50.py of Horovod's repository")
    parser.add_argument("--also", action="append", default=[], metavar="FLAGS", help="hvdtrain with these flags too")
    options = parser.parse_args()
    if options.precision not in PRECISIONS:
        parser.error(f"--precision is one of {', '.join(PRECISIONS)}")
    if options.example and (options.side, options.precision, options.micro_batches) != (224, "fp32", 1):
        parser.error("Horovod's example is timed in one way. Use: --side 224 --precision fp32 --micro-batches 1")
    if not any(options.data.glob("*/*")):
        parser.error(f"{options.data} holds no class folders of JPEGs")
    return options


def main() -> None:
    options = _read_options()
    work = Work(**{field.name: getattr(options, field.name) for field in fields(Work) if field.name in options})
    with tempfile.TemporaryDirectory() as name:
        link_data(work, options.data, data := Path(name))
        entrants: dict[str, Entrant] = {
            f"hvdtrain {flags}".strip(): partial(ours, work, data, flags.split()) for flags in ["", *options.also]
        }
        entrants |= {name: partial(peer, work, data, *PEERS[name]) for name in options.peers}
        if options.example:
            entrants["Horovod's example"] = partial(example, work, data, options.example)
        results = repeat(list(entrants), partial(play_round, work, entrants), options.rounds)
    print(f"{describe_machine()}; {work}\n")
    print_table(results, ["images/s", "peak MiB of a rank"], "first / this")


if __name__ == "__main__":
    main()
