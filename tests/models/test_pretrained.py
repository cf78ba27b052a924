"""Weights as other trainers save them."""

import argparse
import collections
import functools
import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image
from torch import nn

from hvdtrain import UserError, load_config
from hvdtrain.evaluation import classifier
from hvdtrain.models import fitting, pretrained
from hvdtrain.models.card import Card, write_weights
from tests.support import models
from tests.support.jobs import assert_same
from tests.support.using import predict

SMALL = "tests.support.models:convolutional"
CARD = Card(SMALL, ["a", "b", "c"], 3, 32, 32, 32, [0.5] * 3, [0.5] * 3)


class AttributeDict(dict):
    pass


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


class Runner:
    def __reduce__(self):
        return Path("sprung").touch, ()


def loaded(name, model=SMALL, **settings):
    config = load_config(model=model, **{"image_size": 32, "mean": [0.5], "std": [0.5]} | settings)
    return classifier.load(pretrained.fetch(name, model, offline=True), config, torch.device("cpu"))


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def zeros(weights):
    return {name: torch.zeros_like(tensor) for name, tensor in weights.items()}


@pytest.fixture
def state():
    return models.convolutional(3).state_dict()


WRAPPERS = {
    "torchvision": lambda w: {"model_ema": zeros(w), "model": w, "args": argparse.Namespace(lr=0.1, out=Path("x"))},
    "timm": lambda w: {"state_dict": w, "state_dict_ema": zeros(w), "metric": np.float64(1), "seen": np.arange(3)},
    "lightning": lambda w: {
        "state_dict": prefixed("ema.", zeros(w)) | prefixed("net._orig_mod.", w) | {"loss.weight": torch.ones(3)},
        "hyper_parameters": AttributeDict(optimizer=functools.partial(torch.optim.SGD, lr=1)),
        "loops": collections.defaultdict(list, done=[1]),
    },
    "tutorial": lambda w: {"optimizer_state_dict": {"state": {"a": zeros(w)}}, "model_state_dict": w},
    "composer": lambda w: {"state": {"model": prefixed("module.", w)}, "rng": [np.random.get_state()]},
    "averaged": lambda w: {"n_averaged": torch.tensor(4)} | prefixed("module.", w),
    "hostile": lambda w: {"net": w, "extra": Trap()},
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_trainer_s_wrapping_is_taken_off_and_none_of_its_code_runs(wrapper, state):
    torch.save(WRAPPERS[wrapper](state), "saved.pt")
    assert_same(loaded("saved.pt").model.state_dict(), state)
    assert not Path("sprung").exists()


def test_a_file_from_before_torch_wrote_zips(state):
    torch.save({"model": state, "args": argparse.Namespace()}, "old.pth", _use_new_zipfile_serialization=False)
    assert_same(loaded("old.pth").model.state_dict(), state)


def test_the_other_weights_in_a_file_are_offered_and_can_be_chosen(state):
    torch.save(WRAPPERS["torchvision"](state), "saved.pt")
    assert "saved.pt#model_ema" in loaded("saved.pt").notes[0]
    assert_same(loaded("saved.pt#model_ema").model.state_dict(), zeros(state))
    with pytest.raises(UserError, match="It has: model, model_ema"):
        loaded("saved.pt#ema")


def test_a_checkpoint_s_arguments_give_the_model_and_its_preprocessing(state):
    flags = argparse.Namespace(model="resnet18", val_crop_size=176, val_resize_size=232, interpolation="bicubic")
    torch.save({"model": state, "args": flags}, "saved.pt")
    found = pretrained.fetch("saved.pt", None, offline=True)
    assert (found.model, found.sides, found.interpolation) == ("resnet18", (176, 232), "bicubic")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (models.tiny(3), "pickled object.*state_dict"),
        ({"run": Runner()}, "without running its code.*getattr"),
        ({"epoch": 3, "stats": {}}, r"no state_dict under its keys \(epoch, stats\)"),
        (models.convolutional(3).state_dict() | {"9.weight": torch.ones(1, 1)}, "not the model's, such as 9.weight"),
    ],
)
def test_a_file_that_cannot_serve_says_what_it_holds(content, message):
    torch.save(content, "saved.pt")
    with pytest.raises(UserError, match=message):
        loaded("saved.pt")


