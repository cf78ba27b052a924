"""Mosaic's, FFCV's and ResNet strikes back, against their sources' settings put together from timm and torch."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from timm.data.mixup import mixup_target
from timm.layers import BlurPool2d
from timm.loss import BinaryCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from torch import nn

from hvdtrain import Config, UserError, load_config, train
from hvdtrain.data.loading.loader import Batch
from hvdtrain.evaluation import classifier
from hvdtrain.models import pretrained
from hvdtrain.models.building import build
from hvdtrain.models.card import Card
from hvdtrain.optim.ema import Ema
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.gradients.cut import Cut
from hvdtrain.runtime.seeding import seed_generators
from hvdtrain.tasks.mixing import draw_mix
from tests.support.jobs import assert_same, weights
from tests.support.trainers import lone_trainer, take_step

IMAGENET, CLASSES, BATCH = 1_281_167, 7, 16
NARROW = {"layers": [1, 2, 1, 1], "channels": [16, 16, 8, 8]}  # a ResNet-50's blocks, fewer and thinner


def timm_s_cosine(peak, epochs, warmup_epochs, first, last):
    optimizer, warmup = torch.optim.SGD([torch.zeros(1)], peak), warmup_epochs * 625
    rates = {"warmup_lr_init": first, "lr_min": last, "warmup_prefix": True, "t_in_epochs": False}
    scheduler = CosineLRScheduler(optimizer, epochs * 625 - warmup, warmup_t=warmup, **rates)

    def rate(step):
        scheduler.step_update(step)
        return optimizer.param_groups[0]["lr"]

    return rate


def blurred(model, max_pool):
    """With timm's layer. It pads with zeros here, as both sources do."""
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Conv2d) and layer.stride != (1, 1) and layer.in_channels >= 16:
                setattr(parent, name, nn.Sequential(BlurPool2d(layer.in_channels, 3, 1, "constant"), layer))
    if max_pool:
        model.maxpool = nn.Sequential(nn.MaxPool2d(3, 1, 1), BlurPool2d(64, 3, 2, "constant"))
    return model


class Mosaic:
    smoothing, mixup, drop_path = 0.08, 0, 0

    def __init__(self, model):
        self.model, self.loss = blurred(model, max_pool=True), BinaryCrossEntropy(0, sum_classes=True)
        self.optimizer = torch.optim.SGD(model.parameters(), 0, momentum=0.875)
        self._cosine = timm_s_cosine(2.048, 28, 8, 0, 0)

    def rate(self, step):
        return self._cosine(step + (step < 8 * 625))  # our warm-up is a step ahead, and wastes none at zero

    def update(self, rate):
        for parameter in self.model.parameters():
            parameter.data *= 1 - 5e-4 * rate / 2.048
        self.optimizer.step()


class Ffcv:
    smoothing, mixup, drop_path = 0.1, 0, 0

    def __init__(self, model):
        self.model, self.loss = blurred(model, max_pool=False), nn.CrossEntropyLoss()
        norms = [each for layer in model.modules() if isinstance(layer, nn.BatchNorm2d) for each in layer.parameters()]
        others = [each for each in model.parameters() if each not in set(norms)]
        self.optimizer = torch.optim.SGD([{"params": norms}, {"params": others, "weight_decay": 1e-4}], 0, 0.9)

    def rate(self, step):
        return float(np.interp(step / 312, [0, 2, 32], [1.7e-4, 1.7, 0]))

    def update(self, rate):
        self.optimizer.step()


class A1:
    smoothing, mixup, drop_path, peak, decay, epochs = 0.1, 0.2, 0.05, 5e-3, 0.01, 600

    def __init__(self, model):
        self.model, self.loss = model, BinaryCrossEntropy(0, target_threshold=0.2)  # --bce-target-thresh
        self.optimizer = create_optimizer_v2(model, "lamb", self.peak, self.decay)
        self.rate = timm_s_cosine(self.peak, self.epochs, 5, 1e-4 * self.peak, 1e-6)

    def update(self, rate):
        self.optimizer.step()


class A3(A1):
    smoothing, mixup, drop_path, peak, decay, epochs = 0, 0.1, 0, 8e-3, 0.02, 100


SOURCES = {"resnet50-mosaic": Mosaic, "resnet50-ffcv": Ffcv, "resnet50-a1": A1, "resnet50-a3": A3}


def card(blur_pool=None):
    plain = Card("timm/resnet50", list("abcdefg"), 3, 32, 32, 32, [0.5], [0.25], model_options=NARROW)
    return replace(plain, blur_pool=blur_pool or "off")


def source_of(recipe):
    kind = SOURCES[recipe]
    return kind(timm.create_model("resnet50", num_classes=CLASSES, drop_path_rate=kind.drop_path, **NARROW))


