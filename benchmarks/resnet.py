"""ResNet-50 on real JPEGs: hvdtrain and its peers in turn. python -m benchmarks.resnet CLASS_FOLDERS"""

import argparse
import json
import re
import sys
import tempfile
from dataclasses import dataclass, fields
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch

from benchmarks.harness import (
    CORES,
    PROJECT,
    TRAIN,
    describe_machine,
    execute,
    in_turn,
    launcher,
    linked_copies,
    print_table,
)
from tests.support.jobs import metrics

PEERS = {
    "plain Horovod": ("horovod", {}),
    "yielding Horovod": ("horovod", {"OMPI_MCA_mpi_yield_when_idle": "1"}),
    "plain DDP": ("ddp", {}),
    "tuned DDP": ("tuned-ddp", {}),
    "limit": ("limit", {}),
}
ON_CPU = {"ranks": 2, "side": 128, "batch": 8, "warmup": 2, "steps": 10, "rounds": 5, "precision": "fp32"}
ON_GPU = {"ranks": 1, "side": 224, "batch": 256, "warmup": 20, "steps": 80, "rounds": 3, "precision": "bf16"}
PRECISIONS = ("fp32", "bf16", "fp16")


@dataclass(frozen=True)
class Work:
    ranks: int
    side: int
    batch: int
    warmup: int
    steps: int
    precision: str
    compile: bool = False
    model: str = "resnet50"

    def __str__(self) -> str:
        return f"{self.ranks} x {self.batch} images at {self.side} px in {self.precision}{', compiled' * self.compile}"


def ours(work: Work, data: Path | None, extra_flags: list[str]) -> tuple[float, float]:
    """Images a second, and the peak memory. Without `data`, the images cost nothing to load."""
    settings: dict[str, object] = (
        {"train-dir": data / "train", "val-dir": data / "val"} if data else {"synthetic": True}
    )
    settings |= {
        "model": work.model,
        "image-size": work.side,
        "batch-size": work.batch,
        "global-batch-size": work.batch * work.ranks,
        "precision": work.precision,
        "compile": work.compile,
        "max-steps": work.warmup + work.steps,
        "log-steps": work.warmup,
    }
    with tempfile.TemporaryDirectory() as run:
        flags = ["--config=resnet50.yaml", f"--run-dir={run}", *_flags(settings), *extra_flags]
        finished = execute([*launcher(work.ranks), *TRAIN, *flags])
        lines = metrics(run, having="lr")
    seconds = sum((b["step"] - a["step"]) / b["images_per_second"] for a, b in pairwise(lines))
    return work.steps / seconds, finished.peak_mib


def peer(work: Work, data: Path | None, kind: str, variables: dict[str, str]) -> tuple[float, float]:
    settings = {name: getattr(work, name) for name in ("side", "batch", "warmup", "steps", "precision", "model")}
    settings |= (
        {"data": data / "train", "classes": len(list((data / "train").iterdir()))} if data else {"classes": 1000}
    )
    settings["cores"] = max(1, CORES // work.ranks)
    script = [sys.executable, PROJECT / "benchmarks/peer.py", kind, *["--compile"] * work.compile]
    finished = execute([*launcher(work.ranks), *script, *_flags(settings)], **variables)
    return json.loads(re.findall(r"\{.*\}", finished.output)[-1])["images_per_second"], finished.peak_mib


def example(work: Work, data: Path, script: Path) -> tuple[float, float]:
    """Horovod's script runs unchanged for an epoch, and its progress bar is the clock."""
    with tempfile.TemporaryDirectory() as run:
        settings = {"train-dir": data / "train", "val-dir": data / "val", "batch-size": work.batch, "epochs": 1}
        settings |= {"log-dir": run, "checkpoint-format": f"{run}/{{epoch}}.pt"}
        bar = {"TQDM_BAR_FORMAT": "{desc} {n} at {elapsed_s:.4f};", "TQDM_MININTERVAL": "0", "TQDM_MINITERS": "1"}
        finished = execute([*launcher(work.ranks), sys.executable, script, *_flags(settings)], **bar)
    marks = dict(reversed(re.findall(r"Train Epoch +#1 (\d+) at ([\d.]+);", finished.output)))
    seconds = float(marks[str(work.warmup + work.steps)]) - float(marks[str(work.warmup)])
    return work.steps * work.batch * work.ranks / seconds, finished.peak_mib


def _flags(settings: dict[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in settings.items()]


def _read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    for name, default in (ON_GPU if torch.cuda.is_available() else ON_CPU).items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="[%(default)s]")
    parser.add_argument("--compile", action="store_true", help="torch.compile for hvdtrain and the tuned peers")
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    parser.add_argument("--example", type=Path, help="pytorch_imagenet_resnet50.py of Horovod's repository")
    parser.add_argument("--also", action="append", default=[], metavar="FLAGS", help="hvdtrain with these flags too")
    options = parser.parse_args()
    if options.precision not in PRECISIONS:
        parser.error(f"--precision is one of {', '.join(PRECISIONS)}")
    if options.example and (options.side, options.precision) != (224, "fp32"):
        parser.error("Horovod's example has one size and one precision. Add: --side 224 --precision fp32")
    if not any(options.data.glob("*/*")):
        parser.error(f"{options.data} holds no class folders of JPEGs")
    return options


def link_data(work: Work, source: Path, data: Path) -> None:
    """An epoch that outlasts the timed steps, and one image to validate on."""
    images = list(source.absolute().glob("*/*"))
    needed = (work.warmup + work.steps + 1) * work.batch * work.ranks
    linked_copies(source, data / "train", -(-needed // len(images)))
    (data / "val" / images[0].parent.name).mkdir(parents=True)
    (data / "val" / images[0].parent.name / images[0].name).symlink_to(images[0])


def main() -> None:
    options = _read_options()
    work = Work(**{field.name: getattr(options, field.name) for field in fields(Work) if field.name in options})
    with tempfile.TemporaryDirectory() as name:
        link_data(work, options.data, data := Path(name))
        contestants = {
            f"hvdtrain {flags}".strip(): partial(ours, work, data, flags.split()) for flags in ["", *options.also]
        }
        contestants |= {name: partial(peer, work, data, *PEERS[name]) for name in options.peers}
        contestants |= {"Horovod's example": partial(example, work, data, options.example)} if options.example else {}
        results = in_turn(contestants, options.rounds)
    print(f"{describe_machine()}; {work}: median (range)\n")
    print_table(results, ["images/s", "peak MiB of a rank"], "first / this")


if __name__ == "__main__":
    main()
