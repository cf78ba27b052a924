"""ResNet-50 on real JPEGs: hvdtrain and its peers in turn. python -m benchmarks.resnet CLASS_FOLDERS"""

import argparse
import json
import re
import sys
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch

from benchmarks.harness import CORES, PROJECT, TRAIN, execute, in_turn, linked_copies, mpirun, print_table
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


def ours(options: argparse.Namespace, data: Path, extra_flags: list[str]) -> tuple[float, float]:
    settings = {
        "train-dir": data / "train",
        "val-dir": data / "val",
        "image-size": options.side,
        "batch-size": options.batch,
        "global-batch-size": options.batch * options.ranks,
        "precision": options.precision,
        "compile": options.compile,
        "max-steps": options.warmup + options.steps,
        "log-steps": options.warmup,
    }
    with tempfile.TemporaryDirectory() as run:
        flags = ["--config=resnet50.yaml", f"--run-dir={run}", *_flags(settings), *extra_flags]
        finished = execute([*mpirun(options.ranks), *TRAIN, *flags])
        lines = metrics(run, having="lr")
    seconds = sum((b["step"] - a["step"]) / b["images_per_second"] for a, b in pairwise(lines))
    return options.steps / seconds, finished.peak_mib


def peer(options: argparse.Namespace, data: Path, kind: str, variables: dict[str, str]) -> tuple[float, float]:
    settings = {name: getattr(options, name) for name in ("side", "batch", "warmup", "steps", "precision")}
    settings |= {"classes": len(list((data / "train").iterdir())), "cores": max(1, CORES // options.ranks)}
    script = [sys.executable, PROJECT / "benchmarks/peer.py", kind, data / "train", *["--compile"] * options.compile]
    finished = execute([*mpirun(options.ranks), *script, *_flags(settings)], **variables)
    return json.loads(re.findall(r"\{.*\}", finished.output)[-1])["images_per_second"], finished.peak_mib


def example(options: argparse.Namespace, data: Path) -> tuple[float, float]:
    """Horovod's script runs unchanged for an epoch, and its progress bar is the clock."""
    with tempfile.TemporaryDirectory() as run:
        settings = {"train-dir": data / "train", "val-dir": data / "val", "batch-size": options.batch, "epochs": 1}
        settings |= {"log-dir": run, "checkpoint-format": f"{run}/{{epoch}}.pt"}
        bar = {"TQDM_BAR_FORMAT": "{desc} {n} at {elapsed_s:.4f};", "TQDM_MININTERVAL": "0", "TQDM_MINITERS": "1"}
        finished = execute([*mpirun(options.ranks), sys.executable, options.example, *_flags(settings)], **bar)
    marks = dict(reversed(re.findall(r"Train Epoch +#1 (\d+) at ([\d.]+);", finished.output)))
    seconds = float(marks[str(options.warmup + options.steps)]) - float(marks[str(options.warmup)])
    return options.steps * options.batch * options.ranks / seconds, finished.peak_mib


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
    if options.precision not in ("fp32", "bf16"):
        parser.error("--precision is fp32 or bf16")
    if options.example and (options.side, options.precision) != (224, "fp32"):
        parser.error("Horovod's example has one size and one precision. Add: --side 224 --precision fp32")
    if not any(options.data.glob("*/*")):
        parser.error(f"{options.data} holds no class folders of JPEGs")
    return options


def _link_data(options: argparse.Namespace, data: Path) -> None:
    """An epoch that outlasts the timed steps, and one image to validate on."""
    images = list(options.data.absolute().glob("*/*"))
    needed = (options.warmup + options.steps + 1) * options.batch * options.ranks
    linked_copies(options.data, data / "train", -(-needed // len(images)))
    (data / "val" / images[0].parent.name).mkdir(parents=True)
    (data / "val" / images[0].parent.name / images[0].name).symlink_to(images[0])


def main() -> None:
    options = _read_options()
    with tempfile.TemporaryDirectory() as name:
        _link_data(options, data := Path(name))
        contestants = {
            f"hvdtrain {flags}".strip(): partial(ours, options, data, flags.split()) for flags in ["", *options.also]
        }
        contestants |= {name: partial(peer, options, data, *PEERS[name]) for name in options.peers}
        contestants |= {"Horovod's example": partial(example, options, data)} if options.example else {}
        results = in_turn(contestants, options.rounds)
    gpu = f"{torch.cuda.get_device_name()} and " if torch.cuda.is_available() else ""
    work = f"{options.ranks} x {options.batch} images at {options.side} px in {options.precision}"
    print(f"{gpu}{CORES} CPU cores, torch {torch.__version__}; {work}: median (range)\n")
    print_table(results, ["images/s", "peak MiB of a rank"], "first / this")


if __name__ == "__main__":
    main()
