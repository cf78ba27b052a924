"""Each recipe's schedule and components, against values worked out by hand or another library."""

import copy
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from torch import nn
from torchvision.transforms import v2

from hvdtrain import Config, load_config
from hvdtrain.data.loading.loader import Batch
from hvdtrain.models.building import build
from hvdtrain.models.card import Card
from hvdtrain.optim.ema import Ema
from hvdtrain.optim.schedule import Schedule
from hvdtrain.optim.scheduled import ScheduledOptimizer
from hvdtrain.runtime.gradients.cut import Cut
from hvdtrain.tasks.mixing import draw_mix
from hvdtrain.training.cutting import choose_cut
from hvdtrain.training.separability import Traits
from tests.support.jobs import assert_same
from tests.support.trainers import lone_trainer, take_step

IMAGENET = 1_281_167
# Steps in an epoch; the micro-batch size at 8 and at 256 ranks; and the rate at some epochs.
LANDMARKS = {
    "resnet50": (625, (256, 16), {0: 2.048 / 5000, 4: 2.048 * 2501 / 5000, 8: 2.048, 49: 1.024, 90: 0}),
    "resnet50-goyal": (156, (32, 32), {0: 0.1, 2.5: 1.65, 5: 3.2, 29.99: 3.2, 30: 0.32, 60: 0.032, 80: 0.0032}),
    "resnet50-v2": (
        1251,
        (128, 16),
        {0: 0.005, 0.9: 0.005, 1: 0.104, 5: 0.5, 124: 0.25 * (1 + math.cos(math.pi / 5)), 600: 0},
    ),
    "resnet50-fast": (312, (512, 16), {0: 1.7e-4, 2: 1.7, 17: 0.85, 32: 0}),
    "resnet50-lars": (156, (64, 32), {0: 17 / 780, 5: 17, 24.5: 4.250075, 44: 1e-4}),
}


def make_optimizer(model, config):
    return ScheduledOptimizer(model, Schedule(config, IMAGENET)).optimizers[0]


def card(model="resnet50", classes=7, side=32):
    return Card(model, list(map(str, range(classes))), 3, side, side, side, [0.5], [0.25])


@pytest.mark.parametrize("recipe", LANDMARKS)
def test_the_schedule_at_its_landmarks(recipe):
    steps, sizes, rates = LANDMARKS[recipe]
    schedule = Schedule(load_config(recipe), IMAGENET)
    assert schedule.steps_per_epoch == steps
    assert {epoch: schedule.lr(int(epoch * steps)) for epoch in rates} == pytest.approx(rates)
    plan = SimpleNamespace(config=schedule.config, schedule=schedule, checkpoint=None)
    traits = Traits(trains_batch_norm=True, is_separable=False)
    assert [choose_cut(plan, ranks, traits).size for ranks in (1, 8, 256)] == [sizes[0], *sizes]


def test_the_learning_rate_scales_with_the_batch_unless_the_recipe_says_not_to():
    peaks = [Schedule(load_config(name, global_batch_size=256), IMAGENET).peak_lr for name in LANDMARKS]
    assert peaks == pytest.approx([0.256, 0.1, 0.125, 1.7 / 16, 17])


def test_progressive_resizing():
    schedule = Schedule(load_config("resnet50-fast"), IMAGENET)
    assert [schedule.image_size(epoch * 312) for epoch in (0, 23, 24, 26, 27, 31)] == [160, 160, 160, 192, 192, 192]


def test_goyal_s_initial_weights_and_decay():
    config = load_config("resnet50-goyal")
    model = build(card(classes=1000), config)
    zeroed = [name for name, weight in model.named_parameters() if name.endswith("weight") and not weight.any()]
    assert len(zeroed) == 16 and all(name.endswith("bn3.weight") for name in zeroed)
    assert model.fc.weight.std().item() == pytest.approx(0.01, rel=0.01)
    decayed, spared = make_optimizer(model, config).param_groups
    assert (len(decayed["params"]), decayed["weight_decay"], decayed["nesterov"]) == (53 + 2, 1e-4, True)
    assert (len(spared["params"]), spared["weight_decay"]) == (2 * 53, 0)


def test_nvidia_s_fan_in_initialisation():
    weight = build(card(), load_config("resnet50")).layer4[0].conv3.weight
    assert weight.std().item() == pytest.approx(math.sqrt(2 / 512), rel=0.01)


@pytest.mark.parametrize("name", ["resnet18", "squeezenet1_1", "mobilenet_v3_small", "googlenet", "mlp", "mnist_cnn"])
def test_the_head_fits_the_classes_and_dropout_can_be_turned_off_and_on(name):
    images = torch.randn(4, 3, 64, 64)
    steady, noisy = (build(card(name, side=64), Config(dropout=rate)).train() for rate in (0, 0.5))
    assert steady(images).shape == (4, 7)
    assert torch.equal(steady(images), steady(images)) and not torch.equal(noisy(images), noisy(images))
    assert steady.state_dict().keys() == noisy.state_dict().keys()


