"""The shipped scripts, through sbatch, on a real Slurm."""

import os
import re
import shutil
import time
from pathlib import Path

import pytest
import torch

from tests.support.jobs import (
    HVDTRAIN,
    PROJECT,
    PYTHON,
    assert_same,
    assert_same_bits,
    mpirun,
    run,
    saved_steps,
    summary,
    weights,
)
from tests.support.samples import write_files
from tests.support.scripts import DDP, HOROVOD, write_script
from tests.support.slurm import start_slurm

pytestmark = pytest.mark.ci
TWO_RANKS = ["--nodes=2", "--ntasks-per-node=1"]
MNIST = PROJECT / "slurm/mnist.sh"
RESNET = [PROJECT / "slurm/resnet50.sh", "--device", "cpu"]  # this Slurm's GPUs are /dev/null


@pytest.fixture
def slurm(cluster, monkeypatch):
    monkeypatch.setenv("HVDTRAIN_PYTHON", PYTHON)
    yield cluster
    cluster("scancel", "--user=root")


def test_the_mnist_script_as_shipped_with_spaces_in_its_paths(slurm, digits):
    run(*HVDTRAIN, "init", "my project")
    shutil.copytree(digits, "my digits")
    job = slurm.submit("--nodes=2", "my project/slurm/mnist.sh", "--data-dir", "my digits", HVDTRAIN_PYTHON="")
    assert "srun --mpi=none" in slurm.finish(job)
    (folder,) = Path("runs").iterdir()
    assert folder.name.startswith(f"mnist-job{job}") and summary(folder)["world_size"] == 4


@pytest.mark.parametrize("flags", [["--launcher", "mpirun"], ["--mpi", "pmix"]])
@pytest.mark.slow
def test_the_resnet_script_by_mpirun_and_by_srun_with_pmix(flags, slurm, photo_flags):
    assert " MPI\n" in slurm.finish(slurm.submit(*TWO_RANKS, *RESNET, *flags, *photo_flags))
    assert (summary()["status"], summary()["world_size"]) == ("finished", 2)


@pytest.mark.slow
def test_the_script_that_tune_names_trains_any_recipe(slurm, mnist_flags):
    slurm.finish(slurm.submit("--cpus-per-task=1", PROJECT / "slurm/train.sh", *mnist_flags))
    assert (summary()["status"], summary()["world_size"]) == ("finished", 1)


def test_bad_input_is_a_failed_job_and_is_not_tried_again(slurm):
    job = slurm.submit(*TWO_RANKS, MNIST, "--data-dir", "absent")
    assert slurm.finish(job, "FAILED").count("does not exist") == 1
    assert slurm.facts(job)["ExitCode"] == "2:0"


@pytest.mark.skipif(torch.cuda.is_available(), reason="Slurm's variables would name the real GPU")
def test_a_job_that_was_granted_gpus_does_not_train_on_cpus(slurm, photo_flags):
    job = slurm.submit(*TWO_RANKS, RESNET[0], *photo_flags)
    output = slurm.finish(job, "FAILED")
    assert output.count("was granted GPUs") == 1 and "--device cpu" in output
    assert slurm.facts(job)["ExitCode"] == "2:0" and not saved_steps()


def apptainer_that_prints(text):
    """A folder for PATH. In Apptainer's place stands a script that shows what srun gave a rank."""
    script = f'#!/bin/sh\nshift 6\n[ "$1" = supervise ] && exec "{PYTHON}" -m hvdtrain "$@"\necho "{text}"\n'
    folder = write_files(Path("bin"), {"apptainer": script}).absolute()
    (folder / "apptainer").chmod(0o755)
    os.environ["IMAGE_PYTHONPATH"] = str(PROJECT)
    return folder


def test_a_rank_in_a_container_sees_every_gpu_of_its_node(slurm):
    probe = apptainer_that_prints("sees $CUDA_VISIBLE_DEVICES.")
    options = ["--ntasks=8", "--gpus-per-task=1", "--cpus-per-task=1", PROJECT / "slurm/apptainer.sh"]
    assert (
        slurm.finish(slurm.submit("--nodes=2", *options, PATH=f"{probe}:{os.environ['PATH']}")).count("sees 0,1,2,3.")
        == 8
    )


