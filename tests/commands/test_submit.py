"""A week between jobs, on a real Slurm: submit, watch, go on, branch, sweep and clean up."""

import csv
import json
import os
import re
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support.jobs import HVDTRAIN, assert_same, run, summary, until, weights
from tests.support.project import edit, edit_for_the_next_experiment
from tests.support.samples import put_on_path, write_files

pytestmark = pytest.mark.usefixtures("project")
EXP = ["--config", "exp.yaml"]
SMALL = "--cpus-per-task=1"


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster("scancel", "--user=root")


@pytest.fixture
def on_login_node(slurm):
    unmarked = ["env", "-u", "TEST_JOB"]  # or a submitted job would inherit the mark, and count as left behind
    return lambda *words, **options: run(*slurm.prefix, *unmarked, *HVDTRAIN, *words, **options).output


@pytest.fixture
def submit(on_login_node):
    return lambda *words, **options: re.search(
        r"Slurm job (\d+)", on_login_node("submit", SMALL, *words, **options).rpartition("Submitted")[2]
    )[1]


@pytest.fixture
def status(on_login_node):
    return lambda path: json.loads(on_login_node("status", path, "--json"))


def kill_without_warning(job):
    """scancel would send SIGTERM first."""
    own = {"SLURM_JOB_ID": job, "SLURM_SUBMIT_DIR": os.getcwd()}
    found = [each for each in psutil.process_iter(["environ"]) if own.items() <= (each.info["environ"] or {}).items()]
    for end in (psutil.Process.suspend, psutil.Process.kill):
        for process in found:
            with suppress(psutil.Error):
                end(process)


def rate_of(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())["lr"]


@pytest.mark.parametrize(
    ("words", "refusal"),
    [
        ("--config exp.yaml", "Put -- between"),
        ("-- --config exp.yaml --lrr 1", "--lrr is not a setting"),
        ("-- --config exp.yaml --data-dir absent", "does not exist"),
        ("-- --config exp.yaml --model lab.net:biuld", "Did you mean build"),
        ("-- --config exp.yaml --gossip-period 3", "would do nothing"),
        ("-- --config exp.yaml --mnist-mirror https://ann:sesame@mirror.invalid", "environment variable"),
        ("-- --config exp.yaml --pretrained absent/model.safetensors", "does not exist"),
        ("--array=1-3 -- --config exp.yaml", "Leave out --array"),
        ("--sweep typo.txt -- --config exp.yaml", "Run 2 of .*--sede is not a setting"),
        ("--sweep quote.txt -- --config exp.yaml", "Run 1 of .*quote that is not closed"),
    ],
)
def test_a_mistake_is_refused_before_the_queue_and_leaves_nothing(words, refusal, hvdtrain):
    Path("typo.txt").write_text("--seed 1\n# a comment\n--sede 2\n")
    Path("quote.txt").write_text("--lr '1\n")
    assert re.search(refusal, hvdtrain("submit", "--dry-run", *words.split(), code=2).err)
    assert not Path("runs").exists()


@pytest.mark.ci
def test_what_was_submitted_holds_where_slurm_does_not_answer(hvdtrain):
    programs = {"sbatch": '#!/bin/sh\necho "$@" > line; echo 77', "squeue": "#!/bin/sh\nexit 1"}
    put_on_path(programs)
    write_files(Path("lib"), {"helper.py": ""})
    edit(
        "lab/net.py",
        "from torch import nn",
        "import sys; sys.path.insert(0, 'lib')\nimport helper\nfrom torch import nn",
    )
    hvdtrain("train", *EXP, "--schedule", "constant", "--run-dir", "run")
    hvdtrain("submit", "--nodes", 2, "--hold", "--", "--run-dir", "run", "--epochs", 5, "-np", 3)
    assert "left alone: submitted" in hvdtrain("clean", "run", "--yes").out
    hvdtrain("submit", "--", "--run-dir", "run")
    assert re.search(r"--nodes 2 \S+train.sh .* --ranks=3", Path("line").read_text())
    assert Path("run/submitted/modules/helper.py").exists()
    hvdtrain("train", "--run-dir", "run")
    assert summary()["step"] == 20


@pytest.mark.ci
def test_a_job_that_slurm_refuses_leaves_nothing(on_login_node):
    assert "nothing was submitted" in on_login_node("submit", "--partition=absent", "--", *EXP, code=2)
    assert not list(Path().glob("runs/*"))


