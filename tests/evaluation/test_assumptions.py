"""A result says what it rests on: which weights, which preprocessing, and which output is which class."""

import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors
import torch
from torch import nn

from hvdtrain import UserError, load_config, train
from hvdtrain.optim.ema import EmaSchedule
from hvdtrain.optim.schedule import Schedule
from hvdtrain.tasks.classification.classes import match_classes
from tests.support.jobs import assert_same, weights
from tests.support.using import evaluation, predict

NUMBERS = [str(number) for number in range(12)]
MODEL = ["--model", "tests.evaluation.test_assumptions:constant", "--image-size", 8, "--mean", 0, "--std", 1]


def constant(num_classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_classes))


def save_constant(*logits):
    """Weights, as another trainer would save them, that give every image these logits."""
    torch.save({"2.weight": torch.zeros(len(logits), 3), "2.bias": torch.tensor(logits).float()}, "theirs.pt")


def strict_json(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"JSON has no {word}"))


@pytest.mark.parametrize(
    ("data", "model", "is_named", "outputs", "said"),
    [
        (["b", "c"], ["c", "a", "b"], True, [2, 0], None),
        (["0", "1", "2"], ["c", "a", "b"], True, [0, 1, 2], "The data's class numbers"),
        (["0", "2"], ["c", "a", "b"], True, [0, 2], "The data's class numbers"),
        (NUMBERS, NUMBERS, True, list(range(12)), None),
        ([name.zfill(2) for name in NUMBERS], NUMBERS, False, list(range(12)), "The data's class numbers"),
        (["cat", "Dog"], ["0", "1"], False, [1, 0], "WARNING: .* ImageFolder's order: Dog, cat"),
    ],
)
def test_what_is_assumed_about_classes_is_said(data, model, is_named, outputs, said):
    found, notes = match_classes(data, model, is_named)
    assert found == outputs
    assert [bool(re.match(said, note)) for note in notes] == ([True] if said else [])


@pytest.mark.parametrize(
    ("data", "model", "is_named"),
    [
        (["0", "1"], ["1", "2"], True),
        (["a", "b"], ["0", "1", "2"], False),
        (["0", "1"], ["c", "a", "b"], True),
        (["1", "2"], ["0", "1", "2"], False),
        (NUMBERS, NUMBERS, False),
        ([*NUMBERS[1:], "12"], NUMBERS, False),
        (["2", "7"], NUMBERS, False),
    ],
)
def test_classes_that_cannot_be_matched_are_refused(data, model, is_named):
    with pytest.raises(UserError, match="pass --classes"):
        match_classes(data, model, is_named)


def test_classes_puts_numbered_folders_in_torchvision_s_order(hvdtrain, photos):
    for name in NUMBERS:
        Path("data", name).mkdir(parents=True)
        shutil.copy(next(photos.glob("val/*/*")), Path("data", name))
    save_constant(*(place == 2 for place in range(12)))
    Path("numbers.txt").write_text("\n".join(NUMBERS))
    for flags, best in ((["--classes", "numbers.txt"], "2"), (["--classes", "data"], "10")):
        report = strict_json(hvdtrain("evaluate", "theirs.pt", *MODEL, "--val-dir", "data", "--json", *flags).out)
        assert [each["class"] for each in report["per_class"] if each["top1"]] == [best]
        assert "val_warning" not in report


def test_preprocessing_is_not_guessed(hvdtrain, photos):
    save_constant(0, 1, 0)
    refusal = hvdtrain("evaluate", "theirs.pt", *MODEL[:4], "--val-dir", photos / "val", code=2).err
    assert "Say it with --mean and --std." in refusal
    assert "Say it with --image-size." in hvdtrain("export", "theirs.pt", "m.pt2", *MODEL[:2], *MODEL[4:], code=2).err


def test_a_subset_is_scored_among_all_classes_or_among_its_own(hvdtrain, photos):
    save_constant(9, 0, 1, 0)
    Path("names.txt").write_text("other\nn03\nn02\nn01\n")
    command = ["evaluate", "theirs.pt", *MODEL, "--val-dir", photos / "val", "--classes", "names.txt"]
    printed = hvdtrain(*command).out
    assert all(part in printed for part in ("top-1 0.00%", "among all its 4", "--among-data-classes"))
    report = strict_json(hvdtrain(*command, "--among-data-classes", "--json").out)
    assert {each["class"]: each["top1"] for each in report["per_class"]} == {"n01": 0, "n02": 100, "n03": 0}


def test_the_data_s_classes_are_those_of_the_scored_images_and_not_of_the_training_split(hvdtrain, photos):
    save_constant(0, 1, 9)
    for name in ("n01", "n02"):
        shutil.copytree(photos / "val" / name, Path("two", name))
    splits = ["--train-dir", photos / "train", "--val-dir", "two", "--classes", photos / "train"]
    report = strict_json(hvdtrain("evaluate", "theirs.pt", *MODEL, *splits, "--among-data-classes", "--json").out)
    assert {each["class"]: each["top1"] for each in report["per_class"]} == {"n01": 0, "n02": 100}


