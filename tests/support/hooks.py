"""Hooks for runs on several ranks. One with a fault strikes once, and leaves a file that says so."""

import os
import signal
import time
from pathlib import Path

import torch


class Shrinking:
    """Changes the weights and its own state in every call, so that a call too many or too few shows."""

    def __init__(self, fault="", moment="", rank=0, step=0):
        self.calls = []
        self.fault, self.when = fault, (moment, rank, step)

    def after_step(self, run):
        self.call("after_step", run)
        run.log(calls=len(self.calls))

    def after_validation(self, run):
        self.call("after_validation", run)

    @torch.no_grad()
    def call(self, moment, run):
        self.calls.append(run.step)
        next(run.model.parameters()).mul_(0.99 ** len(self.calls))
        if (moment, run.rank, run.step) == self.when and not Path("struck").exists():
            Path("struck").touch()
            if self.fault == "slow":
                return time.sleep(8)
            time.sleep(0.5)  # the other ranks finish their calls
            if self.fault == "raise":
                raise OSError("a passing fault")
            os.kill(os.getpid(), signal.SIGKILL)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Thawing:
    """Unfreezes the whole model after step 2, and freezes its last layer after step 4."""

    def __init__(self, only_on_rank=None):
        self.only_on_rank = only_on_rank

    def after_step(self, run):
        if run.step == 2 and self.only_on_rank in (None, run.rank):
            run.model.requires_grad_(True)
        if run.step == 4:
            run.model[-1].requires_grad_(False)