@pytest.mark.usefixtures("cluster")
def test_where_a_cpu_is_a_hardware_thread_a_rank_still_gets_fourteen_cores():
    probe = apptainer_that_prints("of $SLURM_CPUS_ON_NODE.")
    with start_slurm(threads_a_core=2) as slurm:
        job = slurm.submit("--nodes=2", PROJECT / "slurm/apptainer.sh", PATH=f"{probe}:{os.environ['PATH']}")
        assert slurm.finish(job).count(f"of {4 * 14 * 2}.") == 8
    templates = [path.read_text() for path in PROJECT.glob("slurm/*.sh")]
    assert all("#SBATCH --hint=nomultithread" in text for text in templates if "#SBATCH --cpus-per-task=14" in text)


def test_a_crash_that_recurs_at_once_is_tried_again_a_bounded_number_of_times(slurm, photo_flags):
    flags = [*photo_flags, "--batch-size", 6]
    output = slurm.finish(
        slurm.submit(*TWO_RANKS, *RESNET, *flags, FAULT="segfault 1 1", HVDTRAIN_MAX_RETRIES=1), "FAILED"
    )
    assert output.count("crashed: Segmentation fault") == 2 and "giving up" in output
    assert summary()["error"]["rank"] == 1


def test_the_time_limit_requeues_until_the_run_is_done(slurm, photo_flags):
    flags = [*photo_flags, "--batch-size", 6, "--log-steps", 1, "--threads", 1]
    job = slurm.submit(*TWO_RANKS, *RESNET, *flags, PASS_SECONDS=0.15)
    slurm.wait_for(job, "step 2/")
    slurm("scancel", "--batch", "--signal=USR1", job)  # what --signal=B:USR1@120 sends
    output = slurm.finish(job)
    assert slurm.facts(job)["Restarts"] == "1" and "Stopped by the time limit" in output and "Resuming" in output
    run(*mpirun(2), *HVDTRAIN, "train", *flags, "--run-dir", "whole")
    assert_same(weights(), weights("whole"))


def test_a_job_starts_on_the_node_that_is_free_and_comes_back_on_two_with_the_same_bits(slurm, photo_flags):
    flags = [*photo_flags, "--micro-batch-size", 3, "--deterministic", "--log-steps", 1]
    other_user = slurm.submit("--exclusive", "--nodes=1", "--wrap", "sleep 600")
    job = slurm.submit("--ntasks-per-node=2", "--time-min=10", *RESNET, *flags, PASS_SECONDS=0.15)
    slurm.wait_for(job, "step 2/")
    assert (slurm.facts(job)["NumNodes"], slurm.facts(job)["TimeMin"]) == ("1", "00:10:00")
    slurm("scancel", other_user)
    slurm("scancel", "--batch", "--signal=USR1", job)  # the time limit
    output = slurm.finish(job)
    assert "at most 2 on a rank" in output and "Resuming" in output
    assert (slurm.facts(job)["Restarts"], summary()["world_size"]) == ("1", 4)
    run(*HVDTRAIN, "train", *flags, "--run-dir", "whole")
    assert_same_bits("run", "whole")


def test_a_job_that_runs_out_of_time_without_advancing_is_not_requeued(slurm, mnist_flags):
    job = slurm.submit(*TWO_RANKS, MNIST, *mnist_flags, SLURM_JOB_END_TIME=int(time.time()))
    slurm.finish(job, "FAILED")
    assert (slurm.facts(job)["Restarts"], summary()["stop_reason"], saved_steps()) == ("0", "time_limit", [0])


@pytest.mark.slow
def test_a_run_crosses_a_real_time_limit(slurm, photo_flags):
    job = slurm.submit(*TWO_RANKS, "--time=1", MNIST, *photo_flags, "--batch-size", 6, PASS_SECONDS=2)
    slurm.finish(job)
    assert int(slurm.facts(job)["Restarts"]) >= 1 and summary()["step"] == 20


