"""A new run overwrites no other program's files."""

import shutil
from pathlib import Path

import pytest

from hvdtrain import UserError, load_config, train
from tests.support import samples


@pytest.fixture
def start(digits):
    small = {"model": "tests.support.models:tiny", "batch_size": 64, "threads": 1, "max_steps": 1}
    return lambda **more: train(load_config("mnist.yaml", data_dir=digits, run_dir="run", **small | more))


@pytest.mark.parametrize(
    "name",
    [
        "best.safetensors",
        "metrics.jsonl",
        "summary.json",
        "presets.json",
        "seen-images.npz",
        "config.yaml",
        "checkpoints/step-000000001.pt",
        "logs/train.log",
        "tensorboard/events.out.tfevents.1",
        "profile/torch-trace.json",
        ".download.partial",
    ],
)
def test_another_trainer_s_folder_is_refused_untouched(name, start):
    folder = samples.write_files(Path("run"), {name: "lr: 0.1\n"})
    before = sorted(folder.rglob("*"))
    with pytest.raises(UserError, match=f"holds {name}, .* Choose another --run-dir"):
        start()
    assert sorted(folder.rglob("*")) == before and (folder / name).read_text() == "lr: 0.1\n"


def test_other_files_may_stay_and_our_own_run_starts_again(start):
    samples.write_files(Path("run"), dict.fromkeys(["slurm-7.out", "logs/7.err", "notes.txt", "code/mine.py"], ""))
    with pytest.raises(UserError, match="no option"):
        start(model_options={"mistyped": 1})
    assert start().status == "finished"
    shutil.rmtree("run/logs")
    Path("run/presets.json").unlink()
    assert start(max_steps=2).summary["step"] == 2
