"""--from, the checkpoints that are kept for it, and the schedule that makes one trunk serve several lengths."""

import csv
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from hvdtrain import UserError, load_config, train
from hvdtrain.optim.schedule import Schedule
from tests.support.jobs import assert_same_bits, metrics, saved_steps, summary

pytestmark = pytest.mark.usefixtures("project")
EXP = ["train", "--config", "exp.yaml"]
WSD = ["--schedule", "wsd", "--decay-fraction", 0.25]


def curve(run_dir):
    return [(line["step"], line["lr"], line["train_loss"]) for line in metrics(run_dir, "lr")]


def test_with_nothing_changed_a_branch_ends_with_its_parent_s_bits_and_curve(hvdtrain):
    recipe = ["--optimizer", "adamw", "--mixup", 0.2, "--ema-half-life", 3]
    hvdtrain(*EXP, *recipe, "--run-dir", "parent", "--keep-every-epochs", 1, "--val-epochs", 2)
    before = {file: file.read_bytes() for file in Path("parent").rglob("*") if file.is_file()}
    Path("exp.yaml").unlink()
    hvdtrain("train", "--from", "parent/checkpoints/epoch-1.pt", "--run-dir", "run")
    assert_same_bits("run", "parent")
    assert curve("run") == curve("parent")
    (parent,) = summary()["parents"]
    assert parent == {"run": str(Path("parent").absolute()), "checkpoint": "epoch-1.pt", "step": 4, "settings": {}}
    assert before == {file: file.read_bytes() for file in Path("parent").rglob("*") if file.is_file()}


@pytest.mark.ci
def test_one_trunk_serves_runs_of_several_lengths(hvdtrain):
    hvdtrain(
        *EXP,
        *WSD,
        "--epochs",
        100,
        "--warmup-epochs",
        1,
        "--run-dir",
        "trunk",
        "--max-steps",
        24,
        "--keep-every-epochs",
        3,
    )
    for epochs, source in ((4, "trunk/checkpoints/epoch-3.pt"), (8, "trunk")):
        hvdtrain("train", "--from", source, "--epochs", epochs, "--run-dir", f"branch{epochs}")
        hvdtrain(*EXP, *WSD, "--epochs", epochs, "--warmup-epochs", 1, "--run-dir", f"straight{epochs}")
        assert_same_bits(f"branch{epochs}", f"straight{epochs}")


@pytest.mark.ci
def test_a_branch_says_both_rates_and_outlives_its_parent(hvdtrain):
    hvdtrain(*EXP, "--run-dir", "parent")
    command = ["train", "--from", "parent", "--lr", 0.01, "--schedule", "constant", "--epochs", 6, "--run-dir", "run"]
    output = hvdtrain(*command, "--time-limit-minutes", 0, code=75).out
    assert f"was {curve('parent')[-1][1]:.3g} there, and this run goes on at 0.01" in output and saved_steps() == [16]
    hvdtrain("train", "--config", "run/config.yaml", "--time-limit-minutes", "none", "--run-dir", "repeat")
    earlier = curve("parent")
    shutil.rmtree("parent")
    hvdtrain(*command, "--time-limit-minutes", "none")
    assert curve("run")[:16] == earlier and [lr for _, lr, _ in curve("run")[16:]] == [0.01] * 8
    assert_same_bits("run", "repeat")


@pytest.mark.ci
def test_what_a_branch_cannot_do_is_refused(hvdtrain):
    hvdtrain(*EXP, "--run-dir", "parent")
    hvdtrain(*EXP, "--run-dir", "other", "--max-steps", 1)
    Path("parent/checkpoints/cut.pt").write_bytes(Path("parent/checkpoints/step-000000016.pt").read_bytes()[:-99])
    refusals = {
        "parent --seed 1 --epochs 8": "seed was 0, and is now 1",
        "parent --lr 0.01": "nothing left to train",
        "parent --epochs 2": "nothing left to train",
        "parent/best.safetensors": "use --pretrained",
        "parent/checkpoints/cut.pt": "is damaged",
        "parnet": "Did you mean",
        "parent --run-dir other": "did not branch from",
        "parent --run-dir parent": "did not branch from",
    }
    for flags, words in refusals.items():
        assert words in hvdtrain("train", "--from", *flags.split(), code=2).err, flags


