"""--best-by, --patience, --val-epochs and best.safetensors."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from hvdtrain import UserError, load_config, train
from hvdtrain.config import Config
from hvdtrain.models.card import read_weights
from hvdtrain.training import saving
from hvdtrain.training.criterion import Criterion
from hvdtrain.training.saving import Saver
from tests.support.jobs import assert_same, metrics, saved_steps, summary, weights
from tests.support.using import evaluation

# By step: how many of the ten digits the model gets right in validation, and how sure it is.
SCRIPT = {2: (5, 2.0), 4: (8, 30.0), 5: (9, 30.0), 6: (7, 3.0), 8: (8, 30.0), 10: (6, 1.0), 12: (10, 9.0)}


class Scripted(nn.Linear):
    def __init__(self, num_classes):
        super().__init__(784, num_classes)
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, images):
        if self.training:
            self.steps += 1
            return super().forward(images.flatten(1))
        known, sureness = SCRIPT.get(int(self.steps), (1, 1.0))
        digits = images[:, 0, 4:24:2].mean(2).argmax(1)
        return sureness * nn.functional.one_hot(digits.where(digits < known, 0), 10)


@pytest.fixture
def scripted(digits):
    """Six epochs of two steps."""
    fixed = {
        "data_dir": digits,
        "val_dir": digits,
        "global_batch_size": 320,
        "batch_size": 320,
        "epochs": 6,
        "keep_checkpoints": 2,
    }

    def fit(hooks=(), **settings):
        return train(load_config("mnist.yaml", **fixed | {"run_dir": "run"} | settings), model=Scripted, hooks=hooks)

    return fit


def best_steps(folder="run"):
    """As the summary, the file's metadata and its weights have it."""
    tensors, _, step = read_weights(Path(folder, "best.safetensors"))
    return {summary(folder)["best_step"], step, int(tensors["steps"])}


@pytest.mark.parametrize(
    ("best_by", "figure", "step"),
    [("val_top1", "val_top1", 4), ("loss", "val_loss", 6), ("min:val_macro_f1", "val_macro_f1", 2)],
)
def test_the_best_weights_outlast_resumes(best_by, figure, step, scripted):
    for last in (2, 6, 10):
        scripted(best_by=best_by, max_steps=last)
    (logged,) = (line for line in metrics(having=figure) if line["step"] == step)
    assert best_steps() == {step} and step in saved_steps() and weights()["steps"] == 10
    assert [summary()[f"best_{key}"] for key in ("by", "value", "top1")] == [figure, logged[figure], logged["val_top1"]]


def test_patience_ends_a_run_for_good_wherever_it_paused(scripted, capsys):
    whole = scripted(patience=2, run_dir="whole").summary
    assert (whole["status"], whole["stop_reason"], whole["step"]) == ("finished", "patience", 8)
    for last in (3, 5, 6, 7):
        assert scripted(patience=2, max_steps=last).summary["stop_reason"] == "max_steps"
    assert scripted(patience=2).summary["step"] == 8 and best_steps() == {5}
    assert_same(weights(), weights("whole"))
    assert "Ended by --patience 2" in capsys.readouterr().out
    scripted(patience=2)
    assert "already finished, at step 8. Choose a new --run-dir" in capsys.readouterr().out
    Path("run/summary.json").unlink()  # as after a kill just past the last save
    assert (scripted(patience=2).summary["step"], summary()["stop_reason"]) == (8, "patience")


def test_a_run_folder_stands_for_its_latest_weights_and_says_where_the_best_are(scripted):
    scripted(max_steps=10)
    model = ["--model", f"{__name__}:Scripted"]
    latest, best = (evaluation(name, *model).facts for name in ("run", "run/best.safetensors"))
    assert (latest["step"], latest["val_top1"]) == (10, summary()["val_top1"])
    assert (best["step"], best["val_top1"]) == (4, summary()["best_top1"])
    assert (
        "best by val_top1 are those of step 4" in latest["notes"][1] and "They are the run's best" in best["notes"][1]
    )
    Path("run/best.safetensors").unlink()  # release 0.1.0 wrote none
    assert evaluation("run/best.safetensors", *model).facts["val_loss"] == best["val_loss"]


def test_validating_every_few_epochs_changes_no_weight(scripted):
    scripted(val_epochs=4)
    assert [line["step"] for line in metrics(having="val_top1")] == [8, 12]
    assert_same(weights(), weights(scripted(run_dir="each").run_dir))


def test_an_unknown_figure_is_refused_before_a_run_is_made(scripted):
    with pytest.raises(UserError, match="Did you mean val_macro_f1"):
        scripted(best_by="val_macro_f")
    assert not Path("run").exists()


