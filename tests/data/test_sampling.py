"""RandAugment, bicubic crops and balanced sampling."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import numpy as np
import pytest
from PIL import Image
from scipy.stats import ks_2samp
from timm.data import rand_augment_transform

from hvdtrain import load_config, train
from hvdtrain.data.augment.policies import Augmentation, crop_box
from hvdtrain.data.loading.decoding import Picture
from hvdtrain.data.loading.plan import StepPlan
from hvdtrain.models.card import read_weights
from hvdtrain.runtime.gradients.cut import split_evenly
from tests.support.jobs import assert_same, weights

PIXELS = np.random.RandomState(0).randint(40, 200, (16, 16, 3), np.uint8)
FILL = (124, 116, 104)


def augmented(seed, pixels=PIXELS, **settings):
    out = np.empty((16, 16, pixels.shape[2]), np.uint8)
    Augmentation(1, erase_colour=FILL, interpolation="bicubic", **settings).apply(
        Picture(pixels), 16, Random(seed), out
    )
    return out


@pytest.mark.parametrize("policy", ["rand-m7-mstd0.5-inc1", "rand-m3-n3-p1-tweights"])
def test_rand_augment_is_distributed_as_timm_s(policy):
    random.seed(0)
    np.random.seed(0)
    augment = rand_augment_transform(policy, {"img_mean": FILL, "interpolation": Image.Resampling.BICUBIC})
    theirs = np.array([augment(Image.fromarray(PIXELS)) for _ in range(1000)], int)
    ours = np.array([augmented(seed, rand_augment=policy) for seed in range(1000)], int)
    for measure in (lambda images: images, lambda images: abs(images - PIXELS), lambda images: images == FILL):
        assert ks_2samp(*(measure(each).mean((1, 2, 3)) for each in (ours, theirs)), method="asymp").pvalue > 1e-3


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., :1]], ids=["colour", "grey"])
def test_rand_augment_is_the_same_on_threads_and_leaves_the_global_generators_alone(pixels):
    def make(seed):
        return augmented(seed, pixels, rand_augment="rand-m9-n4-mstd2-inc1").tobytes()

    before = random.getstate(), np.random.get_state()[2]
    with ThreadPoolExecutor(4) as threads:
        images = list(threads.map(make, range(200)))
    assert images == list(map(make, range(200))) and len(set(images)) > 120
    assert (random.getstate(), np.random.get_state()[2]) == before


def test_a_bicubic_crop_is_pillow_s():
    top, left, height, width = crop_box(16, 16, 0.08, Random(1))
    crop = Image.fromarray(PIXELS[top : top + height, left : left + width])
    assert crop.size != (16, 16)
    expected = np.array(crop.resize((16, 16), Image.Resampling.BICUBIC), int)
    assert abs(augmented(1, random_crop=True) - expected).max() <= 2


def test_balanced_sampling_evens_a_long_tail_on_any_ranks():
    labels = np.repeat([0, 1, 3, 0], [100, 25, 5, 50])
    rows = np.arange(10, 130)  # the others are held out

    def epoch(number, ranks):
        steps = range(10 * number, 10 * number + 10)
        plans = [(StepPlan(rows, 12, seed=1, balance_by=labels), own) for own in split_evenly(12, -(-12 // ranks))]
        return np.concatenate([plan.request(step, own, 1).rows for step in steps for plan, own in plans])

    first, second = epoch(0, 1), epoch(1, 1)
    assert np.array_equal(second, epoch(1, 5)) and set(first) != set(second) and set(first) <= set(rows)
    assert Counter(labels[first]) == {0: 40, 1: 40, 3: 40}
    assert [set(Counter(first[labels[first] == label]).values()) for label in (0, 1, 3)] == [{1}, {1, 2}, {8}]


@pytest.mark.ci
def test_each_setting_reaches_training_and_a_resume_is_exact(photos):
    small = {"model": "tests.support.models:convolutional", "image_size": 32, "global_batch_size": 12, "batch_size": 12}
    settings = {"rand_augment": "rand-m9", "interpolation": "bicubic", "balanced_sampling": True}

    def trained(run_dir, max_steps=2, without=None):
        chosen = {name: value for name, value in settings.items() if name != without}
        train(load_config(data_dir=photos, run_dir=run_dir, max_steps=max_steps, **small, **chosen))
        return weights(run_dir)

    trained("run", max_steps=1)
    assert_same(trained("run"), trained("whole"))
    assert not any(trained(name, without=name)["0.weight"].equal(weights()["0.weight"]) for name in settings)
    assert read_weights(Path("run/model.safetensors"))[1].interpolation == "bicubic"
