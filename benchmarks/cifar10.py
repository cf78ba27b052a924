"""cifar10.yaml over three seeds, and killed twice. python -m benchmarks.cifar10 [flags of train.py]"""

import argparse
import json
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.harness import TRAIN, describe_machine, environment, execute, launcher


def command(ranks: int, run: str, flags: list[str]) -> list[str]:
    return list(map(str, [*launcher(ranks), *TRAIN, "--config", "cifar10.yaml", "--run-dir", run, *flags]))


def summary(run: str) -> dict:
    return json.loads(Path(run, "summary.json").read_text())


def whole(ranks: int, flags: list[str]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as run:
        seconds = execute(command(ranks, run, flags)).seconds
        return summary(run)["val_top1"], seconds


def kill_once_saved(arguments: list[str], run: str, step: int) -> None:
    with tempfile.TemporaryFile("w+") as log:
        job = psutil.Popen(arguments, env=environment(), stdout=log, stderr=subprocess.STDOUT)
        while not any(int(path.stem[5:]) >= step for path in Path(run).glob("checkpoints/step-*.pt")):
            if job.poll() is not None:
                log.seek(0)
                sys.exit(f"The run ended before it could be killed at step {step}:\n{log.read()}")
            time.sleep(0.2)
        for process in [job, *job.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        job.wait()


def killed_twice(ranks: int, other_ranks: int, every: int, flags: list[str]) -> list[tuple[float, float]]:
    """Finished on the same ranks, where it ends as an unbroken run would; and, from a copy, on the others."""
    with tempfile.TemporaryDirectory() as run, tempfile.TemporaryDirectory() as copy:
        began = time.perf_counter()
        flags = [*flags, "--checkpoint-steps", str(every)]
        for step in (every, 2 * every):
            kill_once_saved(command(ranks, run, flags), run, step)
        until_killed = time.perf_counter() - began
        results = []
        shutil.copytree(run, copy, dirs_exist_ok=True)
        for folder, count in ((run, ranks), (copy, other_ranks)):
            seconds = execute(command(count, folder, flags)).seconds
            if (summary(folder)["attempt"], summary(folder)["world_size"]) != (3, count):
                sys.exit("The run finished before its second kill. Lower --kill-every.")
            results.append((summary(folder)["val_top1"], until_killed + seconds))
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", nargs="+", default=["0", "1", "2"])
    parser.add_argument("--ranks", type=int, default=1, help="more need a smaller --micro-batch-size")
    parser.add_argument("--other-ranks", type=int, default=1, help="those that also finish the killed run")
    parser.add_argument("--kill-every", type=int, default=176, metavar="STEPS", help="of the last seed; 0 kills none")
    parser.add_argument("--peer", type=shlex.split, metavar="COMMAND", help="time this too, after each unbroken run")
    options, flags = parser.parse_known_args()
    print(f"{describe_machine()}\n\n| | Top-1 | Seconds |\n|---|---|---|")

    def show(name: str, top1: float, seconds: float) -> None:
        print(f"| {name} | {top1:.2f}% | {seconds:.0f} |", flush=True)

    results = []
    for seed in options.seeds:
        name = f"seed {seed}, on {options.ranks} ranks"
        seeded = [*flags, "--seed", seed]
        if options.kill_every and seed == options.seeds[-1]:
            same, other = killed_twice(options.ranks, options.other_ranks, options.kill_every, seeded)
            results.append(same)
            show(f"{name}, killed twice", *same)
            show(f"the same, finished on {options.other_ranks}", *other)
            continue
        results.append(whole(options.ranks, seeded))
        show(name, *results[-1])
        if options.peer:
            print(f"| the peer | | {execute(options.peer).seconds:.0f} |", flush=True)
    show("the seeds' mean", *map(statistics.mean, zip(*results, strict=True)))


if __name__ == "__main__":
    main()