def test_a_test_split_chooses_nothing(scripted, capsys):
    tested = scripted(val_dir=None, max_steps=10).summary
    assert best_steps() == {10} and (tested["val_split"], tested["val_top1"]) == ("test", tested["best_top1"])
    assert "test: top-1" in capsys.readouterr().out
    for settings in ({"patience": 9}, {"best_by": "val_top1"}):
        folder = next(iter(settings))
        ends = [scripted(val_dir=None, max_steps=steps, run_dir=folder, **settings).summary for steps in (1, 2)]
        assert {(end["val_split"], end["train_samples"] + end["val_samples"]) for end in ends} == {("hold-out", 640)}
        assert evaluation(folder, "--model", f"{__name__}:Scripted").facts["val_samples"] == ends[0]["val_samples"]


class LogsLate:
    def after_validation(self, run):
        if run.step >= 8:
            run.log(val_top3=-run.step)


def test_the_best_weights_go_by_top_1_until_a_hook_logs_the_metric(scripted):
    with pytest.raises(UserError, match="Did you mean val_macro_f1"):
        scripted([LogsLate()], best_by="val_macro_F1", run_dir="mistyped")
    assert scripted([LogsLate()], best_by="val_top3", max_steps=6).summary["best_by"] == "val_top1"
    assert best_steps() == {4}
    assert scripted([LogsLate()], best_by="val_top3").summary["best_by"] == "val_top3"
    assert best_steps() == {8}


def test_a_figure_that_is_not_finite_is_never_the_best():
    assert not any(Criterion.of(Config(best_by=name)).beats(float("nan"), None) for name in ("loss", "top1"))
    assert Criterion.of(Config(best_by="teacher_error")) == Criterion("teacher_error", is_lower_better=True)


@pytest.mark.parametrize("last", [4, 10], ids=["finished", "resumed"])
def test_a_missing_or_outdated_file_is_made_from_the_best_checkpoint(last, scripted):
    scripted(max_steps=2)
    shutil.copy("run/best.safetensors", "outdated")
    scripted(max_steps=4)
    shutil.copy("outdated", "run/best.safetensors")
    scripted(max_steps=last)
    assert best_steps() == {4}


def test_a_survivor_saves_the_best_weights_that_rank_0_never_wrote(scripted, monkeypatch):
    def save_but_step_4(self, save=Saver.save):
        if saved_steps() != [2]:  # as if rank 0 had died in writing it
            save(self)

    monkeypatch.setattr(Saver, "save", save_but_step_4)
    monkeypatch.setitem(SCRIPT, 6, None)  # so that its validation raises
    with pytest.raises(UserError, match="TypeError"):
        scripted()
    assert saved_steps() == [2, 6] and best_steps() == {4} and summary()["best_checkpoint"] is None


def test_a_damaged_checkpoint_takes_its_best_weights_with_it(scripted, monkeypatch):
    for last in (2, 6, 10, 12):
        scripted(max_steps=last)
    Path("run/checkpoints/step-000000012.pt").write_bytes(b"cut")
    monkeypatch.setitem(SCRIPT, 12, (1, 1.0))
    scripted()
    assert 4 not in saved_steps() and best_steps() == {4}


def test_a_summary_names_no_best_weights_that_a_failure_kept_from_their_file(scripted, monkeypatch):
    def full_disk(run, best):
        raise OSError(28, "No space left on device")

    scripted(max_steps=2)
    monkeypatch.setattr(saving, "write_best_weights", lambda run, best: best["step"] == 2 or full_disk(run, best))
    with pytest.raises(UserError, match="No space left"):
        scripted(max_steps=4)
    assert (summary()["best_step"], summary()["best_value"]) == (None, None)


class Spoiling:
    @torch.no_grad()
    def after_validation(self, run):
        run.model.steps += 100


def test_the_files_hold_the_weights_that_were_validated_whatever_a_hook_does_then(scripted):
    scripted([Spoiling()], max_steps=2)
    assert best_steps() == {2} and weights()["steps"] == 2
    Path("run/summary.json").unlink()  # as after a kill just past the last save
    scripted([Spoiling()], max_steps=2)
    assert weights()["steps"] == 2
    scripted([Spoiling()], max_steps=3)
    assert weights()["steps"] == 103


def test_a_mistyped_run_is_named_before_the_data_that_it_would_have_given(hvdtrain):
    assert (
        "runs/absent/best.safetensors does not exist"
        in hvdtrain("evaluate", "runs/absent/best.safetensors", code=2).err
    )
