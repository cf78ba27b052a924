"""One command, or one Slurm array, trains all the folds of a cross-validation."""

import json
import re
from pathlib import Path

import pytest
import yaml

from hvdtrain.runs.reading_commands import read_command
from tests.support.jobs import HVDTRAIN, Job, assert_same_bits, run, summary, until
from tests.support.release import RELEASE
from tests.support.tasks import train_flags

SMALL = "--cpus-per-task=1"


@pytest.fixture
def flags(table):
    """Three steps a fold. The number of folds comes from a file."""
    Path("cv.yaml").write_text("folds: 2\n")
    return ["--config", "cv.yaml", *train_flags(table, "classification"), "--epochs", 1, "--num-workers", 0]


@pytest.fixture
def submit(cluster):
    def call(*words, **options):
        unmarked = ["env", "-u", "TEST_JOB"]  # or the job would inherit the mark, and count as left behind
        return run(*cluster.prefix, *unmarked, *HVDTRAIN, "submit", *words, **options).output

    yield call
    cluster("scancel", "--user=root")


def job_in(output):
    return re.search(r"Submitted Slurm job (\d+)", output)[1]


def setting(folder, name):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())[name]


def statuses(hvdtrain, folder):
    found = json.loads(hvdtrain("status", folder, "--json").out)
    return {str(Path(each["run_dir"]).relative_to(Path(folder).absolute())): each["status"] for each in found}


def test_a_stop_ends_the_command_and_the_folder_alone_goes_on(flags, hvdtrain):
    stop = Path("cv/fold-2/STOP")
    stop.parent.mkdir(parents=True)
    stop.touch()
    stopped = hvdtrain("train", *flags, "--run-dir", "cv", code=75).out
    assert "hvdtrain evaluate" not in stopped
    assert statuses(hvdtrain, "cv") == {"fold-1": "finished", "fold-2": "stopped"}
    stop.unlink()
    Path("cv.yaml").unlink()
    assert "Next: hvdtrain evaluate" in hvdtrain("train", "--run-dir", "cv").out
    assert [(summary(f"cv/fold-{n}")["attempt"], summary(f"cv/fold-{n}")["status"]) for n in (1, 2)] == [
        (1, "finished"),
        (2, "finished"),
    ]
    assert json.loads(Path("cv/fold-2/frozen/command.json").read_text())["flags"]["settings"]["fold"] == 2


def test_an_array_whose_tasks_would_each_train_all_folds_is_refused(flags, hvdtrain, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "2")
    assert "hvdtrain submit" in hvdtrain("train", *flags, "--run-dir", "cv", code=2).err


def test_the_config_of_an_old_run_draws_its_hold_out_with_its_seed():
    old = RELEASE / "project/runs/finetuned/config.yaml"
    assert read_command(["--config", str(old)]).config.seed_of_split == 7
    Path("own.yaml").write_text(old.read_text().partition("\n")[2])  # without the heading, it is the user's file
    assert read_command(["--config", "own.yaml"]).config.seed_of_split == 0


@pytest.mark.ci
def test_the_folds_are_ordinary_runs_and_a_refused_command_changes_nothing(flags, hvdtrain, monkeypatch):
    hvdtrain("train", *flags, "--dry-run")
    assert "Fold 1 of 2 should take" in hvdtrain("tune", *flags, "--seconds", 1).out
    hvdtrain("train", *flags, "--data-dir", "absent", code=2)
    assert not list(Path("runs").glob("*"))
    output = hvdtrain("train", *flags).out
    (folder,) = Path("runs").iterdir()
    assert f"hvdtrain evaluate {folder.absolute()}" in output
    hvdtrain("train", *flags, "--fold", 2, "--run-dir", "alone")
    assert_same_bits(folder / "fold-2", "alone")
    began = [(folder / f"fold-{n}/logs/origin.json").stat().st_mtime for n in (1, 2)]
    since_first = (folder / "fold-2/summary.json").stat().st_mtime - began[0]
    assert summary(folder / "fold-2")["elapsed_seconds"] < since_first
    assert "holds one run" in hvdtrain("train", *flags, "--run-dir", folder / "fold-1", code=2).err
    assert "a run for each fold" in hvdtrain("train", *flags, "--fold", 1, "--run-dir", folder, code=2).err
    assert "another recipe" in hvdtrain("train", *flags, "--lr", 1, "--run-dir", folder, code=2).err
    with monkeypatch.context() as in_job:
        in_job.setenv("SLURM_JOB_ID", "7")
        hvdtrain("train", "--lrr", 1, "--run-dir", folder, code=2)
    assert statuses(hvdtrain, folder) == {"fold-1": "finished", "fold-2": "finished"}
    assert "fold-2" in hvdtrain("compare", folder, "--csv").out
    hvdtrain("clean", folder, "--yes")
    assert not list(folder.glob("*/checkpoints/*.pt"))
    assert hvdtrain("train", "--run-dir", folder).out.count("already finished") == 2


