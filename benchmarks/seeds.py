"""Whether every seed of mnist.yaml learns. python -m benchmarks.seeds IDX_FOLDER [--seeds FIRST LAST] [--epochs 1]"""

import argparse
import contextlib
import io
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import hvdtrain
from hvdtrain.data.formats import idx
from hvdtrain.data.formats.scanning import Scanner

STEPS = 80
TARGET = 90
TEST_IMAGES = 2000


def with_fewer_test_images(source: Path, target: Path) -> Path:
    arrays: dict[str, Any] = {}
    for (split, kind), file in idx.find(Scanner(), source).items():
        whole = idx.read(file, dimensions=3 if kind == "images" else 1)
        arrays[f"{split}_{kind}"] = whole if split == "train" else whole[:TEST_IMAGES]
    np.savez(target, **arrays)
    return target


def top1(**settings: Any) -> float:
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stdout(io.StringIO()):
        config = hvdtrain.load_config("mnist.yaml", run_dir=run, max_steps=STEPS, batch_size=64, threads=1, **settings)
        return hvdtrain.train(config).summary["val_top1"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the four .gz files")
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 29], metavar=("FIRST", "LAST"))
    parser.add_argument("--epochs", type=int, nargs="+", default=[1, 2], help="fewer also shorten the warm-up")
    parser.add_argument("--no-clip", action="store_true", help="train without the recipe's clip_grad_norm")
    options = parser.parse_args()
    seeds = range(options.seeds[0], options.seeds[1] + 1)
    unclipped = {"clip_grad_norm": None} if options.no_clip else {}
    print(f"| Epochs | Seeds above {TARGET}% after {STEPS} steps | Worst | Median |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        data = with_fewer_test_images(options.data, Path(folder, "digits.npz"))
        for epochs in options.epochs:
            scores = []
            for seed in seeds:
                scores.append(top1(data_dir=data, epochs=epochs, seed=seed, **unclipped))
                print(f"epochs {epochs}, seed {seed}: {scores[-1]:.2f}%", file=sys.stderr)
            passed = sum(score > TARGET for score in scores)
            print(f"| {epochs} | {passed} of {len(scores)} | {min(scores):.2f}% | {np.median(scores):.2f}% |")


if __name__ == "__main__":
    main()
