"""ResNet-50 on real JPEGs: hvdtrain and its peers in turn. python -m benchmarks.resnet CLASS_FOLDERS"""

import argparse
import json
import re
import shutil
import sys
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch

from benchmarks.harness import CORES, PROJECT, TRAIN, execute, in_turn, linked_copies, mpirun, print_table

PEERS = {
    "plain Horovod": ("horovod", {}),
    "yielding Horovod": ("horovod", {"OMPI_MCA_mpi_yield_when_idle": "1"}),
    "plain DDP": ("ddp", {}),
    "tuned DDP": ("tuned-ddp", {}),
    "limit": ("limit", {}),
}


def ours(options: argparse.Namespace, scratch: Path, flags: list[str]) -> tuple[float, float]:
    shutil.rmtree(run := scratch / "run", ignore_errors=True)
    data = ["--train-dir", scratch / "train", "--val-dir", scratch / "val", "--run-dir", run]
    sizes = [
        "--image-size",
        options.side,
        "--batch-size",
        options.batch,
        "--global-batch-size",
        options.batch * options.ranks,
    ]
    steps = ["--max-steps", options.warmup + options.steps, "--log-steps", options.warmup]
    finished = execute([*mpirun(options.ranks), *TRAIN, "--config", "resnet50.yaml", *data, *sizes, *steps, *flags])
    lines = [line for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if "lr" in line]
    seconds = sum((b["step"] - a["step"]) / b["images_per_second"] for a, b in pairwise(lines))
    return options.steps / seconds, finished.peak_mib


def peer(options: argparse.Namespace, scratch: Path, kind: str, variables: dict[str, str]) -> tuple[float, float]:
    settings = {name: getattr(options, name) for name in ("side", "batch", "warmup", "steps")}
    settings |= {"classes": len(list((scratch / "train").iterdir())), "cores": max(1, CORES // options.ranks)}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    finished = execute(
        [*mpirun(options.ranks), sys.executable, PROJECT / "benchmarks/peer.py", kind, scratch / "train", *flags],
        **variables,
    )
    return json.loads(re.findall(r"\{.*\}", finished.output)[-1])["images_per_second"], finished.peak_mib


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    defaults = {"ranks": 1, "side": 224, "batch": 256, "warmup": 30, "steps": 90, "rounds": 2}
    for name, default in (
        defaults if on_gpu else {"ranks": 2, "side": 128, "batch": 8, "warmup": 2, "steps": 10, "rounds": 3}
    ).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    parser.add_argument(
        "--also", action="append", default=[], metavar="FLAGS", help="run hvdtrain with these flags too"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, images = Path(name), list(options.data.absolute().glob("*/*"))
        needed = (options.warmup + options.steps + 1) * options.batch * options.ranks
        linked_copies(options.data, scratch / "train", -(-needed // len(images)))
        (scratch / "val" / images[0].parent.name).mkdir(parents=True)
        (scratch / "val" / images[0].parent.name / images[0].name).symlink_to(images[0])
        contestants = {
            f"hvdtrain {flags}".strip(): partial(ours, options, scratch, flags.split()) for flags in ["", *options.also]
        }
        contestants |= {name: partial(peer, options, scratch, *PEERS[name]) for name in options.peers}
        results = in_turn(contestants, options.rounds)
    hardware = torch.cuda.get_device_name() if on_gpu else f"{CORES} CPU cores"
    print(f"{hardware}, {options.ranks} ranks of {options.batch} x {options.side} px: median (range)\n")
    print_table(results, ["images/s", "peak MiB of a rank"], "first / this")


if __name__ == "__main__":
    main()
