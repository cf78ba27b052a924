"""`hvdtrain status` and `compare` over many runs. test_submit.py has them beside a real queue."""

import csv
import json
import os
import signal
from pathlib import Path

import pytest

from hvdtrain import load_config, train
from tests.support import samples
from tests.support.jobs import HVDTRAIN, Job, saved_steps, summary, until
from tests.support.project import edit
from tests.support.samples import put_on_path, write_files

pytestmark = pytest.mark.usefixtures("project")
EXP = ["train", "--config", "exp.yaml"]
SLOW_VALIDATION = """

class Slow(Faulty):
    def forward(self, images):
        if not self.training and self.passes > 1:
            with open("validated", "a") as marks:
                marks.write(".")
            __import__("time").sleep(0.5)
        return super().forward(images)
"""


def status(hvdtrain, *paths):
    return json.loads(hvdtrain("status", *paths, "--json").out)


@pytest.mark.ci
def test_it_searches_down_and_shows_a_task_that_was_refused_before_it_began(hvdtrain):
    for task, flags in enumerate([["--seed", 0], ["--seed", 1], ["--sede", 2]], 1):
        os.environ.update(SLURM_JOB_ID=f"3{task}", SLURM_ARRAY_JOB_ID="21", SLURM_ARRAY_TASK_ID=str(task))
        hvdtrain(*EXP, *flags, "--run-dir", f"runs/seeds/{task}", code=2 if task == 3 else 0)
    heading, first, _, third = hvdtrain("status").out.splitlines()
    assert heading.split()[:5] == ["run", "status", "job", "progress", "left"]
    assert first.split()[:6] == ["1", "finished", "21_1", "100%", "-", f"{summary('runs/seeds/1')['best_top1']:.2f}%"]
    assert third.split()[:3] == ["3", "failed", "21_3"] and "--sede is not a setting" in third
    printed = hvdtrain("compare", "runs", "--csv")
    table = [row["status"] for row in csv.DictReader(printed.out.splitlines())]
    assert table == ["finished", "finished", "failed", "mean", "std"] and "3 has failed" in printed.err
    hvdtrain(*EXP, "--seed", 2, "--run-dir", "runs/seeds/3")
    assert [each["status"] for each in status(hvdtrain, "runs")] == ["finished"] * 3


def test_a_job_that_was_refused_a_resume_gives_the_cause(hvdtrain):
    hvdtrain(*EXP, "--run-dir", "run", "--time-limit-minutes", 0, code=75)
    os.environ["SLURM_JOB_ID"] = "8"
    hvdtrain(*EXP, "--run-dir", "run", "--lr", 0.2, code=2)
    found = status(hvdtrain, "run")
    assert (found["status"], found["slurm_job"]) == ("failed", "8") and "lr was 0.05" in found["last_stop"]


def test_sacct_tells_how_a_job_ended_that_squeue_has_forgotten(hvdtrain):
    programs = {"squeue": "#!/bin/sh", "sacct": "#!/bin/sh\necho '5_2|CANCELLED by 1000'"}
    put_on_path(programs)
    write_files(Path("run/logs"), {"slurm-job-5_2.json": '{"job": "5_2"}'})
    assert "failed (Slurm job 5_2, which is CANCELLED)" in hvdtrain("status", "run").out


def test_a_folder_that_is_not_there_yet_gets_no_guess(hvdtrain):
    Path("run").touch()
    error = hvdtrain("status", "runs/first", code=2).err
    assert "only when it starts" in error and "Did you mean" not in error


@pytest.mark.ci
def test_compare_sorts_and_gives_the_speed_up_where_the_ranks_differ(hvdtrain):
    for name, ranks, throughput, lr in (("a", 4, 300, 0.001), ("b", 1, 100, 0.1), ("c", 2, 180, 0.01)):
        file = train(load_config("exp.yaml", run_dir=f"runs/{name}", lr=lr)).run_dir / "summary.json"
        file.write_text(json.dumps(summary(file.parent) | {"world_size": ranks, "images_per_second": throughput}))
        (file.parent / "logs/attempt-0001/start.json").unlink()

    def column(name, *flags):
        return [
            float(row[name]) for row in csv.DictReader(hvdtrain("compare", "runs", *flags, "--csv").out.splitlines())
        ]

    assert column("speed_up") == [3, 1, 1.8] and column("world_size", "--sort", "world_size") == [1, 2, 4]
    assert column("best_top1", "--sort", "val_top1") == sorted(column("best_top1"), reverse=True)
    assert column("last_loss", "--sort", "last_loss") == sorted(column("last_loss")) != column("last_loss")
    assert "Choose one of" in hvdtrain("compare", "runs", "--sort", "colour", code=2).err


@pytest.mark.ci
def test_a_long_validation_shows_as_such_and_a_stop_does_not_wait_for_it(hvdtrain):
    """The 48 batches would make one round."""
    edit("lab/net.py", "return Faulty(", "return Slow(")
    with Path("lab/net.py").open("a") as module:
        module.write(SLOW_VALIDATION)
    others = ["--val-dir", samples.write_folders(Path("others"), train=1, val=32) / "val", "--val-batch-size", 1]
    job = Job(*HVDTRAIN, "launch", "-np", 2, *EXP, *others, "--run-dir", "run")
    until(Path("validated").exists)
    until(lambda: status(hvdtrain, "run")["phase"] == "validation")
    text = hvdtrain("status", "run").out
    assert "phase       validating" in text and "images/s" in text and "waiting for data" in text
    job.rank(1).send_signal(signal.SIGUSR1)
    batches = Path("validated").stat().st_size
    job.wait(75)
    assert Path("validated").stat().st_size - batches <= 4 and saved_steps() == [4]


@pytest.mark.ci
def test_after_a_kill_no_earlier_stop_passes_for_the_last(hvdtrain):
    hvdtrain(*EXP, "--run-dir", "run", "--max-steps", 1)
    job = Job(*HVDTRAIN, *EXP, "--run-dir", "run", env={"PASS_SECONDS": 0.5})
    until(lambda: status(hvdtrain, "run")["step"] > 1)
    job.kill()
    found = status(hvdtrain, "run")
    assert found["status"] == "dead" and found["step"] > 1 and not Path("run/summary.json").exists()
    assert f"hvdtrain train --run-dir {Path('run').absolute()}" in hvdtrain("status", "run").out
