"""An ssh session that drops makes the ranks save and stop, except under nohup."""

import fcntl
import os
import signal
import termios
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.jobs import HVDTRAIN, PROJECT, PYTHON, TRAIN, Job, saved_steps, summary, until
from tests.support.marks import slow
from tests.support.slurm import can_start_slurm, start_slurm

LOCAL = [*HVDTRAIN, "launch", "--launcher", "local", "-np", 2]
COMMANDS = {
    "local": LOCAL,
    "mpirun.sh": [PROJECT / "slurm/mpirun.sh", "-np", 2],
    "horovodrun": [*HVDTRAIN, "launch", "--launcher", "horovodrun", "-np", 2],
    "run_job": ["bash", "-c", 'source "$0"; run_job hvdtrain launch "$@"', PROJECT / "slurm/job.sh", *LOCAL[4:]],
    "one rank": TRAIN,
}


@pytest.fixture
def flags(photo_flags, monkeypatch):
    monkeypatch.setenv("HVDTRAIN_PYTHON", PYTHON)
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    yield [*photo_flags, "--batch-size", 6, "--epochs", 1000, "--log-steps", 1, "--threads", 1]
    signal.signal(signal.SIGHUP, previous)


def logged_lines():
    path = Path("run/metrics.jsonl")
    return path.read_text().count("\n") if path.exists() else 0


def assert_saved_and_stopped(job):
    job.wait(75, seconds=60)
    assert (summary()["status"], summary()["stop_reason"]) == ("stopped", "signal")
    assert saved_steps()[-1] == summary()["step"] >= 2
    assert not list(Path().glob("*/.job-*"))


@pytest.mark.parametrize("name", ["local", "mpirun.sh", slow("horovodrun"), slow("run_job"), slow("one rank")])
@pytest.mark.ci
def test_the_terminal_closes(name, flags):
    assert_saved_and_stopped(start_and_close_terminal(*COMMANDS[name], *flags))


@pytest.mark.slow
@pytest.mark.skipif(not can_start_slurm(), reason="needs root, slurm-wlm and munge")
def test_the_terminal_of_a_login_node_closes(flags):
    with start_slurm() as slurm:
        launch = [*slurm.prefix, *HVDTRAIN, "launch", "--launcher", "srun", "-np", 2]
        assert_saved_and_stopped(start_and_close_terminal(*launch, *flags))


def start_and_close_terminal(*command):
    controller, terminal = os.openpty()
    os.set_blocking(controller, False)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    job = Job(*command, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0), **streams)
    os.close(terminal)

    def is_training():
        with suppress(BlockingIOError):
            os.read(controller, 2**16)
        return logged_lines() >= 2

    until(is_training, 120)
    os.close(controller)
    return job


@pytest.mark.ci
def test_sighup_to_one_of_two_ranks(flags):
    job = Job(*LOCAL, *flags).wait_for("step 2/")
    job.rank(1).send_signal(signal.SIGHUP)
    assert_saved_and_stopped(job)


@pytest.mark.parametrize("name", ["local", slow("run_job")])
@pytest.mark.ci
def test_under_nohup_training_goes_on(name, flags):
    job = Job("nohup", *COMMANDS[name], *flags, env={"PASS_SECONDS": 0.1}).wait_for("step 2/")
    for process in job.processes():
        process.send_signal(signal.SIGHUP)
    lines = logged_lines()
    until(lambda: logged_lines() > lines + 20)
    job.process.send_signal(signal.SIGTERM)
    assert_saved_and_stopped(job)
