"""Whether memory stays flat over many epochs, each with a validation and a checkpoint.

python -m benchmarks.memory CLASS_FOLDERS
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.harness import TRAIN, execute, launcher, linked_copies
from hvdtrain.runtime.ranks.resources import children_memory
from tests.support.jobs import metrics

ON_CPU = {"ranks": 2, "side": 64, "batch": 8, "epochs": 50, "copies": 1}
ON_GPU = {"ranks": 1, "side": 224, "batch": 256, "epochs": 30, "copies": 32}
PARTS = 5


def validation_images(source: Path, target: Path) -> Path:
    """Every tenth image, upside down. A class with a single image has none to hold out."""
    for path in sorted(source.glob("*/*"))[::10]:
        (target / path.parent.name).mkdir(parents=True, exist_ok=True)
        with Image.open(path) as image:
            image.rotate(180).save(target / path.parent.name / path.name)
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    for name, default in (ON_GPU if torch.cuda.is_available() else ON_CPU).items():
        parser.add_argument(f"--{name}", type=int, default=default, help="[%(default)s]")
    options = parser.parse_args()
    if options.epochs < 2 * PARTS:
        parser.error(f"--epochs must be at least {2 * PARTS}, so that each of the {PARTS} parts has samples")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as pool:
        train = linked_copies(options.data, Path(scratch, "train"), options.copies)
        val = validation_images(options.data, Path(scratch, "val"))
        run = Path(scratch, "run")
        flags = ["--train-dir", train, "--val-dir", val, "--run-dir", run, "--epochs", options.epochs]
        flags += ["--image-size", options.side, "--global-batch-size", options.batch * options.ranks]
        job = pool.submit(execute, [*launcher(options.ranks), *TRAIN, "--config", "resnet50.yaml", *flags])
        whole_job = []
        while not job.done():
            if (run / "model.safetensors").exists() and not (run / "summary.json").exists():
                whole_job.append(children_memory() / 2**20)
            time.sleep(1)
        seconds = job.result().seconds
        lines = metrics(run, having="lr")
    own = "rank 0's GPU" if torch.cuda.is_available() else "rank 0"
    print(f"{options.epochs} epochs, {lines[-1]['step']} steps, {seconds:.0f} s. Median MiB in each of {PARTS} parts:")
    for name, samples in (("all processes", whole_job), (own, [line["memory_mib"] for line in lines])):
        print(f"{name}: {', '.join(f'{statistics.median(part):,.0f}' for part in np.array_split(samples, PARTS))}")


if __name__ == "__main__":
    main()
