"""The time from a killed rank to the end of the next step, beside a bare start. python -m benchmarks.restart"""

import argparse
import itertools
import re
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks import goodput
from benchmarks.harness import describe_machine, execute, launcher
from benchmarks.rounds import add_rounds_option, in_turn, print_table

BARE_START = "import os, horovod.torch as hvd; hvd.init(); hvd.shutdown(); os._exit(0)"
TIMEOUT_SECONDS = 120


class Victim:
    """The run of `benchmarks.goodput`. It is suspended between kills, so that the peer has the cores to itself."""

    def __init__(self, run: Path, launcher_name: str | None) -> None:
        self._log = run.with_suffix(".log")
        self._job = goodput.start(run, launcher_name)
        self._ranks = itertools.cycle(range(goodput.RANKS))
        self._wait_for(r"step 3/", after=0)
        self._suspend()

    def seconds_to_recover(self) -> tuple[float]:
        for process in self._job.children(recursive=True):
            process.resume()
        self._wait_for(r"(step \d+/.*){3}", after=len(self._log.read_text()))
        before_kill = len(self._log.read_text())
        goodput.kill_rank(self._job, next(self._ranks))
        killed = time.perf_counter()
        self._wait_for(r"Resuming .*step \d+/", after=before_kill)
        seconds = time.perf_counter() - killed
        self._suspend()
        return (seconds,)

    def close(self) -> None:
        for process in [*self._job.children(recursive=True), self._job]:
            process.kill()

    def _suspend(self) -> None:
        for process in self._job.children(recursive=True):
            process.suspend()

    def _wait_for(self, pattern: str, after: int) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not re.search(pattern, self._log.read_text()[after:], re.DOTALL):
            if self._job.poll() is not None or time.monotonic() > deadline:
                sys.exit(self._log.read_text()[-3000:])
            time.sleep(0.02)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_rounds_option(parser)
    parser.add_argument("--launcher")
    options = parser.parse_args()
    bare_start = [*launcher(goodput.RANKS), sys.executable, "-c", BARE_START]
    with tempfile.TemporaryDirectory() as folder, closing(Victim(Path(folder, "run"), options.launcher)) as victim:
        contestants = {
            "from a killed rank to the end of the next step": victim.seconds_to_recover,
            "starting Python, torch and Horovod": lambda: (execute(bare_start).seconds,),
        }
        results = in_turn(contestants, options.rounds)
    print(f"{describe_machine()}\n")
    print_table(results, ["seconds"], "first / this")


if __name__ == "__main__":
    main()
