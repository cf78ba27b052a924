"""A GPU that has gone from one host is that host's fault. One that no host has is the set-up's."""

import os
from types import SimpleNamespace

import pytest

from hvdtrain.errors import JobError
from hvdtrain.runtime.options import RuntimeOptions
from hvdtrain.runtime.ranks import checks, gpu_faults
from hvdtrain.runtime.ranks.topology import Member, Topology
from hvdtrain.runtime.supervision.batch_script import SPENT_VARIABLE
from tests.support.gpus import SIMULATED
from tests.support.hosts import can_make_hosts, make_hosts
from tests.support.jobs import PROJECT, TRAIN, Job

BROKEN_CONVOLUTION = """
import runpy, torch
def broken(*_): raise RuntimeError("CUDA error: unspecified launch failure")
torch.nn.functional.conv2d = broken
runpy.run_path({!r}, run_name="__main__")
"""


def verdict(work):
    with pytest.raises(JobError) as raised:
        work()
    return raised.value.exit_code, getattr(raised.value, "hosts", ())


@pytest.mark.parametrize(
    ("hosts", "troubled", "is_restart", "expected"),
    [
        ("aabbcc", "..x.xx", False, (1, ("b", "c"))),
        ("aabb", "xxxx", False, (2, ())),
        ("aabb", "xxxx", True, (2, ())),
        ("aa", ".x", False, (1, ("a",))),
        ("aa", "xx", False, (2, ())),
        ("aa", "xx", True, (1, ("a",))),
    ],
)
def test_who_is_at_fault(hosts, troubled, is_restart, expected):
    os.environ.update({SPENT_VARIABLE: "9"} if is_restart else {})
    problems = [mark.strip(".") for mark in troubled]
    assert verdict(lambda: gpu_faults.raise_for(problems, hosts)) == expected


@pytest.mark.parametrize(
    ("hosts", "gpus", "variables", "expected"),
    [
        ("aabb", "1233", {"SLURM_GPUS_ON_NODE": "2"}, (1, ("b",))),
        ("aabb", "1233", {"SLURM_GPUS_ON_NODE": "1"}, (2, ())),  # sbatch --gpus 3
        ("aabb", "1133", {}, (2, ())),
        ("aa", "11", {}, (2, ())),
        ("aa", "11", {SPENT_VARIABLE: "9"}, (1, ("a",))),
    ],
)
def test_a_host_that_is_one_gpu_short(hosts, gpus, variables, expected):
    os.environ.update({"SLURM_JOB_ID": "7"} | variables)
    members = [Member(host, 0, "", (0,), "cuda:0", gpu, "", "") for host, gpu in zip(hosts, gpus, strict=True)]
    topologies = [Topology(members, rank, "Gloo") for rank in range(len(members))]
    world = SimpleNamespace(gather=lambda *_: [list(checks.host_memory(RuntimeOptions(), each)) for each in topologies])
    assert verdict(lambda: checks.announce(checks.merge(world, topologies[0], [], ""), print)) == expected


@pytest.mark.simulated
@pytest.mark.slow
@pytest.mark.skipif(not can_make_hosts(), reason="needs root and iproute2")
def test_a_host_on_which_the_convolution_fails_is_named(photo_flags, tmp_path):
    (tmp_path / "broken.py").write_text(BROKEN_CONVOLUTION.format(str(PROJECT / "train.py")))
    with make_hosts(2) as hosts:
        shared = {"WORLD_SIZE": 2, "MASTER_ADDR": hosts.address("host1"), "MASTER_PORT": 29500}
        jobs = [
            Job(*hosts.on(name), *SIMULATED, script, *photo_flags, env=shared | {"RANK": n, "CUDA_VISIBLE_DEVICES": n})
            for n, (name, script) in enumerate(zip(hosts.names, (TRAIN[1], "broken.py"), strict=True))
        ]
        output = "".join(job.wait(1).output for job in jobs)
    assert "rank 1 on host2: Even a tiny convolution fails" in output and "a fault of host2" in output
