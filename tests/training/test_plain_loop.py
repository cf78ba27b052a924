"""A user's model, optimizer or data set gives what it gives in a plain PyTorch loop, or is refused at the start."""

import copy
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy

from hvdtrain import Config, UserError, train
from hvdtrain.evaluation import classifier, export
from hvdtrain.models import pretrained
from hvdtrain.models.card import read_weights
from tests.support import awkward
from tests.support.awkward import CASES
from tests.support.jobs import assert_same, train_many
from tests.support.using import evaluation

pytestmark = pytest.mark.ci
STEPS, LR, EMA_WEIGHT = 6, 0.05, 0.5
SETTINGS = {"image_size": 8, "random_crop": False, "flip": False, "mean": [0.5], "std": [0.5], "threads": 1, "seed": 5}
SETTINGS |= {"epochs": STEPS, "val_epochs": 2, "global_batch_size": 12, "lr": LR, "schedule": "constant"}
EMA = {"ema_half_life": 1, "ema_steps": 1}


def items(seed):
    patterns = np.random.RandomState(0).randint(60, 200, (3, 8, 8, 3))
    noise = np.random.RandomState(seed).randint(-50, 50, (12, 8, 8, 3))
    return [((patterns[row % 3] + noise[row]).astype(np.uint8), row % 3) for row in range(12)]


def as_batch(pairs):
    pixels, labels = zip(*pairs, strict=True)
    return torch.tensor(np.stack(pixels)).permute(0, 3, 1, 2).contiguous() / 255, torch.tensor(labels)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("folders")
    for split, seed in (("train", 1), ("val", 2)):
        for row, (pixels, label) in enumerate(items(seed)):
            (root / split / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / split / str(label) / f"{row}.png")
    return root


def plain_loop(case, with_ema, monkeypatch):
    """The state to publish, and its logits for the validation images."""
    monkeypatch.setattr(awkward, "BACKBONE", copy.deepcopy(awkward.BACKBONE))
    pixels, labels = as_batch(items(1))
    torch.manual_seed(SETTINGS["seed"])
    model = case.model(3)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        model.eval()(pixels)
    model.train()
    if case.stays_in_eval_mode:
        model.get_submodule(case.stays_in_eval_mode).eval()
    optimizer = case.optimizer([each for each in model.parameters() if each.requires_grad], LR)
    getattr(optimizer, "train", lambda: None)()
    parameters = dict(model.named_parameters(remove_duplicate=False))
    ema = {}
    for _ in range(STEPS):
        optimizer.zero_grad()
        cross_entropy(model(2 * pixels - 1), labels).backward()
        optimizer.step()
        for name, value in copy.deepcopy(model.state_dict()).items():
            is_averaged = name in ema and (name in parameters or ".running_" in name)
            ema[name] = ema[name].lerp(value, EMA_WEIGHT) if is_averaged else value
    getattr(optimizer, "eval", lambda: None)()
    if with_ema:
        model.load_state_dict(ema)
    state = copy.deepcopy(model.state_dict())
    model.eval()
    with torch.no_grad():
        return state, model(2 * as_batch(items(2))[0] - 1)


def name_of(factory):
    return f"{factory.__module__}:{factory.__name__}"


def fit(case, run_dir, **settings):
    names = {"model": name_of(case.model), "optimizer": name_of(case.optimizer), "batch_size": case.batch_size}
    config = Config(**SETTINGS | names | settings, run_dir=run_dir)
    return train(config, train_data=case.dataset(items(1)), val_data=case.dataset(items(2))).summary


def exported(run_dir):
    loaded = classifier.load(pretrained.fetch(run_dir, None, True), Config(channels_last=False), torch.device("cpu"))
    export.export(loaded.model, loaded.card, export.FORMATS["pt2"], Path("model.pt2").absolute())
    return torch.export.load("model.pt2").module()


def published(run_dir):
    return read_weights(Path(run_dir, "model.safetensors"))[0]


@pytest.mark.parametrize("with_ema", [False, True], ids=["", "ema"])
@pytest.mark.parametrize("name", CASES)
def test_training_resuming_evaluating_and_exporting_match_a_plain_loop(name, with_ema, folders, monkeypatch):
    case, settings = CASES[name], EMA if with_ema else {}
    backbone = copy.deepcopy(awkward.BACKBONE.state_dict())
    logged = fit(case, "whole", **settings)
    fit(case, "resumed", max_steps=3, **settings)
    fit(case, "resumed", **settings)
    scored = evaluation("whole", "--val-dir", folders / "val").facts
    assert_same(awkward.BACKBONE.state_dict(), backbone)

    state, logits = plain_loop(case, with_ema, monkeypatch)
    pixels, labels = as_batch(items(2))
    assert_same(published("whole"), state, 1e-5)
    assert_same(published("resumed"), published("whole"))
    assert logged["val_loss"] == pytest.approx(float(cross_entropy(logits, labels)), abs=1e-5)
    assert scored["val_loss"] == pytest.approx(logged["val_loss"], abs=1e-5)
    if case.exports:
        torch.testing.assert_close(exported("whole")(pixels), logits, atol=1e-4, rtol=0)


