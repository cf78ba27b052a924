import inspect
import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from hvdtrain.models import trust
from hvdtrain.runtime.folder.run_folder import RunFolder
from tests.support import forks, gpus, jobs, release, samples
from tests.support.project import write_project
from tests.support.slurm import can_start_slurm, start_slurm
from tests.support.tasks import write_table

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("hardware"):
            item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("hardware") and not gpus.REAL:
        pytest.skip("needs a real CUDA device")
    simulates = item.get_closest_marker("simulated") or (item.get_closest_marker("gpu") and not gpus.REAL)
    if simulates and not gpus.CAN_SIMULATE:
        pytest.skip("the simulated device needs a CUDA build of torch that is newer than 2.9")


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own folder, modules and environment, reaches no network, and leaves no process."""
    before, imported = dict(os.environ), set(sys.modules)
    for name in before:
        if name.startswith(("SLURM_", "OMPI_", "NCCL_", "HOROVOD_", "HVDTRAIN_", "PMIX_", "MLFLOW_", "WANDB_")):
            del os.environ[name]
    os.environ.update(
        HVDTRAIN_OFFLINE="1",
        HVDTRAIN_CACHE=str(tmp_path_factory.mktemp("cache")),
        PYTHONPATH=str(jobs.PROJECT),
        PATH=f"{Path(jobs.PYTHON).parent}{os.pathsep}{os.environ['PATH']}",
        MLFLOW_DISABLE_TELEMETRY="true",
        ORT_DISABLE_TELEMETRY="1",
        WANDB_ERROR_REPORTING="false",
        WANDB_MODE="offline",
        OMPI_ALLOW_RUN_AS_ROOT="1",
        OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1",
    )
    if not request.node.get_closest_marker("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not gpus.REAL:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    monkeypatch.chdir(tmp_path)
    yield
    jobs.end_all()
    os.environ.clear()
    os.environ.update(before)
    sys.path[:] = [entry for entry in sys.path if not Path(entry).is_relative_to(tmp_path)]
    for name in set(sys.modules) - imported:
        file = inspect.getattr_static(sys.modules[name], "__file__", None)  # getattr would wake a lazy module
        if isinstance(file, str) and Path(file).is_relative_to(tmp_path):
            del sys.modules[name]


@pytest.fixture(scope="session")
def hvdtrain():
    with forks.command_line() as call:
        yield call


@pytest.fixture
def released_project(tmp_path, monkeypatch):
    """Fills the test's folder with the data and the runs that release 0.1.0 left, whose models the user has named."""
    shutil.copytree(release.RELEASE / "project", tmp_path, dirs_exist_ok=True)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        for folder in Path("runs").iterdir():
            trust.allow(RunFolder(folder), "release_models:colour", "release_models:grey")


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """IDX files: 640 images to train on and 101 to validate on, of 10 classes that are easy to learn."""
    return samples.write_idx(tmp_path_factory.mktemp("digits"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """JPEG class folders: train/ with 3 x 16 and val/ with 3 x 5."""
    return samples.write_folders(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """120 images of 24 patients to train on and 20 to test on, with columns for every task."""
    return write_table(tmp_path_factory.mktemp("table"))


@pytest.fixture
def mnist_flags(digits):
    """Ten steps an epoch."""
    return ["--config", "mnist.yaml", "--data-dir", digits, "--global-batch-size", 64, "--run-dir", "run"]


@pytest.fixture
def photo_flags(photos):
    """Four steps an epoch, of a convolutional model with BatchNorm and dropout."""
    model = ["--model", "tests.support.models:convolutional", "--image-size", 32]
    sizes = ["--global-batch-size", 12, "--batch-size", 6]
    return ["--config", "resnet50.yaml", "--data-dir", photos, *model, *sizes, "--epochs", 5, "--run-dir", "run"]


@pytest.fixture
def project(photos):
    """exp.yaml and the package lab/, in the test's folder: four epochs of four steps."""
    write_project(photos)


@pytest.fixture(scope="module")
def cluster():
    if not can_start_slurm():
        pytest.skip("needs root, iproute2, slurm-wlm and munge")
    with start_slurm() as started:
        yield started
