"""The real mpiexec of MPICH. Horovod is not built with it, so the ranks meet by Gloo."""

import os
import shlex

import pytest

from tests.support import other_mpis
from tests.support.hosts import make_hosts
from tests.support.jobs import TRAIN, Job, run, summary
from tests.support.slurm import can_start_slurm, start_slurm_on


@pytest.fixture(autouse=True)
def mpich(isolated):
    os.environ["PATH"] = other_mpis.path_with("mpich")


@pytest.mark.ci
def test_its_ranks_meet(mnist_flags):
    output = run("mpiexec", "-n", 2, *TRAIN, *mnist_flags, "--max-steps", 2).output
    assert output.count(" Gloo\n") == 2 and summary()["world_size"] == 2


def test_two_launches_of_one_command_have_their_own_tokens():
    script = "from hvdtrain.runtime.ranks.launcher import detect; import os; os.write(1, f'{detect().token} '.encode())"
    jobs = [Job("mpiexec", "-n", 2, TRAIN[0], "-c", script) for _ in range(2)]
    first, second = (job.wait().output.split() for job in jobs)
    assert first[0] == first[1] != second[0] == second[1]


def test_bad_input_is_said_once():
    job = run("mpiexec", "-n", 3, *TRAIN, "--no-such-flag", code=2)
    assert len(job.errors) == 1, job.output


@pytest.mark.skipif(not can_start_slurm(), reason="needs root, iproute2, slurm-wlm and munge")
@pytest.mark.ci
def test_in_a_slurm_job_the_step_of_its_proxies_is_not_taken_for_the_ranks(mnist_flags):
    command = shlex.join(map(str, ["mpiexec", "-iface", "eth1", *TRAIN, *mnist_flags, "--max-steps", 2]))
    with make_hosts(2) as hosts, start_slurm_on(hosts) as slurm:
        slurm.finish(slurm.submit("--nodes=2", "--ntasks-per-node=2", f"--wrap={command}"))
    assert summary()["world_size"] == 4
