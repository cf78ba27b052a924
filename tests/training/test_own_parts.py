"""A researcher's own loss, optimizer, transform and hooks keep the run's guarantees, or are told which they lose."""

import json
import os
import random
import re
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy

from hvdtrain import UserError, load_config, train
from hvdtrain.runtime.state import checkpoints
from tests.support import parts, reference
from tests.support.jobs import assert_same, metrics, saved_steps, summary, train_many, weights
from tests.support.samples import digit_arrays

OWN = {
    "model": "tests.support.parts:TwoHeads",
    "loss": "tests.support.parts:Taught",
    "optimizer": "tests.support.parts:NoisyMomentum",
    "transform": "tests.support.parts:jitter",
    "model_options": {"width": 12},
    "loss_options": {"share": 0.25},
    "optimizer_options": {"noise": 0.01},
    "transform_options": {"degrees": 20},
}
SHORT = reference.SETTINGS | {"model": OWN["model"], "label_smoothing": 0, "batch_size": 50, "max_steps": 6}


@pytest.fixture
def fit(digits):
    def fit(run_dir="run", settings=(), **objects):
        return train(load_config("mnist.yaml", **SHORT | dict(settings), data_dir=digits, run_dir=run_dir), **objects)

    return fit


def as_flags(settings):
    for name, value in settings.items():
        yield f"--{name}"
        yield from (f"{key}={each}" for key, each in value.items()) if isinstance(value, dict) else [value]


def per_sample(outputs, labels, images):
    return cross_entropy(outputs[0], labels, reduction="none")


@pytest.mark.ci
def test_the_weights_are_the_same_on_any_ranks_passes_and_workers_and_across_a_kill(fit, digits, hvdtrain):
    own = OWN | {"max_steps": 14, "checkpoint_steps": 4}
    settings = SHORT | own | {"data_dir": digits}
    command = ["train", "--config", "mnist.yaml", *as_flags(settings)]
    fit("plain", own)
    assert "WARNING: The " not in Path("plain/logs/train.log").read_text()
    os.environ["KILL_AT"] = "11"
    hvdtrain(*command, "--run-dir", "killed", code=-9)
    del os.environ["KILL_AT"]
    assert saved_steps("killed")[-1] in (4, 8)
    shutil.copytree("killed", "moved-to-three")
    hvdtrain(*command, "--run-dir", "killed", "--num-workers", 2)
    assert_same(weights("killed"), weights("plain"))

    fit("passes", own | {"batch_size": 7})
    hooked = {"run_dir": "hooked", "own_hook": ("Counting", {"stop_at": 13, "rank": 2}), "best_by": "earliness"}
    hooked["val_dir"] = digits
    runs = [{"run_dir": "three", "batch_size": 5}, {"run_dir": "moved-to-three"}, hooked]
    train_many(3, [settings | run for run in runs])
    for run in ("passes", "three", "moved-to-three"):
        assert_same(weights(run), weights("plain"), 1e-5)
    assert summary("three")["world_size"] == 3
    for term in ("train_loss_hard", "train_loss_soft"):
        one, three = ([line[term] for line in metrics(run, having=term)] for run in ("plain", "three"))
        assert one and one == pytest.approx(three, abs=1e-5)
    assert [summary("hooked")[key] for key in ("step", "stop_reason", "best_step")] == [13, "hook", 12]

    fit("straighter", own | {"transform_options": {"degrees": 1}})
    assert (weights("straighter")["head.weight"] - weights("plain")["head.weight"]).abs().max() > 1e-3


def test_the_maths_is_that_of_a_plain_loop(fit):
    loss = parts.Taught(10)
    fit(loss=loss, optimizer=parts.NoisyMomentum)
    model = reference.seeded(partial(parts.TwoHeads, 10))
    optimizer = parts.NoisyMomentum([{"params": model.parameters()}], 1, 0.9, model)
    assert loss.training and all(each.requires_grad for each in loss.parameters())  # the run took a copy
    for step, (inputs, labels) in enumerate(reference.batches(6)):
        for group, ratio in zip(optimizer.param_groups, (1, 2), strict=True):
            group["lr"] = ratio * reference.rate(step)
        optimizer.zero_grad()
        sum(loss.eval()(model(inputs), labels, inputs).values()).mean().backward()
        optimizer.step()
    assert_same(weights(), model.state_dict(), 1e-5)
    line = metrics(having="train_loss")[-1]
    assert line["train_loss"] == pytest.approx(line["train_loss_hard"] + line["train_loss_soft"])
    assert torch.load("run/checkpoints/step-000000006.pt")["loss"] == {}
    with pytest.raises(UserError, match="loss was custom, and is now cross_entropy"):
        fit(optimizer=parts.NoisyMomentum)