@pytest.mark.ci
def test_ranks_that_are_restarted_in_a_later_fold_keep_their_folder_and_settings(flags):
    job = Job(*HVDTRAIN, "launch", "-np", 2, *flags, env={"PASS_SECONDS": 0.3}).wait_for("Fold 2 of 2")
    Path("cv.yaml").write_text("folds: 3\n")
    until(lambda: job.output.count("The run is in") == 2)
    Path("raise-1").touch()
    assert "restart 1" in job.wait().output
    (folder,) = Path("runs").iterdir()
    assert [(summary(each)["status"], summary(each)["attempt"]) for each in sorted(folder.glob("fold-*"))] == [
        ("finished", 1),
        ("finished", 2),
    ]


@pytest.mark.ci
def test_a_requeued_job_goes_on_with_its_folds(flags, cluster, hvdtrain):
    hvdtrain("init", ".")
    job = cluster.submit(SMALL, "slurm/train.sh", *flags, PASS_SECONDS=0.3)
    cluster.wait_for(job, "Fold 2 of 2")
    Path("cv.yaml").write_text("folds: 3\n")
    cluster("scontrol", "requeue", job)
    until(lambda: cluster.facts(job)["JobState"] == "PENDING")
    cluster("scontrol", "update", f"JobId={job}", "StartTime=now")
    assert "already finished" in cluster.finish(job)
    (folder,) = Path("runs").glob("cv-*")
    assert statuses(hvdtrain, folder) == {"fold-1": "finished", "fold-2": "finished"}


@pytest.mark.ci
def test_submit_makes_a_task_for_each_fold_and_then_takes_what_is_left(flags, cluster, submit, hvdtrain):
    array = job_in(submit(SMALL, "--hold", "--", *flags))
    (folder,) = Path("runs").iterdir()
    cluster("scancel", f"{array}_2")
    cluster("scontrol", "release", f"{array}_1")
    cluster.finish(f"{array}_1")
    again = submit("--", "--run-dir", folder)
    assert "with 1 of 2 runs" in again and SMALL in again
    cluster.finish(f"{job_in(again)}_2")
    assert statuses(hvdtrain, folder) == {"fold-1": "finished", "fold-2": "finished"}
    assert [setting(folder / f"fold-{n}", "fold") for n in (1, 2)] == [1, 2]
    assert (folder / f"fold-1/logs/slurm-{array}_1.out").exists()
    hvdtrain("evaluate", folder)


@pytest.mark.ci
def test_each_line_of_a_sweep_gets_a_folder_of_folds(flags, cluster, submit, hvdtrain):
    Path("rates.txt").write_text("--lr 0.01\n--lr 0.03\n")
    array = job_in(submit(SMALL, "--hold", "--sweep", "rates.txt", "--", *flags))
    cluster("scontrol", "release", f"{array}_3")
    cluster.finish(f"{array}_3")
    assert list(statuses(hvdtrain, "runs/rates")) == ["1/fold-1", "1/fold-2", "2/fold-1", "2/fold-2"]
    assert [setting("runs/rates/2/fold-1", name) for name in ("lr", "fold")] == [0.03, 1]


def test_submit_refuses_a_script_that_cannot_place_the_folds(flags, hvdtrain):
    Path("old.sh").write_text("#!/bin/bash\n")
    assert "hvdtrain init" in hvdtrain("submit", "--dry-run", "--script", "old.sh", "--", *flags, code=2).err
