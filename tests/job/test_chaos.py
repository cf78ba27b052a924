"""One training, hit by fifty seeded faults, ends with the very weights of an unbroken one. Run by `make chaos`."""

import signal
import time
from collections import Counter
from pathlib import Path
from random import Random

import pytest

from hvdtrain.runs.checkpoints import is_intact
from tests.support.jobs import TRAIN, Job, assert_same, metrics, mpirun, run, summary, until, weights

FAULTS = 50


def stop_signal(job, random):
    job.rank(random.randrange(2)).send_signal(
        random.choice([signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT])
    )
    job.wait(75)


def kill_a_rank(job, random):
    job.rank(random.randrange(2)).send_signal(random.choice([signal.SIGKILL, signal.SIGSEGV]))


def freeze_a_rank(job, random):
    frozen = random.randrange(2)
    job.rank(frozen).suspend()
    assert f"rank {frozen} on" in job.wait(1).errors[0]


def kill_during_a_save(job, random):
    root = job.rank(0)
    while not list(Path("run/checkpoints").glob(".*.partial")):
        assert job.process.poll() is None
    root.kill()


def kill_everything(job, random):
    job.kill()


def damage_the_newest_checkpoint(job, random):
    until(lambda: sum(map(is_intact_if_there, Path("run/checkpoints").glob("*.pt"))) > 2)
    job.kill()
    newest = max(Path("run/checkpoints").glob("*.pt"))
    content = bytearray(newest.read_bytes())
    place = random.randrange(len(content))
    content[place] ^= 1
    newest.write_bytes(random.choice([content, content[:place]]))


def is_intact_if_there(path):
    try:
        return is_intact(path)
    except FileNotFoundError:
        return False


@pytest.mark.slow
def test_fifty_faults_change_nothing(photo_flags):
    flags = [
        *photo_flags,
        "--config",
        "resnet50-v2.yaml",
        "--no-trivial-augment",
        "--ema-steps",
        2,
        "--epochs",
        150,
        "--batch-size",
        4,
    ]
    command = [*mpirun(2), *TRAIN, *flags, "--checkpoint-steps", 3, "--log-steps", 1, "--stall-timeout", 3]
    random, struck = Random(0), Counter()
    kinds = [stop_signal, kill_a_rank, freeze_a_rank, kill_during_a_save, kill_everything, damage_the_newest_checkpoint]
    for _ in range(FAULTS):
        job = Job(*command, env={"PASS_SECONDS": 0.03}).wait_for("images/s")
        time.sleep(random.uniform(0, 0.4))
        fault = random.choice(kinds)
        fault(job, random)
        assert job.wait(None).process.returncode != 0, "the run ended before its faults did"
        struck[fault.__name__] += 1
    assert len(struck) == len(kinds)
    print(dict(struck), "reached step", metrics()[-1]["step"])
    run(*command)
    run(*command, "--run-dir", "whole")
    assert_same(weights(), weights("whole"))
    assert summary()["attempt"] == FAULTS + 1
    assert [line["step"] for line in metrics(having="lr")] == list(range(1, 601))