def test_mixing_gives_a_loss_probabilities(fit):
    mixed = {"mixup": 1, "cutmix": 1, "batch_size": 20}
    fit("shipped", mixed)
    fit("own", mixed, loss=per_sample)
    assert_same(weights("own"), weights("shipped"), 1e-6)
    with pytest.raises(UserError, match="failed on labels that are probabilities"):
        fit("run", mixed, loss=lambda outputs, labels, images: -outputs[0].gather(1, labels[:, None])[:, 0])


class RandomDigits:
    targets = digit_arrays(100, seed=1)[1]
    images = digit_arrays(100, seed=1)[0]

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        return parts.jitter()(Image.fromarray(self.images[row])), self.targets[row]


def test_a_data_set_s_random_transform_resumes_exactly_on_threads_beside_dropout(fit):
    settings = {"model_options": {"dropout": 0.5}, "global_batch_size": 10, "max_steps": 12}
    fit("whole", settings, train_data=RandomDigits())
    for steps in (5, 12):
        fit("resumed", settings | {"max_steps": steps}, train_data=RandomDigits())
    assert_same(weights("resumed"), weights("whole"))


class Forgetful(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        return super().step() if self.steps % 2 else None


class Unsaveable(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["norm"] = np.float64(1)


class Centred(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.register_buffer("centre", torch.zeros(num_classes))

    def forward(self, outputs, labels, images):
        self.centre = self.centre.lerp(outputs[0].detach().mean(0), 0.1)
        return cross_entropy(outputs[0] - self.centre, labels, reduction="none")


def unwell(num_classes):
    raise KeyError("teacher")


MISTAKES = [
    ({"loss": lambda outputs, labels, _: cross_entropy(outputs[0], labels)}, {}, "is already averaged"),
    ({"loss": lambda outputs, *_: {"a": outputs[0]}}, {}, "as its term a, the shape (5, 10) for 5 samples"),
    ({"loss": lambda outputs, *_: outputs[0].detach().sum(1)}, {}, "has no gradient"),
    ({"loss": lambda outputs, *_: None}, {}, "gives NoneType"),
    ({"loss": nn.CrossEntropyLoss()}, {}, "failed: TypeError"),
    ({"loss": unwell}, {}, f"could not be made: KeyError: 'teacher' ({__file__}, line"),
    ({"loss": per_sample}, {"loss_options": {"gamma": 2}}, "is already made"),
    ({}, {"loss": "nowhere:focal"}, "--loss nowhere:focal: No module named 'nowhere'"),
    ({}, {"loss": "tests.support.parts:Tought"}, "has no function Tought. Did you mean Taught?"),
    ({}, {"loss": OWN["loss"], "loss_options": {"shar": 1}}, "Taught has no option shar. Did you mean share?"),
    ({}, {"loss_options": {"class_weights": [1, 2]}}, "class_weights must be balanced, or 10 numbers"),
    ({}, {"model_options": {"layers": 2}}, "TwoHeads has no option layers. Its options: width, dropout."),
    ({}, {"optimizer": "lbfgs"}, "needs a closure"),
    ({}, {"optimizer": "sparseadam", "weight_decay": 0}, "failed in its step"),
    ({}, {"optimizer": "rprop"}, "has no weight decay"),
    ({}, {"optimizer_options": {"weight_decay": 1}}, "Use --lr and --weight-decay"),
    ({"optimizer": partial(torch.optim.Adam, lr=1)}, {}, "gets its learning rate and weight decay from each parameter"),
    ({"optimizer": lambda groups, lr: torch.optim.AdamW(groups, lr, weight_decay=5)}, {}, "own weight_decay of 5"),
    ({"optimizer": lambda groups, lr: torch.optim.AdamW(groups, lr=1e-3)}, {}, "and pass --lr 0.001"),
    ({}, {"loss_options": {"num_classes": 1}}, "gets num_classes from the run"),
    ({"optimizer": lambda groups, lr: None}, {}, "came out as NoneType"),
    ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, {}, "functools.partial(SGD, ...)"),
    ({"optimizer": lambda groups, lr: torch.optim.SGD(nn.Linear(1, 1).parameters())}, {}, "not the model's"),
    ({"optimizer": Unsaveable}, {}, "numpy"),
    ({"transform": lambda image: np.asarray(image)}, {}, "gives ndarray"),
    ({"transform": lambda image: image.resize((9, 9))}, {}, "(28, 28) into one of (9, 9)"),
    ({"transform": lambda image: 1 / 0}, {}, "failed on an image: ZeroDivisionError"),
    ({"hooks": [parts.Counting]}, {}, "Pass an instance"),
    ({"hooks": [print]}, {}, "would never be called"),
]


@pytest.mark.parametrize(("objects", "settings", "message"), MISTAKES, ids=[case[2][:24] for case in MISTAKES])
def test_a_mistake_names_the_part_and_its_contract_before_the_first_step(fit, objects, settings, message):
    kind = next(iter(objects or settings)).removesuffix("_options").removesuffix("hooks") or "hook"
    with pytest.raises(UserError, match=re.escape(message)) as raised:
        fit("run", settings | {"batch_size": "auto"}, **objects)
    assert re.match(f"(The |--){kind} .* An? {kind}('s factory gets| has)", str(raised.value), re.DOTALL)
    assert raised.value.exit_code == 2 and not Path("run/metrics.jsonl").exists()


UNSEEDED = random.Random()


def over_pairs(outputs, labels, images):
    features = nn.functional.normalize(outputs[1])
    return {"plain": per_sample(outputs, labels, images), "pairs": (features @ features.T).logsumexp(1)}


@pytest.mark.parametrize(
    ("objects", "warning"),
    [
        (
            {"loss": over_pairs},
            "depends on the others in its micro-batch (in pairs). Pass --micro-batch-size",
        ),
        ({"loss": lambda outputs, *rest: per_sample(outputs, *rest) * UNSEEDED.random()}, "outside a module's buffers"),
        ({"loss": Centred}, "only the first micro-batch's changes are kept"),
        ({"optimizer": Forgetful}, "loses exact resume"),
        ({"optimizer": lambda groups, lr: torch.optim.SGD(groups[0]["params"][1:], lr)}, "such as body.1.weight"),
        ({"transform": lambda image: image.rotate(np.random.default_rng().uniform(0, 90))}, "two results from one"),
    ],
)
def test_a_part_is_told_which_guarantee_it_loses(fit, objects, warning):
    assert fit("run", {"max_steps": 1}, **objects).status == "finished"
    told = [line for line in Path("run/logs/train.log").read_text().splitlines() if "WARNING: The " in line]
    assert len(told) == 1 and warning in told[0]


def test_a_function_that_asks_for_what_the_run_offers_is_a_factory(fit):
    factories = {"loss": lambda class_counts, num_classes: per_sample, "transform": lambda config: Image.Image.copy}
    assert fit("run", {"max_steps": 1}, **factories).status == "finished"


def test_a_loss_s_buffers_are_saved(fit):
    fit("whole", loss=Centred)
    for steps in (3, 6):
        fit("resumed", {"max_steps": steps}, loss=Centred)
    assert_same(weights("resumed"), weights("whole"))


class Masked(parts.TwoHeads):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))


