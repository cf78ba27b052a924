"""Cores and memory as they really are: hardware threads, caches that the kernel gives back, and /dev/shm."""

import os
from pathlib import Path

import pytest

from hvdtrain.install.build import count_compilers
from hvdtrain.runtime.ranks import checks
from hvdtrain.runtime.ranks.resources import node_memory
from hvdtrain.runtime.ranks.topology import Member, Topology
from tests.support.hosts import can_make_hosts
from tests.support.jobs import PYTHON, run
from tests.support.samples import write_files

GIB = 2**30


def in_cgroup(files):
    files = {f"sys/fs/cgroup/job/{name}": str(text) for name, text in files.items()}
    return write_files(Path("node"), files | {"proc/self/cgroup": "0::/job\n"})


@pytest.mark.parametrize(
    ("cpus", "device", "in_slurm", "words"),
    [
        ([0, 32], "cpu", False, "bound to one core"),
        ([0, 1], "cpu", False, None),
        ([*range(7), *range(32, 39)], "cuda:0", True, "14 CPUs are the hardware threads of only 7 cores"),
        ([*range(7), *range(32, 39)], "cuda:0", False, None),
        ([*range(14), *range(32, 46)], "cuda:0", True, None),
        (range(8), "cuda:0", True, None),
    ],
)
def test_hardware_threads_are_not_taken_for_cores(cpus, device, in_slurm, words, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    os.environ.update({"SLURM_JOB_ID": "7"} if in_slurm else {})
    name = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    root = write_files(Path("node"), {name.format(cpu): f"{cpu % 32},{cpu % 32 + 32}" for cpu in range(64)})
    topology = Topology([Member("a", 1, "", tuple(cpus), device, "", "", "")], 0, "none")
    assert [words in finding.message for finding in checks.binding(topology, root)] == [True] * bool(words)


@pytest.mark.parametrize(
    "kernel", [{"memory.stat": "slab_reclaimable 300\nslab_unreclaimable 9"}, {"memory.kmem.usage_in_bytes": 300}]
)
def test_cached_names_and_inodes_count_as_free(kernel):
    root = in_cgroup({"memory.max": 1000, "memory.current": 900} | kernel)
    assert node_memory(1, root)[1] == ("the cgroup", 1000, 400)


@pytest.mark.parametrize(("limits", "count"), [({"memory.max": 5 * GIB}, 2), ({"cpu.max": "100000 100000"}, 1)])
def test_the_build_starts_no_more_compilers_than_its_cgroup_allows(limits, count, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert count_compilers(in_cgroup(limits)) == count


@pytest.mark.skipif(not can_make_hosts(), reason="needs root, to mount")
@pytest.mark.parametrize(("size", "warns"), [("1g", False), ("64m", True)])
def test_the_shared_memory_that_the_manual_asks_for_is_enough_although_mpi_uses_some(size, warns):
    mounted = f'mount -t tmpfs -o size={size} none /dev/shm && head -c 4M /dev/zero > /dev/shm/mpi && exec "$@"'
    script = "from hvdtrain.runtime.ranks.checks import limits; print(*limits(True, False, 2))"
    assert ("/dev/shm" in run("unshare", "--mount", "sh", "-c", mounted, "sh", PYTHON, "-c", script).output) == warns
