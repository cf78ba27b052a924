"""One training, hit by a hundred seeded faults, ends with the very weights of an unbroken one. Run by `make chaos`."""

import re
import shutil
import signal
import time
from collections import Counter
from pathlib import Path
from random import Random

import pytest

from hvdtrain.runtime.state.checkpoints import is_intact
from tests.support.jobs import HVDTRAIN, Job, assert_same, assert_same_bits, metrics, run, until, weights

FAULTS = 100
STALL_SECONDS = 4
MICRO_BATCHES = 4  # where the ranks change. So a fifth rank is idle


def ranks_of(job):
    return int(job.process.args[job.process.args.index("-np") + 1])


def any_rank(job, random):
    return job.rank(random.randrange(ranks_of(job)))


def stop_signal(job, random):
    any_rank(job, random).send_signal(random.choice([signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT]))
    job.wait(75)


def kill_a_rank(job, random):
    any_rank(job, random).send_signal(random.choice([signal.SIGKILL, signal.SIGSEGV]))


def freeze_a_rank(job, random):
    any_rank(job, random).suspend()


def raise_in_a_rank(job, random):
    Path(f"raise-{random.randrange(min(ranks_of(job), MICRO_BATCHES))}").touch()


def take_the_data_away(job, random):
    errors = len(job.errors)
    Path("data").rename("away")
    until(lambda: len(job.errors) > errors)
    Path("away").rename("data")


def kill_during_a_save(job, random):
    root = job.rank(0)
    while not list(Path("run/checkpoints").glob(".*.partial")):
        assert job.process.poll() is None
        time.sleep(0.001)
    root.kill()


def kill_the_survivor_too(job, random):
    first, second = map(job.rank, random.sample(range(ranks_of(job)), 2))
    first.kill()
    time.sleep(random.uniform(0, 0.05))
    if second.is_running():
        second.kill()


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


SURVIVED = [stop_signal, kill_a_rank, freeze_a_rank, raise_in_a_rank, take_the_data_away, kill_during_a_save]
NOT_SURVIVED = [kill_the_survivor_too, kill_everything, damage_the_newest_checkpoint]
NEED_TWO_RANKS = [freeze_a_rank, kill_the_survivor_too]
WEIGHTS = [2, 6, 2, 3, 1, 2, 2, 1, 1]


def is_intact_if_there(path):
    try:
        return is_intact(path)
    except FileNotFoundError:
        return False


def start(command, retries=FAULTS):
    """Faults that leave no survivor may come in a row, which would use up the usual budget of restarts."""
    return Job(*command, env={"PASS_SECONDS": 0.03, "HVDTRAIN_MAX_RETRIES": retries}).wait_for("images/s", 300)


def steps_of_each_start(job):
    return [list(map(int, re.findall(r"step (\d+)/", start))) for start in job.output.split("loader processes")[1:]]


def training_again(job, command, starts):
    """The job, or a new one where it has ended, once a start after those has logged a step."""
    until(lambda: job.process.poll() is not None or any(steps_of_each_start(job)[starts:]), 300)
    if job.process.poll() is None:
        return job
    assert job.process.returncode in (75, -signal.SIGKILL), job.output[-3000:]
    return start(command)


@pytest.fixture
def flags(photo_flags, photos):
    shutil.copytree(photos, "data")
    recipe = ["--config", "resnet50-v2.yaml", "--no-trivial-augment", "--ema-steps", 2, "--epochs", 200]
    pace = ["--batch-size", 4, "--checkpoint-steps", 7, "--log-steps", 1, "--stall-timeout", STALL_SECONDS]
    return [*photo_flags[2:], "--data-dir", "data", *recipe, *pace]


@pytest.mark.slow
def test_a_hundred_faults_with_other_ranks_after_each_end_with_the_bits_of_one_rank(flags):
    def command(ranks):
        uneven = ["--global-batch-size", 13, "--micro-batch-size", 4, "--epochs", 300]
        return [*HVDTRAIN, "launch", "-np", ranks, *flags, *uneven, "--deterministic", "--clip-grad-norm", 1]

    random, struck, ranks = Random(1), Counter(), 0
    for fault in random.choices(SURVIVED + NOT_SURVIVED, WEIGHTS, k=FAULTS):
        ranks = random.choice([each for each in range(1 + (fault in NEED_TWO_RANKS), 6) if each != ranks])
        job = start(command(ranks), retries=0)
        time.sleep(random.uniform(0, 0.4))
        fault(job, random)
        assert job.wait(code=None).process.returncode, job.output[-3000:]
        struck[ranks] += 1
        print(fault.__name__, "on", ranks, "ranks, which began at step", steps_of_each_start(job)[0][0], flush=True)
    print("Faults by the number of ranks:", dict(struck))
    assert len(struck) == 5
    run(*command(ranks % 5 + 1))
    run(*command(1), "--run-dir", "whole")
    assert_same_bits("run", "whole")


@pytest.mark.slow
def test_a_hundred_faults_change_nothing(flags):
    command = [*HVDTRAIN, "launch", "-np", 2, *flags, "--threads", 1]
    random, struck, lost = Random(0), Counter(), Counter()
    job = start(command)
    for fault in random.choices(SURVIVED + NOT_SURVIVED, WEIGHTS, k=FAULTS):
        time.sleep(random.uniform(0, 0.4))
        before, starts = job, len(steps_of_each_start(job))
        fault(job, random)
        job = training_again(job, command, starts)
        struck[fault.__name__] += 1
        if fault in SURVIVED:
            repeated = steps_of_each_start(before)[starts - 1][-1] + 1 - steps_of_each_start(job)[-1][0]
            assert repeated <= 1, before.output[-3000:]
            lost[max(0, repeated)] += 1
        print(fault.__name__, "and on from step", steps_of_each_start(job)[-1][0], flush=True)
    assert len(struck) == len(WEIGHTS)
    print(dict(struck), "; faults by the steps that they cost:", dict(lost))
    stop_signal(job, random)
    run(*command)
    run(*command, "--run-dir", "whole")
    assert_same(weights(), weights("whole"))
    assert_same_bits("run", "whole")
    # Rank 0 may die between a step and its line.
    logged = [line["step"] for line in metrics(having="lr")]
    assert logged == sorted(set(logged)) and len(logged) >= 800 - FAULTS
