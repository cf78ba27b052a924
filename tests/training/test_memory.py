"""Choosing the size of a forward call, and surviving when memory runs out all the same."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hvdtrain import UserError, load_config, train
from hvdtrain.runtime.ranks.resources import cpu_quota, node_memory
from hvdtrain.training.probe import search
from tests.support import models, reference, samples
from tests.support.jobs import PYTHON, TRAIN, assert_same, mpirun, run, saved_steps, summary, train_many, weights

PRINT_PEAK = (
    "import resource, subprocess, sys; subprocess.check_call(sys.argv[1:]); print('peak', resource.getrusage(-1)[2])"
)
WIDE = ["--model", "tests.support.models:wide", "--global-batch-size", 256, "--max-steps", 1]


def peak_mib(job):
    return max(int(line.split()[1]) for line in job.output.splitlines() if line.startswith("peak ")) / 1024


def test_one_rank_runs_out_under_a_real_limit_and_all_go_on(digits):
    base = reference.SETTINGS | {"data_dir": digits, "batch_size": 25, "lr": 0.005}
    places = ("forward", "backward", "validation")
    runs = [
        base | {"run_dir": w, "own_model": ("Hungry", {"where": w, "rank": 1, "fits": 12, "after": 3})} for w in places
    ]
    hopeless = base | {"run_dir": "hopeless", "own_model": ("Hungry", {"where": "forward", "rank": 0, "after": 3})}
    job = train_many(2, [*runs, hopeless])
    plain = reference.train(lambda: models.Hungry(10), lr_factor=0.1)
    for place in places:
        assert_same(weights(place), plain, 1e-4)
        assert Path(place, "logs/train.log").read_text().count("ran out of memory") == 1
        assert (summary(place)["batch_size"], summary(place)["val_samples"]) == (
            25 if place == "validation" else 12,
            101,
        )
    assert job.output.count("raised in hopeless") == 2
    assert len(job.errors) == 1 and "Rank 0" in job.errors[0] and "smallest micro-batch" in job.errors[0]
    assert (summary("hopeless")["stop_reason"], saved_steps("hopeless")) == ("out_of_memory", [3])
    train(load_config("mnist.yaml", **base, run_dir="hopeless"), model=models.Hungry)
    assert_same(weights("hopeless"), plain, 1e-4)


PINNED_HEAP = """
import ctypes
from hvdtrain.runtime.ranks import resources
from hvdtrain.runtime import allocator
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
allocator.keep_freed_memory(True)
*blocks, at_the_top = [libc.malloc(20 * 2**20) for _ in range(11)]
for block in blocks:
    libc.free(ctypes.c_void_p(block))