@pytest.mark.ci
def test_a_branch_gets_no_mean_with_a_straight_run(hvdtrain):
    hvdtrain(*EXP, "--run-dir", "parent", "--lr", 0.2, "--max-steps", 8)
    hvdtrain("train", "--from", "parent", "--lr", 0.05, "--run-dir", "runs/branch")
    hvdtrain(*EXP, "--seed", 1, "--run-dir", "runs/straight")
    printed = hvdtrain("compare", "runs", "--csv")
    assert len(list(csv.DictReader(printed.out.splitlines()))) == 2 and "where they have branched" in printed.err


def test_kept_checkpoints_outlast_a_resume_without_the_flag():
    train(load_config("exp.yaml", run_dir="run", keep_every_epochs=1, val_epochs=4, max_steps=9))
    train(load_config("exp.yaml", run_dir="run", checkpoint_steps=1))
    assert {file.name: torch.load(file)["step"] for file in Path("run").glob("*/epoch-*")} == {
        "epoch-1.pt": 4,
        "epoch-2.pt": 8,
    }


def test_wsd_is_torch_s_three_phases():
    config = load_config(schedule="wsd", epochs=20, warmup_epochs=2, lr=1, final_lr=0.1, global_batch_size=1)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    schedulers = torch.optim.lr_scheduler
    phases = [
        schedulers.LinearLR(optimizer, 0.1, 1, total_iters=9),
        schedulers.ConstantLR(optimizer, 1),
        schedulers.LinearLR(optimizer, 1, 0.1, total_iters=20),
    ]
    reference = schedulers.SequentialLR(optimizer, phases, milestones=[10, 80])
    for step in range(100):
        assert Schedule(config, 5).lr(step) == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()


def test_epochs_that_are_added_at_a_tiny_rate_say_so(capsys):
    train(load_config("exp.yaml", run_dir="run", final_lr=1e-6))
    train(load_config("exp.yaml", run_dir="run", final_lr=1e-6, epochs=5))
    assert (
        "WARNING: The schedule ends with epoch 4, and later ones keep its last learning rate, 1e-06"
        in capsys.readouterr().out
    )
    with pytest.raises(UserError, match=r"lr was 0.05, and is now 0.1.*--from"):
        train(load_config("exp.yaml", run_dir="run", final_lr=1e-6, epochs=5, lr=0.1))


def test_the_logged_rate_is_the_optimizer_s_own(capsys):
    made = []

    def scaling(groups, lr, model):
        made.append(torch.optim.SGD(model.parameters(), lr=lr / 50))
        return made[-1]

    train(load_config("exp.yaml", run_dir="run", max_steps=6), optimizer=scaling)
    assert curve("run")[-1][1] == pytest.approx(made[-1].param_groups[0]["lr"])
    assert "peak is 0.001" in capsys.readouterr().out


@pytest.mark.ci
def test_a_branch_has_its_parent_s_warm_up_and_nothing_of_a_refused_command(hvdtrain, monkeypatch):
    monkeypatch.setenv("SCRATCH", "first")
    hvdtrain(*EXP, "--run-dir", "parent", "--stage-dir", "$SCRATCH")
    monkeypatch.setenv("SCRATCH", "second")
    hvdtrain("train", "--from", "parent", "--epochs", 1, "--lr", 0.5, "--run-dir", "parent/longer", code=2)
    for command, folder in ((["train"], "parent/longer"), (EXP, "with-config")):
        hvdtrain(*command, "--from", "parent", "--epochs", 8, "--run-dir", folder)
        settings = yaml.safe_load(Path(folder, "config.yaml").read_text())
        assert (settings["lr"], settings["warmup_epochs"]) == (0.05, 1)
    assert Path("second").is_dir() and "parent/longer" in hvdtrain("status", ".").out


def test_an_optimizer_that_ignores_the_learning_rate_is_refused():
    def stubborn(groups, lr, model):
        return torch.optim.SGD(model.parameters(), lr=0.001)

    with pytest.raises(UserError, match="so --lr does nothing"):
        train(load_config("exp.yaml"), optimizer=stubborn)