def test_gpus_that_were_granted_and_cannot_be_used_are_named(hvdtrain, photos):
    save_constant(0, 1, 0)
    os.environ["SLURM_JOB_GPUS"] = "0"
    warning = "WARNING: This job was granted GPUs"
    assert warning in hvdtrain("evaluate", "theirs.pt", *MODEL, "--val-dir", photos / "val").out
    assert warning in hvdtrain("predict", "theirs.pt", photos / "val/n01", *MODEL).err


def test_weights_trained_on_float_tensors_claim_no_preprocessing(photos):
    data = [(torch.full((3, 4, 4), number % 2 - 0.5), number % 2) for number in range(8)]
    settings = {"model": MODEL[1], "epochs": 1, "global_batch_size": 4, "batch_size": 4, "run_dir": "run"}
    train(load_config(**settings), train_data=data, val_data=[(image * 2, label) for image, label in data[:2]])
    with safetensors.safe_open("run/model.safetensors", "pt") as file:
        assert {file.metadata()[key] for key in ("resize", "crop", "mean", "std")} == {"null"}
    image = [str(next(photos.glob("val/*/*")))]
    with pytest.raises(UserError, match=r"float tensors.*--mean and --std, and --image-size"):
        list(predict("run", image, load_config(), 1))
    (result,) = predict("run", image, load_config(mean=[0.5], std=[1], image_size=4), 1)
    assert result["predictions"]


def quick(run_dir="run", **settings):
    small = {"model": MODEL[1], "image_size": 8, "epochs": 1, "global_batch_size": 8, "batch_size": 8}
    return load_config(**small | settings, run_dir=run_dir)


def test_a_figure_from_few_readable_images_says_so(photos):
    shutil.copytree(photos, "data")
    for file in sorted(Path("data").glob("val/*/*"))[1:]:
        file.write_bytes(file.name.encode())
    result = train(quick(data_dir="data", max_skipped_share=1)).summary
    assert (result["val_samples"], result["val_skipped"]) == (1, 14)
    assert "(1 validation images scored, 14 unreadable). WARNING: 14 of 15 images are unreadable" in result["message"]


@pytest.mark.parametrize(("split", "count", "name"), [("val", 3, "validation"), ("train", 9, "training")])
def test_a_class_that_cannot_be_read_stops_the_run_at_each_start(split, count, name, photos):
    shutil.copytree(photos, "data")
    for file in sorted(Path("data", split, "n02").iterdir())[:count]:
        file.write_bytes(file.name.encode())
    for _ in range(2):
        with pytest.raises(UserError, match=f"{count} of the .* {name} images of the class 'n02' cannot be read"):
            train(quick(data_dir="data", max_skipped_share=0.4, checkpoint_steps=1))
    shutil.copytree(photos, "data", dirs_exist_ok=True)
    assert train(quick(data_dir="data", max_skipped_share=0.4)).status == "finished"


class Overflowing(nn.Sequential):
    def forward(self, images):
        return super().forward(images) * (1 if self.training else float("inf"))


def overflowing(num_classes):
    return Overflowing(*constant(num_classes))


def test_logits_that_are_not_finite_earn_nothing_and_leave_valid_json(hvdtrain, photos):
    train(quick(data_dir=photos, model=f"{__name__}:overflowing"))
    report = strict_json(hvdtrain("evaluate", "run", "--json").out)
    for results in (strict_json(Path("run/summary.json").read_text()), report):
        assert (results["val_top1"], results["val_top5"], results["val_loss"]) == (0, 0, None)
        assert "15 of 15 images are not finite" in results["val_warning"]
    assert report["most_confused"] == [] and not any(each["top1"] for each in report["per_class"])
    assert "not finite" in next(predict("run", [str(next(photos.glob("val/*/*")))], load_config(), 1))["error"]


@pytest.mark.parametrize("recipe", ["resnet50-v2", "resnet50-mosaic"])
def test_a_recipe_s_ema_fits_a_short_run_and_is_unchanged_on_imagenet(recipe):
    config = load_config(recipe)
    short = Schedule(config, 8 * config.global_batch_size)
    assert EmaSchedule(short).mean_step(short.total_steps) > 0.92 * short.total_steps
    limited, free = (EmaSchedule(Schedule(each, 1_281_167)) for each in (config, replace(config, ema_max_lag=None)))
    assert (limited.interval, limited.weight(10**4)) == (free.interval, free.weight(10**4))


def test_an_ema_that_lags_is_refused_or_not_yet_published(photos):
    with pytest.raises(UserError, match="EMA is too slow for this run: after all 3,600 steps"):
        train(load_config("resnet50-v2", data_dir=photos, global_batch_size=8, ema_decay=0.99999, run_dir="slow"))
    train(quick("plain", data_dir=photos, epochs=50, max_steps=5))
    paused = train(quick(data_dir=photos, epochs=50, max_steps=5, ema_decay=0.9)).summary
    assert_same(weights(), weights("plain"))
    assert evaluation("run/checkpoints/step-000000005.pt").facts["val_loss"] == pytest.approx(paused["val_loss"])
