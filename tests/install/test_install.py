"""Installing: the wheel outside the checkout, and Horovod's builder."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import kit
from hvdtrain import UserError
from hvdtrain.install import build, source, toolchain
from hvdtrain.runtime.ranks import horovod_build
from tests.support import samples
from tests.support.jobs import PROJECT, PYTHON, mpirun, run, summary
from tests.support.slurm import can_start_slurm, start_slurm


@pytest.mark.ci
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
    modules = [path.relative_to(PROJECT) for path in PROJECT.glob("hvdtrain/**/*.py")]
    assert [module for module in modules if not Path("site", module).exists()] == []  # the checkout would fill a gap
    installed = {"env": {"PYTHONPATH": Path("site").absolute()}}
    where = "from hvdtrain.files import shipped_dir; print(shipped_dir('configs'))"
    assert run(PYTHON, "-c", where, **installed).output.strip() == str(Path("site/hvdtrain/configs").absolute())
    assert (
        len(list(Path("site").glob("hvdtrain/runtime/ranks/horovod_patches/*"))) == len(horovod_build.patch_files()) > 0
    )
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
    with pytest.raises(UserError, match=r"apt-get install g\+\+ make cmake\..*module load"):
        toolchain.inspect(None)


def test_ninja_serves_where_there_is_no_make(monkeypatch):
    monkeypatch.setenv("PATH", samples.path_with("c++", "cmake", ninja=""))
    assert build._build_environment(toolchain.inspect(False), "key", Path())["CMAKE_GENERATOR"] == "Ninja"
    assert [build._percent_built(line) for line in ("[ 40%] Building", "[30/120] Building", "--")] == [40, 25, 0]


def test_the_cache_key_follows_what_the_wheel_was_built_against():
    tools = toolchain.inspect(False)
    cuda = toolchain.Cuda(Path(), "13.0", "90", Path(), Path("libnccl.so.2"))
    variants = [
        tools,
        replace(tools, torch="2.9.0"),
        replace(tools, mpi=toolchain.OpenMpi(Path(), "9")),
        replace(tools, cuda=cuda),
    ]
    assert len({each.key("recipe") for each in variants} | {tools.key("other patches")}) == 5
    assert toolchain.inspect(False).key("recipe") == tools.key("recipe")


def test_nccl_on_demand_says_what_is_lacking(monkeypatch):
    monkeypatch.setattr("torch.version.cuda", "9.2")
    monkeypatch.setattr(toolchain, "_gpus_in_reach", lambda: "")
    assert "module load cuda/9.2" in toolchain.inspect(None).describe()
    with pytest.raises(UserError, match="Cannot build with NCCL"):
        toolchain.inspect(True)


@pytest.mark.parametrize(
    ("banner", "reason"),
    [(None, "found no Open MPI"), ("HYDRA build details:", "the mpirun on PATH is not Open MPI's")],
)
def test_without_open_mpi_it_builds_with_gloo_alone(banner, reason, monkeypatch):
    monkeypatch.setenv("PATH", samples.path_with("c++", "make", "cmake", **({"mpirun": banner} if banner else {})))
    tools = toolchain.inspect(False)
    assert f"no MPI ({reason}), Gloo" in tools.describe()
    switches = build._build_environment(tools, "key", Path())
    assert "HOROVOD_WITHOUT_MPI" in switches and "HOROVOD_WITH_MPI" not in switches
    with pytest.raises(UserError, match=f"Cannot build with MPI: {reason}"):
        toolchain.inspect(False, mpi=True)


@pytest.mark.skipif(not can_start_slurm(), reason="needs root and Slurm")
def test_a_login_node_of_a_gpu_cluster_says_what_it_needs_to_know():
    shutil.copy(PROJECT / "run", "run")
    no_toolkit = samples.path_with("bash", "dirname", "sinfo")
    unfitting = "import sys, torch; torch.version.cuda = '9.2'; from hvdtrain.cli import main; main(sys.argv[1:])"
    with start_slurm() as slurm:
        script = run(*slurm.prefix, f"PATH={no_toolkit}", "./run", "setup", code=2)
        command = run(*slurm.prefix, PYTHON, "-c", unfitting, "install-horovod", "--source", "unread.tar.gz", code=2)
    assert "srun --gpus 1 nvidia-smi" in script.output and not Path(".venv").exists()
    assert "has GPUs" in command.errors[0] and "module load cuda/9.2" in command.errors[0]


def test_the_kit_takes_as_many_images_as_fit_of_all_sizes():
    files = {f"class/{size}.jpg": bytes(1000 * size) for size in range(1, 101)}
    images = list(samples.write_files(Path("images"), files).glob("*/*"))
    sizes = [image.stat().st_size for image in kit.choose_images(images, room=1_000_000)]
    assert 900_000 < sum(sizes) < 1_000_000 and sum(sizes) / len(sizes) == pytest.approx(50_500, rel=0.02)
    with pytest.raises(UserError, match="None of the images fits"):
        kit.choose_images(images, room=2000)
