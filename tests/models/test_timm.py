"""timm's models and weights, against timm itself; and drop path."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import yaml
from PIL import Image

from hvdtrain import Config, UserError, load_config, train
from hvdtrain.commands.evaluate import settings_for
from hvdtrain.evaluation import classifier
from hvdtrain.models import building, fitting, frozen_layers, model_names, pretrained
from hvdtrain.models.card import Card, read_weights, write_weights
from tests.support.jobs import assert_same, weights
from tests.support.using import predict

CLASSES = ["ant", "bee", "fly"]
OWN = {"input_size": [3, 48, 48], "crop_pct": 0.9, "interpolation": "bicubic", "mean": [0.4] * 3, "std": [0.2] * 3}
SMALL_VIT = {"depth": 2, "embed_dim": 12, "img_size": 48}
SMALL_CONVNEXT = {"depths": [1, 1, 2, 1], "dims": [8, 8, 8, 8]}


def card(model, side=32, **options):
    return Card(model, CLASSES, 3, side, side, side, [0.5], [0.25], model_options=options)


def publish(architecture, arguments, classes=3, **own):
    """A folder as the hub has it."""
    torch.manual_seed(0)
    network = timm.create_model(architecture, num_classes=classes, **arguments).eval()
    for parameter in network.parameters():  # so that the answer depends on the image
        parameter.data += 0.2 * torch.randn_like(parameter)
    Path("hub").mkdir()
    safetensors.torch.save_file(network.state_dict(), "hub/model.safetensors")
    described = {"architecture": architecture, "num_classes": classes, "label_names": CLASSES[:classes]}
    Path("hub/config.json").write_text(json.dumps(described | {"model_args": arguments, "pretrained_cfg": OWN | own}))
    return network


@pytest.mark.parametrize(
    ("architecture", "arguments", "crop_mode"),
    [("convnext_tiny", SMALL_CONVNEXT, "squash"), ("deit_tiny_distilled_patch16_224", SMALL_VIT, "center")],
)
def test_hub_weights_predict_as_in_timm(architecture, arguments, crop_mode):
    network = publish(architecture, arguments, crop_mode=crop_mode)
    photo = Image.fromarray(np.random.RandomState(0).randint(0, 256, (60, 90, 3), np.uint8))
    photo.save("photo.png")
    expected = network(timm.data.create_transform(**OWN, crop_mode=crop_mode)(photo)[None]).softmax(1)[0].tolist()
    (result,) = predict("hub", ["photo.png"], load_config(), 3)
    ours = {each["class"]: each["probability"] for each in result["predictions"]}
    assert ours == pytest.approx(dict(zip(CLASSES, expected, strict=True)), abs=1e-3)


def test_named_weights_of_timm_s_models_are_scored_with_their_own_preprocessing():
    publish("convnext_atto", SMALL_CONVNEXT, input_size=[3, 224, 224])
    source = replace(pretrained.fetch("hub", None, offline=True), by_name=True)
    scored = classifier.load(source, load_config(), torch.device("cpu")).card
    assert (scored.resize, scored.crop, scored.interpolation) == (248, 224, "bicubic")


def test_fine_tuning_takes_the_weights_preprocessing_and_resumes(photos):
    network = publish("deit_tiny_distilled_patch16_224", SMALL_VIT, classes=0)
    config = load_config("finetune", pretrained="hub", data_dir=photos, batch_size=32, freeze_backbone=True)
    for run_dir, max_steps in [("run", 1), ("run", 2), ("whole", 2)]:
        train(replace(config, run_dir=Path(run_dir), max_steps=max_steps, drop_path=0.5))
    assert_same(weights(), weights("whole"))
    saved, tuned, _ = read_weights(Path("run/model.safetensors"))
    assert (tuned.image_size, tuned.resize, tuned.interpolation, tuned.mean) == (48, 53, "bicubic", OWN["mean"])
    assert yaml.safe_load(Path("run/config.yaml").read_text())["image_size"] == 48
    assert_same({name: saved[name] for name in network.state_dict()}, network.state_dict())
    assert saved["head.bias"].any() and saved["head_dist.bias"].any()
    loaded = classifier.load(pretrained.fetch("run", None, offline=True), load_config(), torch.device("cpu"))
    assert_same(loaded.model.state_dict(), saved)


def test_a_run_is_scored_at_another_size_with_its_own_share_of_the_image(photos):
    publish("convnext_atto", SMALL_CONVNEXT, crop_pct=1.0)
    train(load_config("finetune", pretrained="hub", data_dir=photos, batch_size=32, max_steps=1, run_dir="run"))
    config, _ = settings_for("run", ["--image-size", "64"])
    scored = classifier.load(pretrained.fetch("run", None, offline=True), config, torch.device("cpu")).card
    assert (scored.resize, scored.crop) == (64, 64)


def test_positions_are_resized_as_timm_does_it_and_a_missing_tensor_is_not_made_up():
    publish("vit_tiny_patch16_224", SMALL_VIT, classes=2)
    source = pretrained.fetch("hub", None, offline=True)
    smaller = card(source.model, 32, **source.options)
    model = building.build(smaller, Config())
    assert not fitting.load_into(model, source, smaller)[0]
    expected = timm.layers.resample_abs_pos_embed(source.weights["pos_embed"], [2, 2])
    assert torch.equal(model.pos_embed, expected)
    del source.weights["norm.weight"]
    with pytest.raises(UserError, match=r"missing, such as norm\.weight"):
        fitting.load_into(model, source, smaller)


def test_a_name_is_torchvision_s_before_it_is_timm_s(monkeypatch):
    names = ["convnext_tiny", "timm/convnext_tiny", "convnext_atto"]
    assert list(map(model_names.full_name, names)) == [*names[:2], "timm/convnext_atto"]
    for name, message in [("convnext_ato", "mean convnext_atto"), ("resnet18.a1_in1k", "pretrained timm/resnet18.a1")]:
        with pytest.raises(UserError, match=message):
            model_names.full_name(name)
    monkeypatch.setitem(sys.modules, "timm", None)  # importing it now fails
    assert type(building.build(card("squeezenet1_1"), Config())).__module__.startswith("torchvision")


def test_a_file_s_options_cannot_make_a_library_load_another():
    write_weights(Path("odd.safetensors"), {}, card("timm/test_convnext", checkpoint_path="other.pt"), 1)
    with pytest.raises(UserError, match="checkpoint_path cannot be an option"):
        list(predict("odd.safetensors", [], load_config(), 1))


def rates(model, layer, key):
    return [getattr(module, key) for module in model.modules() if type(module).__name__ == layer]


def test_drop_path_rises_with_depth():
    ours = building.build(card("timm/convnext_atto", **SMALL_CONVNEXT), Config(drop_path=0.2))
    theirs = timm.create_model("convnext_atto", drop_path_rate=0.2, **SMALL_CONVNEXT)
    assert rates(ours, "DropPath", "drop_prob") == pytest.approx(rates(theirs, "DropPath", "drop_prob"))
    assert rates(ours, "DropPath", "drop_prob") == pytest.approx([0.05, 0.1, 0.15, 0.2])
    ours = building.build(card("efficientnet_b0", stochastic_depth_prob=0.5), Config(drop_path=0.3))
    assert rates(ours, "StochasticDepth", "p") == pytest.approx(np.linspace(0, 0.3, 16))


@pytest.mark.parametrize("model", ["squeezenet1_1", "timm/densenet121"])
def test_a_model_without_drop_path_says_so(model):
    with pytest.raises(UserError, match=f"{model} has no drop path"):
        building.build(card(model), Config(drop_path=0.1))


@pytest.mark.parametrize("model", ["timm/regnety_002", "timm/test_resnet"])
def test_zero_gamma_takes_timm_s_blocks(model):
    network = building.build(card(model, zero_init_last=False), Config(zero_gamma=True))
    blocks = [each for each in network.modules() if type(each).__name__ in ("Bottleneck", "BasicBlock")]
    assert blocks and all(any(not each.any() for each in weights_of(block)) for block in blocks)


def weights_of(block):
    return [each.weight for each in block.modules() if isinstance(each, frozen_layers.BatchNorm)]


def test_timm_s_dropout_is_the_head_s():
    model = building.build(card("timm/vit_tiny_patch16_224", depth=1, embed_dim=12), Config(dropout=0.3))
    assert model.head_drop.p == sum(rates(model, "Dropout", "p")) == 0.3


def test_a_requeue_on_other_hardware_finds_the_run_whose_size_its_weights_chose(photos, monkeypatch):
    publish("vit_tiny_patch16_224", SMALL_VIT)
    monkeypatch.setenv("SLURM_JOB_ID", "5")
    config = load_config("finetune", pretrained="hub", data_dir=photos, batch_size=32, max_steps=1)
    first = train(config)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert train(replace(config, batch_size=16, max_steps=2)).run_dir == first.run_dir
