"""Training jobs that take turns on the machine: all are alive, and all but one are suspended.

A shared machine's speed drifts within seconds, so runs that follow each other compare badly. Short turns let every
contestant meet the same drift. The clock is this process's, and it runs for as long as the job does.
"""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field

import psutil

from benchmarks.harness import environment


@dataclass(frozen=True)
class Contestant:
    command: Sequence[object]
    variables: Mapping[str, str] = field(default_factory=dict)
    step_pattern: str = r"step (\d+)/"  # by which its output says how many steps it has done


class Job:
    def __init__(self, contestant: Contestant) -> None:
        self._contestant = contestant
        self._output = ""
        self._process = psutil.Popen(
            list(map(str, contestant.command)),
            env=environment(**contestant.variables),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._family: list[psutil.Process] = []

    def warm_up(self, steps: int) -> None:
        self._wait_for(steps)
        self._family = self._process.children(recursive=True)
        self._signal(signal.SIGSTOP)

    def run_until(self, step: int) -> float:
        """Returns the seconds that it ran."""
        began = time.perf_counter()
        self._signal(signal.SIGCONT)
        self._wait_for(step)
        self._signal(signal.SIGSTOP)
        return time.perf_counter() - began

    def finish(self) -> float:
        """Returns the peak memory of its largest process, in MiB."""
        self._signal(signal.SIGCONT)
        while self._read():
            pass
        _, status, usage = os.wait4(self._process.pid, 0)
        if status:
            self._fail()
        return usage.ru_maxrss / 1024

    def close(self) -> None:
        with suppress(psutil.Error):
            self._family = [*self._process.children(recursive=True), self._process]
        self._signal(signal.SIGKILL)

    def _wait_for(self, step: int) -> None:
        while max(map(int, re.findall(self._contestant.step_pattern, self._output[-4096:])), default=0) < step:
            if not self._read():
                self._fail()

    def _read(self) -> bool:
        text = os.read(self._process.stdout.fileno(), 2**16).decode(errors="replace")
        self._output += text
        return bool(text)

    def _signal(self, number: signal.Signals) -> None:
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _fail(self) -> None:
        sys.exit(f"{' '.join(map(str, self._contestant.command))} failed:\n{self._output}")


def take_turns(
    contestants: Mapping[str, Contestant], warmup: int, turns: int, steps_a_turn: int
) -> dict[str, tuple[float, float]]:
    """Starts each afresh. Returns its seconds a step, and its peak memory."""
    with ExitStack() as cleanup:
        jobs = {}
        for name, contestant in contestants.items():
            jobs[name] = cleanup.enter_context(closing(Job(contestant)))
            jobs[name].warm_up(warmup)
        seconds = dict.fromkeys(jobs, 0.0)
        for turn in range(1, turns + 1):
            for name, job in jobs.items():
                seconds[name] += job.run_until(warmup + turn * steps_a_turn)
        return {name: (seconds[name] / (turns * steps_a_turn), job.finish()) for name, job in jobs.items()}
