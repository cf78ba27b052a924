"""Images that were trained on do not count in a metric, and weights do not tell which they were."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors
import torch
import torchvision
from torch.utils.data import Subset

from hvdtrain import Config, UserError, train
from tests.support import release, samples
from tests.support.jobs import metrics, summary

SMALL = {"model": "mlp", "image_size": 8, "global_batch_size": 8, "batch_size": 8, "lr": 0.01, "max_steps": 2}


def go(run_dir="run", train_data=None, val_data=None, **settings):
    return train(Config(**SMALL | settings, run_dir=run_dir), train_data=train_data, val_data=val_data).summary


def add_images(folder, count):
    files = {f"{samples.CLASSES[n % 3]}/a{n}.jpg": samples.encoded(samples.photo(n, 5000 + n)) for n in range(count)}
    samples.write_files(folder, files)


def metrics_of(report):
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
    assert metrics_of(evaluate("run", "--data-dir", "shrunk"))[::2] == (9, 0)
    add_images(data, 20)
    for number, path in enumerate(list(data.glob("*/*"))):
        path.rename(path.with_name(f"{number}.jpg"))
    assert metrics_of(evaluate("run")) == metrics_of(logged)
    data.rename("moved")
    assert metrics_of(evaluate("run", "--val-dir", "moved"))[::2] == (29, 39)


def test_starting_from_a_run_with_more_images_scores_none_of_its_own(data):
    go(data_dir=data)
    add_images(data, 20)
    assert go("more", data_dir=data, pretrained="run")["val_trained_on"] == 0


@pytest.mark.ci
def test_a_run_hands_on_what_it_was_trained_on_and_what_it_held_out(data, evaluate):
    first = go(data_dir=data)
    add_images(Path("other"), 30)
    go("second", data_dir="other", pretrained="run")
    report = evaluate("second", "--val-dir", data)
    assert (report["val_samples"], report["val_trained_on"]) == (first["val_samples"], first["train_samples"])
    reseeded = go("third", data_dir=data, pretrained="run", seed=1)
    assert (reseeded["val_samples"], reseeded["val_trained_on"]) == (first["val_samples"], 0)
    assert metrics_of(evaluate("third")) == metrics_of(reseeded)


def test_weights_and_checkpoints_list_no_image_yet_are_scored_on_their_hold_out(data, evaluate, hvdtrain):
    logged = go(data_dir=data, val_holdout=0.3)
    for file in ("run/model.safetensors", "run/best.safetensors"):
        with safetensors.safe_open(file, "pt") as opened:
            assert not {"trained_images", "held_out_images", "held_out_rows"} & set(opened.metadata())
    card = torch.load("run/checkpoints/step-000000002.pt")["card"]
    assert card["trained_images"] == card["held_out_images"] == ""
    assert Path("run/seen-images.npz").stat().st_mode & 0o077 == 0
    shutil.copy("run/model.safetensors", "alone.safetensors")
    assert metrics_of(evaluate("alone.safetensors", "--data-dir", data)) == metrics_of(logged)
    go("next", data_dir=data, pretrained="alone.safetensors", val_holdout=0.3, split_seed=1)
    assert metrics_of(evaluate("next"))[::2] == (logged["val_samples"], 0)
    shutil.copy("next/model.safetensors", "alone.safetensors")
    assert "seen-images.npz" in hvdtrain("evaluate", "alone.safetensors", "--data-dir", data, code=2).err


def test_duplicates_of_training_images_are_left_out_of_the_metrics(data, photos, evaluate):
    clean = go("clean", train_dir=data, val_dir=photos / "val")
    shutil.copytree(photos / "val", "val")
    shutil.copytree(data / "n01", "val/n01", dirs_exist_ok=True)
    leaked = go(train_dir=data, val_dir="val")
    for report in (leaked, metrics(having="val_top1")[-1], evaluate("run")):
        assert metrics_of(report) == (*metrics_of(clean)[:2], 16)
        assert (report["val_top1"], report["val_skipped"]) == (clean["val_top1"], 0)
    whole = (16 * evaluate("run", "--val-dir", data)["per_class"][0]["top1"] + 15 * clean["val_top1"]) / 31
    assert leaked["val_top1_with_leakage"] == pytest.approx(whole)
    assert "16 validation images were also trained on, and are left out" in leaked["message"]


def test_a_run_without_an_unseen_image_is_refused(data, photos, evaluate):
    with pytest.raises(UserError, match="Every validation image"):
        go(train_dir=data, val_dir=data)
    go("all", data_dir=photos)
    with pytest.raises(UserError, match="trained on all the images that could be held out"):
        go(data_dir=data, pretrained="all")
    assert "the accuracy on training data" in evaluate("all", "--val-dir", data)["val_warning"]


@pytest.mark.ci
def test_a_warning_goes_wherever_its_metric_does(data, photos, hvdtrain):
    both = torchvision.datasets.ImageFolder(data)
    warning = go(train_data=both, val_data=both)["val_warning"]
    assert warning.startswith("WARNING: All 48") and warning in summary()["message"]
    assert metrics(having="val_top1")[-1]["val_warning"] == warning
    assert warning in Path("run/logs/train.log").read_text().partition("validation: top-1")[2]
    assert warning in hvdtrain("status", "run").out.partition("top-1")[2].splitlines()[0]
    go("all", train_dir=data, val_dir=photos / "val")
    assert warning in hvdtrain("evaluate", "all", "--val-dir", data, "--output", "report.json").out
    assert json.loads(Path("report.json").read_text())["val_warning"] == warning


def test_a_few_duplicates_across_a_published_split_are_only_counted(data):
    add_images(Path("val"), 120)
    shutil.copy(min(data.glob("n01/*")), "val/n01")
    assert go(train_dir=data, val_dir="val")["val_trained_on"] == 1
    log = Path("run/logs/train.log").read_text()
    assert "1 of the scored images are duplicates" in log and "WARNING" not in log


def test_a_run_keeps_its_hold_out_when_its_images_are_overwritten(data):
    first = go(data_dir=data, val_holdout=0.3)
    for number, path in enumerate(data.glob("*/*")):
        path.unlink()
        path.write_bytes(samples.encoded(samples.photo(0, 7000 + number)))
    resumed = go(data_dir=data, val_holdout=0.3, max_steps=3, accept_changed_data=True)
    assert resumed["val_samples"] == first["val_samples"]


@pytest.mark.usefixtures("released_project")
@pytest.mark.ci
def test_weights_of_the_release_tell_what_they_can(hvdtrain, evaluate):
    flags = ["--pretrained", "runs/finetuned", "--model", "release_models:colour", "--image-size", 24]
    flags += ["--data-dir", "flowers", "--global-batch-size", 8, "--batch-size", 8, "--max-steps", 0]
    hvdtrain("train", *flags, "--val-holdout", 18, "--run-dir", "run")
    assert metrics_of(summary())[::2] == (release.result("finetuned/summary.json")["val_samples"], 0)
    shutil.copy(min(Path("photos/val/n01").iterdir()), "flowers/rose")
    refused = hvdtrain("train", *flags, "--val-holdout", 18, "--run-dir", "changed", code=2)
    assert "not known which images the --pretrained weights" in refused.err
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
