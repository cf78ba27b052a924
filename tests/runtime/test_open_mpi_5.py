"""The real mpirun of Open MPI 5; and in the slow tests, a Horovod that is built for it."""

import os
import subprocess
import zipfile

import pytest

from tests.support import other_mpis
from tests.support.hosts import can_make_hosts, make_hosts
from tests.support.jobs import HVDTRAIN, PROJECT, PYTHON, TRAIN, assert_same, run, summary, weights

BUILD = """
from hvdtrain.install import build, toolchain
print(build.wheel_for(toolchain.inspect(nccl=False, mpi=True)))
"""


@pytest.fixture(autouse=True)
def open_mpi_5(isolated):
    os.environ["PATH"] = other_mpis.path_with("openmpi5")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Made before any test's own cache is, so that the wheel is kept for the next time."""
    variables = {"PATH": other_mpis.path_with("openmpi5"), "OMPI_CXX": "c++"}  # its wrapper names conda's compiler
    wheel = subprocess.check_output([PYTHON, "-c", BUILD], env=os.environ | variables, text=True).splitlines()[-1]
    folder = tmp_path_factory.mktemp("horovod")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return {"PYTHONPATH": f"{folder}{os.pathsep}{PROJECT}"}


@pytest.mark.ci
def test_launch_starts_ranks_on_one_host(mnist_flags):
    launch = [*HVDTRAIN, "launch", "--launcher", "mpirun", "-np", 2]
    run(*launch, *mnist_flags, "--max-steps", 2, env={"HOROVOD_CONTROLLER": "gloo"})
    assert summary()["world_size"] == 2


@pytest.mark.slow
def test_horovodrun_trains_by_its_mpi(built, mnist_flags):
    output = run("horovodrun", "-np", 4, *TRAIN, *mnist_flags, env=built).output
    assert output.count(" MPI\n") == 4 and summary()["world_size"] == 4


@pytest.mark.slow
def test_the_doctor_finds_that_mpi(built):
    output = run(*HVDTRAIN, "launch", "--launcher", "mpirun", "-np", 2, "doctor", env=built).output
    assert "Allreduce by MPI" in output and "Open MPI v5" in output


@pytest.mark.slow
@pytest.mark.parametrize("host_count", [1, 2])
def test_a_killed_rank_costs_no_step(host_count, built, photo_flags):
    if not can_make_hosts():
        pytest.skip("needs root and iproute2")
    flags = [*photo_flags, "--batch-size", 6, "--threads", 1, "--max-steps", 6]
    with make_hosts(2) as hosts:
        here = [*HVDTRAIN, "launch", "--launcher", "mpirun", "-np", 2]
        launch = hosts.launch(PYTHON) if host_count == 2 else here
        output = run(*launch, *flags, env=built | {"FAULT": "SIGKILL 1 4"}).output
        run(*launch, *flags, "--run-dir", "whole", env=built)
    assert "Rank 0 saved step 3," in output and "from step 3." in output
    assert_same(weights(), weights("whole"))
