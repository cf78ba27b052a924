"""Installing: the wheel outside the checkout, and Horovod's builder."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from hvdtrain import UserError
from hvdtrain.install import source, toolchain
from tests.support import samples
from tests.support.jobs import PROJECT, PYTHON, mpirun, run, summary


def test_the_wheel_runs_outside_the_checkout(digits):
    for folder in ("hvdtrain", "configs", "slurm"):
        shutil.copytree(PROJECT / folder, f"source/{folder}")
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(PROJECT / file, "source")
    run(
        PYTHON,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        "site",
        "./source",
    )
    shutil.rmtree("source")
    installed = {"env": {"PYTHONPATH": Path("site").absolute()}}
    where = "from hvdtrain.files import shipped_dir; print(shipped_dir('configs'))"
    assert run(PYTHON, "-c", where, **installed).output.strip() == str(Path("site/hvdtrain/configs").absolute())
    run("site/bin/hvdtrain", "init", "project", **installed)
    for folder in ("configs", "slurm"):
        assert set(os.listdir(PROJECT / folder)) <= set(os.listdir(f"project/{folder}"))
    run(
        *mpirun(2),
        PYTHON,
        "project/train.py",
        "--config",
        "mnist.yaml",
        "--data-dir",
        digits,
        "--run-dir",
        "run",
        **installed,
    )
    assert summary()["world_size"] == 2


def test_an_archive_with_another_checksum_is_refused():
    Path("horovod-0.28.1.tar.gz").write_bytes(samples.tar_bytes({"setup.py": b""}, "w:gz"))
    with pytest.raises(UserError, match=source.SHA256):
        source.obtain(Path("horovod-0.28.1.tar.gz"))


def test_missing_tools_say_what_to_install(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match=r"apt-get install g\+\+ make cmake libopenmpi-dev openmpi-bin.*module load"):
        toolchain.inspect(None)


def test_the_cache_key_follows_what_the_wheel_was_built_against():
    tools = toolchain.inspect(False)
    cuda = toolchain.Cuda(Path(), "13.0", "90", Path(), Path("libnccl.so.2"))
    variants = [tools, replace(tools, torch="2.9.0"), replace(tools, mpi="Open MPI 9"), replace(tools, cuda=cuda)]
    assert len({each.key("recipe") for each in variants} | {tools.key("other patches")}) == 5
    assert toolchain.inspect(False).key("recipe") == tools.key("recipe")


def test_nccl_on_demand_says_what_is_lacking(monkeypatch):
    monkeypatch.setattr("torch.version.cuda", "9.2")
    assert "module load cuda/9.2" in toolchain.inspect(None).describe()
    with pytest.raises(UserError, match="Cannot build with NCCL"):
        toolchain.inspect(True)
