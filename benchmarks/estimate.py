"""`hvdtrain tune`'s estimate beside the run that it was for. python -m benchmarks.estimate TRAIN_CLASS_FOLDERS"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import describe_machine, execute, launcher

HVDTRAIN = [sys.executable, "-m", "hvdtrain"]
IMAGES = {"train": 2048, "val": 512}
TARGET = 0.2
# Ranks and flags. A heavy step, a light one with heavy loading, and an image size that changes.
RUNS = {
    "ResNet-18": (1, "--model resnet18 --image-size 32 --global-batch-size 128 --epochs 4"),
    "MLP, augmented, 2 ranks": (2, "--model mlp --image-size 48 --trivial-augment --global-batch-size 128 --epochs 12"),
    "MobileNet, growing images": (
        1,
        "--model mobilenet_v3_small --image-size 64 --start-image-size 32 --resize-epochs 2,3 --global-batch-size 64 "
        "--optimizer adamw --ema-half-life 10 --epochs 5",
    ),
}


def link_some(source: Path, target: Path) -> None:
    images = sorted(source.absolute().glob("*/*"))
    spread = images[:: max(1, len(images) // sum(IMAGES.values()))][: sum(IMAGES.values())]
    for number, image in enumerate(spread):
        split = "val" if number % (sum(IMAGES.values()) // IMAGES["val"]) == 0 else "train"
        (folder := target / split / image.parent.name).mkdir(parents=True, exist_ok=True)
        (folder / image.name).symlink_to(image)


def measure(ranks: int, flags: list[object], seconds: int, cache: str) -> tuple[dict, float]:
    start = [*(launcher(ranks) if ranks > 1 else []), *HVDTRAIN]
    printed = execute([*start, "tune", *flags, "--seconds", seconds, "--json"], HVDTRAIN_CACHE=cache).output
    report, _ = json.JSONDecoder().raw_decode(printed, printed.index('{\n  "trials"'))
    return report, execute([*start, "train", *report["flags"]], HVDTRAIN_CACHE=cache).seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="class folders with a few thousand images or more")
    parser.add_argument("--seconds", type=int, default=40, help="for each `hvdtrain tune` [40]")
    parser.add_argument("--only", default="", help="the runs whose names hold this")
    options = parser.parse_args()
    misses = 0
    print(f"{describe_machine()}\n\n| run | bottleneck | estimate, s | run, s | error |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        link_some(options.data, Path(folder, "data"))
        for number, (name, (ranks, own)) in enumerate(RUNS.items()):
            if options.only in name:
                places = ["--data-dir", f"{folder}/data", "--run-dir", f"{folder}/run-{number}", "--lr", 0.002]
                report, took = measure(ranks, [*own.split(), *places], options.seconds, f"{folder}/cache")
                error = (estimate := report["seconds"]["total"]) / took - 1
                print(f"| {name} | {report['bottleneck']} | {estimate:.0f} | {took:.0f} | {error:+.0%} |", flush=True)
                print(f"{name}: {report['settings']}, {report['seconds']}", file=sys.stderr)
                misses += abs(error) > TARGET
    sys.exit(f"{misses} of the estimates are out by more than {TARGET:.0%}." if misses else 0)


if __name__ == "__main__":
    main()
