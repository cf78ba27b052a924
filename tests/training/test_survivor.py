"""After a fault, a rank that is left saves the last finished step, and the run ends as an unbroken one would."""

import builtins
import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from hvdtrain import load_config, train
from hvdtrain.data.loading import retrying
from hvdtrain.errors import UserError
from hvdtrain.runtime.folder import cost
from hvdtrain.runtime.folder.run_folder import RunFolder
from tests.support.jobs import HVDTRAIN, assert_same, metrics, run, saved_steps, summary, weights
from tests.support.models import convolutional

MODEL = "tests.support.models:convolutional"
AVERAGED = ["--ema-half-life", 2, "--ema-steps", 1, "--batch-size", 3, "--threads", 1, "--log-steps", 1]


def train_here(photos, own=None, **changes):
    settings = {
        "model": None if own else MODEL,
        "image_size": 32,
        "global_batch_size": 12,
        "batch_size": 6,
        "epochs": 5,
    }
    settings |= {"max_steps": 6, "log_steps": 1, "run_dir": "run"}
    return train(load_config("resnet50.yaml", data_dir=photos, **settings | changes), model=own)


def assert_as_if_unbroken():
    assert_same(weights(), weights("whole"))
    assert metrics(having="val_top1") and [line["step"] for line in metrics()] == [
        line["step"] for line in metrics("whole")
    ]


def launch_through(fault, launcher, flags):
    """Two passes a step, so the fault strikes in the middle of step 4, and the restart ends before it recurs."""
    command = [*HVDTRAIN, "launch", "--launcher", launcher, "-np", 2, *flags, *AVERAGED, "--max-steps", 6]
    output = run(*command, "--stall-timeout", 8, env={"FAULT": f"{fault} 8"}).output
    assert f"Rank {1 - int(fault[-1])} saved step 3," in output and "from step 3." in output
    return command, output


def test_rank_0_is_killed_under_mpirun(photo_flags):
    command, _ = launch_through("SIGKILL 0", "mpirun", photo_flags)
    run(*command, "--run-dir", "whole")
    assert_same(weights(), weights("whole"))
    last = [torch.load(f"{folder}/checkpoints/step-000000006.pt")["model"] for folder in ("run", "whole")]
    assert_same(*last)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["mpirun", "local", "horovodrun"])
@pytest.mark.parametrize("fault", ["SIGKILL 1", "SIGSTOP 0", "raise 0"])
def test_each_launcher_spares_the_survivor(launcher, fault, photo_flags):
    launch_through(fault, launcher, photo_flags)


@pytest.mark.slow
def test_gossip_says_what_it_loses(photo_flags):
    _, output = launch_through("SIGKILL 0", "local", [*photo_flags, "--sync", "gossip"])
    assert "own replica" in output and "resumes from the replica of rank 1" in output


@pytest.mark.parametrize(("when", "saved"), [("6", [2]), ("validation", [4]), ("2", [])])
def test_an_error_in_a_lone_process_costs_no_finished_step(when, saved, photos, monkeypatch):
    train_here(photos, run_dir="whole")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="unwell"):
        patch.setenv("FAULT", f"raise 0 {when}")
        train_here(photos)
    assert saved_steps() == saved
    assert summary()["useful_share"] == cost.of_run(RunFolder(Path("run")))["useful_share"]
    train_here(photos)
    assert_as_if_unbroken()


def test_a_state_in_mid_update_is_not_saved(photos, monkeypatch):
    def fail_in_third(*_):
        calls.append(1)
        assert len(calls) < 3, "halfway"

    calls = []
    handle = register_optimizer_step_post_hook(fail_in_third)
    with handle, pytest.raises(UserError, match="halfway"):
        train_here(photos, threads=1)
    assert saved_steps() == [] and summary()["step"] > 0


def test_weights_that_are_not_finite_are_not_saved(photos):
    class Poisoned(torch.nn.Linear):
        passes = 0

        def forward(self, images):
            self.passes += 1
            assert self.passes < 7, "too late"
            return super().forward(images.mean((2, 3))) * (1 if self.passes < 3 else float("nan"))

    config = load_config("resnet50.yaml", data_dir=photos, image_size=8, global_batch_size=6, batch_size=6)
    with pytest.raises(UserError, match="too late"):
        train(config, model=lambda num_classes: Poisoned(3, num_classes))
    assert not list(Path("runs").glob("*/checkpoints/*"))


@pytest.fixture
def at_read(monkeypatch):
    """Calls a function at the n-th and later openings of an image, once training has begun."""
    monkeypatch.setattr(retrying, "PAUSES", (0.01,) * len(retrying.PAUSES))

    def install(first, fault):
        def opening(file, *args, **options):
            if isinstance(file, str) and "/train/" in file and Path("run/metrics.jsonl").exists():
                count.append(1)
                if len(count) >= first:
                    fault(len(count) - first)
            return real(file, *args, **options)

        count, real = [], builtins.open
        monkeypatch.setattr(builtins, "open", opening)

    return install


@pytest.mark.parametrize(("code", "times"), [(errno.EIO, 4), (errno.ESTALE, 4), (errno.ENOENT, 1)])
def test_a_read_error_that_passes_changes_nothing(code, times, photos, at_read):
    def fail(earlier):
        if earlier < times:
            raise OSError(code, os.strerror(code))

    train_here(photos, run_dir="whole")
    at_read(30, fail)
    assert train_here(photos).summary["skipped_images"] == 0
    assert_as_if_unbroken()


def test_data_that_goes_away_is_an_error_and_no_run_of_bad_images(photos, at_read):
    data = shutil.copytree(photos, Path("data").absolute())
    train_here(data, run_dir="whole", max_steps=20)
    at_read(200, lambda earlier: earlier or data.rename("gone"))
    with pytest.raises(UserError, match="still there") as failure:
        train_here(data, max_steps=20)
    assert failure.value.exit_code == 1 and saved_steps()[-1] == summary()["step"] > 0
    Path("gone").rename(data)
    assert train_here(data, max_steps=20).summary["skipped_images"] == 0
    assert_as_if_unbroken()


def test_a_purged_stage_is_made_again_and_meanwhile_read_around(photos):
    def purge(*_):
        images = list(Path("stage").glob("*/*/*"))
        purged.append(len(images))
        for image in images:
            image.unlink()

    def purging_model(num_classes):
        model = convolutional(num_classes)
        model.register_forward_hook(purge)
        return model

    purged = []
    train_here(photos, run_dir="whole", stage_dir="stage")
    purge()
    assert train_here(photos, stage_dir="stage", own=purging_model).summary["skipped_images"] == 0
    assert purged[0] == purged[1] > 0
    assert_as_if_unbroken()
