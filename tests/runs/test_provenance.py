"""Each attempt records what made its numbers, and a repeat is told what differs."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import hvdtrain as package
from tests.support import samples
from tests.support.jobs import assert_same, weights
from tests.support.project import edit

pytestmark = pytest.mark.usefixtures("project")
EXP = ["train", "--config", "exp.yaml", "--max-steps", 4]
RECORD = Path("run/logs/attempt-0001/start.json")


def git(*words):
    command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def test_an_attempt_records_its_command_versions_commit_and_sizes(hvdtrain):
    git("init")
    git("add", "lab")
    git("commit", "-m", "A model")
    hvdtrain(*EXP, "--run-dir", "run", "--mnist-mirror", "https://ann:sesame@mirror.invalid/")
    record = json.loads(RECORD.read_text())
    assert record["command"].endswith("--run-dir run --mnist-mirror https://mirror.invalid/")
    assert (record["commit"], record["world_size"], record["micro_batch_size"]) == (git("rev-parse", "HEAD"), 1, 6)
    assert record["versions"]["hvdtrain"] == package.__version__ and torch.__version__.startswith(
        record["versions"]["torch"]
    )
    assert not any(b"sesame" in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())
    edit("lab/layers.py", "nn.ReLU", "nn.ReLU  # a comment")
    hvdtrain("train", "--run-dir", "run", "--max-steps", 5)
    assert json.loads(Path("run/logs/attempt-0002/start.json").read_text())["commit"].endswith("uncommitted changes")


@pytest.mark.ci
def test_a_repeat_gives_the_same_weights_or_says_what_differs(hvdtrain, photos):
    hvdtrain(*EXP, "--run-dir", "run")
    assert "may not give" not in hvdtrain("train", "--config", "run", "--run-dir", "same").out
    assert_same(weights("same"), weights())
    record = json.loads(RECORD.read_text())
    RECORD.write_text(json.dumps(record | {"world_size": 2, "versions": record["versions"] | {"torch": "1.0"}}))
    edit("lab/layers.py", "nn.ReLU", "nn.Tanh  # longer")
    others = samples.write_folders(Path("others"), train=12)
    output = hvdtrain(
        "train", "--config", "run", "--run-dir", "other", "--data-dir", others, "--micro-batch-size", 4
    ).out
    for words in ("images or their labels", "own code", "micro-batch size was 6", "ranks was 2", "torch was 1.0"):
        assert words in output.partition("may not give the result")[2].splitlines()[0]


@pytest.mark.ci
def test_evaluate_says_whether_these_are_the_images_of_the_run_s_result(hvdtrain, photos):
    hvdtrain(*EXP, "--run-dir", "run")
    shutil.copytree(photos, "copy")
    assert "on 15 images, as here" in hvdtrain("evaluate", "run", "--data-dir", "copy").out
    assert "on 15 images, as here" in hvdtrain("evaluate", "run", "--val-dir", "copy/val").out
    first, second, _ = sorted(Path("copy/val").iterdir())
    image = next(first.iterdir())
    image = image.rename(second / f"moved-{image.name}")
    assert "other images or labels" in hvdtrain("evaluate", "run", "--data-dir", "copy").out
    image.unlink()
    assert "on 15 images. These are other images" in hvdtrain("evaluate", "run", "--data-dir", "copy").out