before = resources.process_memory("VmData")
allocator.give_back_all_freed_memory()
print((before - resources.process_memory("VmData")) / 2**20)
ctypes.memset(at_the_top, 1, 20 * 2**20)
assert len([bytearray(size) for size in range(0, 2**20, 2**12)]) == 256
"""


def test_freed_memory_inside_the_heap_stops_counting_against_ulimit():
    assert float(run(PYTHON, "-c", PINNED_HEAP).output) > 195


@pytest.mark.ci
def test_a_resnet_goes_on_under_a_limit_that_is_lowered_below_its_peak():
    model = ["--model", "tests.support.models:squeezed_resnet18", "--synthetic", "--max-steps", 2]
    sizes = ["--global-batch-size", 64, "--batch-size", 32]
    job = run(*mpirun(2), *TRAIN, "--config", "resnet50.yaml", *model, *sizes, "--run-dir", "run")
    assert "ran out of memory in step 2" in job.output and summary()["batch_size"] in (8, 16)


@pytest.mark.parametrize("error", models.OUT_OF_MEMORY_SHAPES, ids=repr)
def test_every_shape_of_the_error_drops_the_step_and_restores_batch_norm(error, digits):
    class Limited(nn.Sequential):
        def forward(self, images):
            scores = super().forward(images)
            if len(images) > 16 and self.training:
                raise error
            return scores

    settings = {"data_dir": digits, "global_batch_size": 32, "max_steps": 2}
    for name, size in (("run", 32), ("small", 16)):
        config = load_config("mnist.yaml", **settings, run_dir=name, batch_size=size)
        train(config, model=lambda num_classes: Limited(*models.tiny(num_classes)))
    assert_same(weights(), weights("small"))


@pytest.mark.parametrize("steps_with_room", [0, 3])
def test_batch_norm_gets_under_16_samples_only_when_asked(steps_with_room, digits):
    class Cramped(nn.Sequential):
        def forward(self, images):
            is_short = steps_with_room == 0 or Path("run/logs/train.log").read_text().count(" lr ") >= steps_with_room
            if is_short and self.training and len(images) > 8:
                raise models.OUT_OF_MEMORY_SHAPES[0]
            return super().forward(images)

    def fit(**more):
        settings = {"data_dir": digits, "global_batch_size": 32, "max_steps": 5, "log_steps": 1, "run_dir": "run"}
        return train(load_config("mnist.yaml", **settings, **more), model=lambda num_classes: Cramped(*models.tiny(10)))

    with pytest.raises(UserError, match=r"--micro-batch-size 8 \(BatchNorm"):
        fit()
    assert summary()["status"] == "failed"
    assert saved_steps() == ([steps_with_room] if steps_with_room else [])
    assert (fit(micro_batch_size=8).status, summary()["micro_batch_size"]) == ("finished", 8)
    assert summary()["micro_batch_size_changed_at"] == ([steps_with_room] if steps_with_room else [])


@pytest.mark.slow
def test_the_probe_stays_under_the_limit_and_uses_most_of_it(mnist_flags):
    measured = [PYTHON, "-c", PRINT_PEAK, *TRAIN, *mnist_flags, *WIDE]
    limit = round(peak_mib(run(*measured, "--run-dir", "least", "--global-batch-size", 2, "--batch-size", 2))) + 500
    job = run(*mpirun(2), *measured, "--memory-limit", f"{limit}MiB")
    chosen = summary()["batch_size"]
    assert "--memory-limit" in job.output and 2 < chosen < 128
    assert peak_mib(job) < limit
    larger = round(chosen / 0.6) + 1
    assert (
        peak_mib(run(*measured, "--run-dir", "larger", "--global-batch-size", larger, "--batch-size", larger)) > limit
    )


@pytest.mark.ci
def test_the_probe_does_not_summon_the_oom_killer(mnist_flags):
    own = next(
        (line.split(":")[2] for line in Path("/proc/self/cgroup").read_text().splitlines() if ":memory:" in line), None
    )
    group = Path(f"/sys/fs/cgroup/memory{own}/hvdtrain-test-{os.getpid()}")
    if own is None or not os.access(group.parent, os.W_OK):
        pytest.skip("needs a memory cgroup (version 1) that it may write to")
    group.mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text(str(1500 * 2**20))
        job = run(*mpirun(2), *TRAIN, *mnist_flags, *WIDE, preexec_fn=lambda: (group / "cgroup.procs").write_text("0"))
    finally:
        group.rmdir()
    assert "the cgroup, shared by 2 ranks" in job.output and "ran out" not in job.output


def test_a_limit_that_nothing_fits_is_an_error(digits):
    with pytest.raises(UserError, match=r"--memory-limit.*needs at least"):
        train(load_config("mnist.yaml", data_dir=digits, memory_limit="100MiB"))


@given(
    st.integers(1, 2),
    st.integers(2, 3000),
    st.integers(0, 500),
    st.integers(1, 100),
    st.integers(0, 30000),
    st.booleans(),
)
def test_the_search_finds_most_of_what_fits(floor, wanted, base, per_sample, budget, verify):
    size, _ = search(lambda size: base + per_sample * size, floor, wanted, budget, verify)
    largest = min(wanted, (budget - base) // per_sample)
    assert size == 0 if largest < floor else max(floor, 0.6 * largest) <= size <= largest


def test_limits_are_read_from_any_ancestor_cgroup_and_from_slurm(tmp_path, monkeypatch):
    job = {"memory.max": "900000000\n", "memory.current": "100000000\n", "cpu.max": "150000 100000\n"}
    files = {f"sys/fs/cgroup/job/{name}": text for name, text in job.items()}
    samples.write_files(
        tmp_path, files | {"proc/self/cgroup": "0::/job/step\n", "sys/fs/cgroup/job/step/memory.max": "max\n"}
    )
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "1000")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    limits = node_memory(2, tmp_path)
    assert limits[1] == ("the cgroup", 900_000_000, 800_000_000)
    assert limits[2][:2] == ("Slurm's allocation", 4000 * 2**20)
    assert cpu_quota(tmp_path) == 1.5
