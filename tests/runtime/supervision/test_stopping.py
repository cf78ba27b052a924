"""Asked to stop, all ranks finish the step, save, and exit 75."""

import signal
from pathlib import Path

import pytest

from hvdtrain import load_config, train
from hvdtrain.runtime.supervision.votes import deadline
from tests.support.jobs import HVDTRAIN, TRAIN, Job, gloo, metrics, mpirun, run, saved_steps, summary, until
from tests.support.marks import slow


@pytest.mark.parametrize(("name", "workers"), [("SIGUSR1", 1), slow("SIGUSR2", 0), ("SIGTERM", 0), slow("SIGINT", 0)])
@pytest.mark.ci
def test_a_signal_twice_to_one_rank(name, workers, photo_flags):
    # SIGUSR1 goes to the rank's whole process group, as it does from mpirun.
    run(
        *mpirun(2),
        *TRAIN,
        *photo_flags,
        "--batch-size",
        6,
        "--num-workers",
        workers,
        env={"FAULT": f"{name} 1 3"},
        code=75,
    )
    assert (summary()["status"], summary()["stop_reason"], saved_steps()) == ("stopped", "signal", [3])


@pytest.mark.slow
def test_a_signal_during_validation_saves_and_the_resume_validates(photo_flags):
    command = [*TRAIN, *photo_flags, "--max-steps", 6]
    run(*gloo(2), *command, env={"FAULT": "SIGTERM 1 validation"}, code=None)
    assert (summary()["status"], summary()["val_top1"], saved_steps()) == ("stopped", None, [4])
    run(*command)
    assert [line["step"] for line in metrics(having="val_top1")] == [4, 6]


@pytest.mark.ci
def test_a_signal_during_start_up(photo_flags):
    job = Job(*mpirun(2), *TRAIN, *photo_flags, "--num-workers", 1)
    rank = until(lambda: job.rank(1))
    until(lambda: any("libtorch" in each.path for each in rank.memory_maps()))
    job.process.send_signal(signal.SIGUSR1)
    job.wait(75)
    assert saved_steps() == [0]


@pytest.mark.ci
def test_ctrl_c_to_launch_saves_even_under_mpirun(photo_flags):
    flags = ["--launcher", "mpirun", "-np", 2, *photo_flags, "--epochs", 1000, "--log-steps", 1]
    job = Job(*HVDTRAIN, "launch", *flags).wait_for("step 2/")
    job.process.send_signal(signal.SIGINT)
    job.wait(75)
    assert saved_steps()[-1] == summary()["step"] >= 2


def test_a_stop_file_stops_the_run_and_keeps_it_stopped(photo_flags):
    command = [*TRAIN, *photo_flags, "--epochs", 1000, "--log-steps", 1]
    job = Job(*mpirun(2), *command).wait_for("step 2/")
    Path("run/STOP").touch()
    job.wait(75)
    step = summary()["step"]
    assert "Remove" in run(*command, code=75).output
    assert (summary()["stop_reason"], summary()["step"]) == ("stop_file", step)
    assert "stop_file" in run(*HVDTRAIN, "status", "run").output


def test_a_time_budget(digits):
    result = train(load_config("mnist.yaml", data_dir=digits, epochs=100_000, time_limit_minutes=0.03))
    assert (result.status, result.summary["stop_reason"]) == ("stopped", "time_limit")
    assert saved_steps(result.run_dir)[-1] == result.summary["step"]


@pytest.mark.parametrize(("end", "minutes", "expected"), [(15400, None, 15280), (1060, None, 1045), (15400, 1, 1060)])
def test_slurm_s_end_time_leaves_time_to_save(end, minutes, expected, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(end))
    assert deadline(1000, minutes) == expected
