"""From a table with patients to folds, a paired comparison, a test result and a list of suspect labels."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain import UserError
from hvdtrain.data.splits import folds
from hvdtrain.evaluation import suspects
from hvdtrain.evaluation.scored import Scored
from hvdtrain.tasks.outputs import Head, Outputs
from tests.support.jobs import summary
from tests.support.samples import photo_files, tar_bytes, write_files
from tests.support.tasks import LABEL_FLAGS, rows_of, train_flags
from tests.support.using import evaluation
from tests.tasks.test_every_task import train


@given(st.integers(2, 5), st.integers(0, 99), st.booleans())
def test_folds_cover_every_image_once_keep_units_whole_and_are_stratified(count, seed, are_groups):
    random = np.random.RandomState(seed)
    units = random.randint(1, 80, 300).astype(np.uint64)
    strata = (units % 3).astype(np.int32)
    assigned = folds.assign(strata, units, count, seed, are_groups)
    assert set(assigned) == set(range(1, count + 1))
    assert len(set(zip(units, assigned, strict=True))) == len(set(units))
    assert all(set(strata[assigned == fold]) == {0, 1, 2} for fold in set(assigned))


def scored_paths(run):
    found = evaluation(run)
    return {found.source.name(row) for row in found.scored.outputs.rows}


@pytest.mark.ci
def test_the_hold_out_moves_with_its_own_seed_and_not_with_the_runs(table):
    for name, flags in {"a": [], "b": ["--seed", 5], "c": ["--split-seed", 5]}.items():
        train(table, "classification", "--val-holdout", 0.25, "--max-steps", 1, *flags, run_dir=name)
    assert scored_paths("a") == scored_paths("b") != scored_paths("c")
    assert len(scored_paths("a")) == 30


def test_the_log_counts_the_groups_on_each_side(table, hvdtrain):
    flags = [*train_flags(table, "classification"), "--folds", 4, "--fold", 1, "--max-steps", 1]
    output = hvdtrain("train", *flags).out
    assert "Found 120 training and 20 test images" in output
    assert "Groups: 18 among the training images and 6 among the hold-out images; 0 on both sides." in output


def test_a_column_that_looks_like_a_group_is_a_question(table, hvdtrain):
    flags = [each for each in train_flags(table, "classification") if each not in ("--group-column", "patient")]
    for split in (["--val-holdout", 0.25], ["--folds", 3, "--fold", 1]):
        assert "--group-column patient" in hvdtrain("train", *flags, *split, code=2).err
    assert "--group-column patient" in hvdtrain("pack", table, "pack", "--label-column", "brightest", code=2).err
    train(table, "classification", "--val-holdout", 0.25, "--group-column", "none", "--max-steps", 1)
    with pytest.raises(UserError, match="group_column was none, and is now patient"):
        train(table, "classification", "--val-holdout", 0.25, "--max-steps", 2)
    with pytest.raises(UserError, match="hold-out images share their group"):
        evaluation("run", "--group-column", "patient")


@pytest.mark.ci
@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_two_settings_over_folds(task, table, hvdtrain):
    for name, lr in (("idle", 1e-6), ("learns", 0.02)):
        for fold in (1, 2, 3):
            train(table, task, "--lr", lr, "--epochs", 4, "--folds", 3, "--fold", fold, run_dir=f"{name}/fold-{fold}")
    assert "run `hvdtrain evaluate`" in hvdtrain("compare", "idle", "learns").out
    hvdtrain("evaluate", "idle")
    out = hvdtrain("evaluate", "learns", "--predictions", "all.csv", "--suspects", "suspects.csv").out
    assert "the 120 out-of-fold images of 3 folds" in out and Path("suspects.csv").read_text().startswith("path,")
    assert len({row["path"] for row in rows_of("all.csv")}) == len(rows_of("all.csv")) == 120
    patient_of = {str(table.parent / row["path"]): row["patient"] for row in rows_of(table)}
    patients = [{patient_of[path] for path in scored_paths(f"learns/fold-{fold}")} for fold in (1, 2, 3)]
    assert sum(map(len, patients)) == 24

    hvdtrain("evaluate", "learns", "--split", "test")
    out = hvdtrain("compare", "idle", "learns", "--table", "table.csv").out
    assert "Over folds" in out and "resampling 24 groups" in out and "The better is learns." in out
    idle, learns = rows_of("table.csv")
    main = summary("learns/fold-1")["best_by"]
    values = [summary(f"learns/fold-{fold}")[main] for fold in (1, 2, 3)]
    short = main.removeprefix("val_")
    assert float(learns[f"validation_{short}_mean"]) == pytest.approx(np.mean(values))
    assert float(learns[f"validation_{short}_std"]) == pytest.approx(np.std(values, ddof=1))
    assert learns[f"test_{short}_mean"] and not idle[f"test_{short}_mean"]


@pytest.mark.ci
def test_like_runs_cannot_be_told_apart_and_their_names_stay_text(table, hvdtrain):
    names = ["=a_1 & 50%", "b|<i>"]
    for name, lr in zip(names, (0.02, 0.0201), strict=True):
        train(table, "classification", "--lr", lr, "--epochs", 1, run_dir=f"runs/{name}")
    hvdtrain("evaluate", "runs")
    for ending, escaped in {"tex": r"=a\_1 \& 50\%", "md": r"b\|\<i\>", "csv": "'=a_1"}.items():
        out = hvdtrain("compare", "runs", "--metrics", "top1,auroc", "--table", f"t.{ending}").out
        text = Path(f"t.{ending}").read_text()
        assert escaped in text and "test" in text and "validation" not in text
    assert "on the test images" in out and out.count("The data cannot tell them apart.") == 2
    assert "no metric top2" in hvdtrain("compare", "runs", "--metrics", "top2", code=2).err


@pytest.mark.ci
def test_a_test_split_that_shares_patients_with_training_is_refused(table, hvdtrain):
    shutil.copytree(table.parent, "data")
    path = Path("data/table.csv")
    path.write_text(path.read_text().replace("test,p27", "test,p0").replace("train,p1,", "val,p1,"))
    train(path, "classification", "--max-steps", 1)
    assert "5 of the 20 test images share" in hvdtrain("evaluate", "run", "--split", "test", code=2).err
    assert evaluation("run", "--group-column", "none", split="test").facts["val_samples"] == 20
    assert (
        "'patient' looks like a group, and 5 of the 20" in hvdtrain("inspect", path, "--label-column", "brightest").out
    )
    heading, *lines = table.read_text().splitlines()
    other = [line.replace("train,", "test,") for line in lines[5:10]] + [lines[-6].replace("test,", "val,")]
    Path("data/other.csv").write_text("\n".join([heading, *other]))
    assert "5 of the 5 test images share" in hvdtrain("evaluate", "run", "--test-dir", "data/other.csv", code=2).err


@pytest.mark.ci
def test_only_the_runs_own_result_is_kept(table, hvdtrain):
    train(table, "classification", "--max-steps", 2)
    shutil.copytree(table.parent, "changed")
    shutil.copy("changed/images/000.png", "changed/images/001.png")
    Path("other.yaml").write_text(Path("run/config.yaml").read_text())
    others = [["--data-dir", "changed/table.csv"], ["--image-size", 12], ["--config", "other.yaml"]]
    for words in [*(["run", *flags] for flags in others), ["run/checkpoints/step-000000002.pt#model"]]:
        hvdtrain("evaluate", *words, "--split", "test")
        assert not Path("run/evaluations").exists(), words
    assert "is kept in the run" in hvdtrain("evaluate", "run", "--split", "test").out
    heading, *lines = table.read_text().splitlines()
    Path("changed/few.csv").write_text("\n".join([heading, *lines[-5:]]))
    assert "has one on other images" in hvdtrain("evaluate", "run", "--test-dir", "changed/few.csv").out


def splits_as(kind):
    files = {
        f"{split}/{label}/{split}{name}": content + split.encode()
        for split, count in (("train", 4), ("val", 2), ("test", 3))
        for label, name, content in photo_files("train", count)
    }
    if kind == "folders":
        return write_files(Path("data"), files)
    if kind == "tar":
        return write_files(Path(), {"data.tar": tar_bytes(files)}) / "data.tar"
    random = np.random.RandomState(0)
    sizes = {"train": 12, "val": 6, "test": 9}
    arrays = {f"{split}_images": random.randint(0, 256, (size, 16, 16, 3), np.uint8) for split, size in sizes.items()}
    np.savez("data.npz", **arrays, **{f"{split}_labels": np.arange(size) % 3 for split, size in sizes.items()})
    return Path("data.npz")


@pytest.mark.ci
@pytest.mark.parametrize("kind", ["folders", "tar", "npz", "pack", "parquet"])
def test_the_test_split_is_scored_in_every_format(kind, hvdtrain):
    data = splits_as("folders" if kind in ("pack", "parquet") else kind)
    if kind == "pack":
        hvdtrain("pack", data, data := Path("pack"))
    if kind == "parquet":
        data = as_parquet(data)
    model = ["--model", "tests.support.models:convolutional", "--image-size", 16, "--global-batch-size", 4]
    hvdtrain("train", "--data-dir", data, *model, "--max-steps", 1, "--run-dir", "run")
    counts = {split: evaluation("run", split=split).facts["val_samples"] for split in ("validation", "test")}
    assert counts == {"validation": 6, "test": 9}
    assert json.loads(Path("run/evaluations/test-step-1.json").read_text())["val_split"] == "test"


def as_parquet(folders):
    Path("shards").mkdir()
    for split in folders.iterdir():
        files = sorted(split.glob("*/*"))
        columns = {"image": [file.read_bytes() for file in files], "label": [file.parent.name for file in files]}
        pyarrow.parquet.write_table(pyarrow.table(columns), f"shards/{split.name}.parquet")
    return Path("shards")


def test_other_images_can_be_named_as_the_test_split(photo_flags, photos, hvdtrain):
    hvdtrain("train", *photo_flags, "--max-steps", 1)
    with pytest.raises(UserError, match="Name one with --test-dir"):
        evaluation("run", split="test")
    assert (
        "on 15 test images" in hvdtrain("evaluate", "run", "--test-dir", photos / "val", "--predictions", "p.csv").out
    )
    assert {row["split"] for row in rows_of("p.csv")} == {"test"}


@pytest.mark.parametrize("task", [name for name in LABEL_FLAGS if name != "soft"])
def test_flipped_labels_are_the_suspects(task):
    random = np.random.RandomState(0)
    labels = random.randint(3, size=300)
    logits = np.float32(8 * np.eye(3)[labels] - 4 + 0.5 * random.randn(300, 3))
    flipped = np.arange(0, 300, 25)
    labels[flipped] = (labels[flipped] + 1) % 3
    targets = {"classification": np.empty((300, 0)), "multilabel": np.eye(3)[labels]}.get(
        task, 8 * np.eye(3)[labels] - 4
    )
    numbers = np.arange(300, dtype=np.uint64)
    found = suspects.find(Scored(Head(task, list("abc")), Outputs.of(labels, targets, logits), numbers, numbers))
    rows = list(dict.fromkeys(each.row for each in found))
    assert set(rows[: len(flipped)]) == set(flipped) and len(rows) <= len(flipped) + 3
