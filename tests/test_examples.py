"""The programs in examples/ run as they are, and learn."""

import os
import runpy
import sys
from pathlib import Path

import pytest
from PIL import Image

from hvdtrain.runtime.ranks import checks
from tests.support import jobs, samples
from tests.support.jobs import metrics, summary, weights
from tests.support.using import evaluation

EXAMPLES = jobs.PROJECT / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.setattr(checks, "problems", lambda *_: [])  # warnings about this machine are not the example's

    def run(name, folder, run_dir, least_top1=60):
        monkeypatch.setattr(sys, "argv", [name, str(folder)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        assert summary(run_dir)["val_top1"] > least_top1
        log = Path(run_dir, "logs/train.log").read_text()
        assert [line for line in log.splitlines() if "warning" in line.lower()] == []

    return run


@pytest.fixture
def few_digits():
    return samples.write_idx(Path("digits"), 320, 50)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_each_example_has_a_test(path):
    assert f"test_{path.stem}" in globals()


def test_focal_loss(example):
    samples.write_idx(Path("data/MNIST/raw"), 1280, 50, name="{split}-{part}-idx{rank}-ubyte")
    example("focal_loss.py", "data", "runs/focal", least_top1=25)
    assert summary("runs/focal")["train_samples"] < 400


def test_distillation(example, few_digits):
    example("distillation.py", few_digits, "runs/student")
    assert metrics("runs/student", having="train_loss_soft")
    assert [len(weights(f"runs/{run}")["1.bias"]) for run in ("teacher", "student")] == [512, 16]
    assert weights("runs/student").keys() == weights("runs/teacher").keys()


def test_auxiliary_head(example, few_digits):
    example("auxiliary_head.py", few_digits, "runs/two-heads")
    scored = evaluation("runs/two-heads", "--model", "examples.auxiliary_head:TwoHeads").facts
    assert scored["val_top1"] == summary("runs/two-heads")["val_top1"]
    assert metrics("runs/two-heads", having="train_loss_auxiliary")


def test_new_optimizer(example, few_digits):
    example("new_optimizer.py", few_digits, "runs/lion", least_top1=40)
    assert metrics("runs/lion", having="weight_norm")


def test_hub_dataset(example):
    os.environ.update(HF_DATASETS_OFFLINE="1", HF_DATASETS_CACHE=str(Path("hub").absolute()))
    import datasets  # which reads those variables now

    assert datasets.config.HF_HUB_OFFLINE
    for split, count in (("train", 320), ("test", 50)):
        pictures = enumerate(zip(*samples.digit_arrays(count, seed=count), strict=True))
        files = {f"{label}/{n}.png": samples.encoded(Image.fromarray(pixels), "PNG") for n, (pixels, label) in pictures}
        samples.write_files(Path("pictures", split), files)
    example("hub_dataset.py", "pictures", "runs/hub")
