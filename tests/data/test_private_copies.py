"""Our copies of a data set's images are no more readable than the data set."""

import os
import shutil
import stat
import tempfile
from pathlib import Path

import numpy as np
import pytest

from hvdtrain import UserError, load_config
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.index_cache import open_or_build
from hvdtrain.data.loading import staging
from hvdtrain.data.tools import packing
from hvdtrain.files import cache_dir
from hvdtrain.runs.data_readers import data_readers
from hvdtrain.runtime.folder.metrics_log import MetricsLog
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.ranks.world import World
from hvdtrain.runtime.supervision.heartbeat import Heartbeat
from tests.support import samples

OTHER_ID = 54321
as_root = pytest.mark.skipif(os.getuid() != 0, reason="needs root, to give files to another user or group")


@pytest.fixture
def data():
    """Class folders that everyone can read. pytest's own folders are closed."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        yield samples.write_folders(Path(folder, "home/data"), train=2, val=1)
    os.umask(umask)


def mode_of(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def start_metrics(**settings):
    run = RunFolder(Path("run"))
    run.tensorboard.mkdir(parents=True, exist_ok=True)
    log = MetricsLog(World(Heartbeat()), run.attempt(1))
    log.begin(0, lambda: data_readers(load_config(**settings)))
    log.close()
    return list(run.tensorboard.iterdir())


def copies_of(data):
    packing.pack(open_or_build(Request(data)), Path("pack"), packing.Packing(None, 90, 20, 1), int)
    return [*Path("pack").glob("*.tar"), *Path("pack/index").iterdir(), *start_metrics(data_dir=data)]


@pytest.mark.parametrize(
    ("pattern", "mode", "expected"),
    [
        ("home", 0o711, 0o644),
        ("home", 0o700, 0o600),
        ("home", 0o750, 0o640),
        ("home/data/*/*/*", 0o600, 0o600),
        ("home/data/*/*/*", 0o640, 0o640),
    ],
)
def test_a_pack_and_tensorboard_s_samples_follow_the_data_and_the_folders_above_it(pattern, mode, expected, data):
    for path in data.parents[1].glob(pattern):
        path.chmod(mode)
    assert set(map(mode_of, copies_of(data))) == {expected}


@as_root
def test_copies_go_to_the_data_s_group_also_where_they_were_open(data):
    assert set(map(mode_of, copies_of(data))) == {0o644}
    os.chown(data, -1, OTHER_ID)
    data.chmod(0o750)
    assert {(mode_of(path), path.stat().st_gid) for path in copies_of(data)} == {(0o640, OTHER_ID)}


def test_samples_are_private_where_the_config_does_not_lead_to_the_images(data):
    tables = samples.write_files(data.parent / "tables", {"train.csv": f"image,label\n{data}/a.jpg,cat\n"})
    for settings in ({}, {"data_dir": tables}):
        assert list(map(mode_of, start_metrics(**settings))) == [0o600]
        shutil.rmtree("run")


def test_the_cache_and_staged_folders_are_closed_also_where_a_release_left_them_open(data):
    np.savez("scans.npz", images=np.zeros((4, 8, 8), np.uint8), labels=np.arange(4) % 2)
    older_copy = Path("local", f"hvdtrain-{'0' * 16}-{'1' * 16}")
    for folder in (cache_dir() / "indexes", older_copy, Path("local/hvdtrain-notes")):
        folder.mkdir(parents=True)
    open_or_build(Request(Path("scans.npz").absolute()))
    assert list(map(mode_of, cache_dir().iterdir())) == [0o700]
    staging.stage(open_or_build(Request(data)), Path("local"), int)
    assert sorted(map(mode_of, Path("local").iterdir())) == [0o700, 0o755]
    assert not older_copy.exists()


@as_root
def test_another_user_s_staged_folder_is_never_used(data):
    index, local = open_or_build(Request(data)), Path("local")
    theirs = staging.staged_folder(local)
    os.chown(theirs, OTHER_ID, OTHER_ID)
    staging.stage(index, local, int)
    ours = staging.staged_folder(local)
    assert not list(theirs.iterdir()) and list(ours.glob("*.list"))
    os.chown(ours, OTHER_ID, OTHER_ID)
    with pytest.raises(UserError, match="belongs to another user"):
        staging.stage(index, local, int)
