"""A run outlives an upgrade. These tests edit a copy of the package, as a later release would."""

import dataclasses
import json
import os
import re
import shutil
from pathlib import Path

import pytest
import safetensors
import torch
import yaml

from hvdtrain import load_config, train
from hvdtrain.config.loading import SHIPPED_RECIPES, shipped_configs
from hvdtrain.config.schema import SETTINGS
from hvdtrain.migrations.card import upgrade_card
from hvdtrain.migrations.settings import ADDED_SETTINGS
from hvdtrain.models.card import Card
from tests.support import release
from tests.support.jobs import PROJECT, PYTHON, assert_same, run, summary, weights
from tests.support.release import COMMANDS, assert_ended_as_the_release_did, folder_of

pytestmark = pytest.mark.usefixtures("released_project")
SMALL = ["--data-dir", "digits", "--model", "release_models:grey", "--global-batch-size", 10, "--batch-size", 10]


def edit_source(package, pattern, replacement):
    (path,) = (path for path in package.rglob("*.py") if re.search(pattern, path.read_text()))
    path.write_text(re.sub(pattern, replacement, path.read_text()))


def edit_recipe(path, **settings):
    Path(path).write_text(yaml.safe_dump(yaml.safe_load(Path(path).read_text()) | settings))


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    """A checkout with new settings, a new field in the card, other defaults and other recipes."""
    root = tmp_path_factory.mktemp("later")
    for folder in ("hvdtrain", "configs", "slurm"):
        shutil.copytree(PROJECT / folder, root / folder)
    new_settings = '    harmless: int = recipe(1, "new")\n    improved: bool = recipe(True, "new")\n'
    edit_source(root, r"(?=    momentum: float = recipe)", new_settings)
    edit_source(root, r"(?=    .resize_stride.: 32,)", '    "harmless": 1,\n    "improved": False,\n')
    edit_source(root, r"(?<=    seed: int = recipe\()0", "5")
    edit_source(root, r"0\.08(?=,\s+.The smallest)", "0.7")
    edit_source(root, r"(?=\n    def normalise\()", "    licence: str | None = None\n")
    edit_source(root, r"(?=    .squash.: False,)", '    "licence": "unknown",\n')
    edit_recipe(root / "configs/mnist.yaml", lr=0.01, epochs=5, global_batch_size=32, optimizer="adamw", threads=1)
    edit_recipe(root / "configs/resnet50-v2.yaml", epochs=300, val_resize=256, mixup=0, harmless=2)
    return root


@pytest.fixture
def upgrade(later):
    return lambda: os.environ.update(PYTHONPATH=str(later))


def requeue():
    os.environ["SLURM_RESTART_COUNT"] = str(int(os.environ.get("SLURM_RESTART_COUNT", 0)) + 1)


def test_a_run_of_the_release_keeps_its_recipe(hvdtrain, upgrade):
    upgrade()
    assert "It keeps its own" in hvdtrain("train", *COMMANDS["averaged"], "--max-steps", 6).out
    hvdtrain("train", *COMMANDS["averaged"])
    assert_same(weights("runs/averaged"), weights(release.RESULTS / "averaged"), release.TOLERANCE)
    kept = yaml.safe_load(Path("runs/averaged/config.yaml").read_text())
    assert (kept["harmless"], kept["improved"], kept["seed"]) == (1, False, 0)


