"""What earlier releases stored, and what they got from that. A script beside the files says how they were made."""

import json

import pytest
import yaml

from tests.support.jobs import PROJECT, assert_same, summary, weights

RELEASE = PROJECT / "tests/fixtures/release-0.1.0"
SECOND_RELEASE = PROJECT / "tests/fixtures/second-release"
RESULTS = RELEASE / "results"
COMMANDS = {name: line.split() for name, line in yaml.safe_load((RELEASE / "commands.yaml").read_text()).items()}
COMMANDS["mnist"] += ["--stage-dir", "scratch"]  # a requeue has another scratch folder
JOB = "4242"  # the Slurm job of the mnist run, which has no --run-dir
TOLERANCE = 1e-4
SAME_ON_ANY_MACHINE = (
    "status stop_reason dataset step world_size batch_size global_batch_size train_samples val_samples "
    "val_top1 val_top5 val_loss skipped_images best_checkpoint attempt"
)


def folder_of(name):
    (folder,) = (RELEASE / "project/runs").glob(f"{name}*")
    return f"runs/{folder.name}"


def result(name):
    return json.loads((RESULTS / name).read_text())


def assert_holds(now, then):
    """Later releases may say more, but not less."""
    if isinstance(then, dict):
        for key in then:
            assert_holds(now[key], then[key])
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair)
    else:
        assert now == (pytest.approx(then, abs=TOLERANCE) if isinstance(then, float) else then)


def assert_ended_as_the_release_did(name):
    now, then = summary(folder_of(name)), summary(RESULTS / name)
    assert_holds(now, {key: then[key] for key in SAME_ON_ANY_MACHINE.split()})
    assert now["message"] and now["images_per_second"] > 0
    assert_same(weights(folder_of(name)), weights(RESULTS / name), TOLERANCE)
