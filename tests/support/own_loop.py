"""Runs an example of examples/own_loop/ with other settings and a fault: python THIS NAME SETTINGS ARGS...

FAULT="kind rank call" strikes that rank inside the loss of its call-th run.backward(), in the first attempt.
"""

import json
import os
import runpy
import signal
import sys
import time
from pathlib import Path

import torch

import hvdtrain
from hvdtrain.own_loop.run import Run

EXAMPLES = Path(__file__).resolve().parents[2] / "examples/own_loop"
SMALL = {
    "language_model": ["--steps", 12, "--batch-size", 10],
    "gan": ["--epochs", 2, "--images", 40, "--batch-size", 10],
    "segmentation": ["--epochs", 3, "--images", 40, "--batch-size", 10],
}


def run_example(name, arguments):
    sys.path.insert(0, str(EXAMPLES))
    sys.argv = [name, *map(str, arguments)]
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def with_settings(**settings):
    return lambda _, opening=hvdtrain.open_run, **own: opening("run", **own | settings)


def assert_same_state(folder, other):
    """Of all that the loop has registered."""
    ours, theirs = (torch.load(max(Path(each, "checkpoints").glob("*.pt"))) for each in (folder, other))
    for name in theirs["own_loop"]["names"]:
        for one, another in zip(*(torch.utils._pytree.tree_leaves(each[name]) for each in (ours, theirs)), strict=True):
            assert torch.equal(one, another) if torch.is_tensor(one) else one == another, name


def strike(kind):
    """`wait` leaves the time for a test to bring a fault of its own."""
    if kind == "wait":
        print("waiting for a fault", flush=True)
        time.sleep(500)
    os.kill(os.getpid(), getattr(signal, kind))


def with_fault(backward, kind, rank, call):
    calls = []

    def faulty_backward(run, model, loss_of, *inputs):
        def faulty_loss(*arguments):
            loss = loss_of(*arguments)
            if (run.rank, len(calls)) == (int(rank), int(call)):
                strike(kind)
            return loss

        calls.append(None)
        return backward(run, model, faulty_loss, *inputs)

    return faulty_backward


if __name__ == "__main__":
    hvdtrain.open_run = with_settings(**json.loads(sys.argv[2]))
    if os.environ.get("FAULT") and os.environ.get("HVDTRAIN_RETRY", "0") == "0":
        Run.backward = with_fault(Run.backward, *os.environ["FAULT"].split())
    run_example(sys.argv[1], SMALL[sys.argv[1]] + sys.argv[3:])