def test_a_buffer_that_holds_infinity_by_design_is_no_divergence(fit):
    assert fit("run", {"ema_half_life": 2, "ema_steps": 1, "warmup_epochs": 0}, model=Masked).status == "finished"
    assert weights()["mask"].tolist() == [0, -torch.inf]


def test_any_error_in_a_model_s_forward_is_one_message(fit):
    with pytest.raises(UserError, match=r"cannot take images of shape .* it raised TypeError: .*input2") as raised:
        fit(model=lambda num_classes: nn.Bilinear(1, 1, num_classes))
    assert raised.value.exit_code == 2


def test_a_hook_logs_keeps_its_state_and_ends_the_run(fit):
    fit("run", {"max_steps": 3}, hooks=[parts.Counting()])
    hook = parts.Counting(stop_at=5)
    result = fit(hooks=[hook])
    assert hook.steps == [line["seen"] for line in metrics(having="seen")] == [1, 2, 3, 4, 5]
    assert (result.status, result.summary["stop_reason"], result.summary["earliness"]) == ("finished", "hook", -5)
    assert fit(hooks=[parts.Counting()]).summary["step"] == 5


@pytest.mark.filterwarnings("error:Converting a tensor with requires_grad")
def test_a_hook_logs_a_function_of_the_weights_without_a_warning(fit, request):
    class Watch:
        def after_validation(self, run):
            run.log(norm=next(run.model.parameters()).norm())

    torch.set_warn_always(True)  # or an earlier test could use the warning up
    request.addfinalizer(partial(torch.set_warn_always, False))
    assert fit(hooks=[Watch()]).summary["norm"] > 0


