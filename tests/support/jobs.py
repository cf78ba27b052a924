"""Starts real jobs, and reads what they leave."""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import safetensors.torch
import torch

from hvdtrain.runtime.ranks import spawn
from hvdtrain.runtime.ranks.launcher import open_mpi_version

PROJECT = Path(__file__).resolve().parents[2]
PYTHON = sys.executable
TRAIN = [PYTHON, PROJECT / "train.py"]
HVDTRAIN = [PYTHON, "-m", "hvdtrain"]

_started = []


def mpirun(ranks):
    return ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", ranks]


def ranks(count):
    """With MPI or without it."""
    return mpirun(count) if open_mpi_version() else spawn.command(count)


def gloo(ranks):
    return ["horovodrun", "--gloo", "-np", ranks]


class Job:
    """Its processes are known by a mark in their environment, which they keep when their parent dies."""

    def __init__(self, *command, env=None, **options):
        self.mark = uuid.uuid4().hex
        self.log = Path(f"job-{self.mark}.log").absolute()
        environment = os.environ | {"TEST_JOB": self.mark} | {name: str(value) for name, value in (env or {}).items()}
        with self.log.open("wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": subprocess.STDOUT} | options
            self.process = subprocess.Popen(list(map(str, command)), env=environment, start_new_session=True, **streams)
        _started.append(self)

    @property
    def output(self):
        return self.log.read_bytes().decode(errors="replace")

    @property
    def errors(self):
        return [
            line.partition("hvdtrain: error: ")[2] for line in self.output.splitlines() if "hvdtrain: error" in line
        ]

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_JOB") == self.mark:
                    found.append(process)
        return found

    def rank(self, number):
        """The rank itself, and not its helpers, which share its environment."""
        names = ("OMPI_COMM_WORLD_RANK", "HOROVOD_RANK", "RANK")
        for process in self.processes():
            with suppress(psutil.Error):
                if str(number) in map(process.environ().get, names) and process.cmdline()[1] != "-c":
                    return process
        return None

    def wait_for(self, text, seconds=120):
        until(lambda: text in self.output or self.process.poll() is not None, seconds)
        assert text in self.output, self.output
        return self

    def wait(self, code=0, seconds=240):
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        assert self.process.returncode is not None, f"still running:\n{self.output}"
        assert code is None or self.process.returncode == code, f"exit code {self.process.returncode}:\n{self.output}"
        until(lambda: not self.processes(), 10)
        return self

    def kill(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()


def run(*command, code=0, **options):
    return Job(*command, **options).wait(code)


def end_all():
    while _started:
        _started.pop().kill()


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def train_many(count, runs, python=(PYTHON,), **options):
    """Several trainings in one launch, through the Python API: starting the ranks is most of a small run's time."""
    launcher = ranks(count) if count > 1 else []
    return run(*launcher, *python, PROJECT / "tests/support/train_many.py", json.dumps(runs, default=str), **options)


def summary(run_dir="run"):
    return json.loads(Path(run_dir, "summary.json").read_text())


def metrics(run_dir="run", having="step"):
    lines = map(json.loads, Path(run_dir, "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if having in line]


def weights(run_dir="run"):
    return safetensors.torch.load_file(Path(run_dir, "model.safetensors"))


def saved_steps(run_dir="run"):
    return sorted(int(path.stem[5:]) for path in Path(run_dir, "checkpoints").glob("step-*.pt"))


def assert_same(first, second, tolerance=0.0):
    torch.testing.assert_close(dict(first), dict(second), atol=tolerance, rtol=0)


def assert_same_bits(run_dir, other):
    """Of all that two runs have learned and measured."""
    first, second = (
        torch.load(max(Path(folder, "checkpoints").glob("*.pt")), map_location="cpu") for folder in (run_dir, other)
    )
    for name in ("step", "model", "ema", "loss", "published"):
        torch.testing.assert_close(first.get(name), second.get(name), atol=0, rtol=0, msg=f"{run_dir}: {name} differs")
    assert first["scaler"] == second["scaler"]
    assert first["validation"] == second["validation"]
    assert (first["best"]["step"], first["best"]["value"]) == (second["best"]["step"], second["best"]["value"])
