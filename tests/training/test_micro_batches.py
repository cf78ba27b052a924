"""Who chooses the micro-batch size, what may change it, and recomputing activations so that it need not change."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

from hvdtrain import UserError, load_config, train
from hvdtrain.data.loading.loader import Batch
from hvdtrain.models.building import build
from hvdtrain.models.card import Card
from hvdtrain.models.frozen_layers import trains_batch_norm
from hvdtrain.runtime.gradients.cut import Cut
from hvdtrain.training.recomputing import recomputable_blocks
from tests.support import models, stateful
from tests.support.jobs import PROJECT, assert_same, saved_steps, summary, train_many, weights
from tests.support.trainers import lone_trainer

TINY = "tests.support.models:tiny"


@pytest.fixture
def fit(digits):
    def fit(run_dir="run", own_model=None, **settings):
        usual = {"data_dir": digits, "global_batch_size": 64, "max_steps": 2, "run_dir": run_dir}
        train(load_config("mnist.yaml", **usual | settings), model=own_model)
        return summary(run_dir)

    return fit


def log(run_dir="run"):
    return Path(run_dir, "logs/train.log").read_text()


def test_the_first_start_lowers_it_for_the_ranks_and_says_how_to_repeat_the_run(digits, fit):
    base = {"data_dir": digits, "model": TINY, "global_batch_size": 64, "max_steps": 2}
    runs = {
        "lowered": base,
        "floored": base | {"global_batch_size": 24},
        "typed": base | {"micro_batch_size": 64},
        "deterministic": base | {"deterministic": True},
        "gossip": base | {"global_batch_size": 24, "sync": "gossip"},
    }
    job = train_many(2, [settings | {"run_dir": name} for name, settings in runs.items()])
    assert [summary(name)["micro_batch_size"] for name in list(runs)[:4]] == [32, 24, 64, 64]
    assert "pass --micro-batch-size 32." in log("lowered") and "idle" not in log("lowered")
    assert "1 of the 2 ranks is idle" in log("floored") and "--micro-batch-size 12 (BatchNorm" in log("floored")
    (error,) = job.errors
    assert "gossip" in error and "--micro-batch-size 12" in error

    train(load_config("lowered/config.yaml", run_dir="repeated"))
    assert_same(weights("repeated"), weights("lowered"), 1e-6)
    assert fit("lowered", model=TINY, max_steps=4)["micro_batch_size"] == 32  # on one rank now
    fit("whole", model=TINY, max_steps=4, micro_batch_size=32)
    assert_same(weights("lowered"), weights("whole"), 1e-6)


def test_a_resume_changes_it_only_when_asked_and_records_that(fit):
    fit(model=TINY, micro_batch_size=32)
    assert fit(model=TINY, max_steps=3)["micro_batch_size"] == 32
    with pytest.raises(UserError, match=r"32 does not fit --batch-size 16.*--micro-batch-size 16"):
        fit(model=TINY, max_steps=4, batch_size=16)
    changed = fit(model=TINY, max_steps=4, micro_batch_size=16)
    assert (changed["micro_batch_size"], changed["micro_batch_size_changed_at"]) == (16, [3])


def smooth_with(*layers):
    return lambda num_classes: nn.Sequential(*models.smooth(num_classes), *copy.deepcopy(layers))


class Centring(nn.Module):
    def forward(self, logits):
        return logits - logits.mean(0) if self.training else logits


@pytest.mark.parametrize(
    "settings",
    [
        {"own_model": smooth_with(nn.Dropout(0.001))},
        {"own_model": smooth_with(nn.BatchNorm1d(10))},
        {"own_model": smooth_with(Centring())},
        {"own_model": smooth_with(stateful.Drifting())},
        {"own_model": smooth_with(), "loss": "tests.support.stateful:OverPairs"},
        {"own_model": smooth_with(), "deterministic": True},
    ],
    ids=["dropout", "batch norm", "own layer", "state", "loss", "deterministic"],
)
def test_a_micro_batch_is_never_split_where_that_would_change_the_result(settings, fit):
    with pytest.raises(UserError, match="does not fit --batch-size 8"):
        fit(**settings, micro_batch_size=32, batch_size=8)


def test_elsewhere_batch_size_splits_it_and_changes_no_mixing(fit):
    settings = {"own_model": smooth_with(), "mixup": 1, "micro_batch_size": 32}
    split = fit("split", **settings, batch_size=5)
    fit(**settings)
    assert (split["batch_size"], split["micro_batch_size"]) == (5, 32)
    assert_same(weights("split"), weights(), 1e-6)


@pytest.mark.parametrize("flag", [{"sync": "gossip"}, {"fp16_allreduce": True}])
def test_deterministic_refuses_what_depends_on_the_ranks(flag, fit):
    with pytest.raises(UserError, match="Choose one of the two"):
        fit(deterministic=True, **flag)


@pytest.mark.parametrize("recipe", sorted(path.name for path in PROJECT.glob("configs/*.yaml")))
def test_every_recipe_but_that_of_gossip_names_its_size(recipe):
    assert bool(load_config(recipe).max_batch_size) == ("gossip" not in recipe)


@pytest.fixture
def short_of_memory(monkeypatch):
    """From step `after` on, a forward call fails that keeps over `share` of what one had kept before."""

    def limit(share, after):
        forward = torch.nn.Module.__call__
        usual = []

        def limited(model, *inputs, **options):
            if type(model).__name__ != "ResNet" or not model.training or not Path("run/config.yaml").exists():
                return forward(model, *inputs, **options)
            kept = []
            with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
                outputs = forward(model, *inputs, **options)
            usual.append(sum(each.nbytes for each in kept if len(each) == len(inputs[0])))
            if len(usual) > after and usual[-1] > share * usual[0]:
                raise models.OUT_OF_MEMORY_SHAPES[0]
            return outputs

        monkeypatch.setattr(torch.nn.Module, "__call__", limited)

    return limit


RESNET = {"model": "resnet18", "global_batch_size": 40, "max_steps": 3, "threads": 1, "image_size": 32}


def fit_resnet(photos, run_dir="run", **settings):
    train(load_config("resnet50.yaml", data_dir=photos, run_dir=run_dir, **RESNET | settings))
    return summary(run_dir)


def test_recovery_recomputes_first_and_the_result_keeps_its_bits(photos, short_of_memory):
    fit_resnet(photos, "roomy")
    short_of_memory(0.9, after=1)
    assert fit_resnet(photos)["micro_batch_size"] == 40
    assert "recompute activations from now on" in log()
    assert_same(weights(), weights("roomy"))


@pytest.mark.ci
def test_then_it_halves_a_size_that_was_not_typed(photos, short_of_memory):
    short_of_memory(0.4, after=1)
    finished = fit_resnet(photos)
    assert (finished["micro_batch_size"], finished["micro_batch_size_changed_at"]) == (20, [1])
    assert "which changes the result" in log()


@pytest.mark.ci
def test_and_saves_and_stops_where_it_was(photos, short_of_memory):
    short_of_memory(0.4, after=1)
    with pytest.raises(UserError, match="--micro-batch-size 20"):
        fit_resnet(photos, micro_batch_size=40)
    assert saved_steps() == [1]


def test_recomputing_is_refused_for_a_model_without_blocks(fit):
    with pytest.raises(UserError, match="finds no blocks"):
        fit(model=TINY, recompute_activations=True)


LARGER = ["densenet121", "efficientnet_b0", "shufflenet_v2_x0_5", "regnet_y_400mf", "timm/test_byobnet"]


@pytest.mark.parametrize(
    "name",
    ["airbench93", "timm/test_resnet", "timm/test_convnext", *(pytest.param(n, marks=pytest.mark.ci) for n in LARGER)],
)
def test_recomputing_keeps_less_and_changes_no_bit(name):
    dropping = {"drop_path": 0.3} if name.startswith("timm") else {}
    config = load_config("resnet50.yaml", global_batch_size=8, warmup_epochs=0, image_size=32, **dropping)
    card = Card(name, list("abc"), 3, 32, 32, 32, [0.5], [0.25])
    batch = Batch.of(torch.randint(0, 256, (8, 32, 32, 3), dtype=torch.uint8), torch.arange(8) % 3)

    def after_a_step(recomputes):
        model = build(card, config)
        assert recomputable_blocks(model)
        cut = Cut.at(8, 4, trains_batch_norm=trains_batch_norm(model))
        trainer = lone_trainer(model, card, config, 100, cut, recomputes)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.nbytes) or each, lambda each: each):
            trainer.step(batch)
        return model.state_dict(), sum(kept)

    (usual, kept), (recomputed, kept_less) = after_a_step(False), after_a_step(True)
    assert_same(recomputed, usual)
    assert kept_less < 0.8 * kept
