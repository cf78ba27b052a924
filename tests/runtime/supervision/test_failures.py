"""Any failure ends every rank, leaves no process, and is told once, with its rank and host."""

import os
import shutil
import socket
from pathlib import Path

import pytest
import torch

from hvdtrain.data.formats.pixel_loss import SAMPLED_IMAGES
from tests.support.jobs import PYTHON, TRAIN, Job, gloo, mpirun, run, saved_steps, summary
from tests.support.marks import slow

pytestmark = pytest.mark.ci
HOST = socket.gethostname()


def assert_one_cause(job, *words):
    assert job.process.returncode not in (0, 75)
    assert len(job.errors) == 1, job.output
    assert "has been shut down" not in job.output and "HorovodInternalError" not in job.output
    assert summary()["status"] == "failed"
    for word in words:
        assert word in job.errors[0] and word in summary()["error"]["message"]


@pytest.mark.parametrize("launcher", [mpirun, slow(gloo)])
@pytest.mark.parametrize(
    ("fault", "words"),
    [("raise", "ValueError: the model is unwell"), ("segfault", "Segmentation fault"), ("SIGKILL", "was killed")],
)
def test_a_rank_that_dies(launcher, fault, words, photo_flags):
    job = run(*launcher(2), *TRAIN, *photo_flags, "--batch-size", 6, env={"FAULT": f"{fault} 1 3"}, code=None)
    assert_one_cause(job, f"rank 1 on {HOST}", words)
    if fault == "raise":  # after a death, a bare launcher may kill the survivor first
        assert saved_steps() == [2] and "Rank 0 saved step 2" in job.output


@pytest.mark.parametrize(
    ("fault", "rank", "words"), [("SIGSTOP", 0, "does not answer"), ("stuck", 1, "stuck in computing at step 2")]
)
def test_a_rank_that_stalls(fault, rank, words, photo_flags):
    flags = [*photo_flags, "--batch-size", 6, "--stall-timeout", 4]
    job = run(*mpirun(2), *TRAIN, *flags, env={"FAULT": f"{fault} {rank} 3"}, code=1)
    assert_one_cause(job, f"rank {rank} on {HOST}", words)
    assert ("in strike" in job.output) == (fault == "stuck")
    assert saved_steps() == [2] and f"Rank {1 - rank} saved step 2" in job.output


def test_a_worker_that_is_stuck_in_a_read(photo_flags, photos):
    folder = shutil.copytree(photos, Path("data")) / "train/n01"
    image = next(folder.iterdir())
    for number in range(SAMPLED_IMAGES):  # so that indexing opens only every other image
        os.link(image, folder / f"0-{number:03}.jpg")
    (folder / "0-001.jpg").unlink()
    os.mkfifo(folder / "0-001.jpg")
    job = run(*TRAIN, *photo_flags, "--data-dir", "data", "--num-workers", 1, "--stall-timeout", 2, code=1)
    assert_one_cause(job, "stuck in loading data")


def test_a_rank_that_never_arrives(photo_flags):
    ranks = [*TRAIN, *photo_flags, "--start-timeout", 4, ":", "-np", 1, PYTHON, "-c", "import time; time.sleep(600)"]
    job = run(*mpirun(1), *ranks, code=1)
    assert len(job.errors) == 1 and f"rank 1 on {HOST} never arrived" in job.errors[0]


@pytest.mark.slow
def test_a_dead_loader_worker(photo_flags):
    job = Job(*mpirun(2), *TRAIN, *photo_flags, "--num-workers", 1, "--epochs", 1000, "--log-steps", 1).wait_for(
        "step 2/"
    )
    (worker,) = [worker for helper in job.rank(1).children() for worker in helper.children()]
    worker.kill()
    assert_one_cause(job.wait(1), f"rank 1 on {HOST}", f"loader worker {worker.pid} died of SIGKILL")


@pytest.mark.parametrize("flags", [[], ["--fp16-allreduce", "--global-batch-size", 4, "--micro-batch-size", 2]])
def test_a_loss_that_stays_non_finite_replaces_no_checkpoint(flags, photo_flags):
    command = [*TRAIN, *photo_flags, "--batch-size", 6, "--checkpoint-steps", 1, *flags]
    assert_one_cause(run(*mpirun(2), *command, env={"FAULT": "nan 1 3"}, code=1), "diverged")
    assert saved_steps() == ([1, 2, 12] if flags else [1, 2])  # fp16 skips such steps, and step 12 validates as best
    for path in Path("run/checkpoints").iterdir():
        assert all(each.isfinite().all() for each in torch.load(path)["model"].values())


def test_weights_that_drift_apart_are_caught_before_they_are_saved(photo_flags):
    flags = [*photo_flags, "--batch-size", 4, "--checkpoint-steps", 2]
    assert_one_cause(run(*mpirun(3), *TRAIN, *flags, env={"FAULT": "drift 2 3"}, code=1), "rank 2 differs")
    assert saved_steps() == [2]


@pytest.mark.slow
def test_a_slow_rank_is_named_while_training_goes_on(photo_flags):
    job = run(*mpirun(2), *TRAIN, *photo_flags, "--batch-size", 6, env={"FAULT": "slow 1 0"})
    assert job.output.count(f"rank 1 on {HOST} is slow") == 1
    assert f"slowest: rank 1 on {HOST}" in job.output and "Ranks wait for each other" in job.output
