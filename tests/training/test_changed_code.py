"""Weights are not used with code that computes something else. Edits that change nothing pass."""

import importlib
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torchvision import datasets, transforms

from hvdtrain import Config, UserError, train
from hvdtrain.components.factories import is_users_file
from hvdtrain.components.source_code import SourceCode
from tests.support.jobs import summary
from tests.support.release import SECOND_RELEASE
from tests.support.using import evaluation

SETTINGS = {"image_size": 8, "global_batch_size": 8, "batch_size": 8, "epochs": 1, "lr": 0.01, "run_dir": "run"}
HELPERS = "SCALE = 2\ndef activate(features):\n    return features.relu()\n"
MINE = """
import argparse, time, torch, helpers
from torch.nn.functional import cross_entropy, dropout

STARTED = time.time()
RAREST = 3.0
CLASS_WEIGHTS = [1.0, 2.0, RAREST]
args = argparse.Namespace(power=1.5, max_steps=100)
TOKEN = "secret"

class Net(torch.nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.hidden = torch.nn.Linear(192, 8)
        self.head = torch.nn.Linear(8, num_classes)
        torch.nn.init.zeros_(self.head.weight)

    def forward(self, images):
        features = helpers.activate(self.hidden(images.flatten(1)))
        return self.head(dropout(features, 0.25, self.training)) * helpers.SCALE

def make_loss(num_classes):
    def loss(logits, labels, images):
        assert TOKEN and STARTED
        return cross_entropy(logits, labels, torch.tensor(CLASS_WEIGHTS), reduction="none") ** args.power
    return loss
"""


def edit(old="", new=""):
    """As a new process would find the files."""
    assert old in MINE + HELPERS
    for name, source in (("mine", MINE), ("helpers", HELPERS)):
        Path(f"{name}.py").write_text(source.replace(old, new))
        sys.modules.pop(name, None)
    shutil.rmtree("__pycache__", ignore_errors=True)
    importlib.invalidate_caches()


@pytest.fixture
def fit(photos):
    edit()
    own = {"model": "mine:Net", "loss": "mine:make_loss", "data_dir": photos}
    return lambda **settings: train(Config(**SETTINGS | own | settings)).summary


def refuses(work):
    try:
        work()
    except UserError as error:
        assert "--accept-changed-code" in str(error)
        return True
    return False


@pytest.mark.parametrize(
    ("old", "new", "evaluates", "resumes"),
    [
        ("class Net", "# A comment.\ndef unused():\n    pass\n\nclass Net", True, True),
        ("        assert TOKEN", "        print(time.time(), end='')\n        assert TOKEN", True, True),
        ("features", "hidden", True, True),
        ("features.relu()", "features.clamp(0, 6)", False, False),
        ("SCALE = 2", "SCALE = 2.01", False, False),
        ("0.25", "0.5", True, False),
        ("RAREST = 3.0", "RAREST = 4.0", True, False),
        ("power=1.5", "power=2", True, False),
        ("max_steps=100", "max_steps=200", True, True),
    ],
)
def test_an_edit_is_refused_where_it_changes_the_result(old, new, evaluates, resumes, fit, photos):
    fit(max_steps=2)
    shutil.copy("run/model.safetensors", "alone.safetensors")
    edit(old, new)
    assert refuses(lambda: evaluation("run")) != evaluates
    assert (
        refuses(lambda: evaluation("alone.safetensors", "--model", "mine:Net", "--val-dir", photos / "val"))
        != evaluates
    )
    assert refuses(lambda: fit(run_dir="next", pretrained="run", max_steps=1)) != evaluates
    assert refuses(lambda: fit(max_steps=2)) != resumes
    assert refuses(lambda: fit(max_steps=3)) != resumes


def test_a_change_that_is_accepted_is_recorded_and_accepts_no_later_one(fit, hvdtrain):
    fit(max_steps=2)
    edit("relu", "tanh")
    assert "--accept-changed-code" in hvdtrain("export", "run", "model.pt2", code=2).err
    assert evaluation("run", "--accept-changed-code").facts["val_loss"] != summary()["val_loss"]
    fit(max_steps=3, accept_changed_code=True)
    assert fit(max_steps=4)["code_changed_at"] == [2]
    kept = [path.read_text() for path in Path("run/code").glob("*.py")]
    assert sum("tanh" in text for text in kept) == sum("relu" in text for text in kept) == 1
    assert "secret" not in "".join(kept)
    edit("relu", "sigmoid")
    assert refuses(lambda: evaluation("run"))


class Weighted(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.criterion = nn.CrossEntropyLoss(torch.tensor([1, weight, 1]), reduction="none")
        self.started = time.time()

    def forward(self, logits, labels, images):
        print(time.time() - self.started)
        return self.criterion(logits, labels)


def test_objects_from_python_are_compared_too(photos):
    def fit(activation=nn.ReLU, degrees=5, width=4, weight=1.0, **settings):
        torch.seed()
        model = nn.Sequential(
            nn.Conv2d(3, width, 8), nn.BatchNorm2d(width), activation(), nn.Flatten(), nn.Linear(width, 3)
        )
        model(torch.randn(2, 3, 8, 8))  # a check of its shapes, which leaves random statistics
        data = datasets.ImageFolder(photos / "train", transforms.Compose([transforms.RandomRotation(degrees)]))
        train(Config(**SETTINGS | settings), model=model, train_data=data, loss=Weighted(weight))

    fit(max_steps=1)
    fit(max_steps=2)
    with pytest.raises(UserError, match="code of the model has changed"):
        fit(nn.Tanh)
    with pytest.raises(UserError, match="code of the training transform has changed"):
        fit(degrees=10)
    with pytest.raises(UserError, match="code of the loss has changed"):
        fit(weight=9.0)
    with pytest.raises(UserError, match="checkpoint is of another model"):
        fit(width=5, accept_changed_code=True)


def test_an_older_run_is_compared_with_the_source_that_it_saved(tmp_path):
    shutil.copytree(SECOND_RELEASE / "project", tmp_path, dirs_exist_ok=True)
    module = Path("second_parts.py")
    module.write_text(module.read_text().replace("nn.Tanh()", "nn.ReLU()"))
    assert refuses(lambda: evaluation("finished/folders", "--model", "second_parts:network", "--data-dir", "photos"))


def test_making_an_optimizer_does_not_change_its_fingerprint():
    class Inheriting(torch.optim.SGD):
        pass

    class Overriding(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            super().step()

    for kind in (Inheriting, Overriding):
        before = SourceCode(kind).fingerprint()
        kind(nn.Linear(1, 1).parameters())
        assert SourceCode(kind).fingerprint() == before


def test_only_a_folder_of_installed_packages_holds_library_code():
    assert is_users_file("/home/me/my-packages/loss.py")
    assert not is_users_file("/opt/env/lib/python3.11/site-packages/timm/loss.py")