@pytest.mark.parametrize("recipe", SOURCES)
def test_the_rate_is_the_source_s(recipe):
    schedule, source = Schedule(load_config(recipe), IMAGENET), source_of(recipe)
    steps = [0, 1, schedule.warmup_steps - 1, schedule.warmup_steps, *range(schedule.total_steps - 1, 0, -997)]
    assert list(map(schedule.lr, steps)) == pytest.approx(list(map(source.rate, steps)))


@pytest.mark.parametrize("recipe", SOURCES)
def test_the_loss_and_the_updates_are_the_source_s(recipe):
    whole, source = Schedule(load_config(recipe, channels_last=False), IMAGENET), source_of(recipe)
    config = replace(whole.config, global_batch_size=BATCH, reference_batch_size=BATCH)
    model = build(card(config.blur_pool), config)
    trainer = lone_trainer(model, card(), config, BATCH * whole.steps_per_epoch, Cut.at(BATCH, BATCH))
    for step in (100, whole.warmup_steps, whole.total_steps // 2, whole.total_steps // 2 + 1):
        for ours, theirs in zip(model.parameters(), source.model.parameters(), strict=True):
            theirs.data.copy_(ours)  # each time, since a rate of 2 blows rounding up past the effect of the decay
        torch.manual_seed(step)
        images, labels = torch.randn(BATCH, 3, 32, 32), torch.arange(BATCH) % CLASSES
        take_step(trainer, Batch.of(images.permute(0, 2, 3, 1), labels), step)

        mix = draw_mix(source.mixup, float(bool(source.mixup)), 32, 32, [0, step, 0])
        images = mix.blend(images, images.roll(1, 0)) if mix else images
        own, partners = (mixup_target(each, CLASSES, 1, source.smoothing) for each in (labels, labels.roll(1)))
        seed_generators([0, step, 0], torch.device("cpu"))  # the same paths are dropped
        loss = source.loss(source.model(images), torch.lerp(partners, own, mix.weight if mix else 1))
        source.optimizer.zero_grad()
        loss.backward()
        for group in source.optimizer.param_groups:
            group["lr"] = source.rate(step)
        source.update(source.rate(step))
        assert trainer.backward.rank_metrics.take()["loss"] / BATCH == pytest.approx(loss.item(), rel=1e-5)
        torch.testing.assert_close(list(model.parameters()), list(source.model.parameters()), atol=1e-5, rtol=0)


def test_mosaic_s_sizes():
    schedule = Schedule(load_config("resnet50-mosaic"), IMAGENET)
    scales = np.interp(np.arange(28) / 28, [0.4, 0.8], [0.5, 1])
    assert [schedule.image_size(625 * epoch) for epoch in range(28)] == [4 * round(44 * scale) for scale in scales]


def test_mosaic_s_initial_weights():
    model = build(replace(card(), classes=[""] * 1000), load_config("resnet50-mosaic"))
    assert model.fc.bias.tolist() == pytest.approx([-math.log(1000)] * 1000)
    assert model.fc.weight.std().item() == pytest.approx(math.sqrt(2 / 32), rel=0.02)
    assert model.conv1.weight.std().item() == pytest.approx(math.sqrt(2 / 147), rel=0.03)
    gammas = torch.cat([layer.weight for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)])
    assert gammas.quantile(torch.tensor([0, 0.25, 0.75, 1])).tolist() == pytest.approx([0, 0.25, 0.75, 1], abs=0.06)


def test_mosaic_s_average_forgets_half_in_a_hundred_steps():
    layer = nn.Linear(1, 1)
    layer.bias.data.fill_(1)
    average = Ema(layer, Schedule(load_config("resnet50-mosaic"), IMAGENET))
    layer.bias.data.fill_(0)
    for step in range(10_000, 10_100):
        average.update(step)
    assert average.state["bias"].item() == pytest.approx(0.5)


def test_the_blur_travels_with_the_weights(photos):
    small = {"data_dir": photos, "image_size": 32, "global_batch_size": 8, "batch_size": 8, "max_steps": 1}
    train(load_config("resnet50-mosaic", model="timm/resnet50", model_options=NARROW, run_dir="run", **small))
    train(load_config("finetune", pretrained="run", run_dir="tuned", **small))
    plain = timm.create_model("resnet50", num_classes=3, **NARROW).eval()
    with pytest.raises(RuntimeError, match=r"Unexpected key.*blur_filter"):
        plain.load_state_dict(weights("tuned"))
    source = pretrained.fetch("tuned", None, offline=True)
    loaded = classifier.load(source, load_config(), torch.device("cpu")).model
    images = torch.randn(2, 3, 32, 32)
    assert_same({"": copy.deepcopy(loaded)(images)}, {"": blurred(plain, max_pool=True)(images)}, 1e-5)


def test_a_model_without_strides_cannot_be_blurred():
    with pytest.raises(UserError, match="no strided layer"):
        build(replace(card("all"), model="mlp", model_options={}), Config())
