"""The shipped losses, optimizers and parameter groups, against their libraries or figures worked by hand."""

import copy
import inspect
import io
import re
from pathlib import Path

import psutil
import pytest
import timm
import timm.loss
import timm.optim
import torch
import torchvision
from torch import nn
from torch.nn.functional import cross_entropy

from hvdtrain import Config, UserError, load_config, train
from hvdtrain.migrations.settings import upgrade_settings
from hvdtrain.optim.groups import parameter_groups
from hvdtrain.optim.schedule import Schedule
from hvdtrain.optim.scheduled import ScheduledOptimizer
from hvdtrain.tasks.choosing import find_loss
from tests.support.jobs import assert_same, weights
from tests.support.reference import SETTINGS

OF_TORCH = {name.lower(): each for name, each in vars(torch.optim).items() if inspect.isclass(each)}
LIBRARIES = {name: each for name, each in OF_TORCH.items() if name not in ("optimizer", "lbfgs", "sparseadam")}
LIBRARIES |= {"lamb": timm.optim.Lamb, "muon": timm.optim.Muon, "sgdw": timm.optim.SGDW}
NO_SCALING = torch.amp.GradScaler("cpu", enabled=False)
SCORES, LABELS = torch.linspace(-2, 3, 18).view(6, 3).sin() * 3, torch.tensor([0, 0, 0, 1, 1, 2])


def shipped_loss(labels=LABELS, counts=(), **settings):
    config = Config(**settings)
    offered = {"class_counts": counts, "label_smoothing": config.label_smoothing}
    return find_loss(config).make(num_classes=3, offered=offered)(SCORES, labels, None)


def scheduled(model, **settings):
    return ScheduledOptimizer(model, Schedule(Config(epochs=1, global_batch_size=1, schedule="linear", **settings), 4))


@pytest.mark.parametrize("labels", [LABELS, SCORES.flip(0).softmax(1)])
@pytest.mark.parametrize(("sum_classes", "threshold"), [(True, None), (False, 0.2)])
def test_bce_is_timm_s(labels, sum_classes, threshold):
    options = {"sum_classes": sum_classes, "threshold": threshold}
    ours = shipped_loss(labels, loss="bce", label_smoothing=0.1, loss_options=options)
    smoothed = labels * 0.9 + 0.1 / 3 if labels.dim() == 2 else labels  # timm leaves that to its mixup
    theirs = timm.loss.BinaryCrossEntropy(0.1, target_threshold=threshold, sum_classes=sum_classes)
    torch.testing.assert_close(ours.mean(), theirs(SCORES, smoothed))


@pytest.mark.parametrize("loss", ["cross_entropy", "bce"])
def test_balanced_weights_make_each_class_count_alike(loss):
    plain = shipped_loss(loss=loss)
    weighted = shipped_loss(counts=[3, 2, 1], loss=loss, loss_options={"class_weights": "balanced"})
    torch.testing.assert_close(weighted.mean(), sum(plain[each == LABELS].mean() for each in range(3)) / 3)


def test_balanced_weights_count_the_images_that_are_trained_on():
    data = [(torch.full((1, 2, 2), number / 40), int(number >= 30)) for number in range(40)]
    for name, class_weights in (("balanced", "balanced"), ("listed", [32 / 48, 32 / 16])):
        settings = {"val_holdout": 8, "batch_size": 8, "loss_options": {"class_weights": class_weights}}
        model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2, bias=False))
        nn.init.eye_(model[1].weight)
        train(load_config("mnist.yaml", run_dir=name, **settings), model=model, train_data=data)
    assert_same(weights("balanced"), weights("listed"))


@pytest.mark.parametrize("name", LIBRARIES)
def test_an_optimizer_by_name_is_its_library_s_and_resumes_exactly(name):
    torch.manual_seed(0)
    models = [nn.Sequential(nn.Conv2d(4, 8, 3), nn.Flatten(), nn.Linear(8, 3))]
    models += [copy.deepcopy(models[0]) for _ in range(2)]
    decay = {} if name == "rprop" else {"weight_decay": 0.1}
    whole, resumed = (scheduled(model, optimizer=name, lr=0.01, **decay) for model in models[:2])
    momentum = {"momentum": 0.9} if "momentum" in inspect.signature(LIBRARIES[name]).parameters else {}
    theirs = LIBRARIES[name](models[2].parameters(), lr=0.01, **decay, **momentum)
    for step, images in enumerate(torch.randn(4, 6, 4, 3, 3)):
        saved = io.BytesIO()
        torch.save(resumed.state_dict(), saved)
        resumed = scheduled(models[1], optimizer=name, lr=0.01, **decay)
        resumed.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
        theirs.param_groups[0]["lr"] = 0.01 * (1 - step / 4)
        for model in models:
            model.zero_grad()
            cross_entropy(model(images), LABELS).backward()
        whole.step(step, NO_SCALING)
        resumed.step(step, NO_SCALING)
        theirs.step()
    assert_same(models[1].state_dict(), models[0].state_dict())
    assert_same(models[2].state_dict(), models[0].state_dict(), 1e-6)