@pytest.mark.ci
def test_a_submitted_job_is_watched_requeued_and_branched_whatever_is_edited(
    slurm, submit, status, on_login_node, hvdtrain
):
    hvdtrain("train", *EXP, "--run-dir", "whole")
    folder = Path("runs/50% of it")
    flags = [*EXP, "--run-dir", folder, "--keep-every-epochs", 2, "-np", 1]
    job = submit("--hold", "--", *flags, env={"PASS_SECONDS": 0.3})
    assert f"waiting (Slurm job {job}, reason: JobHeld" in on_login_node("status", folder)
    assert "is already waiting" in on_login_node("submit", "--", *flags, code=2)
    edit_for_the_next_experiment()
    slurm("scontrol", "release", job)
    until(lambda: (status(folder)["step"] or 0) > 1)
    assert "the allocation has" in on_login_node("status", folder)
    slurm("scancel", "--batch", "--signal=USR1", job)  # the time limit
    until(lambda: status(folder)["status"] == "waiting")
    assert "to go on" not in on_login_node("status", folder)
    slurm.finish(job)
    assert_same(weights(folder), weights("whole"))
    log = Path(status(folder)["slurm_log"])
    assert log.parent == folder.absolute() / "logs" and "cannot touch" not in log.read_text()
    assert "already finished" in on_login_node("submit", "--", "--run-dir", folder, code=2)

    branch = submit("--hold", "--", "--from", folder / "checkpoints/epoch-2.pt", "--run-dir", "runs/branch")
    assert "a branch has yet to start" in on_login_node("clean", folder, "--all", "--yes")
    slurm("scontrol", "release", branch)
    slurm.finish(branch)
    assert_same(weights("runs/branch"), weights("whole"))
    on_login_node("clean", "runs", "--all", "--yes")
    assert not list(Path("runs").rglob("*.pt"))


@pytest.mark.ci
def test_under_plain_sbatch_a_requeue_stays_as_it_began_and_a_dead_run_goes_on_by_its_name(
    slurm, submit, status, on_login_node, hvdtrain
):
    hvdtrain("init", ".")
    hvdtrain("train", *EXP, "--run-dir", "whole")
    job = slurm.submit(SMALL, "slurm/train.sh", *EXP, PASS_SECONDS=0.3)
    slurm.wait_for(job, "step 2/")
    edit_for_the_next_experiment()
    slurm("scancel", "--batch", "--signal=USR1", job)
    slurm.wait_for(job, "Resuming")
    kill_without_warning(job)
    until(lambda: slurm.ended(job))
    (folder,) = Path("runs").glob("exp-*")
    found = status(folder)
    assert (found["status"], found["slurm_job"]) == ("dead", job) and found["slurm_log"].endswith(f"slurm-{job}.out")
    slurm.finish(submit("--", "--run-dir", folder))
    assert_same(weights(folder), weights("whole"))
    on_login_node("clean", "runs", "--yes")
    assert list(Path("runs").iterdir()) == [folder]


@pytest.mark.ci
def test_a_submitted_sweep_is_frozen_and_a_second_submit_takes_only_what_is_left(slurm, submit, status, on_login_node):
    Path("rates.txt").write_text("--lr 0.01 --ranks 1\n--lr 0.02 -np 2  # faster\n--lr 0.03\n")
    sweep = ["--ntasks-per-node=2", "--sweep", "rates.txt", "--", *EXP, "--epochs", 1]
    array = submit("--hold", *sweep)
    assert [each["status"] for each in status("runs")] == ["waiting"] * 3
    slurm("scancel", f"{array}_3")
    edit("rates.txt", "--lr 0.01", "# --lr 0.01")
    slurm("scontrol", "release", f"{array}_1,{array}_2")
    for task in (1, 2):
        slurm.finish(f"{array}_{task}")
    assert [each["status"] for each in status("runs")] == ["finished", "finished", "failed"]
    assert "Run 1 of" in (error := on_login_node("submit", *sweep, code=2)) and "another recipe" in error
    edit("rates.txt", "# --lr 0.01", "--lr 0.01")
    slurm.finish(f"{submit(*sweep)}_3")
    assert [(rate_of(run), summary(run)["attempt"]) for run in sorted(Path("runs/rates").glob("?"))] == [
        (0.01, 1),
        (0.02, 1),
        (0.03, 1),
    ]
    table = list(csv.DictReader(on_login_node("compare", "runs", "--csv").splitlines()))
    assert [row["world_size"] for row in table] == ["1", "2", "2"] and table[0]["speed_up"] == "1.0"


@pytest.mark.ci
def test_under_plain_sbatch_all_tasks_read_the_sweep_file_as_the_first_found_it(slurm, status, hvdtrain):
    hvdtrain("init", ".")
    Path("rates.txt").write_text("--lr 0.01\n--lr 0.02\n--lrr 0.03\n")
    array = slurm.submit("--array=1-3", "--hold", SMALL, "slurm/sweep.sh", "rates.txt", *EXP, "--epochs", 1)
    slurm("scontrol", "release", f"{array}_1")
    slurm.finish(f"{array}_1")
    edit("rates.txt", "--lr 0.01", "# --lr 0.01")
    slurm("scontrol", "release", f"{array}_2,{array}_3")
    slurm.finish(f"{array}_2")
    slurm.finish(f"{array}_3", "FAILED")
    assert rate_of("runs/rates/2") == 0.02 and "--lrr is not a setting" in status("runs")[2]["last_stop"]