def test_older_cards_get_the_value_that_the_migration_gives(hvdtrain, upgrade):
    upgrade()
    hvdtrain("train", *COMMANDS["finetuned"])
    assert_ended_as_the_release_did("finetuned")
    with safetensors.safe_open("runs/finetuned/model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["licence"]) == "unknown"
    for file in ("flowers.safetensors", "runs/finetuned/model.safetensors"):
        predicted = hvdtrain("predict", file, "flowers/rose", "--model", "release_models:colour", "--json")
        release.assert_holds(json.loads(predicted.out), release.result("weights-predicted.json"))


def test_a_template_s_requeue_finds_the_release_s_run(hvdtrain, upgrade, later):
    upgrade()
    os.environ["SLURM_JOB_ID"] = release.JOB
    requeue()
    hvdtrain("train", *COMMANDS["mnist"], "--config", later / "configs/mnist.yaml")
    assert_ended_as_the_release_did("mnist")
    assert list(Path("runs").glob("mnist*")) == [Path(folder_of("mnist"))]


@pytest.mark.ci
def test_a_script_s_runs_go_on_in_their_folders(upgrade):
    script = """
import dataclasses, sys
from hvdtrain import Config, load_config, train
small = {"data_dir": "digits", "model": "release_models:grey", "global_batch_size": 10, "batch_size": 10}
recipe = load_config("mnist.yaml", **small)
for config in (recipe, dataclasses.replace(recipe, momentum=0.5), Config(**small, image_size=28, epochs=2)):
    train(dataclasses.replace(config, max_steps=int(sys.argv[1])))
"""
    os.environ["SLURM_JOB_ID"] = "7"
    run(PYTHON, "-c", script, 3)
    upgrade()
    run(PYTHON, "-c", script, 8)
    ends = [summary(folder) for folder in Path("runs").glob("run-job7-*")]
    assert [(end["attempt"], end["stop_reason"]) for end in ends] == [(2, "completed")] * 3


def test_a_run_keeps_the_recipe_of_whichever_release_began_it(hvdtrain, upgrade):
    command = ["train", "--config", "mnist.yaml", *SMALL]
    upgrade()
    hvdtrain(*command, "--run-dir", "whole")
    hvdtrain(*command, "--run-dir", "run", "--max-steps", 3)
    assert "improved: true" in Path("run/config.yaml").read_text()
    shutil.copytree(os.environ["PYTHONPATH"], "latest")
    edit_recipe("latest/configs/mnist.yaml", lr=0.02, epochs=1)
    os.environ["PYTHONPATH"] = str(Path("latest").absolute())
    assert "It keeps its own epochs 5, lr 0.01" in hvdtrain(*command, "--run-dir", "run").out
    assert_same(weights(), weights("whole"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("--lr 20", "--lr 10", "lr was 20.0, and is now 10.0."),
        ("--lr 20", "", "lr was 20.0, and is now 0.5."),
        ("--lr 20", "--lr 20 --mixup 0", "mixup was 0.2, and is now 0.0."),
        ("--lr 20", "--lr 20 --improved", "improved was False, and is now True."),
        ("resnet50-v2", "resnet50", "init was default, and is now he_fan_in;"),
    ],
)
def test_the_user_s_own_change_is_still_refused(old, new, message, hvdtrain, upgrade):
    upgrade()
    flags = " ".join(COMMANDS["averaged"]).replace(old, new).split()
    assert f"another recipe: {message}" in hvdtrain("train", *flags, code=2).err


@pytest.mark.parametrize("file", ["mnist.yaml", "checkout/configs/mine.yaml"])
def test_a_copy_of_a_recipe_is_the_user_s(file, hvdtrain, later):
    shutil.copytree(later, "checkout")
    os.environ["PYTHONPATH"] = str(Path("checkout").absolute())
    shutil.copy(later / "configs/mnist.yaml", file)
    edit_recipe(file, nesterov=False)  # which would do nothing for AdamW
    command = ["train", "--config", file, *SMALL, "--run-dir", "run"]
    hvdtrain(*command, "--max-steps", 1)
    edit_recipe(file, lr=0.3)
    assert "lr was 0.01, and is now 0.3" in hvdtrain(*command, code=2).err


def test_every_shipped_recipe_is_known_as_one():
    assert sorted(SHIPPED_RECIPES) == sorted(path.stem for path in shipped_configs())


def test_each_command_of_a_job_keeps_its_folder_when_the_scratch_folder_moves():
    def folder(data, **settings):
        small = {"model": "tests.support.models:tiny", "batch_size": 10, "max_steps": 1}
        return train(load_config("mnist.yaml", data_dir=data, **small | settings)).run_dir

    def job(scratch):
        first, second = (shutil.copytree("digits", f"{scratch}/{name}") for name in "ab")
        return [folder(first), folder(second), folder(first, batch_size=5), folder(first, seed=1)]

    os.environ["SLURM_JOB_ID"] = "12"
    folders = job("tmp-0")
    assert len(set(folders)) == 4
    assert folder("tmp-0/a", stage_dir="elsewhere") == folders[0]
    requeue()
    assert job("tmp-1") == folders
    assert folder("digits") not in folders


def test_the_migrations_know_every_setting_and_every_field_of_the_card_that_the_first_release_lacked():
    stored = torch.load(PROJECT / "tests/fixtures/format-1/run/checkpoints/step-000000003.pt")
    assert {*stored["config"], *ADDED_SETTINGS} == set(SETTINGS)
    assert set(upgrade_card(stored["card"])) == {field.name for field in dataclasses.fields(Card)}
