"""The speed that a run keeps when a rank is killed every minute. python -m benchmarks.goodput [--minutes 10]

A ResNet-18 trains on two ranks under `hvdtrain launch`, first with kills, and then without for the same steps.
"""

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from safetensors.torch import load_file

from benchmarks.harness import PROJECT, describe_machine
from hvdtrain.files import read_json

RANKS = 2
RECIPE = "--config resnet50.yaml --model resnet18 --synthetic --image-size 64 --global-batch-size 64 --batch-size 32"


def start(run: Path, launcher: str | None, *flags: str) -> psutil.Popen:
    line = [sys.executable, "-m", "hvdtrain", "launch", "-np", str(RANKS), *RECIPE.split(), "--run-dir", str(run)]
    line += ["--log-steps", "1", *flags, *(["--launcher", launcher] if launcher else [])]
    environment = os.environ | {"HVDTRAIN_OFFLINE": "1", "PYTHONPATH": str(PROJECT)}
    with run.with_suffix(".log").open("a") as log:
        return psutil.Popen(line, env=environment, stdout=log, stderr=subprocess.STDOUT)


def kill_rank(job: psutil.Popen, rank: int) -> None:
    for process in job.children(recursive=True):
        with suppress(psutil.Error):
            variables = process.environ()
            if str(rank) in (variables.get("OMPI_COMM_WORLD_RANK"), variables.get("RANK")):
                return process.kill()
    sys.exit(f"Rank {rank} was not running when its turn came.")


def finish(job: psutil.Popen, run: Path, code: int) -> dict[str, Any]:
    if job.wait() != code:
        sys.exit(run.with_suffix(".log").read_text()[-3000:])
    return read_json(run / "summary.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--launcher")
    options = parser.parse_args()
    choices = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        broken = Path(folder, "broken")
        whole = Path(folder, "whole")
        began = time.monotonic()
        job = start(broken, options.launcher)
        for minute in range(options.minutes):
            time.sleep(began + 60 * minute + 30 - time.monotonic())
            kill_rank(job, choices.randrange(RANKS))
        time.sleep(began + 60 * options.minutes - time.monotonic())
        job.terminate()
        hit = finish(job, broken, 75)
        hit_seconds = time.monotonic() - began
        # Its validation is left out of the time, since the other run has none.
        began = time.monotonic()
        job = start(whole, options.launcher, "--max-steps", str(hit["step"]))
        while job.poll() is None and f"step {hit['step']}/" not in whole.with_suffix(".log").read_text():
            time.sleep(0.2)
        whole_seconds = time.monotonic() - began
        unbroken = finish(job, whole, 0)
        logged = re.findall(r"step (\d+)/", broken.with_suffix(".log").read_text())
        first, second = (load_file(run / "model.safetensors") for run in (broken, whole))
        same = all(tensor.equal(second[name]) for name, tensor in first.items())
    print(f"{describe_machine()}; {hit['step']} steps, {options.minutes} kills")
    print(f"{hit_seconds:.0f} s with kills, {whole_seconds:.0f} s without: {whole_seconds / hit_seconds:.1%} kept")
    # The machine's speed may drift between the two runs. A fraction of one run's own time is free of that.
    print(f"time in steps that were kept: {hit['useful_share']:.1%} with kills, {unbroken['useful_share']:.1%} without")
    print(f"steps done twice: {len(logged) - len(set(logged))}; checksums {hit['checksum']}, {unbroken['checksum']}")
    print(f"weights {'bit-identical' if same else 'DIFFER'}")


if __name__ == "__main__":
    main()