def test_a_hook_sees_each_step_once_across_a_stop_and_its_own_failure(fit):
    class Unlucky(parts.Counting):
        def after_step(self, run):
            super().after_step(run)
            if run.step == 4 and not Path("struck").exists():
                Path("struck").touch()
                raise OSError("no luck")
            if run.step == 5:
                os.kill(os.getpid(), signal.SIGTERM)

    settings = {"checkpoint_steps": 2, "max_steps": 8}
    with pytest.raises(UserError, match="after_step of the hook Unlucky at step 4: OSError: no luck"):
        fit("run", settings, hooks=[Unlucky()])
    assert [fit("run", settings, hooks=[Unlucky()]).status for _ in range(2)] == ["stopped", "finished"]
    assert [(line["step"], line["seen"]) for line in metrics(having="seen")] == [(n, n) for n in range(1, 9)]


def test_state_that_could_not_be_loaded_replaces_no_checkpoint(fit):
    class Spoiling(parts.Counting):
        def after_step(self, run):
            self.steps.append(np.float64(1) if run.step > 2 else 1)

    with pytest.raises(UserError, match=r"the run's hooks holds numpy.*so it was not saved"):
        fit("run", {"checkpoint_steps": 2, "max_steps": 10}, hooks=[Spoiling()])
    assert saved_steps() == [2]


MINE = """
from torch.nn.functional import cross_entropy
TOKEN = "secret"
def helper(scores):
    return scores * 2 if TOKEN else scores
def make(num_classes):
    return lambda outputs, labels, images: cross_entropy(helper(outputs[0]), labels, reduction="none")
open("imported", "w").close()
"""


def test_a_model_that_pretrained_weights_name_is_recorded_too(fit):
    fit("first", {"max_steps": 1, "model_options": {"width": 12}})
    fit("second", {"max_steps": 1, "model": None, "pretrained": "first"})
    kept = [[path.name for path in Path(folder, "code").glob("model-*.py")] for folder in ("first", "second")]
    assert kept[0] == kept[1] != []


def test_a_run_s_files_choose_no_code(fit, hvdtrain, monkeypatch):
    fit("run", {"max_steps": 1})
    Path("run/theirs.py").write_text(MINE)
    monkeypatch.syspath_prepend("run")
    os.environ["PYTHONPATH"] += f":{Path('run').absolute()}"
    config = Path("run/config.yaml")
    config.write_text(re.sub("(?m)^(loss|optimizer|transform): .*", r"\1: theirs:make", config.read_text()))
    assert "top-1" in hvdtrain("evaluate", "run").out

    path, honest_presets = Path("run/checkpoints/step-000000001.pt"), Path("run/presets.json").read_text()
    saved = torch.load(path)
    for kind in ("loss", "optimizer", "transform"):
        checkpoints.write(path, saved | {"config": saved["config"] | {kind: "theirs:make"}})
        presets = json.loads(honest_presets)
        presets["recipes"]["mnist"][kind] = "theirs:make"
        Path("run/presets.json").write_text(json.dumps(presets))
        with pytest.raises(UserError, match=f"may not choose code to run.*--{kind} theirs:make"):
            fit()
    assert "theirs" not in sys.modules and not Path("imported").exists()


class Viewing(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(1, 4, 7, stride=7), nn.Linear(64, num_classes)

    def forward(self, images):
        return self.head(self.convolution(images).view(len(images), -1))


def test_a_model_that_needs_contiguous_tensors_gets_them_from_grey_images_too(fit):
    assert fit("run", {"max_steps": 1}, model=Viewing).status == "finished"
