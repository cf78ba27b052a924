"""A run at chance says so, and one that learns does not."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from hvdtrain import load_config, train
from tests.support.jobs import summary, train_many

FIXED = {"global_batch_size": 128, "batch_size": 128, "threads": 1, "epochs": 1, "run_dir": "run", "image_size": 4}


class Blinded(nn.Linear):
    """Sees nothing outside the steps `between`. `jolt` scales its scores in step 5."""

    def __init__(self, num_classes, between=(0, 10**6), jolt=1):
        super().__init__(16, num_classes)
        self.between, self.jolt = range(*between), jolt
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, images):
        self.steps += self.training
        step = int(self.steps)
        return super().forward(images.flatten(1) * (step in self.between)) * (self.jolt if step == 5 else 1)


def split(count, shares, shuffled=False):
    """One bright pixel tells the class."""
    random = np.random.RandomState(count)
    labels, images = random.choice(len(shares), count, p=shares), random.randint(0, 100, (count, 16), np.uint8)
    images[np.arange(count), labels] += 60
    return images.reshape(-1, 4, 4), random.permutation(labels) if shuffled else labels


def go(steps=120, shares=(0.1,) * 10, shuffled="", between=(0, 10**6), jolt=1, **settings):
    if not Path("data.npz").exists():
        parts = [*split(128 * steps, shares, "train" in shuffled), *split(999, shares, "val" in shuffled)]
        np.savez("data.npz", **dict(zip(["x_train", "y_train", "x_test", "y_test"], parts, strict=True)))
    config = load_config(data_dir="data.npz", random_crop=False, flip=False, **FIXED | settings)
    return train(config, model=lambda num_classes: Blinded(num_classes, between, jolt)).summary


def warnings():
    return re.findall(r"(?m)^[\d :-]+(WARNING: The run .*)", Path("run/logs/train.log").read_text())


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"between": (0, 0), "jolt": 99}, "is at chance at step 100: in training.* The loss rose from 2.3"),
        ({"between": (0, 0), "shares": [0.7, 0.2, 0.1], "mixup": 1}, "is at chance at step 100"),
        ({"shuffled": "train val"}, "is at chance at step 100.* labels do not belong"),
        ({"between": (0, 50), "steps": 160}, "has fallen back to chance at step 150.* rate is likely too high"),
        ({"shuffled": "val"}, "is at chance at step 120: in validation.* validation labels"),
        ({"between": (0, 0), "lr": 0, "steps": 9}, "is at chance at step 9: in validation.* rate is zero"),
    ],
)
def test_a_run_at_chance_says_so_once_and_in_its_summary(settings, said):
    ended = go(**settings)
    assert warnings() == [ended["at_chance"]] and ended["at_chance"] in ended["message"]
    assert re.search(said, ended["at_chance"])


@pytest.mark.parametrize(
    "settings",
    [
        {"between": (110, 999), "steps": 240, "warmup_epochs": 1},
        {"between": (0, 0), "max_steps": 20},
        {"shares": [0.98, 0.015, 0.005], "between": (110, 999), "steps": 240, "lr": 0.5},
        {"shares": [0.9, 0.07, 0.03], "balanced_sampling": True},
    ],
    ids=["a slow warm-up", "a trial", "a long tail", "balanced sampling"],
)
def test_there_is_no_false_alarm(settings):
    assert go(**settings)["at_chance"] is None and not warnings()


def test_the_warning_outlasts_a_resume_and_goes_once_the_run_learns():
    late = {"between": (110, 999), "steps": 150}
    first = go(**late, max_steps=100)["at_chance"]
    assert first and go(**late, max_steps=105)["at_chance"] == first
    assert go(**late)["at_chance"] is None and "no longer at chance" in Path("run/logs/train.log").read_text()


@pytest.mark.slow
def test_several_ranks_come_to_one_verdict(digits):
    long = {"data_dir": digits, "global_batch_size": 128, "batch_size": 64, "epochs": 21, "val_epochs": 21}
    still = {"model": "tests.support.models:tiny", "lr": 0, "final_lr": 0, "run_dir": "run"}
    job = train_many(2, [long | still])
    assert re.search("at step 100: in training.* rate is zero", summary()["at_chance"]), job.output
