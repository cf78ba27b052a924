"""A rank dies under a launched NCCL kernel: a survivor saves, and the dead rank is the one that is named."""

from pathlib import Path

import pytest
import torch

from hvdtrain.runtime.ranks import spawn
from hvdtrain.runtime.ranks.horovod_build import horovod_libraries
from tests.support.gpus import SIMULATED, WITH_OWN_GPU
from tests.support.jobs import TRAIN, assert_same, ranks, run, saved_steps, summary
from tests.support.marks import slow

pytestmark = pytest.mark.ci

# One micro-batch a step, so the fault strikes in step 3.
FLAGS = ["--batch-size", 6, "--num-workers", 0, "--precision", "fp32", "--deterministic", "--stall-timeout", 60]
FAULT = {"FAULT": "die-in-sum 1 3"}


def train(python, photo_flags, *flags, launcher=None, **options):
    """Our launcher leaves survivors alive only where it has a folder for their notes."""
    Path("notes").mkdir(exist_ok=True)
    options["env"] = options.get("env", {}) | {"HVDTRAIN_JOB_DIR": Path("notes").absolute()}
    return run(*(launcher or spawn.command(2)), *python, TRAIN[1], *photo_flags, *FLAGS, *flags, **options)


def assert_saved_and_named(job):
    (error,) = job.errors
    assert error.startswith("rank 1 on") and "was killed" in error, job.output
    assert "Rank 0 saved step 2," in job.output and saved_steps() == [2], job.output
    assert summary()["error"]["rank"] == 1


def checkpoint(run_dir):
    """With no map_location, as on a login node."""
    return torch.load(f"{run_dir}/checkpoints/step-000000002.pt", weights_only=True)


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    if "NCCL" not in horovod_libraries():
        pytest.skip("the mock lies below Horovod's NCCL code, which this build lacks")


@pytest.mark.simulated
@pytest.mark.usefixtures("mock")
@pytest.mark.parametrize(
    ("death", "by_mpi"), [("socket", False), ("cuda-error", False), slow("nvlink", False), slow("socket", True)]
)
def test_a_survivor_saves_over_the_mock(death, by_mpi, photo_flags):
    launcher = [*ranks(2), "--enable-recovery"] if by_mpi else None
    job = train(SIMULATED, photo_flags, launcher=launcher, env=FAULT | {"SIMULATED_NCCL": death}, code=None)
    assert_saved_and_named(job)
    assert "ncclCommAbort" not in job.output and "terminate called" not in job.output


@pytest.mark.simulated
@pytest.mark.usefixtures("mock")
def test_no_partial_sum_reaches_the_saved_weights(photo_flags):
    train(SIMULATED, photo_flags, env=FAULT | {"SIMULATED_NCCL": "cuda-error"}, code=None)
    train(SIMULATED, photo_flags, "--run-dir", "whole", "--max-steps", 2)  # summed by Horovod's CPU code
    assert_same(checkpoint("run")["model"], checkpoint("whole")["model"])


@pytest.mark.simulated
@pytest.mark.usefixtures("mock")
def test_a_gpu_that_fails_during_a_sum_is_blamed_on_its_own_rank(photo_flags):
    job = train(SIMULATED, photo_flags, env={"FAULT": "gpu-error 1 3", "SIMULATED_NCCL": "nvlink"}, code=1)
    (error,) = job.errors
    assert error.startswith("rank 1 on") and "cudaEventSynchronize failed" in error
    assert "Rank 0 saved step 2," in job.output


@pytest.mark.hardware
def test_a_survivor_saves_under_real_nccl(photo_flags):
    assert_saved_and_named(train(WITH_OWN_GPU, photo_flags, env=FAULT, code=None))
    train(WITH_OWN_GPU, photo_flags, "--run-dir", "whole", "--max-steps", 2)
    assert_same(checkpoint("run")["model"], checkpoint("whole")["model"])
    assert not any(tensor.is_cuda for tensor in checkpoint("run")["model"].values())
