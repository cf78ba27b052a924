"""The whole MNIST command, and the time to its first step. python -m benchmarks.mnist IDX_FOLDER [--example FILE]"""

import argparse
import gzip
import json
import re
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import TRAIN, execute, launcher
from benchmarks.rounds import in_turn, print_table

HOROVODRUN = ["horovodrun", "-np", 4, sys.executable]
BARE_START = "import time, torch, horovod.torch as hvd; hvd.init(); print('started', time.time())"


def ours(data: Path) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as run:
        seconds = execute(
            [*HOROVODRUN, TRAIN[1], "--config", "mnist.yaml", "--data-dir", data, "--run-dir", run]
        ).seconds
        return seconds, json.loads(Path(run, "summary.json").read_text())["val_top1"]


def example(script: Path, data: Path) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        (raw := Path(folder, "MNIST/raw")).mkdir(parents=True)
        for packed in data.glob("*ubyte.gz"):
            (raw / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
        finished = execute([*HOROVODRUN, script, "--epochs", 2, "--data-dir", folder], HOME=folder)
    return finished.seconds, float(re.findall(r"Accuracy: ([\d.]+)%", finished.output)[-1])


def first_step(data: Path, ranks: int) -> tuple[float]:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with tempfile.TemporaryDirectory() as run:
        flags = ["--data-dir", data, "--run-dir", run, "--batch-size", 64, "--max-steps", 1]
        began = time.time()
        execute([*launcher(ranks), *TRAIN, "--config", "mnist.yaml", *flags])
        return (EventAccumulator(f"{run}/tensorboard").Reload().Scalars("train/loss")[0].wall_time - began,)


def bare_start(ranks: int) -> tuple[float]:
    began = time.time()
    output = execute([*launcher(ranks), sys.executable, "-c", BARE_START]).output
    return (max(map(float, re.findall(r"started (\d+\.\d{3})", output))) - began,)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the four .gz files")
    parser.add_argument("--example", type=Path, help="examples/pytorch/pytorch_mnist.py of Horovod's repository")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    contestants = {"hvdtrain": lambda: ours(options.data)}
    if options.example:
        contestants["Horovod's example, 2 epochs"] = lambda: example(options.example, options.data)
    print_table(in_turn(contestants, options.rounds), ["seconds", "top-1"], "first / this")
    starts = {
        "hvdtrain, first step done": lambda: first_step(options.data, 4),
        "import torch, hvd.init()": lambda: bare_start(4),
    }
    print()
    print_table(in_turn(starts, options.rounds), ["seconds"], "first / this")


if __name__ == "__main__":
    main()