@pytest.mark.parametrize("how", ["scancel", "stop file"])
def test_a_user_s_stop_saves_and_stays_stopped(how, slurm, photo_flags):
    job = slurm.submit(*TWO_RANKS, *RESNET, *photo_flags, "--epochs", 1000, "--log-steps", 1, PASS_SECONDS=0.1)
    slurm.wait_for(job, "step 2/")
    slurm("scancel", job) if how == "scancel" else Path("run/STOP").touch()
    slurm.finish(job, "CANCELLED" if how == "scancel" else "FAILED")
    assert (slurm.facts(job)["Restarts"], summary()["status"], summary()["attempt"]) == ("0", "stopped", 1)


@pytest.mark.slow
@pytest.mark.parametrize(("nodes", "rows"), [(1, ["1 1", "1 2", "1 3"]), (2, ["1 1", "1 2", "1 3", "2 6"])])
def test_the_scaling_table(nodes, rows, slurm):
    options = [f"--nodes={nodes}", "--ntasks-per-node=3", "--cpus-per-task=1", PROJECT / "slurm/scaling.sh"]
    flags = ["--model", "mnist_cnn", "--image-size", 28, "--device", "cpu"]
    output = slurm.finish(slurm.submit(*options, *flags, STEPS=4, BATCH_PER_RANK=8))
    table = re.findall(r"^ +(\d) +(\d) +[\d.]+ +\d+%$", output, re.MULTILINE)
    assert list(map(" ".join, table)) == rows and "hvdtrain pack" not in output


@pytest.mark.slow
def test_the_mpirun_template_needs_no_slurm(photo_flags, monkeypatch):
    monkeypatch.setenv("HVDTRAIN_PYTHON", PYTHON)
    run(PROJECT / "slurm/mpirun.sh", "-np", 2, *photo_flags)
    assert summary()["world_size"] == 2


@pytest.mark.parametrize("kind", [HOROVOD, DDP], ids=["horovod", "ddp"])
def test_a_plain_script_connects_and_is_not_started_again_after_its_failure(kind, slurm):
    assert slurm.finish(slurm.submit(*TWO_RANKS, MNIST, write_script(kind))).count("sum 3.0") == 2
    output = slurm.finish(slurm.submit(*TWO_RANKS, MNIST, "script.py", "raise"), "FAILED")
    assert output.count("hvdtrain: error: rank 1 on") == 1 and Path("starts").read_text().count("0") == 2


def test_only_a_script_that_has_asked_for_it_comes_back_from_a_requeue(slurm):
    job = slurm.submit(*TWO_RANKS, MNIST, "--restarts", write_script(DDP), "long")
    slurm.wait_for(job, "training")
    slurm("scancel", "--batch", "--signal=USR1", job)
    assert "sum 3.0" in slurm.finish(job) and slurm.facts(job)["Restarts"] == "1"
    Path("starts").unlink()
    job = slurm.submit(*TWO_RANKS, MNIST, "script.py", "long")
    slurm.wait_for(job, "training")
    slurm("scontrol", "requeue", job)
    assert "start again from nothing" in slurm.finish(job, "FAILED") and Path("starts").read_text().count("0") == 1


def test_a_container_template_runs_a_script(slurm):
    folder = write_files(
        Path("bin"), {"apptainer": f'#!/bin/sh\nshift 6\nexec "{PYTHON}" -m hvdtrain "$@"\n'}
    ).absolute()
    (folder / "apptainer").chmod(0o755)
    variables = {"PATH": f"{folder}:{os.environ['PATH']}", "IMAGE_PYTHONPATH": PROJECT}
    job = slurm.submit(*TWO_RANKS, PROJECT / "slurm/apptainer.sh", write_script(HOROVOD), **variables)
    assert slurm.finish(job).count("sum 3.0") == 2
