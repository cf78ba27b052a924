"""Images change under their names. A cache then gives what an empty one would, and a run says that they changed."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from hvdtrain import Config, UserError, train
from hvdtrain.data import content
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.index import Index
from hvdtrain.data.index_cache import Begun, open_or_build
from hvdtrain.data.loading import staging
from hvdtrain.data.loading.decoding import UnreadableImage
from hvdtrain.data.splits import identities
from hvdtrain.data.tools import packing
from tests.data.formats.test_layouts import samples_of
from tests.support import samples

AS_IT_IS = packing.Packing(shorter_side=None, quality=90, shard_images=20, threads=1)
SMALL = {"model": "mlp", "image_size": 8, "global_batch_size": 8, "batch_size": 8, "lr": 0.01, "epochs": 3}


@pytest.fixture
def data(photos):
    return shutil.copytree(photos, Path("data").absolute())


def index_of(folder, **options):
    return open_or_build(Request(Path(folder).absolute()), **options)


def overwrite(path, new=None):
    """In place, and keeping its time."""
    then = os.stat(path)
    Path(path).write_bytes(samples.encoded(samples.photo(1, 999)) if new is None else new)
    os.utime(path, ns=(then.st_atime_ns, then.st_mtime_ns))


def staged(index):
    staging.stage(index, Path("local"), lambda: None)
    return Index(index.path, staging.staged_folder(Path("local")))


def staged_files():
    return list(Path("local").glob("*/*/*"))


def test_only_the_image_that_changed_is_read_again(data, monkeypatch):
    before = index_of(data)
    overwrite(before.name(5))
    read = []
    of_file = identities.of_file
    monkeypatch.setattr(identities, "of_file", lambda path, row: read.append(row) or of_file(path, row))
    after = index_of(data)
    assert read == [5]
    assert np.flatnonzero(after.identities != before.identities).tolist() == [5]
    monkeypatch.setenv("HVDTRAIN_CACHE", "empty")
    assert index_of(data).path.read_bytes() == after.path.read_bytes()


def test_what_a_resume_s_sample_misses_the_loader_finds(data, monkeypatch):
    monkeypatch.setattr(content, "SAMPLED_FILES", 2)
    before = index_of(data)
    overwrite(before.name(5))
    resumed = index_of(data, begun=Begun(suspects=[]))
    assert resumed.path == before.path
    with pytest.raises(UnreadableImage, match="has changed"):
        resumed.load(5)
    assert index_of(data, begun=Begun(suspects=[5])).load(5)[0] == Path(before.name(5)).read_bytes()


def test_a_table_that_keeps_its_size_and_time_is_read_again():
    samples.write_files(Path("data"), {f"{number}.jpg": b"x" for number in range(3)})
    Path("data/all.csv").write_text("0.jpg,a\n1.jpg,a\n2.jpg,b\n")
    assert index_of("data").labels.tolist() == [0, 0, 1]
    Path("data/all.csv").rename("old.csv")
    shutil.copy2("old.csv", "data/all.csv")
    overwrite("data/all.csv", b"0.jpg,a\n1.jpg,b\n2.jpg,b\n")
    assert index_of("data").labels.tolist() == [0, 1, 1]


def test_a_staged_copy_follows_the_data_and_takes_the_room_of_one(data):
    count = len(staged(index_of(data)).labels)
    overwrite(index_of(data).name(5))
    (data / "README.md").write_text("Spring")
    expected = samples_of(index_of(data))
    local = staged(index_of(data))
    assert len(staged_files()) == count
    shutil.rmtree(data)
    assert samples_of(local) == expected


def test_a_damaged_staged_copy_is_passed_over(data):
    local = staged(index_of(data))
    first, second, *_ = staged_files()
    first.write_bytes(second.read_bytes())
    second.write_bytes(b"")
    assert samples_of(local) == samples_of(index_of(data))


def test_another_data_set_s_copy_stays_until_it_has_long_been_unused(data):
    count = len(staged(index_of(data)).labels)
    staged(index_of(shutil.copytree(data, "second")))
    assert len(staged_files()) == 2 * count
    for listed in Path("local").glob("*/*.list"):
        os.utime(listed, (0, 0))
    staged(index_of(shutil.copytree(data, "third")))
    assert len(staged_files()) == count


@pytest.mark.parametrize("damaged", ["source", "shard"])
def test_packing_again_writes_the_shards_that_no_longer_hold_the_images(damaged, data):
    pack = Path("pack").absolute()
    packing.pack(index_of(data), pack, AS_IT_IS, int)
    if damaged == "source":
        overwrite(index_of(data).name(5))
    else:
        overwrite(pack / "val-000000.tar", bytes((pack / "val-000000.tar").stat().st_size))
    done = []
    packing.pack(index_of(data), pack, AS_IT_IS, done.append)
    assert 0 < done.count(1) <= AS_IT_IS.shard_images
    assert samples_of(index_of(pack)) == samples_of(index_of(data))


def test_two_packs_at_once_both_finish(data):
    index = index_of(data)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: packing.pack(index, Path("pack"), AS_IT_IS, int), range(2))) == [[], []]
    assert samples_of(index_of("pack")) == samples_of(index)


def test_a_resume_refuses_swapped_classes_unless_told_to_go_on(data):
    for folder in data.glob("*/*"):
        for number, path in enumerate(sorted(folder.iterdir())):
            path.rename(folder / f"{number}.jpg")
    before = train(Config(**SMALL, data_dir=data, run_dir="run", max_steps=2)).summary
    for old, new in (("n01", "aside"), ("n02", "n01"), ("aside", "n02")):
        (data / "train" / old).rename(data / "train" / new)
    with pytest.raises(UserError, match=r"content of some has changed.*--accept-changed-data"):
        train(Config(**SMALL, data_dir=data, run_dir="run"))
    after = train(Config(**SMALL, data_dir=data, run_dir="run", max_steps=4, accept_changed_data=True)).summary
    assert after["fingerprint"] == before["fingerprint"] and after["data_content"] != before["data_content"]
    assert train(Config(**SMALL, data_dir=data, run_dir="run")).status == "finished"


def test_a_run_resumes_on_data_that_has_moved_and_whose_unreadable_image_was_repaired(data):
    path = Path(index_of(data).name(5))
    whole = path.read_bytes()
    path.write_bytes(b"")
    assert train(Config(**SMALL, data_dir=data, run_dir="run", max_steps=7)).summary["skipped_images"] == 1
    path.write_bytes(whole)
    assert train(Config(**SMALL, data_dir=data.rename("moved"), run_dir="run")).status == "finished"


def test_a_run_of_an_earlier_release_keeps_emnist_transposed(hvdtrain):
    samples.write_idx(Path("data"), 40, 10, "emnist-digits-{split}-{part}-idx{rank}-ubyte")
    request = Request(Path("data").absolute())
    upright = open_or_build(request)
    as_stored, _ = samples.digit_arrays(10, seed=10)
    assert np.array_equal(upright.pixels[40:, ..., 0], as_stored.swapaxes(1, 2))
    then = open_or_build(Request(request.data_dir, turns_upright=False)).facts["fingerprint"]
    assert np.array_equal(open_or_build(request, begun=Begun(then, reading_version=4)).pixels[40:, ..., 0], as_stored)
    assert json.loads(hvdtrain("inspect", "data", "--json").out)["fingerprint"] == upright.facts["fingerprint"] != then