def test_lars_by_hand():
    layer = nn.Linear(2, 1)
    layer.weight.data, layer.bias.data = torch.tensor([[3.0, 4.0]]), torch.tensor([1.0])
    optimizer = make_optimizer(layer, Config(optimizer="lars", lr=10, weight_decay=0.2, no_decay_on="norm_and_bias"))
    layer.weight.grad, layer.bias.grad = torch.tensor([[0.0, 1.0]]), torch.tensor([0.01])
    optimizer.step()  # trust = 0.001 * 5 / (1 + 0.2 * 5), so the velocity is 0.025 * (0.6, 1.8)
    assert_same(layer.state_dict(), {"weight": torch.tensor([[2.985, 3.955]]), "bias": torch.tensor([0.9])}, 1e-6)
    for group in optimizer.param_groups:
        group["lr"] = 0
    optimizer.step()  # the momentum keeps the old rate, unlike torch's SGD
    assert_same(layer.state_dict(), {"weight": torch.tensor([[2.9715, 3.9145]]), "bias": torch.tensor([0.81])}, 1e-6)


def test_the_moving_average_is_that_of_torchvision_s_reference():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    ours = Ema(model, Schedule(load_config("resnet50-v2", ema_max_lag=None), 20 * 1024))  # 100 steps of warm-up
    decay = 1 - (1 - 0.99998) * 1024 * 32 / 600
    theirs = torch.optim.swa_utils.AveragedModel(
        model, avg_fn=lambda a, b, _: decay * a + (1 - decay) * b, use_buffers=True
    )
    for step in range(400):
        model[0].weight.data += 0.1
        model[1].running_mean += 0.1
        ours.update(step)
        if step % 32 == 0:
            theirs.update_parameters(model)
            theirs.n_averaged *= step >= 100
    for name in ("0.weight", "1.running_mean"):
        torch.testing.assert_close(ours.state[name], theirs.module.state_dict()[name])


@pytest.mark.parametrize(
    ("alphas", "theirs"),
    [((0.2, 0), v2.MixUp(alpha=0.2, num_classes=2)), ((0, 1), v2.CutMix(alpha=1.0, num_classes=2))],
)
def test_mixing_is_distributed_as_torchvision_s(alphas, theirs):
    torch.manual_seed(0)
    images, labels = torch.stack([torch.ones(3, 20, 20), torch.zeros(3, 20, 20)]), torch.tensor([0, 1])
    mixes = [draw_mix(*alphas, 20, 20, [0, step, 0]) for step in range(1000)]
    assert [mix.blend(images, images.flip(0))[0].mean().item() for mix in mixes] == pytest.approx(
        [m.weight for m in mixes], abs=1e-6
    )
    shares = [theirs(images, labels)[1][0, 0].item() for _ in mixes]
    assert ks_2samp(np.round([mix.weight for mix in mixes], 4), np.round(shares, 4), method="asymp").pvalue > 1e-3


@pytest.mark.parametrize("batch_size", [10, 3, 1])
@pytest.mark.parametrize("step", range(4))
def test_the_micro_batch_size_changes_no_pair(batch_size, step):
    config = Config(mixup=0.8, cutmix=1, label_smoothing=0.1, global_batch_size=10, momentum=0, schedule="constant")
    model = build(card("mnist_cnn"), Config(dropout=0))
    plain = copy.deepcopy(model)
    batch = Batch.of(torch.randint(0, 256, (10, 32, 32, 3), dtype=torch.uint8), torch.arange(10) % 7)
    take_step(
        lone_trainer(model, card(), config, 100, Cut(samples=10, count=1, size=10, call_size=batch_size)), batch, step
    )

    mix, images = draw_mix(0.8, 1, 32, 32, [0, step, 0]), (batch.images.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    labels = nn.functional.one_hot(batch.labels).float()
    labels = mix.weight * labels + (1 - mix.weight) * labels.roll(1, 0)
    nn.functional.cross_entropy(plain(mix.blend(images, images.roll(1, 0))), labels, label_smoothing=0.1).backward()
    assert_same(
        model.state_dict(), {name: weight - 0.1 * weight.grad for name, weight in plain.named_parameters()}, 1e-5
    )


@pytest.mark.parametrize("settings", [{}, {"warmup_epochs": 0.7}, {"ema_decay": 1}, {"ema_decay": 0}])
def test_the_average_knows_the_mean_step_of_its_weights(settings):
    counter = torch.nn.Linear(1, 1, bias=False)
    config = load_config(**{"epochs": 4, "global_batch_size": 2, "ema_decay": 0.9, "ema_steps": 3} | settings)
    average = Ema(counter, Schedule(config, 20))
    for step in range(40):
        counter.weight.data.fill_(step + 1)
        average.update(step)
        assert average.schedule.mean_step(step + 1) == pytest.approx(average.state["weight"].item(), abs=0.501)


def test_a_warm_up_by_epoch_wastes_no_epoch():
    schedule = Schedule(
        Config(lr=0.1, warmup_epochs=2.5, lr_by_epoch=True, global_batch_size=1, schedule="constant"), 10
    )
    assert [schedule.lr(step) for step in (0, 9, 10, 20, 30)] == pytest.approx([0.04, 0.04, 0.08, 0.1, 0.1])
