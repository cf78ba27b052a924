"""What a run has cost, from what its attempts left."""

import json
import os
from pathlib import Path

import pytest

from hvdtrain.runtime.folder import cost
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.supervision.batch_script import SPENT_VARIABLE
from hvdtrain.runtime.supervision.votes import deadline
from tests.support.jobs import summary

RUN = RunFolder(Path("run"))


def start(began=None, spent=None, first_step=None, lease=None, ending=None, saved=None):
    """Each step takes two seconds."""
    attempt = RUN.attempt(RUN.latest_attempt().number + 1)
    attempt.folder.mkdir(parents=True)
    os.environ[SPENT_VARIABLE] = str(spent or 0)
    if began is not None:
        cost.record_beginning(attempt, began)
        cost.record(attempt, first_step=first_step)
    if lease:
        (attempt.folder / "lease.json").write_text(json.dumps(lease | {"step_seconds": 2}))
    if ending:
        seconds, reason, host, step = ending
        cost.record_ending(attempt, {"stop_reason": reason, "error": {"host": host}, "step": step}, seconds, 2)
    if saved:
        RUN.checkpoints.mkdir(exist_ok=True)
        (RUN.checkpoints / f"step-{saved:09d}.pt").touch()
    return attempt


def restarts():
    return [(each["cause"], each["host"], each["steps_lost"]) for each in cost.of_run(RUN)["restarts"]]


def test_pauses_before_restarts_count_and_the_queue_does_not():
    start(1000, first_step=0, ending=(100, "stall", "a", 40))
    start(1110, spent=105, first_step=39, lease={"renewed": 1200, "step": 70})  # all died at once
    cost.record_false_start(start(), "b")  # it only made its folder, and the next not even that
    start(1300, spent=299, first_step=60, ending=(100, "time_limit", None, 100))
    start(50_000, ending=(5, "bad_input", None, None))
    start(90_000, first_step=100, ending=(100, "completed", None, 140), saved=140)
    assert (cost.of_run(RUN)["elapsed_seconds"], cost.of_run(RUN)["useful_share"]) == (500, 140 * 2 / 500)
    assert restarts() == [
        ("stall", "a", 1),
        ("killed", None, 10),
        ("killed", None, 0),
        ("start-up", "b", 0),
        ("time_limit", None, 0),
    ]


def test_steps_that_were_never_saved_are_useful_only_while_the_job_lives():
    start(1000, first_step=0, lease={"renewed": 1100, "step": 40}, saved=10)
    assert [cost.of_run(RUN, is_running)["useful_share"] for is_running in (True, False)] == [0.8, 0.2]
    assert restarts() == []


def test_steps_that_a_damaged_checkpoint_undid_count_once():
    start(1000, first_step=0, ending=(100, "signal", None, 40))
    start(2000, first_step=40, ending=(10, "signal", None, 42))
    start(3000, first_step=20, ending=(90, "completed", None, 50), saved=50)
    assert cost.of_run(RUN)["useful_share"] == 50 * 2 / 200
    assert restarts() == [("signal", None, 0), ("signal", None, 22)]


@pytest.mark.ci
def test_a_real_run_reports_its_cost(hvdtrain, mnist_flags):
    hvdtrain("train", *mnist_flags, "--max-steps", 3)
    first = summary()["elapsed_seconds"]
    for _ in range(2):  # the second finds it finished
        hvdtrain("train", *mnist_flags, "--max-steps", 6)
    ended, status = summary(), json.loads(hvdtrain("status", "run", "--json").out)
    assert ended["elapsed_seconds"] > first > 0 and 0 < ended["useful_share"] < 1
    assert ended["restarts"] == [{"attempt": 1, "cause": "max_steps", "host": None, "steps_lost": 0}]
    assert all(status[key] == ended[key] for key in ("elapsed_seconds", "useful_share", "restarts"))
    assert "restart 1   max_steps; steps lost: 0" in hvdtrain("status", "run").out


@pytest.mark.usefixtures("released_project")
def test_an_older_release_s_attempts_have_no_known_cost():
    unknown = {"elapsed_seconds": None, "useful_share": None, "restarts": []}
    assert cost.of_run(RunFolder(Path("runs/gossip"))) == unknown


def test_a_time_budget_covers_all_restarts():
    os.environ[SPENT_VARIABLE] = "45"
    assert deadline(1000, limit_minutes=1) == 1015