@pytest.mark.parametrize("name", ["squeezenet1_1", "mobilenet_v3_small"])
def test_the_classes_are_counted_in_any_kind_of_head(name):
    torch.save(torchvision.models.get_model(name, num_classes=7).state_dict(), "saved.pt")
    result = loaded("saved.pt", name, image_size=32)
    assert (len(result.card.classes), result.names_classes) == (7, False)


def test_a_replaced_head_is_used_if_it_is_one_layer_and_otherwise_only_the_rest_is():
    network = torchvision.models.shufflenet_v2_x0_5()
    network.fc = nn.Sequential(nn.Dropout(), nn.Linear(1024, 4))
    torch.save(network.state_dict(), "one.pt")
    assert torch.equal(loaded("one.pt", "shufflenet_v2_x0_5", image_size=32).model.fc.weight, network.fc[1].weight)
    network.fc = nn.Sequential(nn.Linear(1024, 8), nn.ReLU(), nn.Linear(8, 3))
    torch.save(network.state_dict(), "two.pt")
    with pytest.raises(UserError, match="no head that fits"):
        loaded("two.pt", "shufflenet_v2_x0_5", image_size=32)
    model = torchvision.models.shufflenet_v2_x0_5(num_classes=3)
    assert fitting.load_into(model, pretrained.fetch("two.pt", None, offline=True), CARD) == (False, [])
    assert_same(model.conv5.state_dict(), network.conv5.state_dict())


def test_densenet_s_published_names():
    saved, model = (torchvision.models.DenseNet(4, (1, 1), 8, num_classes=3) for _ in range(2))
    old = {re.sub(r"(layer\d\.[a-z]+)([12])", r"\1.\2", name): each for name, each in saved.state_dict().items()}
    assert "features.denseblock1.denselayer1.norm.1.weight" in old
    fitting.load_into(model, pretrained.Pretrained("old", old), CARD)
    assert_same(model.state_dict(), saved.state_dict())


def test_a_vit_s_positions_are_resized():
    saved, model = (torchvision.models.VisionTransformer(side, 8, 1, 1, 4, 4, num_classes=3) for side in (16, 32))
    _, notes = fitting.load_into(model, pretrained.Pretrained("vit", saved.state_dict()), CARD)
    corners = [0, 1, -1]  # the class token, and the first and the last patch
    assert_same({"": model.encoder.pos_embedding[0, corners]}, {"": saved.encoder.pos_embedding[0, corners]}, 1e-6)
    assert "resized" in notes[0]


def noise_photo():
    Image.fromarray(np.random.RandomState(0).randint(0, 256, (90, 120, 3), np.uint8)).save("photo.png")
    return Image.open("photo.png")


def probabilities(name):
    (result,) = predict(name, ["photo.png"], load_config(), 3)
    return [each["probability"] for each in result["predictions"]], result["predictions"][0]["class"]


def test_a_hub_model_in_a_folder_predicts_as_timm_does():
    torch.manual_seed(0)
    network = timm.create_model("resnet18", num_classes=3).eval()
    own = {"input_size": [3, 64, 64], "crop_pct": 0.95, "interpolation": "bicubic", "mean": [0.5] * 3, "std": [0.1] * 3}
    Path("copy").mkdir()
    safetensors.torch.save_file(network.state_dict(), "copy/model.safetensors")
    description = {"architecture": "resnet18", "label_names": ["ant", "bee", "fly"], "pretrained_cfg": own}
    Path("copy/config.json").write_text(json.dumps(description))
    expected = network(timm.data.create_transform(**own)(noise_photo())[None]).softmax(1)[0].topk(3)
    shares, best = probabilities("copy")
    assert shares == pytest.approx(expected.values.tolist(), abs=2e-4)
    assert best == description["label_names"][expected.indices[0]]


