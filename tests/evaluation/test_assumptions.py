"""A figure says what it rests on: which weights, which preprocessing, and which output is which class."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import safetensors
import torch
from torch import nn

from hvdtrain import UserError, load_config, train
from hvdtrain.evaluation.classes import match_classes
from hvdtrain.evaluation.predict import predict

NUMBERS = [str(number) for number in range(12)]
MODEL = ["--model", "tests.evaluation.test_assumptions:constant", "--image-size", 8]


def constant(num_classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_classes))


def save_constant(*scores):
    """Weights, as another trainer would save them, that give every image these scores."""
    torch.save({"2.weight": torch.zeros(len(scores), 3), "2.bias": torch.tensor(scores).float()}, "theirs.pt")


def strict_json(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"JSON has no {word}"))


@pytest.mark.parametrize(
    ("data", "model", "is_named", "outputs", "said"),
    [
        (["b", "c"], ["c", "a", "b"], True, [2, 0], None),
        (["0", "1", "2"], ["c", "a", "b"], True, [0, 1, 2], "The data's class numbers"),
        (["0", "1"], ["c", "a", "b"], True, [0, 1], "WARNING: .* only 2"),
        (NUMBERS, NUMBERS, True, list(range(12)), None),
        (NUMBERS, NUMBERS, False, list(range(12)), "WARNING: .* sorts such folders as text.*--classes"),
        (["cat", "Dog"], ["0", "1"], False, [1, 0], "WARNING: .* ImageFolder's order: Dog, cat"),
    ],
)
def test_what_is_assumed_about_classes_is_said(data, model, is_named, outputs, said):
    found, notes = match_classes(data, model, is_named)
    assert found == outputs
    assert [bool(re.match(said, note)) for note in notes] == ([True] if said else [])


@pytest.mark.parametrize(
    ("data", "model", "is_named"), [(["0", "1"], ["1", "2"], True), (["a", "b"], ["0", "1", "2"], False)]
)
def test_classes_that_cannot_be_matched_are_refused(data, model, is_named):
    with pytest.raises(UserError, match="pass --classes"):
        match_classes(data, model, is_named)


def test_classes_puts_numbered_folders_in_torchvision_s_order(hvdtrain, photos):
    for name in NUMBERS:
        Path("data", name).mkdir(parents=True)
        shutil.copy(next(photos.glob("val/*/*")), Path("data", name))
    save_constant(*(place == 2 for place in range(12)))
    for flags, best in (([], "2"), (["--classes", "data"], "10")):
        report = strict_json(hvdtrain("evaluate", "theirs.pt", *MODEL, "--val-dir", "data", "--json", *flags).out)
        assert [each["class"] for each in report["per_class"] if each["top1"]] == [best]
        assert any("WARNING" in note for note in report["notes"]) == (not flags)


def test_a_subset_is_scored_among_all_classes_or_among_its_own(hvdtrain, photos):
    save_constant(9, 0, 1, 0)
    Path("names.txt").write_text("other\nn03\nn02\nn01\n")
    command = ["evaluate", "theirs.pt", *MODEL, "--val-dir", photos / "val", "--classes", "names.txt"]
    printed = hvdtrain(*command).out
    assert all(part in printed for part in ("top-1 0.00%", "among all its 4", "--among-data-classes", "is assumed"))
    report = strict_json(hvdtrain(*command, "--among-data-classes", "--json").out)
    assert {each["class"]: each["top1"] for each in report["per_class"]} == {"n01": 0, "n02": 100, "n03": 0}


def test_gpus_that_were_granted_and_cannot_be_used_are_named(hvdtrain, photos):
    save_constant(0, 1, 0)
    os.environ["SLURM_JOB_GPUS"] = "0"
    warning = "WARNING: This job was granted GPUs"
    assert warning in hvdtrain("evaluate", "theirs.pt", *MODEL, "--val-dir", photos / "val").out
    assert warning in hvdtrain("predict", "theirs.pt", photos / "val/n01", *MODEL).err


def test_weights_trained_on_float_tensors_claim_no_preprocessing(photos):
    data = [(torch.full((3, 4, 4), number % 2 - 0.5), number % 2) for number in range(8)]
    settings = {"model": MODEL[1], "epochs": 1, "global_batch_size": 4, "batch_size": 4, "run_dir": "run"}
    train(load_config(**settings), train_data=data, val_data=data[:2])
    with safetensors.safe_open("run/model.safetensors", "pt") as file:
        assert {file.metadata()[key] for key in ("resize", "crop", "mean", "std")} == {"null"}
    image = [str(next(photos.glob("val/*/*")))]
    with pytest.raises(UserError, match=r"float tensors.*--mean and --std, and --image-size"):
        list(predict("run", image, load_config(), 1))
    (result,) = predict("run", image, load_config(mean=[0.5], std=[1], image_size=4), 1)
    assert result["predictions"]
