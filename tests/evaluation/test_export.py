"""An export is opened as its user would open it: by the other library, and with only what the file says."""

import json
import resource
import sys
import zipfile
from functools import partialmethod
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import v2

from hvdtrain import load_config
from hvdtrain.commands import export
from hvdtrain.errors import UserError
from hvdtrain.evaluation.export import FORMATS
from hvdtrain.models import building
from hvdtrain.models.card import Card, write_weights
from tests.support import release

pytestmark = pytest.mark.usefixtures("released_project")
CLASSES = ["=cat", 'dog "x"', "猫"]


class Unsteady(nn.Sequential):
    def forward(self, images):
        return super().forward(images + torch.rand_like(images))


class Branching(nn.Sequential):
    def forward(self, images):
        return super().forward(images if images.sum() > 0 else -images)


def unsteady(num_classes):
    return Unsteady(nn.Flatten(), nn.Linear(3 * 16 * 16, num_classes))


def branching(num_classes):
    return Branching(nn.Flatten(), nn.Linear(3 * 16 * 16, num_classes))


def exported(*arguments):
    assert export.main(list(map(str, arguments)), None) == 0


def save(model, side=16, **more):
    card = Card(model, CLASSES, 3, side, side + 3, side, [0.2, 0.5, 0.7], [0.1, 0.2, 0.3], **more)
    network = building.build(card, load_config()).eval()
    write_weights(Path("weights.safetensors"), network.state_dict(), card, 1)
    return network


def assert_holds_no_path(file):
    content = Path(file).read_bytes()
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            content += b"".join(map(archive.read, archive.namelist()))
    for folder in (Path.cwd(), Path(__file__).parents[2], sys.prefix, sys.base_prefix):
        assert f"{folder}/".encode() not in content


def open_onnx(path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    told = session.get_modelmeta().custom_metadata_map
    assert session.get_inputs()[0].shape[0] == "batch"
    told = {name: json.loads(told[name]) for name in ("classes", "resize", "crop")}
    return lambda images: torch.from_numpy(session.run(["scores"], {"images": images.numpy()})[0]), told


def open_pt2(path):
    files = {"hvdtrain.json": ""}
    return torch.export.load(path, extra_files=files).module(), json.loads(files["hvdtrain.json"])


@pytest.mark.parametrize(("target", "opener"), [("model.onnx", open_onnx), ("model.pt2", open_pt2)])
@pytest.mark.ci
def test_a_run_of_the_release_scores_as_it_did_then(target, opener, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    exported("runs/packed", target, "--model", "release_models:colour")
    assert_holds_no_path(target)
    model, told = opener(target)
    prepare = v2.Compose([v2.Resize(told["resize"]), v2.CenterCrop(told["crop"]), v2.PILToTensor()])
    files = sorted(Path("photos/val").glob("*/*"))
    logits = model(torch.stack([prepare(Image.open(file).convert("RGB")) for file in files]) / 255)
    labels = torch.tensor([told["classes"].index(file.parent.name) for file in files])
    then = release.result("packed/evaluated.json")["val_loss"]
    assert nn.functional.cross_entropy(logits, labels).item() == pytest.approx(then, abs=2e-3)


def test_the_test_views_are_inside_the_file():
    network, images = save("mlp", test_views="mirror"), torch.rand(3, 3, 16, 16)
    exported("weights.safetensors", "model.pt2")
    model, told = open_pt2("model.pt2")
    normalised = v2.functional.normalize(images, told["mean"], told["std"])
    torch.testing.assert_close(model(images), (network(normalised) + network(normalised.flip(-1))) / 2)
    assert told["classes"] == CLASSES


@pytest.mark.parametrize(("model", "options"), [("resnet18", {}), ("timm/test_vit", {"depth": 1})])
def test_timm_loads_the_folder_with_its_preprocessing_and_classes(model, options):
    network, images = save(model, side=32, model_options=options), torch.randn(2, 3, 32, 32)
    Path("for timm").mkdir()
    for _ in range(2):  # an earlier export is replaced
        exported("weights.safetensors", "for timm")
    loaded = timm.create_model("local-dir:for timm", pretrained=True).eval()
    torch.testing.assert_close(loaded(images), network(images))
    resize, crop, _, normalise = timm.data.create_transform(**timm.data.resolve_model_data_config(loaded)).transforms
    assert (resize.size, crop.size, normalise.mean.tolist()) == (35, (32, 32), pytest.approx([0.2, 0.5, 0.7]))
    assert loaded.pretrained_cfg["label_names"] == CLASSES


def test_timm_s_folder_gets_no_token_and_no_path_from_the_options():
    options = {"token": "made-up", "notes": str(Path("notes.txt").absolute())}
    card = Card("timm/test_resnet", CLASSES, 3, 32, 32, 32, [0.5] * 3, [0.5] * 3, model_options=options)
    FORMATS["timm"].write(nn.Linear(1, 1), card, Path("folder"))
    assert json.loads(Path("folder/config.json").read_text())["model_args"] == {"notes": "notes.txt"}


@pytest.mark.parametrize(
    ("model", "target", "words"),
    [
        (f"{__name__}:unsteady", "old.pt2", "differ from hvdtrain's"),
        (f"{__name__}:branching", "old.pt2", "cannot be exported"),
        ("mlp", "folder", "timm has no mlp"),
        ("mlp", "model.tflite", "Name FILE.onnx"),
        ("mlp", "runs/packed", "holds other files"),
        ("mlp", "absent/model.pt2", "does not exist"),
    ],
)
def test_an_export_that_fails_changes_nothing(model, target, words):
    save(model)
    Path("old.pt2").write_text("an earlier export")
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    with pytest.raises(UserError, match=words):
        exported("weights.safetensors", target, "--model", model)
    assert before == {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(("model", "target"), [("mlp", "model.pt2"), ("timm/test_resnet", "folder")])
def test_a_failed_write_is_named_as_such(model, target):
    save(model)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**18, limits[1]))
    try:
        with pytest.raises(UserError, match=f"Cannot write .*/{target}: File too large"):
            exported("weights.safetensors", target)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.ci
def test_onnx_s_opset_and_its_file_of_weights_are_named(monkeypatch, capsys):
    import onnx

    save("mlp")
    save_apart = partialmethod(torch.onnx.ONNXProgram.save, external_data=True)  # as it does from 1.5 GiB on
    monkeypatch.setattr(torch.onnx.ONNXProgram, "save", save_apart)
    exported("weights.safetensors", "model.onnx")
    printed = capsys.readouterr().out
    assert f"in opset {onnx.load('model.onnx').opset_import[0].version}." in printed
    assert "model.onnx.data, which holds its weights" in printed


def test_a_folder_is_refused_test_views_unless_one_is_asked_for(hvdtrain, photos):
    small = ["--image-size", 32, "--global-batch-size", 8, "--batch-size", 8, "--max-steps", 1]
    hvdtrain("train", "--model", "resnet18", "--data-dir", photos, *small, "--test-views", "mirror", "--run-dir", "run")
    assert "--test-views one" in hvdtrain("export", "run", "folder", code=2).err
    hvdtrain("export", "run", "folder", "--test-views", "one")
