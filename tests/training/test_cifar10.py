"""cifar10.yaml, against airbench93's formulae written out plainly."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from hvdtrain import UserError, load_config, train
from hvdtrain.data import datasets, loader_setup, shared_index
from hvdtrain.data.loading.plan import BatchRequest
from hvdtrain.optim.schedule import Schedule
from hvdtrain.training.model_card import make_card
from tests.support.jobs import assert_same, summary, train_many, weights

SAMPLES, BATCH, STEPS = 24, 8, 12
PIXELS = np.random.RandomState(0).randint(0, 256, (SAMPLES + 4, 16, 16, 3), np.uint8)
LABELS = np.arange(len(PIXELS)) % 4
MEAN, STD = torch.tensor([0.4914, 0.4822, 0.4465]), torch.tensor([0.2470, 0.2435, 0.2616])
INPUTS = ((torch.tensor(PIXELS[:SAMPLES]) / 255 - MEAN) / STD).permute(0, 3, 1, 2)
PEAK = 1.5 * BATCH / 1024
SMALL = {
    "data_dir": "data.npz",
    "image_size": 16,
    "model_options": {"widths": [24, 32]},
    "global_batch_size": BATCH,
    "batch_size": BATCH,
    "epochs": 4,
    "warmup_epochs": 1,
    "final_lr": 0.07 * PEAK,
    "threads": 1,
}


@pytest.fixture(autouse=True)
def data():
    splits = {"x_train": PIXELS[:SAMPLES], "y_train": LABELS[:SAMPLES]}
    np.savez("data.npz", **splits, x_val=PIXELS[SAMPLES:], y_val=LABELS[SAMPLES:])


def go(**settings):
    return train(load_config("cifar10.yaml", **SMALL | {"run_dir": "run"} | settings))


def share_of_peak(step, total, warmup):
    return np.interp(step, [0, warmup, total], [0.2, 1, 0.07])


def forward(state, images):
    def normed(features, name):
        statistics = state[f"{name}.running_mean"], state[f"{name}.running_var"]
        return functional.gelu(
            functional.batch_norm(features, *statistics, None, state[f"{name}.bias"], True, 0.4, 1e-12)
        )

    features = functional.gelu(functional.conv2d(images, state["whitening.weight"], state["whitening.bias"]))
    for stage in ("stages.0", "stages.1"):
        features = functional.max_pool2d(functional.conv2d(features, state[f"{stage}.0.weight"], padding=1), 2)
        features = functional.conv2d(normed(features, f"{stage}.2"), state[f"{stage}.4.weight"], padding=1)
        features = normed(features, f"{stage}.5")
    return features.amax((2, 3)) @ state["head.weight"].T / 9


def plain_loop(start):
    """In the source's terms: a summed loss, and a rate and a decay for each 1,024 samples."""
    state = {name: tensor.clone() for name, tensor in start.items() if tensor.is_floating_point()}
    slow = {name: tensor.clone() for name, tensor in state.items()}
    learning = [name for name in state if name.endswith(("bias", ".0.weight", ".4.weight", "head.weight"))]
    velocity, scale = dict.fromkeys(learning, 0), 1024 * (1 + 1 / 0.15)
    for step in range(STEPS):
        epoch, place = divmod(step, SAMPLES // BATCH)
        rows = np.random.RandomState([0, epoch]).permutation(SAMPLES)[place * BATCH :][:BATCH]
        live = {name: state[name].clone().requires_grad_() for name in learning if epoch < 3 or "whitening" not in name}
        scores = forward(state | live, INPUTS[rows])
        functional.cross_entropy(scores, torch.tensor(LABELS[rows]), label_smoothing=0.2, reduction="sum").backward()
        for name, tensor in live.items():
            rate = 11.5 * (64 if name.startswith("stages") and name.endswith("bias") else 1)
            pull = (rate * tensor.grad + 0.0153 * BATCH * state[name]) / scale
            velocity[name] = 0.85 * velocity[name] + pull
            state[name] -= share_of_peak(step, STEPS, 3) * (pull + 0.85 * velocity[name])
        for name in state if step % 5 == 4 else ():
            keep = 0.95**5 * ((step + 1) / STEPS) ** 3
            slow[name] = keep * slow[name] + (1 - keep) * state[name]
            state[name] = slow[name].clone()
    return slow


def test_the_rate_of_every_step():
    schedule = Schedule(load_config("cifar10.yaml"), 50_000)
    expected = 11.5 / (1 + 1 / 0.15) * share_of_peak(np.arange(528), 528, int(0.23 * 528))
    assert [schedule.lr(step) for step in range(schedule.total_steps)] == pytest.approx(expected.tolist())


def test_a_run_gives_the_weights_of_a_plain_loop():
    go(flip=False, shift=0, max_steps=0)
    start = weights()
    go(flip=False, shift=0)
    expected = plain_loop(start)
    for name, tensor in expected.items():
        assert (weights()[name] - tensor).norm() <= 1e-3 * (tensor - start[name]).norm() + 1e-6 * tensor.norm(), name


def test_the_network_starts_by_whitening_and_passing_on():
    go(max_steps=0)
    filters = weights()["whitening.weight"]
    responses = functional.conv2d(INPUTS, filters[:12]).transpose(0, 1).flatten(1)
    torch.testing.assert_close(responses @ responses.T / responses.shape[1], torch.eye(12), atol=1e-3, rtol=0)
    assert torch.equal(filters[12:], -filters[:12])
    features = torch.randn(2, 24, 5, 5)
    torch.testing.assert_close(functional.conv2d(features, weights()["stages.1.0.weight"], padding=1)[:, :24], features)


def test_a_model_that_fails_on_the_data_is_named():
    class Picky(torch.nn.Sequential):
        def start_from_data(self, batches):
            raise ValueError(f"got {tuple(next(batches).shape)}")

    model = Picky(torch.nn.Flatten(), torch.nn.LazyLinear(4))
    with pytest.raises(UserError, match=r"failed in start_from_data: ValueError: got \(24, 3, 16, 16\)"):
        train(load_config("cifar10.yaml", **SMALL | {"model_options": {}}), model=lambda num_classes: model)


def test_flips_alternate_and_shifts_reflect():
    config = load_config("cifar10.yaml", **SMALL)
    index = shared_index.find_index(config, print, int)
    dataset = datasets.of_index(index)
    reader = loader_setup.make_reader(config, dataset, make_card(config, dataset, None, False))
    padded = functional.pad(torch.tensor(PIXELS).permute(0, 3, 1, 2), (2,) * 4, "reflect").permute(0, 2, 3, 1).numpy()
    variants = {
        padded[row, top : top + 16, left : left + 16][:, ::way].tobytes(): (row, way, top, left)
        for row in range(SAMPLES)
        for way in (1, -1)
        for top, left in np.ndindex(5, 5)
    }
    first_ways, shifts, images = set(), Counter(), np.empty_like(PIXELS[:SAMPLES])
    for epoch in range(30):
        reader.read(BatchRequest(np.roll(np.arange(SAMPLES), epoch), 16, epoch), images, {})
        for row, way, *shift in (variants[image.tobytes()] for image in images):
            first_ways.add((row, way * (-1) ** epoch))
            shifts[tuple(shift)] += 1
    assert len(first_ways) == SAMPLES and {way for _, way in first_ways} == {1, -1}
    assert len(shifts) == 25 and max(shifts.values()) < 2 * 30 * SAMPLES / 25
    unflipped = replace(reader, training=replace(reader.training, flip=False))
    unflipped.read(BatchRequest(np.arange(SAMPLES), 16, 0), images, {})
    assert {variants[image.tobytes()][1] for image in images} == {1}


@pytest.mark.ci
def test_it_resumes_exactly_on_ranks_and_goes_on_with_fewer():
    base = SMALL | {"config": "cifar10.yaml", "epochs": 6, "batch_size": 4}
    cuts = [base | {"run_dir": "run", "max_steps": step} for step in (3, 11, None)]
    others = [base | {"run_dir": "fewer", "max_steps": 7}, base | {"run_dir": "gossip", "sync": "gossip"}]
    train_many(2, [base | {"run_dir": "whole"}, *cuts, *others])
    assert_same(weights(), weights("whole"))
    go(epochs=6, run_dir="fewer", batch_size=4)
    assert summary("fewer")["step"] == summary("gossip")["step"] == 18
    torch.testing.assert_close(weights("fewer")["head.weight"], weights()["head.weight"], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_its_weights_are_put_to_use_without_naming_the_model(hvdtrain):
    trained = go(max_steps=6).summary
    Image.fromarray(PIXELS[-1]).save("last.png")
    evaluated = json.loads(hvdtrain("evaluate", "run", "--json").out)
    assert evaluated["val_loss"] == pytest.approx(trained["val_loss"], abs=1e-5)
    hvdtrain("export", "run", "model.pt2")
    scores = torch.export.load("model.pt2").module()(torch.tensor(PIXELS[SAMPLES:]).permute(0, 3, 1, 2) / 255)
    loss = functional.cross_entropy(scores, torch.tensor(LABELS[SAMPLES:]))
    assert loss.item() == pytest.approx(trained["val_loss"], abs=1e-4)
    (predicted,) = json.loads(hvdtrain("predict", "run", "last.png", "--json").out)
    assert predicted["predictions"][0]["probability"] == pytest.approx(scores[-1].softmax(0).max().item(), abs=1e-4)
