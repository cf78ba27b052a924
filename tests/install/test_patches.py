"""Horovod records the patches that it was built with, and a build that is out of date is pointed out."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest

from hvdtrain.runtime.ranks import horovod_build
from tests.support.gpus import WITH_OWN_GPU
from tests.support.jobs import HVDTRAIN, PROJECT, TRAIN, ranks, run, summary

NCCL_PATCH = "09-survive-nccl-errors"


@pytest.fixture
def older_horovod():
    """The variables under which Python finds a Horovod that lacks a patch."""
    installed = Path(importlib.util.find_spec("horovod").origin).parent
    record = Path(shutil.copytree(installed, "site/horovod"), horovod_build.RECORD_FILE)
    patches = json.loads(record.read_text())
    del patches[NCCL_PATCH]
    record.write_text(json.dumps(patches))
    return {"PYTHONPATH": f"{Path('site').absolute()}:{PROJECT}"}


def test_a_changed_or_withdrawn_patch_counts_but_a_changed_explanation_does_not(monkeypatch):
    assert horovod_build.outdated_patches() == []
    monkeypatch.setattr(horovod_build, "PATCH_FOLDER", Path(shutil.copytree(horovod_build.PATCH_FOLDER, "patches")))
    explained, changed, withdrawn = horovod_build.patch_files()[:3]
    explained.write_text(f"In other words:\n{explained.read_text()}")
    changed.write_text(f"{changed.read_text()}+one more line\n")
    withdrawn.unlink()
    assert horovod_build.outdated_patches() == [changed.stem, withdrawn.stem]


@pytest.mark.ci
def test_the_doctor_and_a_run_on_cpus_ask_for_a_rebuild(older_horovod, mnist_flags):
    for command in ([*HVDTRAIN, "doctor"], [*ranks(2), *TRAIN, *mnist_flags, "--max-steps", 1]):
        assert run(*command, env=older_horovod).output.count(f"({NCCL_PATCH}). Run: hvdtrain install-horovod") == 1
    assert summary()["status"] == "finished"


def test_launch_refuses_a_horovodrun_that_would_show_tokens(older_horovod, mnist_flags):
    Path("site/horovod", horovod_build.RECORD_FILE).write_text("{}")
    job = run(*HVDTRAIN, "launch", "--launcher", "horovodrun", "-np", 1, *mnist_flags, env=older_horovod, code=2)
    assert "12-private-command-lines" in job.errors[0] and "hvdtrain install-horovod" in job.errors[0]


@pytest.mark.gpu
@pytest.mark.ci
def test_a_run_under_nccl_refuses_it(older_horovod, mnist_flags):
    job = run(*ranks(2), *WITH_OWN_GPU, TRAIN[1], *mnist_flags, "--num-workers", 0, env=older_horovod, code=2)
    assert "hvdtrain install-horovod" in job.errors[0]
