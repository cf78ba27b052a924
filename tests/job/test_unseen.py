"""A figure is about unseen images, or carries a warning wherever it goes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torchvision
from torch.utils.data import Subset

from hvdtrain import Config, train
from tests.support import release, samples
from tests.support.jobs import metrics, summary

SMALL = {"model": "mlp", "image_size": 8, "global_batch_size": 8, "batch_size": 8, "lr": 0.01, "max_steps": 2}


def go(run_dir="run", train_data=None, val_data=None, **settings):
    return train(Config(**SMALL | settings, run_dir=run_dir), train_data=train_data, val_data=val_data).summary


def add_images(folder, count):
    files = {f"{samples.CLASSES[n % 3]}/a{n}.jpg": samples.encoded(samples.photo(n, 5000 + n)) for n in range(count)}
    samples.write_files(folder, files)


def figure(report):
    return report["val_samples"], pytest.approx(report["val_loss"], rel=1e-4), report["val_trained_on"]


@pytest.fixture
def data(photos):
    return shutil.copytree(photos / "train", Path("data"))


@pytest.fixture
def evaluate(hvdtrain):
    return lambda *flags: json.loads(hvdtrain("evaluate", *flags, "--json").out)


def test_a_run_is_scored_on_what_it_held_out_wherever_that_now_lies(data, hvdtrain, evaluate):
    logged = go(data_dir=data, val_holdout=9, seed=3)
    assert logged["val_trained_on"] == 0 and "WARNING" not in Path("run/logs/train.log").read_text()
    hvdtrain("pack", data, "shrunk", "--shorter-side", 32)
    assert figure(evaluate("run", "--data-dir", "shrunk"))[::2] == (9, 0)
    add_images(data, 20)
    for number, path in enumerate(list(data.glob("*/*"))):
        path.rename(path.with_name(f"{number}.jpg"))
    assert figure(evaluate("run")) == figure(logged)
    data.rename("moved")
    assert figure(evaluate("run", "--val-dir", "moved"))[::2] == (68, 39)


def test_starting_from_a_run_with_more_images_scores_none_of_its_own(data):
    go(data_dir=data)
    add_images(data, 20)
    assert go("more", data_dir=data, pretrained="run")["val_trained_on"] == 0


def test_weights_hand_on_what_they_were_trained_on(data, evaluate):
    first = go(data_dir=data)
    add_images(Path("other"), 30)
    go("second", data_dir="other", pretrained="run")
    shutil.copy("second/model.safetensors", "copy.safetensors")
    report = evaluate("copy.safetensors", "--val-dir", data)
    assert (report["val_samples"], report["val_trained_on"]) == (48, first["train_samples"])
    assert "WARNING" in go("third", data_dir=data, pretrained="second", seed=1, val_holdout=0.5)["val_warning"]


def test_the_warning_goes_with_the_figure(data, hvdtrain):
    warning = go(train_dir=data, val_dir=data)["val_warning"]
    assert warning.startswith("WARNING: 48 of the 48") and warning in summary()["message"]
    assert metrics(having="val_top1")[-1]["val_warning"] == warning
    assert warning in Path("run/logs/train.log").read_text().partition("validation: top-1")[2]
    assert warning in hvdtrain("status", "run").out.partition("top-1")[2].splitlines()[0]
    assert warning in hvdtrain("evaluate", "run", "--output", "report.json").out
    assert json.loads(Path("report.json").read_text())["val_warning"] == warning


def test_a_few_copies_across_a_published_split_are_only_counted(data):
    add_images(Path("val"), 120)
    shutil.copy(min(data.glob("n01/*")), "val/n01")
    assert go(train_dir=data, val_dir="val")["val_trained_on"] == 1
    log = Path("run/logs/train.log").read_text()
    assert "copies of training images: 1." in log and "WARNING" not in log


def test_a_run_keeps_its_hold_out_when_its_images_are_overwritten(data):
    first = go(data_dir=data, val_holdout=0.3)
    for number, path in enumerate(data.glob("*/*")):
        path.unlink()
        path.write_bytes(samples.encoded(samples.photo(0, 7000 + number)))
    assert go(data_dir=data, val_holdout=0.3, max_steps=3)["val_samples"] == first["val_samples"]


@pytest.mark.usefixtures("released_project")
def test_weights_of_the_release_tell_what_they_can(hvdtrain, evaluate):
    flags = ["--pretrained", "runs/finetuned", "--model", "release_models:colour", "--image-size", 24]
    flags += ["--data-dir", "flowers", "--global-batch-size", 8, "--batch-size", 8, "--max-steps", 0]
    hvdtrain("train", *flags, "--val-holdout", 18, "--run-dir", "run")
    assert summary()["val_trained_on"] >= 18 - release.result("finetuned/summary.json")["val_samples"]
    shutil.copy(min(Path("photos/val/n01").iterdir()), "flowers/rose")
    assert "may be among them" in evaluate("runs/finetuned", "--data-dir", "flowers")["val_warning"]
    assert (
        "may be among them"
        in evaluate("runs/averaged", "--data-dir", "photos", "--val-dir", "photos/train")["val_warning"]
    )


def test_data_sets_from_python_are_known_too(data, evaluate):
    class Opaque(torch.utils.data.Dataset):
        def __len__(self):
            return 48

        def __getitem__(self, row):
            return folder[row]

    folder, opaque = torchvision.datasets.ImageFolder(data), Opaque()
    go(train_data=Subset(folder, range(0, 48, 2)), val_data=Subset(folder, range(1, 48, 2)))
    assert summary()["val_trained_on"] == 0 and evaluate("run", "--val-dir", data)["val_trained_on"] == 24
    assert go("shared", Subset(opaque, range(40)), Subset(opaque, range(30, 48)))["val_trained_on"] == 10
    assert "val_warning" not in go("apart", opaque, Opaque())
