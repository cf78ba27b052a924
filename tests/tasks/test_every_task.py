"""The same promises for each task, from one table to an export."""

import json
import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from scipy.special import expit, softmax
from sklearn import metrics

import hvdtrain as api
from hvdtrain.tasks.multilabel import MaskedBinaryCrossEntropy
from tests.support import own_parts_for_tasks as own_parts
from tests.support.flags import config_from_flags
from tests.support.jobs import HVDTRAIN, assert_same, assert_same_bits, run, summary, weights
from tests.support.tasks import COLOURS, MAIN_METRIC, data_flags, rows_of, train_flags

OWN = "tests.support.own_parts_for_tasks"
MODEL = "tests.support.models:convolutional"
HELD_OUT = ["--val-holdout", 0.25]
every_task = pytest.mark.parametrize("task", MAIN_METRIC)


def train(table, task, *flags, run_dir="run", **objects):
    config, _ = config_from_flags(list(map(str, [*train_flags(table, task), *flags, "--run-dir", run_dir])))
    return api.train(config, **objects)


def by_scikit_learn(task, arrays):
    truth = arrays["targets"]
    if task in ("classification", "soft"):
        return 100 * metrics.accuracy_score(truth if truth.ndim == 1 else truth.argmax(1), arrays["logits"].argmax(1))
    score = metrics.average_precision_score if task == "multilabel" else metrics.mean_absolute_error
    outputs = arrays["logits" if task == "multilabel" else "predictions"]
    known = ~np.isnan(truth)
    each = [score(truth[known[:, at], at], outputs[known[:, at], at]) for at in range(truth.shape[1])]
    return np.mean(each) * (100 if task == "multilabel" else 1)


