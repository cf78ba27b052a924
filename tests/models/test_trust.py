"""No file chooses code to import."""

import json
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from hvdtrain.runtime.state import checkpoints
from tests.support.release import COMMANDS

pytestmark = pytest.mark.usefixtures("released_project")
PHOTO = "flowers/rose/rose_0_0.jpg"
MARKED = "open('imported', 'w').close()\nfrom release_models import colour\n"


def rename_model(run, model):
    """As if someone had trained `run` with that model."""
    config = Path(run, "config.yaml")
    config.write_text(config.read_text().replace("release_models:colour", model))
    with safetensors.safe_open(f"{run}/model.safetensors", "pt") as file:
        card = file.metadata() | {"model": model}
    tensors = {name: each.clone() for name, each in safetensors.torch.load_file(f"{run}/model.safetensors").items()}
    safetensors.torch.save_file(tensors, f"{run}/model.safetensors", card)
    (path,) = Path(run).glob("checkpoints/*.pt")
    checkpoint = torch.load(path)
    checkpoint["card"]["model"] = model
    checkpoints.write(path, checkpoint)


def assert_refused(hvdtrain, *command, model):
    assert f"pass --model {model}" in hvdtrain(*command, code=2).err
    assert not Path("imported").exists()


def test_a_module_that_came_with_a_run_is_imported_only_when_named(hvdtrain):
    model = "runs.finetuned.net:colour"
    Path("runs/finetuned/net.py").write_text(MARKED)
    rename_model("runs/finetuned", model)
    for command in (
        ["predict", "runs/finetuned", PHOTO],
        ["evaluate", "runs/finetuned/checkpoints/step-000000003.pt", "--data-dir", "flowers"],
        ["train", "--config", "finetune.yaml", "--pretrained", "runs/finetuned", "--data-dir", "flowers"],
        ["train", *COMMANDS["finetuned"]],
    ):
        assert_refused(hvdtrain, *command, model=model)
    assert "Resuming" in hvdtrain("train", *COMMANDS["finetuned"], "--model", model).out
    assert Path("imported").exists()


def test_naming_one_model_lets_a_checkpoint_import_no_other(hvdtrain):
    Path("runs/packed/net.py").write_text(MARKED)
    rename_model("runs/packed", model := "runs.packed.net:colour")
    assert_refused(hvdtrain, "train", *COMMANDS["packed"], "--model", "release_models:colour", model=model)


def test_a_lone_file_a_hub_config_and_a_checkpoint_s_arguments_choose_nothing(hvdtrain):
    Path("marked.py").write_text(MARKED)
    rename_model("runs/packed", "marked:colour")
    Path("downloads").mkdir()
    Path("downloads/config.yaml").write_text("epochs: 1")
    shutil.copy("runs/packed/model.safetensors", "downloads/lone.safetensors")
    shutil.copy("flowers.safetensors", "downloads/model.safetensors")
    Path("downloads/config.json").write_text(json.dumps({"architecture": "marked:colour"}))
    torch.save({"arch": "marked:colour", "model": {"weight": torch.ones(2, 2)}}, "runs/packed/theirs.pt")
    for weights in ("downloads/lone.safetensors", "downloads", "runs/packed/theirs.pt"):
        assert_refused(hvdtrain, "predict", weights, PHOTO, model="marked:colour")


def test_a_received_run_needs_its_model_named_once(hvdtrain):
    Path("marked.py").write_text(MARKED)
    rename_model("runs/packed", model := "marked:colour")
    Path("runs/packed/summary.json").write_text(json.dumps({"run_dir": str(Path("runs/packed").absolute())}))
    for origin in ({"working_dir": os.getcwd()}, {"id": "made up"}):
        Path("runs/packed/logs/origin.json").write_text(json.dumps(origin))
        assert_refused(hvdtrain, "predict", "runs/packed", PHOTO, model=model)
    hvdtrain("predict", "runs/packed", PHOTO, "--model", model)
    hvdtrain("predict", "runs/packed", PHOTO)
    Path("imported").unlink()
    rename_model("runs/packed", "this:colour")
    assert_refused(hvdtrain, "predict", "runs/packed", PHOTO, model="this:colour")


def test_one_s_own_run_may_move_but_its_module_may_not(hvdtrain, monkeypatch):
    Path("mine").mkdir()
    Path("mine/net.py").write_text("open('imported', 'w').close()\n" + Path("release_models.py").read_text())
    monkeypatch.chdir("mine")
    recipe = ["--data-dir", "../flowers", "--image-size", 8, "--global-batch-size", 8, "--batch-size", 8]
    hvdtrain("train", "--model", "net:colour", *recipe, "--max-steps", 1, "--run-dir", "run")
    os.rename("run", "../kept")
    hvdtrain("predict", "../kept", f"../{PHOTO}")
    monkeypatch.chdir("..")
    shutil.move("mine/net.py", "net.py")
    assert_refused(hvdtrain, "predict", "kept", PHOTO, model="net:colour")
