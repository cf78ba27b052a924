"""What other trainers' files say about their model, its preprocessing and its classes."""

import argparse
import json
import unicodedata
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from huggingface_hub import errors
from torchvision.transforms import v2

from hvdtrain import UserError
from hvdtrain.evaluation import classifier
from hvdtrain.models import pretrained
from hvdtrain.tasks.classification.classes import match_classes
from tests.support import models
from tests.support.foreign import CLASSES, assert_predicts, photo, probabilities, shaken

NUMBERS = ["0", "1", "2"]
UNSET_FLAGS = dict.fromkeys(["gp", "in_chans", "img_size", "input_size", "crop_pct", "mean", "std"])


def prepared(*geometry, mean, std):
    steps = [*geometry, v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, std)]
    return v2.Compose(steps)(photo())[None]


@pytest.mark.parametrize(
    "given",
    [
        {"model": "test_vit"},
        {"model": "test_resnet.r160_in1k", "img_size": 48, "gp": "max"},
        {"model": "resnet18", "input_size": [3, 40, 40], "gp": "avgmax", "crop_pct": 1.0},
    ],
)
def test_a_checkpoint_of_timm_s_script_takes_the_architecture_s_defaults_and_its_pooling(given):
    flags = UNSET_FLAGS | {"interpolation": "", "model_kwargs": {}} | given
    torch.manual_seed(0)
    network = shaken(timm.create_model(flags["model"], num_classes=3, global_pool=flags["gp"]), 0.01)
    saved = {"arch": flags["model"], "state_dict": network.state_dict(), "args": argparse.Namespace(**flags)}
    torch.save(saved, "last.pth.tar")
    prepare = timm.data.create_transform(**timm.data.resolve_data_config(flags, model=network))
    logits = network(prepare(photo())[None])
    assert_predicts("last.pth.tar", logits, NUMBERS)
    if flags["model"] == "resnet18":  # torchvision's has no other pooling
        assert_predicts("last.pth.tar", logits, NUMBERS, model="resnet18")


def timm_folder(network, **described):
    Path("hub").mkdir()
    safetensors.torch.save_file(network.state_dict(), "hub/model.safetensors")
    Path("hub/config.json").write_text(json.dumps({"architecture": "test_resnet", "num_classes": 3} | described))


def test_a_grey_model_of_timm_gets_grey_images():
    torch.manual_seed(0)
    network = shaken(timm.create_model("test_resnet", num_classes=3, in_chans=1), 0.05)
    told = {"input_size": [1, 60, 60], "crop_pct": 1.0, "mean": [0.4], "std": [0.2]}
    timm_folder(network, pretrained_cfg=told)
    logits = network(prepared(v2.CenterCrop(60), v2.Grayscale(), mean=[0.4], std=[0.2]))
    assert_predicts("hub", logits, NUMBERS, tolerance=2e-3)  # Pillow rounds its grey to whole numbers


@pytest.mark.parametrize(
    ("described", "classes"),
    [
        ({"label_names": {"2": "fly", "0": "ant"}}, ["ant", "1", "fly"]),
        ({"labels": CLASSES}, CLASSES),
        ({"pretrained_cfg": {"label_names": CLASSES}}, CLASSES),
    ],
)
def test_timm_s_class_names_in_each_of_their_forms(described, classes):
    timm_folder(models.tiny(3), **described)
    assert pretrained.fetch("hub", None, offline=True).classes == classes


def test_a_single_logit_is_the_sigmoid_of_the_second_class():
    torch.manual_seed(0)
    network = shaken(models.convolutional(1))
    torch.save(network.state_dict(), "binary.pt")
    expected = network(prepared(v2.CenterCrop(60), mean=[0.5], std=[0.5])).sigmoid().item()
    settings = {"model": "tests.support.models:convolutional", "mean": [0.5], "std": [0.5]}
    settings |= {"image_size": 60, "val_resize": 60}
    assert probabilities("binary.pt", **settings) == pytest.approx({"0": 1 - expected, "1": expected}, abs=2e-4)
    Path("names.txt").write_text("sound\ncracked\n")
    assert probabilities("binary.pt", Path("names.txt"), **settings)["cracked"] == pytest.approx(expected, abs=2e-4)


