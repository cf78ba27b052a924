"""Runs a script, or with -m a module, on the simulated device."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

from hvdtrain.runtime.ranks.launcher import detect


def load_driver():
    with tempfile.TemporaryDirectory() as folder:
        names = ["driver.c", "nccl.c"] if "SIMULATED_NCCL" in os.environ else ["driver.c"]
        sources = [Path(__file__).with_name(name) for name in names]
        library = f"{folder}/driver.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, *sources], check=True)
        return ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


def simulate():
    driver = load_driver()
    # A device's kernels round alike whatever cores the host has, also those that autograd's own thread runs.
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch

    from tests.support.simulated_gpu import runtime, tensors

    torch._C._ensureCUDADeviceGuardSet()  # which installs a guard that needs no driver, if it counts no device
    ctypes.c_int.in_dll(driver, "simulated_gpus").value = 8  # as many as that guard has
    runtime.install()
    tensors.install()
    if detect().size > 1:
        from tests.support.simulated_gpu import collectives

        collectives.install(driver if "SIMULATED_NCCL" in os.environ else None)
    exists = os.path.exists
    os.path.exists = lambda path: path == "/dev/nvidiactl" or exists(path)


def main():
    simulate()
    from tests.support.gpus import run_as_python_would

    run_as_python_would()


main()