@pytest.mark.parametrize(
    "task",
    [*(pytest.param(each, marks=pytest.mark.ci) for each in ("classification", "soft")), "multilabel", "regression"],
)
def test_it_learns_and_every_way_to_use_it_gives_the_same_outputs(task, table, hvdtrain):
    result = train(table, task, *HELD_OUT, "--image-size", "12,20", "--resize-mode", "pad", "--mixup", 0.1)
    main = MAIN_METRIC[task]
    assert result.summary["best_by"] == main and not result.summary["at_chance"]
    facts = json.loads(hvdtrain("evaluate", "run", "--split", "test", "--json", "--arrays", "test.npz").out)
    assert (facts["val_split"], facts["val_samples"]) == ("test", 20)
    assert facts[main] < 100 if task == "regression" else facts[main] >= 75  # a constant has an MAE of over 300
    assert json.loads(Path(f"run/evaluations/test-step-{facts['step']}.json").read_text())[main] == facts[main]
    arrays = np.load("test.npz")
    assert by_scikit_learn(task, arrays) == pytest.approx(facts[main], rel=1e-5)
    outputs = arrays["predictions" if task == "regression" else "logits"]

    model = api.load("run")
    images = torch.stack([model.preprocess(path) for path in arrays["paths"].tolist()])
    assert images.shape == (20, 3, 12, 20) and not images[..., 0].any()
    assert torch.equal(model.preprocess(Image.open(arrays["paths"][0])), images[0])
    with torch.no_grad():
        np.testing.assert_allclose(model(images), outputs, rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(model.embed(images), arrays["embeddings"], atol=1e-5)

    answer = json.loads(hvdtrain("predict", "run", arrays["paths"][0], "--json").out)[0]["predictions"]
    found = {each.get("class", each.get("target")): each.get("probability", each.get("value")) for each in answer}
    decoded = {"multilabel": expit, "regression": np.asarray}.get(task, softmax)(outputs[0])
    assert found == pytest.approx(dict(zip(model.classes, decoded.tolist(), strict=True)), rel=1e-3, abs=1e-6)


@pytest.mark.ci
@every_task
def test_an_export_gives_the_same_outputs_and_a_pack_the_same_weights(task, table, hvdtrain):
    flags = [*HELD_OUT, "--image-size", "12,20", "--epochs", 2]
    train(table, task, *flags)
    hvdtrain("export", "run", "model.onnx")
    model = api.load("run")
    images = model.preprocess(table.parent / "images/000.png")[None]
    session = onnxruntime.InferenceSession("model.onnx")
    np.testing.assert_allclose(session.run(None, {"images": images.numpy()})[0], model(images).detach(), rtol=1e-3)
    assert session.get_modelmeta().custom_metadata_map["task"] == model.task

    hvdtrain("pack", *data_flags(table, task), "pack")
    model_flags = train_flags(table, task)[len(data_flags(table, task)) :]
    hvdtrain("train", "--data-dir", "pack", "--task", model.task, *model_flags, *flags, "--run-dir", "packed")
    assert_same(weights("packed"), weights(), tolerance=1e-6 if task == "soft" else 0)
    tested = [json.loads(hvdtrain("evaluate", each, "--split", "test", "--json").out) for each in ("run", "packed")]
    assert tested[0][MAIN_METRIC[task]] == pytest.approx(tested[1][MAIN_METRIC[task]])
    assert tested[1]["val_groups"] == 4


@pytest.mark.ci
@every_task
def test_a_killed_rank_and_the_number_of_ranks_change_no_bit(task, table, hvdtrain):
    flags = [*train_flags(table, task), *HELD_OUT, "--deterministic", "--threads", 1, "--epochs", 3, "--patience", 3]
    flags += ["--cutmix", 1, "--ema-half-life", 2, "--metric", f"{OWN}:spread"]
    hvdtrain("train", *flags, "--run-dir", "whole")
    launch = [*HVDTRAIN, "launch", "-np"]
    run(*launch, 2, *flags, "--run-dir", "run", env={"FAULT": "SIGKILL 1 12", "HVDTRAIN_MAX_RETRIES": "0"}, code=None)
    assert Path("struck").exists() and 0 < summary()["step"] < summary("whole")["step"]
    run(*launch, 3, *flags, "--run-dir", "run")
    assert_same_bits("run", "whole")
    ours, theirs = (
        {k: v for k, v in summary(each).items() if k.startswith(("val_", "best_"))} for each in ("run", "whole")
    )
    assert ours | {"best_checkpoint": None} == theirs | {"best_checkpoint": None} and "val_ordered" in ours


def test_a_missing_label_gives_no_gradient_and_weights_lift_only_the_positives():
    logits = torch.randn(4, 2, requires_grad=True)
    labels = torch.tensor([[1, 0], [0, torch.nan], [0, 1], [0, 1]])
    losses = MaskedBinaryCrossEntropy(2, [1, 2], [3, 1], class_weights="balanced")(logits, labels, None)
    losses.sum().backward()
    expected = torch.nn.functional.binary_cross_entropy_with_logits(
        logits, labels.nan_to_num(), pos_weight=torch.tensor([3, 0.5]), reduction="none"
    )
    torch.testing.assert_close(losses, (expected * ~labels.isnan()).mean(1))
    assert logits.grad[1, 1] == 0 and logits.grad.isfinite().all()


def test_a_loss_gets_each_samples_number_and_columns_and_a_metric_chooses_the_best(table, hvdtrain):
    flags = [*HELD_OUT, "--epochs", 2, "--loss", f"{OWN}:weighted", "--extra-columns", "weight"]
    result = train(table, "classification", *flags, "--metric", f"{OWN}:kappa", "--best-by", "val_kappa")
    assert result.summary["best_by"] == "val_kappa"
    rows = sorted((row for row in rows_of(table) if row["split"] == "train"), key=lambda row: row["brightest"])
    numbers, given, labels = own_parts.seen[-1]
    assert given == [float(rows[number]["weight"]) for number in numbers]
    assert labels == [sorted(COLOURS).index(rows[number]["brightest"]) for number in numbers]
    assert "val_kappa" not in json.loads(hvdtrain("evaluate", "run", "--json").out)  # a run's files choose no code
    facts = json.loads(hvdtrain("evaluate", "run", "--metric", f"{OWN}:kappa", "--json").out)
    assert facts["val_kappa"] == result.summary["val_kappa"]


@pytest.mark.parametrize(
    ("task", "flags", "words"),
    [
        ("regression", ["--metric", f"{OWN}:worst", "--best-by", "val_worst"], "--best-by min:val_worst"),
        ("regression", ["--metric", f"{OWN}:worst", "--best-by", "worst"], "Did you mean val_worst"),
        ("regression", ["--metric", f"{OWN}:kappa"], "kappa failed: ValueError"),
        ("regression", ["--loss", f"{OWN}:unmasked"], "gives NaN for a missing label"),
        ("regression", ["--loss", f"{OWN}:unmasked", "--extra-columns", "weight"], "no argument `columns`"),
        ("regression", ["--loss", "cross_entropy"], "Choose mse, mae, huber"),
        ("regression", ["--best-by", "val_top1"], "Choose one of val_mae"),
        ("multilabel", ["--resize-mode", "squash", "--random-crop"], "keeps the whole image"),
    ],
)
def test_what_does_not_fit_the_task_is_refused_before_the_first_step(task, flags, words, table):
    with pytest.raises(api.UserError, match=words):
        train(table, task, *HELD_OUT, *flags)
    assert not os.path.exists("run/model.safetensors")


class Drawn(torch.utils.data.Dataset):
    """Its target is drawn with its image, each time."""

    def __len__(self):
        return 64

    def __getitem__(self, number):
        level = int(torch.randint(0, 256, ()))
        return np.full((8, 8, 3), level, np.uint8), [level * 3.0, -level]


def test_a_target_from_python_stays_with_the_image_that_it_was_drawn_with():
    settings = {"model": MODEL, "image_size": 8, "flip": False, "random_crop": False, "global_batch_size": 16}
    config = api.load_config(task="regression", optimizer="adamw", lr=0.02, epochs=12, val_epochs=12, **settings)
    result = api.train(config, train_data=Drawn(), val_data=Drawn(), metric=own_parts.worst)
    assert result.summary["val_r2"] > 0.8 and result.val_top1 is None
    assert result.summary["val_mae"] < result.summary["val_worst"]


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_a_run_that_learns_nothing_says_so(task, table):
    result = train(table, task, *HELD_OUT, "--epochs", 1, model=Blind)
    assert "at chance" in result.summary["at_chance"]


class Blind(torch.nn.Linear):
    def __init__(self, num_classes):
        super().__init__(1, num_classes)

    def forward(self, images):
        return super().forward(images.new_ones(len(images), 1))