MMPRETRAIN = """
model = dict(backbone=dict(type='ResNet', depth=18, style='pytorch'), neck=dict(type='GlobalAveragePooling'))
data_preprocessor = dict(mean=[102, 127.5, 153], std=[51, 51, 51], to_rgb=True)
unrelated = open('sprung', 'w')
val_dataloader = dict(dataset=dict(pipeline=[
    dict(type='LoadImageFromFile'),
    dict(type='ResizeEdge', scale=48, edge='short', backend='pillow', interpolation='bicubic'),
    dict(type='CenterCrop', crop_size=40),
    dict(type='PackInputs'),
]))
"""


@pytest.fixture(scope="module")
def resnet18():
    torch.manual_seed(0)
    return torchvision.models.resnet18(num_classes=3).eval()


def save_as_mmpretrain(network, config):
    state = network.state_dict()
    renamed = {("head." if name.startswith("fc.") else "backbone.") + name: each for name, each in state.items()}
    torch.save({"meta": {"dataset_meta": {"classes": tuple(CLASSES)}, "cfg": config}, "state_dict": renamed}, "mm.pth")


def test_a_checkpoint_of_mmpretrain_brings_its_model_and_its_pipeline(resnet18):
    save_as_mmpretrain(resnet18, MMPRETRAIN)
    resize = v2.Resize(48, v2.InterpolationMode.BICUBIC)
    assert_predicts("mm.pth", resnet18(prepared(resize, v2.CenterCrop(40), mean=[0.4, 0.5, 0.6], std=[0.2] * 3)))
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("usual", "other", "words"),
    [
        ("'pytorch'", "'caffe'", "style=caffe"),
        ("to_rgb=True", "to_rgb=False", "BGR order"),
        ("'CenterCrop'", "'EfficientNetCenterCrop'", "does more than a resize.*--image-size"),
    ],
)
def test_what_mmpretrain_would_compute_otherwise_is_refused(usual, other, words, resnet18):
    save_as_mmpretrain(resnet18, MMPRETRAIN.replace(usual, other))
    photo()
    with pytest.raises(UserError, match=words):
        probabilities("mm.pth")


def test_a_name_that_the_model_has_twice_is_refused_only_where_the_data_has_it():
    model = ["crane", "heron", "crane", "ibis"]
    assert match_classes(["heron", "ibis"], model, is_named=True) == ([1, 3], [])
    with pytest.raises(UserError, match="several classes called crane"):
        match_classes(["crane", "heron"], model, is_named=True)


def test_classes_with_accents_as_macos_spells_them():
    for name in ("café", "thé"):
        Path("classes", unicodedata.normalize("NFD", name)).mkdir(parents=True)
    assert classifier.read_classes(Path("classes"), own=["thé", "café"]) == ["thé", "café"]


@pytest.mark.parametrize(
    ("kind", "words"),
    [(errors.GatedRepoError, "The reason. Accept .* `hf auth login`"), (OSError, "The reason. Check the name")],
)
def test_the_hub_s_reason_is_passed_on(kind, words, monkeypatch):
    def refuse(*arguments, **options):
        message = "401 Client Error.\n\nThe reason.\nMore."
        if kind is OSError:
            raise kind(message)
        raise kind(message, response=SimpleNamespace(headers={}, request=None))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(UserError, match=words):
        pretrained.fetch("someone/model", None, offline=False)


def test_a_hub_model_is_refused_before_its_weights_are_downloaded(monkeypatch):
    timm_folder(models.tiny(3), num_classes=0)
    asked = []

    def download(name, file, **options):
        asked.append(file)
        return f"hub/{file}"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(UserError, match="backbone without a head"):
        pretrained.fetch("someone/model", None, offline=False, to_score=True)
    assert asked == ["config.json"]
    assert pretrained.fetch("someone/model", None, offline=False).weights
