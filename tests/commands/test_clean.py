"""`hvdtrain clean` frees room, and loses no result."""

import json
import os
import pty
import shutil
from pathlib import Path

import pytest

from hvdtrain import UserError, load_config, train
from hvdtrain.runs import cleaning
from hvdtrain.runtime.folder.lease import Lease
from hvdtrain.runtime.folder.run_folder import RunFolder
from tests.support import samples
from tests.support.jobs import HVDTRAIN, Job, saved_steps, summary

pytestmark = pytest.mark.usefixtures("project")


def trained(name, **settings):
    return train(load_config("exp.yaml", run_dir=f"runs/{name}", **settings)).run_dir


def checkpoints():
    return sorted(map(str, Path("runs").rglob("*.pt")))


@pytest.mark.ci
def test_it_shows_first_and_then_frees_only_finished_runs(hvdtrain):
    trained("grid/done", keep_every_epochs=2)
    trained("paused", max_steps=5)
    trained("stopped", time_limit_minutes=0)
    live = Lease(RunFolder(trained("live")), print)
    (trained("no-best") / "best.safetensors").unlink()
    os.truncate(trained("cut-model") / "model.safetensors", 2000)
    before = checkpoints()
    assert "Nothing was removed" in hvdtrain("clean", "runs", "--dry-run").out and checkpoints() == before
    output = hvdtrain("clean", "runs", "--yes").out
    assert (
        checkpoints() == [file for file in before if not file.startswith("runs/grid/done/checkpoints/step-")] != before
    )
    for words in (
        "paused by",
        "alone: stopped",
        "alone: running",
        "best.safetensors is missing",
        "model.safetensors is",
    ):
        assert words in output
    hvdtrain("clean", "runs/grid", "--all", "--yes")
    assert not list(Path("runs/grid").rglob("*.pt"))
    live.release()


@pytest.mark.parametrize(("answer", "is_removed"), [("y", True), ("", False), (None, False)])
def test_it_asks_on_a_terminal_and_removes_nothing_without_one(answer, is_removed):
    trained("done")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{answer}\n".encode())
    Job(*HVDTRAIN, "clean", "runs", **({} if answer is None else {"stdin": terminal})).wait()
    assert (not checkpoints()) == is_removed


@pytest.mark.ci
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_run_without_checkpoints_stays_finished_and_usable(by_hand, hvdtrain):
    folder = trained("done")

    def results():
        status = json.loads(hvdtrain("status", folder, "--json").out)
        scored = json.loads(hvdtrain("evaluate", folder / "best.safetensors", "--json").out)
        return status["status"], status["useful_share"], scored, hvdtrain("compare", "runs").out, summary(folder)

    before = results()
    shutil.rmtree(folder / "checkpoints") if by_hand else hvdtrain("clean", "runs", "--yes")
    assert not saved_steps(folder) and results() == before
    assert "already finished" in hvdtrain("train", "--config", "exp.yaml", "--run-dir", folder).out
    refusals = {
        "another recipe": {"lr": 0.1},
        "another data set": {"data_dir": samples.write_folders(Path("others"), train=12)},
    }
    for words, settings in refusals.items():
        with pytest.raises(UserError, match=words):
            trained("done", **settings)
    assert "has no checkpoint" in hvdtrain("train", "--from", folder, "--epochs", 8, code=2).err
    assert results() == before


def test_a_run_that_goes_on_after_it_was_shown_is_left_alone():
    run = RunFolder(trained("done", final_lr=0.01))
    plan = cleaning.plan(run, {}, [], includes_kept=False)
    trained("done", final_lr=0.01, epochs=5)
    before = checkpoints()
    with pytest.raises(UserError, match="has gone on"):
        cleaning.carry_out(plan)
    assert checkpoints() == before
