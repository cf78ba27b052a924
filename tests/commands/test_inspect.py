"""`hvdtrain inspect` shows the reading, and the commands that read data take the same flags and say the same."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support import samples
from tests.support.jobs import summary

COLUMNS = ["--label-column", "colour", "--image-root", "data/far/away"]
READING = "Found 6 training and 3 validation images in 3 classes: blue, green, red"
LEFT_OUT = "WARNING: Left out 1 file (.heic images"


@pytest.fixture(autouse=True)
def data():
    colours = [("red", "green", "blue")[n % 3] for n in range(9)]
    files = {f"far/away/{n}.png": samples.encoded(samples.photo(n, n), "PNG") for n in range(9)}
    rows = [f"{n},{colour},site {n},{'train' if n < 6 else 'val'}" for n, colour in enumerate(colours)]
    files |= {"all.csv": "\n".join(["id,colour,site,split", *rows]), "phone.heic": b""}
    samples.write_files(Path("data"), files | {"far/away/6.png": files["far/away/0.png"]})


def test_the_reading_as_text_as_json_and_as_a_picture(hvdtrain):
    text = hvdtrain("inspect", "data", *COLUMNS).out
    assert READING in text and LEFT_OUT in text and "1 validation images are also in the training split" in text
    assert "train  val  class\n    2    1  blue\n" in text
    facts = json.loads(hvdtrain("inspect", "--data-dir", "data", *COLUMNS, "--json", "--contact-sheet", "a.png").out)
    assert facts["classes"][0] == {"class": "blue", "train": 2, "val": 1} and "labels from colour" in facts["layout"]
    assert facts["account"]["files"] == {"found": 11, "used": 10, "left_out": 1}
    first_images = [np.mean(strip[20:-8, 8:60], (0, 1)) for strip in np.split(np.array(Image.open("a.png")), 3)]
    assert [colour.argmax() for colour in first_images] == [2, 1, 0]


def test_every_command_takes_the_columns_and_says_the_reading(hvdtrain):
    model = ["--model", "mlp", "--image-size", 8, "--global-batch-size", 6, "--max-steps", 1, "--run-dir", "run"]
    commands = [["train", "--data-dir", "data", *COLUMNS, *model], ["evaluate", "run"], ["pack", "data", "p", *COLUMNS]]
    for command in commands:
        text = hvdtrain(*command).out
        assert READING in text and LEFT_OUT in text
    findings = json.loads(hvdtrain("doctor", "--data-dir", "data", *COLUMNS, "--json").out)["findings"]
    assert any(each["level"] == "warning" and ".heic" in each["message"] for each in findings)


@pytest.mark.parametrize("flags", [[], ["--folds", 2, "--fold", 1], ["--val-holdout", 0.5], ["--patience", 2]])
def test_the_log_says_that_the_test_split_validates_only_if_no_images_are_held_out(hvdtrain, flags):
    table = Path("data/all.csv")
    table.write_text(table.read_text().replace(",val", ",test"))
    model = ["--model", "mlp", "--image-size", 8, "--global-batch-size", 2, "--reference-batch-size", 2]
    text = hvdtrain("train", "--data-dir", "data", *COLUMNS, *model, *flags, "--dry-run").out
    assert ("There is no validation split" in text) == (not flags)
    assert "There is no validation split" in hvdtrain("inspect", "data", *COLUMNS).out


def test_a_test_split_is_not_called_left_out(hvdtrain):
    table = Path("data/all.csv")
    table.write_text(table.read_text().replace("site 8,val", "site 8,test").replace("site 7,val", "site 7,test"))
    text = hvdtrain("inspect", "data", *COLUMNS).out
    assert "The test split has 2 more images" in text
    assert "in the test split" not in text


@pytest.mark.parametrize("classes", [5, 6])
def test_top_5_is_shown_only_for_more_than_five_classes(hvdtrain, classes):
    images = {f"{n % classes}/{n}.png": samples.encoded(samples.photo(n, n), "PNG") for n in range(4 * classes)}
    samples.write_files(Path("few"), images)
    model = ["--model", "mlp", "--image-size", 8, "--global-batch-size", 6, "--max-steps", 1, "--run-dir", "run"]
    for command in (["train", "--data-dir", "few", "--val-holdout", 0.25, *model], ["evaluate", "run"]):
        assert ("top-5" in hvdtrain(*command).out) == (classes > 5)
    assert "val_top5" in summary()


@pytest.mark.ci
def test_every_command_obeys_split_column_none_and_a_run_keeps_it(hvdtrain):
    flags = [*COLUMNS, "--split-column", "None"]
    model = ["--model", "mlp", "--image-size", 8, "--global-batch-size", 4, "--reference-batch-size", 4]
    commands = [
        ["inspect", "data", *flags],
        ["pack", "data", "pack", *flags],
        ["train", "--data-dir", "data", *flags, *model, "--run-dir", "run", "--max-steps", 1],
        ["train", "--data-dir", "data", *flags, *model, "--run-dir", "run", "--max-steps", 2],
        ["train", "--config", "run/config.yaml", "--run-dir", "run", "--max-steps", 3],
        ["evaluate", "run"],
    ]
    for command in commands:
        assert "Found 9 training and 0 validation images" in hvdtrain(*command).out, command
    assert summary()["step"] == 3


def test_a_split_column_of_null_is_detected(hvdtrain):
    Path("stored.yaml").write_text("data_dir: data\nsplit_column: null\nmodel: mlp\nglobal_batch_size: 4\n")
    assert READING in hvdtrain("train", "--config", "stored.yaml", *COLUMNS, "--image-size", 8, "--dry-run").err
    assert READING in hvdtrain("inspect", "data", *COLUMNS, "--split-column", "null").out
