"""The GPU that `gpu` tests run on: the real one where there is one, and elsewhere the simulated one."""

import os
import runpy
import sys

import torch

REAL = torch.cuda.device_count() > 0  # which, unlike is_available(), does not start CUDA in this process
SIMULATED = [sys.executable, "-m", "tests.support.simulated_gpu"]
CAN_SIMULATE = torch.backends.cuda.is_built() and hasattr(torch._C, "_ensureCUDADeviceGuardSet")

# Each stands where `python` would in a command line.
ON_GPU = [sys.executable] if REAL else SIMULATED
WITH_OWN_GPU = [sys.executable, "-m", "tests.support.own_gpu"] if REAL else SIMULATED


def only_one():
    """The environment in which all ranks see the same GPU."""
    return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}


def run_as_python_would():
    """The rest of this process's command line: a script, or -m and a module, and its arguments."""
    del sys.argv[0]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
