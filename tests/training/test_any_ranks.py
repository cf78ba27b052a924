"""The result follows the micro-batch size and not the ranks: to rounding, and with --deterministic to the bit."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from hvdtrain.runtime.seeding import seed_generators
from tests.support import gpus, reference, stateful
from tests.support.jobs import PYTHON, assert_same, assert_same_bits, metrics, summary, train_many, weights
from tests.support.marks import slow

DETERMINISTIC = {"deterministic": True, "log_steps": 1, "num_workers": 0}
# 23 samples in micro-batches of 5 are 4 + 5 + 4 + 5 + 5.
UNEVEN = DETERMINISTIC | {
    "global_batch_size": 23,
    "micro_batch_size": 5,
    "batch_size": 12,
    "max_steps": 4,
    "warmup_epochs": 0,
}
EMA = {"ema_half_life": 2, "ema_steps": 1}


def small_runs(digits):
    base = UNEVEN | {"data_dir": digits, "val_batch_size": 7}
    everything = {
        "model": "tests.support.stateful:with_everything",
        "loss": "tests.support.stateful:OverPairs",
        "own_hook": ("Shaking", {}),
    }
    return {
        "everything": base | everything | EMA | {"mixup": 0.5, "cutmix": 1, "clip_grad_norm": 0.1},
        "idle": base | {"model": "tests.support.models:tiny", "micro_batch_size": 12, "optimizer": "lars"},
        "branches": base | {"own_model": ("Branching", {}), "optimizer": "adamw", "lr": 0.01},
        "overflowing": base | {"model": "tests.support.stateful:with_statistics", "precision": "fp16", "lr": 1},
    }


def architectures(photos):
    base = UNEVEN | {"config": "resnet50.yaml", "data_dir": photos, "image_size": 32, "max_steps": 3}
    vit = {"model": "timm/test_vit", "model_options": {"img_size": 32}, "optimizer": "adamw", "lr": 0.01}
    return {
        "resnet": base | EMA | {"model": "resnet18", "mixup": 0.2, "cutmix": 1, "clip_grad_norm": 1, "repeats": 2},
        "mobilenet": base | {"model": "mobilenet_v3_small", "trivial_augment": True, "random_erasing": 0.5},
        "vit": base | vit | {"drop_path": 0.3, "precision": "bf16"},
        "convnext": base | {"model": "timm/test_convnext", "drop_path": 0.3, "optimizer": "lamb", "lr": 0.01},
    }


def assert_all_have_the_bits_of_one_rank(runs, all_ranks, python=lambda ranks: (PYTHON,)):
    """One further run of each goes on by a step at each number of ranks."""
    for turn, ranks in enumerate(all_ranks, 1):
        whole = [settings | {"run_dir": f"{name}-{ranks}"} for name, settings in runs.items()]
        until = {} if turn == len(all_ranks) else {"max_steps": min(turn, 2)}
        moving = [settings | until | {"run_dir": f"{name}-moving"} for name, settings in runs.items()]
        job = train_many(ranks, whole + moving, python(ranks))
        assert not job.errors
    for name in runs:
        for ranks in all_ranks[1:]:
            assert summary(f"{name}-{ranks}")["world_size"] == ranks
            assert_same_bits(f"{name}-{ranks}", f"{name}-1")
            assert losses(f"{name}-{ranks}") == losses(f"{name}-1")
        assert_same(weights(f"{name}-moving"), weights(f"{name}-1"))
        assert summary(f"{name}-moving")["val_loss"] == summary(f"{name}-1")["val_loss"]


def losses(run_dir):
    return [(line["train_loss"], line["train_top1"]) for line in metrics(run_dir, having="train_loss")]


def test_one_rank_and_three_give_the_same_bits(digits):
    assert_all_have_the_bits_of_one_rank(small_runs(digits), [1, 3])
    assert "1 of the 3 ranks is idle" in Path("idle-3/logs/train.log").read_text()
    assert "is slow" not in Path("idle-3/logs/train.log").read_text()


@pytest.mark.parametrize("all_ranks", [pytest.param([1, 2], marks=pytest.mark.ci), slow([1, 5, 2, 4, 3])], ids=str)
def test_several_architectures_give_the_same_bits(all_ranks, digits, photos):
    assert_all_have_the_bits_of_one_rank(small_runs(digits) | architectures(photos), all_ranks)


@pytest.mark.gpu
@pytest.mark.ci
def test_gpus_give_the_same_bits(digits):
    runs = {name: settings | {"device": "cuda"} for name, settings in small_runs(digits).items()}
    del runs["branches"]
    assert_all_have_the_bits_of_one_rank(runs, [1, 3], lambda ranks: gpus.WITH_OWN_GPU if ranks > 1 else gpus.ON_GPU)


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.ci)])
def test_normalisation_and_dropout_are_those_of_a_plain_loop_that_accumulates(ranks, digits):
    settings = reference.SETTINGS | {"model": "tests.support.stateful:with_statistics", "data_dir": digits}
    train_many(ranks, [settings | {"micro_batch_size": 13, "max_steps": 5, "run_dir": "run"}])

    model = reference.seeded(lambda: stateful.with_statistics(10))
    norms = [each for layer in model if "Norm" in type(layer).__name__ for each in layer.parameters()]
    others = [each for each in model.parameters() if each not in set(norms)]
    groups = [{"params": others}, {"params": list(dict.fromkeys(norms)), "weight_decay": 0}]
    optimizer = torch.optim.SGD(groups, 0.05, momentum=0.9, nesterov=True, weight_decay=0.01)
    for step, (inputs, labels) in enumerate(reference.batches(5)):
        optimizer.zero_grad()
        for number, rows in enumerate(np.split(np.arange(50), [12, 25, 37])):
            seed_generators([0, step, number], torch.device("cpu"))
            loss = cross_entropy(model(inputs[rows]), labels[rows], label_smoothing=0.1, reduction="sum")
            (loss / 50).backward()
        for group in optimizer.param_groups:
            group["lr"] = reference.rate(step)
        optimizer.step()
    assert_same(weights(), model.state_dict(), 1e-5)


def test_an_overflow_in_one_micro_batch_leaves_the_statistics_of_all_ranks_alone(digits):
    base = UNEVEN | {"data_dir": digits, "own_model": ("Overflowing", {"samples": 12}), "precision": "fp16"}
    job = train_many(2, [base | {"run_dir": "run", "micro_batch_size": 12, "max_steps": 1}])
    assert not job.errors
    assert weights()["1.num_batches_tracked"] == 0 and not weights()["1.running_mean"].any()
