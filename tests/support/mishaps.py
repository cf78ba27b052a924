"""A model for `--model` that lets something happen to its job's surroundings. MISHAP names it."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

from torch import nn

from hvdtrain.runtime.folder.run_folder import Attempt, RunFolder

RUN = Path("run")


class Unlucky(nn.Linear):
    """In its third training pass."""

    passes = 0

    def __init__(self, num_classes):
        super().__init__(784, num_classes)

    def forward(self, images):
        self.passes += self.training
        if self.training and self.passes == 3 and "MISHAP" in os.environ:
            globals()[os.environ["MISHAP"]]()
        return super().forward(images.flatten(1))


def taken_over():
    Attempt(RunFolder(RUN), 2, "another").claim()
    shutil.copytree(RUN, "as-left")


def replaced():
    """By another job's folder, with the same names in it."""
    RUN.rename("moved")
    shutil.copytree("moved", RUN, ignore=shutil.ignore_patterns("attempt-*"))
    Attempt(RunFolder(RUN), 1, "another").claim()
    shutil.copytree(RUN, "as-left")


def replaced_and_failing():
    replaced()
    raise ValueError("the model is unwell")


def moved():
    RUN.rename("moved")


def disk_fills():
    subprocess.run("cat /dev/zero > run/filler", shell=True, stderr=subprocess.DEVNULL)


def suspended():
    time.sleep(0.5)  # for the watchdog to start counting
    subprocess.Popen(f"sleep 4; kill -CONT {os.getpid()}", shell=True)
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(0.5)  # for the watchdog to look


def stuck_as_the_clock_goes_back():
    now = time.time
    time.time = lambda: now() - 3600
    time.sleep(60)


def failing_with_stdout_full():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)
    print("a line that has nowhere to go", flush=True)
    raise ValueError("the model is unwell")