def test_state_that_ranks_must_share_resumes_exactly_on_two(folders):
    runs, names = [], ["growing_buffer", "buffer_that_starts_as_none", "calibrated", "extra_state", "schedule_free"]
    for name in names:
        case = CASES[name]
        settings = SETTINGS | EMA | {"model": name_of(case.model), "optimizer": name_of(case.optimizer)}
        settings |= {"config": None, "data_dir": folders, "batch_size": 6}
        runs += [settings | {"run_dir": f"{name}/whole"}]
        runs += [settings | {"run_dir": f"{name}/resumed", "max_steps": steps} for steps in (3, STEPS)]
    assert "raised in" not in train_many(2, runs).output
    for name in names:
        assert_same(published(f"{name}/resumed"), published(f"{name}/whole"))


def test_a_recipe_s_initialisation_spares_what_is_frozen():
    with pytest.raises(UserError, match="--init would do nothing"):  # its only convolution is frozen
        fit(CASES["frozen_body"], "run", init="he_fan_in", max_steps=1)


class FeaturesFirst(nn.Linear):
    def __init__(self, num_classes):
        super().__init__(awkward.PIXELS, num_classes)

    def forward(self, images):
        return images.flatten(1), super().forward(images.flatten(1))


class WithoutItsHead(FeaturesFirst):
    def forward(self, images):
        return images.flatten(1)


class FeaturesFirstInTraining(FeaturesFirst):
    def forward(self, images):
        return super().forward(images)[not self.training :]


class WithUnsavedScale(FeaturesFirst):
    scale = None

    def forward(self, images):
        self.scale = self.scale or float(images.std())
        return super().forward(images / self.scale)[1]


class WithLateBuffer(FeaturesFirst):
    def forward(self, images):
        self.register_buffer("latest", images.mean())
        return super().forward(images)[1]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (FeaturesFirst, "first output .* has 192 columns for 3 classes"),
        (FeaturesFirstInTraining, "first output .* has 192 columns for 3 classes"),
        (WithoutItsHead, "first output .* has 192 columns for 3 classes"),
        (WithUnsavedScale, "gives other logits after its state_dict.. is loaded"),
        (WithLateBuffer, "cannot load the state that it saves.*latest"),
    ],
)
def test_a_model_whose_result_would_be_wrong_is_refused(model, message):
    with pytest.raises(UserError, match=message):
        fit(awkward.Case(model), "run")
    assert not Path("run/metrics.jsonl").exists()


MODULE_GENERATOR = np.random.default_rng(0)


class Drawing:
    """Each channel of an image is a number from another generator of its own."""

    def __init__(self):
        self.targets = [row % 3 for row in range(12)]
        self.generators = {"python": random.Random(0), "torch": torch.Generator()}
        self.handle = None

    def __len__(self):
        return 12

    def __getitem__(self, row):
        self.handle = self.handle or threading.Lock()  # as a file that is opened at first use, it cannot be pickled
        by_torch = float(torch.rand((), generator=self.generators["torch"]))
        numbers = torch.tensor([MODULE_GENERATOR.random(), self.generators["python"].random(), by_torch])
        return numbers.view(3, 1, 1).expand(3, 8, 8), self.targets[row]


def test_a_data_set_s_own_generators_repeat_no_draw_and_resume_exactly():
    settings = {name: value for name, value in SETTINGS.items() if name not in ("mean", "std")}

    def drawn(run_dir, *stages, num_workers):
        steps = []

        def loss(logits, labels, images):
            steps.append(images[:, :, 0, 0])
            return cross_entropy(logits, labels, reduction="none")

        for max_steps in stages:
            config = Config(**settings, batch_size=12, num_workers=num_workers, max_steps=max_steps, run_dir=run_dir)
            train(config, model=awkward.plain, loss=loss, train_data=Drawing(), val_data=Drawing())
        return torch.cat(steps[-STEPS:])

    alone = drawn("alone", STEPS, num_workers=0)
    assert alone.unique().numel() == STEPS * 12 * 3
    assert torch.equal(drawn("resumed", 2, STEPS, num_workers=2), alone)