def test_googlenet_s_weights_get_the_input_that_torchvision_gives_them(monkeypatch):
    named, network = torchvision.models.GoogLeNet_Weights.DEFAULT, torchvision.models.googlenet(init_weights=False)
    file = Path("hub/checkpoints", named.url.rpartition("/")[2])
    file.parent.mkdir(parents=True)
    torch.save(network.state_dict(), file)
    monkeypatch.setenv("TORCH_HOME", str(Path.cwd()))
    image = noise_photo()
    expected = torchvision.models.googlenet(weights=named)._transform_input(named.transforms()(image)[None])
    pixels = named.transforms(mean=[0] * 3, std=[1] * 3)(image).mul(255).round().byte().permute(1, 2, 0)
    for name in ("GoogLeNet_Weights.DEFAULT", str(file)):
        source = pretrained.fetch(name, "googlenet", offline=True)
        card = Card("googlenet", [], 3, 224, 256, 224, source.mean, source.std)
        torch.testing.assert_close(card.normalise(pixels[None]), expected)


def test_named_weights_are_scored_at_the_common_sizes_until_their_own_are_asked_for(state):
    source = pretrained.Pretrained("name", state, SMALL, None, [0], [1], (224, 235), "bicubic", by_name=True)
    common, own = (
        classifier.load(source, config, torch.device("cpu")) for config in (load_config(), load_config(val_resize=235))
    )
    assert [(each.card.resize, each.card.interpolation) for each in (common, own)] == [
        (256, "bilinear"),
        (235, "bicubic"),
    ]
    assert any("--val-resize 235" in note for note in common.notes)


def test_damaged_weights_are_refused(state):
    torch.save(state, "saved.pt")
    write_weights(Path("saved.safetensors"), state, CARD, 1)
    for path in (Path("saved.pt"), Path("saved.safetensors")):
        loaded(str(path))
        path.write_bytes(path.read_bytes().replace(state["3.weight"].numpy().tobytes()[:64], bytes(64)))
        with pytest.raises(UserError, match="is damaged: "):
            loaded(str(path))
    assert not torch.load("saved.pt")["3.weight"][0, 0].any()  # torch is content


def test_tied_weights_are_written_under_each_name():
    shared = torch.randn(4, 4)
    weights = {"first": shared, "second": shared, "row": shared[1]}
    write_weights(Path("tied.safetensors"), weights, CARD, 1)
    assert_same(pretrained.fetch("tied.safetensors", SMALL, offline=True).weights, weights)


class Prototypes(nn.Module):
    """Its head is a plain parameter, and it has no Linear or Conv2d layer."""

    def __init__(self, num_classes):
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(12, 8))
        self.prototypes = nn.Parameter(torch.randn(num_classes, 8))


@pytest.mark.parametrize("classes", [CARD.classes, None, ["x", "y", "z"], ["x", "y"]])
def test_a_head_that_is_a_plain_parameter_is_kept_only_for_the_same_classes(classes):
    saved = Prototypes(len(classes or CARD.classes))
    model = Prototypes(len(CARD.classes))
    initial_head = model.prototypes.detach().clone()
    kept_head, _ = fitting.load_into(model, pretrained.Pretrained("saved", saved.state_dict(), classes=classes), CARD)
    assert kept_head == (classes in (None, CARD.classes))
    assert torch.equal(model.prototypes, saved.prototypes if kept_head else initial_head)
    assert torch.equal(model.embedding, saved.embedding)


def test_weights_of_other_classes_are_refused_where_no_head_can_be_found():
    source = pretrained.Pretrained("saved", nn.LayerNorm(8).state_dict(), classes=["x", "y", "z"])
    with pytest.raises(UserError, match=r"other classes.*no head"):
        fitting.load_into(nn.LayerNorm(8), source, CARD)
