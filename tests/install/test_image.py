"""The Dockerfile compiles Horovod again only when Horovod's own build has changed."""

import re
import shutil
from pathlib import Path

import pytest

from hvdtrain.files import cache_dir
from hvdtrain.install import source
from tests.support.jobs import HVDTRAIN, PROJECT, Job, run

ARCHIVE = cache_dir() / "horovod" / source.ARCHIVE  # before each test gets a cache of its own
PREPARE = [*HVDTRAIN, "install-horovod", "--no-nccl", "--source", ARCHIVE, "--prepare", "prepared"]
needs_source = pytest.mark.skipif(not ARCHIVE.exists(), reason="needs the source that install-horovod downloads")


def stage(name):
    """Its base, and what it copies."""
    stages = re.split(r"^FROM ", (PROJECT / "docker/Dockerfile").read_text(), flags=re.MULTILINE)
    (text,) = (text for text in stages if text.partition("\n")[0].endswith(f" AS {name}"))
    return text.split()[0], re.findall(r"^(?:COPY|ADD) (.*)", text, flags=re.MULTILINE)


def prepared_files():
    """All that Docker's cache goes by. It ignores the times of files."""
    run(*PREPARE, env={"PYTHONPATH": Path("checkout").absolute()})
    files = [path for path in Path("prepared").rglob("*") if path.is_file()]
    found = {path: (path.stat().st_mode, path.read_bytes()) for path in files}
    shutil.rmtree("prepared")
    return found


def test_torch_and_horovod_take_no_file_of_the_checkout():
    assert stage("torch") == ("${VARIANT}-tools", [])
    assert stage("horovod") == ("torch", ["--from=package /horovod /horovod"])


@pytest.mark.ci
@needs_source
def test_the_prepared_build_changes_with_a_patch_but_not_with_the_package():
    package = Path(shutil.copytree(PROJECT / "hvdtrain", "checkout/hvdtrain"))
    first = prepared_files()
    for module in package.rglob("*.py"):
        module.write_text(f"{module.read_text()}\nEDITED = True\n")
    assert prepared_files() == first
    max(package.rglob("*.patch")).unlink()
    assert prepared_files() != first


@pytest.mark.ci
@needs_source
def test_the_prepared_build_starts_to_compile_without_hvdtrain():
    run(*PREPARE)
    Path("hidden").mkdir()
    Path("hidden/hvdtrain.py").write_text("raise ImportError")
    variables = {"PYTHONPATH": Path("hidden").absolute(), "TMPDIR": Path().absolute()}
    Job("sh", "prepared/build.sh", env=variables).wait_for("Building CXX object", seconds=240)


@needs_source
def test_a_folder_that_exists_is_left_alone(hvdtrain):
    Path("prepared").mkdir()
    assert "Give --prepare a new folder" in hvdtrain(*PREPARE[len(HVDTRAIN) :], code=2).err