@pytest.mark.parametrize(
    ("name", "others"), [("adamw", (0.999,)), ("timm.optim:Lion", (0.99,)), ("timm.optim:Adan", (0.92, 0.99))]
)
def test_momentum_is_the_first_beta(name, others):
    (group,) = scheduled(nn.Linear(1, 1), optimizer=name, momentum=0.5).optimizers[0].param_groups
    assert group["betas"] == (0.5, *others)


def test_a_resume_keeps_the_betas_that_the_run_had():
    layer = nn.Linear(1, 1)
    stored = scheduled(layer, optimizer="timm.optim:Lion", optimizer_options={"betas": [0.9, 0.99]}).state_dict()
    resumed = scheduled(layer, optimizer="timm.optim:Lion", momentum=0.5)
    resumed.load_state_dict(stored)
    assert list(resumed.optimizers[0].param_groups[0]["betas"]) == [0.9, 0.99]


def spared(model, **settings):
    groups = parameter_groups(model, Config(weight_decay=1, **settings), 1, list(model.parameters()))
    return {each for group in groups if not group["weight_decay"] for each in group["params"]}


@pytest.mark.parametrize("name", ["convnext_zepto_rms", "convnextv2_atto", "test_vit"])
def test_timm_s_norms_and_layer_scales_are_spared_as_by_timm(name):
    model = timm.create_model(name)
    theirs, _ = timm.optim.param_groups_weight_decay(model, 1)
    assert spared(model, no_decay_on="norm_and_bias") == set(theirs["params"])
    norms = {each for key, each in model.named_parameters() if re.search(r"norm|grn|(stem.1|downsample.0)\.", key)}
    assert spared(model, no_decay_on="norm") == norms


def test_a_run_of_an_earlier_release_keeps_its_groups():
    model = timm.create_model("convnext_zepto_rms")
    stored = upgrade_settings({"no_decay_on": "norm_and_bias"})
    biases = {each for key, each in model.named_parameters() if key.endswith("bias")}
    assert spared(model, **{name: stored[name] for name in ("no_decay_on", "only_torch_norms")}) == biases


def test_mosaic_s_decay_follows_the_rate_s_share_of_its_peak():
    layer = nn.Linear(1, 1, bias=False)
    layer.weight.data.fill_(1)
    optimizer = scheduled(layer, optimizer="sgdw", lr=2, weight_decay=0.01, optimizer_options={"decay_at_peak": True})
    layer.weight.grad = torch.full((1, 1), 0.25)
    optimizer.step(2, NO_SCALING)
    assert layer.weight.item() == pytest.approx(1 - 0.01 / 2 - 1 * 0.25)


def rates(model, groups):
    by_parameter = {each: group.get("lr_scale") or group["lr"] for group in groups for each in group["params"]}
    return {name: by_parameter[each] for name, each in model.named_parameters()}


def test_the_backbone_and_lower_layers_learn_more_slowly():
    with torch.device("meta"):
        resnet, vit = torchvision.models.resnet18(), timm.create_model("vit_tiny_patch16_224")
    ours = rates(
        resnet, parameter_groups(resnet, Config(backbone_lr_scale=0.1, layer_decay=0.5), 1, resnet.parameters())
    )
    names = ["fc.bias", "layer4.1.bn2.weight", "layer4.0.downsample.0.weight", "layer1.0.conv1.weight", "bn1.bias"]
    assert [ours[name] for name in names] == pytest.approx([1, 0.05, 0.025, 0.1 / 2**8, 0.1 / 2**9])
    theirs = timm.optim.param_groups_layer_decay(vit, layer_decay=0.75)
    assert rates(vit, parameter_groups(vit, Config(layer_decay=0.75), 1, vit.parameters())) == pytest.approx(
        rates(vit, theirs)
    )


@pytest.mark.parametrize("transform", ["augmix", "autoaugment", "color_jitter"])
def test_shipped_parts_train_together(transform, digits):
    chosen = {"loss": "bce", "optimizer": "lamb", "transform": transform, "layer_decay": 0.5, "max_steps": 2}
    chosen["transform_options"] = {"brightness": 0.4} if transform == "color_jitter" else {}
    config = load_config("mnist.yaml", **SETTINGS | chosen | {"global_batch_size": 8}, data_dir=digits, run_dir="run")
    assert train(config).status == "finished" and "WARNING: The " not in Path("run/logs/train.log").read_text()


class Hoarding(torch.optim.SGD):
    """Its state counts as 2 GiB, and costs no time to fill."""

    def step(self):
        self.state[self.param_groups[0]["params"][0]].setdefault("hoard", torch.zeros(1).expand(2**29))


def test_the_probe_counts_any_optimizer_s_state(digits):
    limit = psutil.Process().memory_info().rss + 2**30
    config = load_config(
        "mnist.yaml", data_dir=digits, memory_limit=limit, global_batch_size=4, max_steps=1, run_dir="run"
    )
    with pytest.raises(UserError, match="for its weights and their state"):
        train(config, optimizer=Hoarding)
    assert train(config, optimizer=torch.optim.RMSprop).status == "finished"
