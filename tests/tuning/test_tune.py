"""How near the estimate comes is for benchmarks/estimate.py. These test what it is made of, and what it prints."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from hvdtrain import load_config
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.ranks.topology import Backend, Member, Topology
from hvdtrain.tuning import estimate
from hvdtrain.tuning.timed_run import Saving
from tests.support import gpus
from tests.support.jobs import HVDTRAIN, assert_same, run, weights


@pytest.mark.ci
def test_it_leaves_nothing_and_its_lines_train_the_same_weights(hvdtrain, photos, photo_flags):
    odd = "it's; $(touch ran) `x`"
    shutil.copytree(photos, odd)
    flags = [*map(str, photo_flags), "--data-dir", odd, "--epochs", "1", "--run-dir", "deep/run"]
    printed = hvdtrain("tune", *flags, "--seconds", 2).out
    assert [path.name for path in Path().iterdir()] == [odd] and "The bottleneck is" in printed
    here, on_slurm = (shlex.split(line) for line in printed.splitlines() if line.startswith(("  hvdtrain", "  sbatch")))
    script = on_slurm.index("slurm/train.sh")
    assert here[2:] == on_slurm[script + 1 :] and here[2 : len(flags) + 2] == flags
    assert {option.partition("=")[0] for option in on_slurm[1:script]} >= {"--time", "--mem", "--cpus-per-task"}
    hvdtrain(*here[1:])
    hvdtrain("train", *flags, "--run-dir", "untuned")
    assert_same(weights("deep/run"), weights("untuned"), 1e-4)


def test_a_mistake_is_refused_and_leaves_nothing(hvdtrain, photo_flags):
    assert "does not exist" in hvdtrain("tune", *photo_flags, "--data-dir", "absent", code=2).err
    assert not list(Path().iterdir())


def test_each_step_is_counted_at_its_side():
    config = load_config(epochs=9, global_batch_size=10, start_image_size=64, resize_epochs="2.5,6.5", max_steps=59)
    schedule = Schedule(config, 75)
    sides = [schedule.image_size(step) for step in range(59)]
    assert estimate.steps_by_side(schedule) == {side: sides.count(side) for side in sides} and len(set(sides)) > 3


@pytest.mark.parametrize(("on_gpu", "saving"), [(True, 12 * 1 + 4), (False, 12 * 1 + 11 * 2 + 4)])
def test_the_whole_is_its_steps_validations_and_saves(on_gpu, saving):
    """Four validations, 400 s of steps between them, and so two more saves each by the timer."""
    config = load_config(epochs=8, val_epochs=2, global_batch_size=10, checkpoint_minutes=3)
    seconds = estimate.whole_run(Schedule(config, 1000), 7, {224: 2.0}, 30, Saving(1, 4, 2), on_gpu)
    assert seconds == {"starting": 7, "training": 1600, "validating": 120, "saving": saving}


def test_the_allocation_is_like_the_one_that_was_measured():
    members = [
        Member(host, 1, "", tuple(range(16)), "cuda", f"{host}{gpu}", "", "") for host in "ab" for gpu in range(2)
    ]
    options = estimate.sbatch_options(Topology(members, 0, Backend.NCCL), 8 * 3600, [2**31, 2**31, 2**32, 2**32])
    wanted = {"nodes": 2, "ntasks-per-node": 2, "gpus-per-node": 2, "cpus-per-task": 8, "mem": "11G"}
    assert options == wanted | {"time": "10:05:00"}


@pytest.mark.slow
def test_on_two_ranks_it_names_a_slow_step_and_times_a_part_of_it(photo_flags):
    flags = [*photo_flags, "--global-batch-size", 48, "--batch-size", 2, "--threads", 1, "--seconds", 10, "--json"]
    with open("report.json", "w") as report:
        run(*HVDTRAIN, "launch", "-np", 2, "tune", *flags, env={"PASS_SECONDS": 0.3}, stdout=report, stderr=None)
    report = json.loads(Path("report.json").read_text())
    assert report["bottleneck"] == "step" and report["timed_share_of_a_step"] < 1
    assert report["seconds"]["training"] >= 5 * 12 * 0.3 and report["sbatch"]["ntasks-per-node"] == 2
    assert not [*Path().glob("**/*.pt"), *Path().glob("run"), *Path().glob("runs/*")]


@pytest.mark.slow
@pytest.mark.gpu
def test_on_a_gpu(photo_flags):
    job = run(*gpus.ON_GPU, "-m", "hvdtrain", "tune", *photo_flags, "--seconds", 5)
    assert "--gpus-per-node=1" in job.output
