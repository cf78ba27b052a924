"""`hvdtrain launch SCRIPT.py`, for programs that know nothing of hvdtrain."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.support.jobs import HVDTRAIN, PROJECT, Job, assert_same, run, summary, until, weights
from tests.support.scripts import DDP, HOROVOD, write_script

LAUNCH = [*HVDTRAIN, "launch", "-np", 2]


def starts():
    return Path("starts").read_text().count("0")


def test_a_script_gets_its_own_arguments_folder_and_our_network():
    Path("tools").mkdir()
    Path("tools/beside.py").write_text("import json, os, sys")
    Path("tools/show.py").write_text(
        "from beside import *\njson.dump([__name__, sys.argv, dict(os.environ)], open(os.environ['RANK'], 'w'))"
    )
    words = ["tools/show.py", "-n", "5", "--dry-run", "--config", "a b", "--"]
    run(*LAUNCH, "--interface", "lo", *words)
    name, argv, env = json.loads(Path("1").read_text())
    assert (name, argv) == ("__main__", words) and not Path("runs").exists()
    wanted = {"LOCAL_RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "NCCL_SOCKET_IFNAME": "=lo"}
    assert wanted.items() <= env.items() and env["OMPI_MCA_mpi_yield_when_idle"] == "1"
    run(*LAUNCH, "-m", "tools.beside")


@pytest.mark.parametrize(
    ("words", "refusal"),
    [(["absent.py"], "does not exist"), (["--lr", "1", PROJECT / "train.py"], "go after its name")],
)
def test_a_wrong_line_starts_nothing(words, refusal, hvdtrain):
    assert refusal in hvdtrain("launch", "-np", 2, *words, code=2).err


@pytest.mark.ci
@pytest.mark.parametrize("launcher", ["local", "mpirun", "horovodrun"])
@pytest.mark.parametrize("kind", [HOROVOD, DDP], ids=["horovod", "ddp"])
def test_it_connects_and_its_first_failure_is_the_one_message(kind, launcher):
    command = [*LAUNCH, "--launcher", launcher, write_script(kind)]
    assert run(*command).output.count("sum 3.0") == 2
    job = run(*command, "raise", code=1)
    assert job.errors == [f"rank 1 on {os.uname().nodename} failed: ValueError: the data is unwell"]
    assert job.output.count("Traceback") == 1 and 'raise ValueError("the data is unwell")' in job.output
    assert starts() == 2


@pytest.mark.ci
@pytest.mark.parametrize(
    ("kind", "fault", "code", "words"),
    [
        (DDP, "SIGKILL", 137, "was killed"),
        (HOROVOD, "SIGSEGV", 139, "Segmentation fault"),
        (HOROVOD, "exit", 3, "exited with code 3"),
        (DDP, "hang", 1, "ValueError"),
        (DDP, "guard", 1, "is gone"),
    ],
    ids=lambda value: str(value)[:12].strip(),
)
def test_other_ends_of_a_rank_leave_no_process(kind, fault, code, words):
    job = run(*LAUNCH, write_script(kind), fault, code=code)
    assert len(job.errors) == 1 and job.errors[0].startswith("rank 1 on") and words in job.errors[0]


@pytest.mark.ci
def test_restarts_come_only_when_asked_for_and_are_bounded():
    assert "restart 1" in run(*LAUNCH, "--restarts", write_script(DDP), "once").output and starts() == 2
    assert (
        "giving up"
        in run(*LAUNCH, "--restarts", write_script(DDP), "raise", env={"HVDTRAIN_MAX_RETRIES": 1}, code=1).output
    )


def test_ctrl_c_reaches_the_script_as_sigterm_and_is_no_failure():
    Path("script.py").write_text("import time\nprint('ready', flush=True)\ntime.sleep(200)")
    job = Job(*LAUNCH, "--restarts", "script.py")
    until(lambda: job.output.count("ready") == 2)
    job.process.send_signal(signal.SIGINT)
    assert not job.wait(128 + signal.SIGTERM).errors and job.output.count("ready") == 2


CALLS_TRAIN = """
import os, sys, hvdtrain
from tests.support import models
for seed in (0, 1):
    sizes = {"image_size": 32, "global_batch_size": 12, "batch_size": 6}
    config = hvdtrain.load_config(data_dir=sys.argv[1], **sizes, epochs=2, seed=seed, threads=1)
    result = hvdtrain.train(config, model=models.convolutional)
    if seed == 0 and "strike" in sys.argv and "HVDTRAIN_RETRY" not in os.environ:
        os.environ["FAULT"] = "SIGKILL 1 7"
    print("in", result.run_dir.name, flush=True)
"""


@pytest.mark.ci
def test_a_script_that_calls_train_gets_the_survivor_s_save_and_restarts(photos):
    Path("script.py").write_text(CALLS_TRAIN)
    run(*LAUNCH, "script.py", photos)
    Path("runs").rename("whole")
    job = run(*LAUNCH, "script.py", photos, "strike")
    assert len(job.errors) == 1 and "the last that was finished" in job.output and "already finished" in job.output
    for ours, whole in zip(sorted(Path("runs").iterdir()), sorted(Path("whole").iterdir()), strict=True):
        assert_same(weights(ours), weights(whole))
    assert [restart["steps_lost"] for restart in summary(ours)["restarts"]] == [0]
