"""The step plan, the loader, unreadable images, packing and staging."""

import fcntl
import io
import os
import resource
import shutil
import threading
import tracemalloc
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hvdtrain import UserError, load_config, train
from hvdtrain.data.augment.policies import Augmentation
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.index import Index
from hvdtrain.data.index_cache import open_or_build
from hvdtrain.data.loading import chunk_reader, decoding, staging
from hvdtrain.data.loading.loader import Loader
from hvdtrain.data.loading.plan import BatchRequest, StepPlan, validation_requests
from hvdtrain.data.loading.reader import Reader
from hvdtrain.data.tools import packing
from hvdtrain.runtime.gradients.cut import split_evenly
from tests.data.formats.test_layouts import samples_of
from tests.support.jobs import HVDTRAIN, PYTHON, TRAIN, assert_same, run, summary, train_many, weights


@given(st.integers(1, 200), st.integers(1, 200), st.integers(1, 9), st.integers(0, 5))
def test_an_epoch_takes_each_sample_at_most_once_on_any_number_of_ranks(extra, batch, size, epoch):
    plan = StepPlan(range(batch + extra), batch, seed=3)
    steps = range(epoch * plan.steps_per_epoch, (epoch + 1) * plan.steps_per_epoch)
    parts = [plan.request(step, own, 1).rows for step in steps for own in split_evenly(batch, size)]
    alone = np.concatenate([plan.request(step, slice(0, batch), 1).rows for step in steps])
    assert np.array_equal(np.concatenate(parts), alone) and len(set(alone)) == len(steps) * batch


@given(st.integers(1, 99), st.integers(1, 9), st.integers(1, 9), st.integers(1, 3))
def test_validation_takes_each_sample_once_in_equal_rounds_of_whole_batches(count, size, ranks, per_rank):
    rounds = [list(validation_requests(range(5, 5 + count), size, rank, ranks, 1, per_rank)) for rank in range(ranks)]
    assert all((each.rows[0] - 5) % size == 0 for own in rounds for each in own if len(each.rows))
    assert sorted(row for own in rounds for each in own for row in each.rows) == list(range(5, 5 + count))
    assert len({len(own) for own in rounds}) == 1


@given(st.integers(2, 300), st.integers(2, 300), st.integers(1, 2))
def test_forward_calls_are_even(count, size, floor):
    lengths = [part.stop - part.start for part in split_evenly(count, size, floor)]
    assert (
        sum(lengths) == count and floor <= min(lengths) >= max(lengths) - 1 and max(lengths) <= max(size, 2 * floor - 1)
    )


def test_repeated_augmentation_sends_the_copies_to_different_micro_batches():
    requests = [StepPlan(range(100), 16, seed=0, repeats=4).request(1, own, 1) for own in split_evenly(16, 4)]
    assert len({tuple(each.rows) for each in requests}) == 1 and len(set(requests[0].rows)) == 4
    assert len({each.position for each in requests}) == 4


def test_ranks_and_threads_change_no_crop_and_epochs_do(photos):
    index = open_or_build(Request(photos))
    reader = Reader(index, index.train_rows, 0, Augmentation(1, True, 0.08, True, True, 0.5), Augmentation(1))
    plan = StepPlan(index.train_rows, 48, seed=0)

    def images(step, ranks, threads):
        requests = [plan.request(step, own, 24) for own in split_evenly(48, -(-48 // ranks))]
        made = torch.cat([batch.images for batch in Loader(reader, 0, threads).batches(requests)])
        return made[np.argsort(np.concatenate([each.rows for each in requests]))]

    assert torch.equal(images(0, 1, 1), images(0, 5, 3))
    assert not (images(0, 1, 1) == images(1, 1, 1)).flatten(1).all(1).any()


def cropping(index):
    return Reader(index, index.train_rows, 0, Augmentation(1, random_crop=True, flip=True), Augmentation(1))


def load_all(index, threads=1, epochs=1):
    with closing(Loader(cropping(index), 0, threads)) as loader:
        return list(loader.batches(BatchRequest(np.array(index.train_rows), 24, epoch) for epoch in range(epochs)))


def packed_index(photos, shard_images):
    packing.pack(
        open_or_build(Request(photos)), Path("packed").absolute(), packing.Packing(None, 90, shard_images, 1), int
    )
    return open_or_build(Request(Path("packed").absolute()))


def test_many_reads_are_in_flight_and_go_on_while_a_chunk_is_decoded(photos, monkeypatch):
    index, opened, all_opened = open_or_build(Request(photos)), [], threading.Event()
    together, real_read = threading.Barrier(chunk_reader.READS_IN_FLIGHT, timeout=20), Reader.read

    def gated_open(path, *arguments, **options):
        together.wait()
        opened.append(path)
        if len(opened) == 48:
            all_opened.set()
        return open(path, *arguments, **options)

    def read_after_both_chunks(*arguments):
        assert all_opened.wait(20)
        return real_read(*arguments)

    monkeypatch.setattr(decoding, "open", gated_open, raising=False)
    monkeypatch.setattr(Reader, "chunk_images", lambda *_: 24)  # equal chunks, so that no thread is left over
    monkeypatch.setattr(Reader, "read", read_after_both_chunks)
    load_all(index)
    assert len(opened) == len(set(opened)) == 48 and together.parties >= 8


def test_a_pack_is_opened_once_and_closed_with_its_index(photos, monkeypatch):
    index, opened, real_open = packed_index(photos, 20), Counter(), os.open
    monkeypatch.setattr(os, "open", lambda path, *more: opened.update([Path(path).name]) or real_open(path, *more))
    load_all(index, threads=3, epochs=3)
    assert opened == {f"train-00000{number}.tar": 1 for number in range(3)}
    before, other = psutil.Process().num_fds(), Index(index.path)
    other.load(0)
    del other
    assert psutil.Process().num_fds() <= before


def test_more_shards_than_descriptors_are_all_read(photos):
    index, limits = packed_index(photos, 1), resource.getrlimit(resource.RLIMIT_NOFILE)
    expected = load_all(open_or_build(Request(photos)))[0].images
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 30, limits[1]))
    try:
        made = load_all(index)[0].images
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert torch.equal(made, expected)


def test_large_files_are_held_one_at_a_time(photos):
    data, size = shutil.copytree(photos, Path("data").absolute()), 4 * chunk_reader.MAX_BYTES_AHEAD
    for path in data.glob("train/*/*"):
        os.truncate(path, size)
    index, expected = open_or_build(Request(data)), load_all(open_or_build(Request(photos)))[0].images
    tracemalloc.start()
    try:
        made, peak = load_all(index)[0].images, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert torch.equal(made, expected) and size < peak < 3 * size


@pytest.mark.parametrize(("images", "side"), [(32, 224), (256, 224), (256, 448), (4096, 224)])
def test_the_batches_ahead_occupy_every_worker_within_a_bound(images, side, photos):
    reader = cropping(open_or_build(Request(photos)))
    ahead = Loader(reader, 0, 13).batches_ahead(images, side)
    assert ahead * len(reader.chunks(BatchRequest(np.arange(images), side, 0))) >= 2 * 13
    assert ahead == 1 or ahead * images * side * side * 3 <= 2**28


WORKERS_SCRIPT = """
import random, sys, threading
from contextlib import nullcontext
from pathlib import Path
import numpy as np, torch
from hvdtrain.data.augment import policies
from hvdtrain.data import index
from hvdtrain.data.loading import loader
from hvdtrain.data.loading import plan
from hvdtrain.data.loading import reader
from hvdtrain.data import sources
from hvdtrain.data.loading import workers

class Own:
    def __len__(self):
        return 48
    def __getitem__(self, row):
        return np.zeros((8, 8, 3), np.uint8), threading.current_thread() is threading.main_thread()

def load(source, processes):
    crops = policies.Augmentation(1, random_crop=True, flip=True)
    made = loader.Loader(reader.Reader(source, range(48), 0, crops, crops), processes, 1)
    return list(made.batches(plan.BatchRequest(np.arange(48), 24, epoch) for epoch in range(4)))

from hvdtrain.data.loading import WORKER_MODULE
from hvdtrain.runtime.forkserver import start_forkserver
start_forkserver(WORKER_MODULE)
files = index.Index(Path(sys.argv[1]))
for ours, theirs in zip(load(files, 0), load(files, 2), strict=True):
    assert torch.equal(ours.images, theirs.images) and torch.equal(ours.labels, theirs.labels)
    assert ours.skipped == theirs.skipped != []
assert all(batch.labels.all() for batch in load(sources.Wrapped(Own(), None), 1))

class Drawing(Own):
    def __getitem__(self, row):
        return np.float32([[[random.random(), np.random.rand(), torch.rand(1).item()]]]), 0

one, two = (torch.cat([batch.images for batch in load(sources.Wrapped(Drawing(), None), count)]) for count in (1, 2))
assert torch.equal(one, two) and all(len(draws.unique()) == 4 * 48 for draws in one.unbind(3))
"""


def test_workers_make_what_threads_do_and_call_a_user_s_data_set_on_their_main_thread(photos):
    data = shutil.copytree(photos, Path("data").absolute())
    index = open_or_build(Request(data))
    os.unlink(index.name(40))
    run(PYTHON, "-c", WORKERS_SCRIPT, index.path)


@pytest.fixture
def settings(photos):
    data = shutil.copytree(photos, Path("data").absolute())
    return {
        "config": "resnet50.yaml",
        "data_dir": data,
        "model": "mnist_cnn",
        "image_size": 24,
        "epochs": 2,
        "global_batch_size": 12,
        "dropout": 0,
    }


def go(settings, **more):
    return train(load_config(settings["config"], **{k: v for k, v in settings.items() if k != "config"} | more))


@pytest.mark.ci
def test_unreadable_images_are_named_counted_and_replaced_alike_on_any_ranks(settings):
    settings |= {"model": "tests.support.models:smooth_in_colour", "image_size": 28}
    broken = [*sorted(Path("data/train/n01").iterdir())[:2], next(Path("data/val/n02").iterdir())]
    for path in broken:
        path.write_bytes(path.read_bytes()[:700])
    output = train_many(2, [settings | {"run_dir": "run"}]).output
    assert [output.count(str(path)) for path in broken] == [1, 1, 1]
    assert (summary()["skipped_images"], summary()["val_samples"]) == (3, 14)
    assert_same(weights(go(settings).run_dir), weights(), 1e-5)
    for path in Path("data/train/n02").iterdir():
        path.write_bytes(b"")
    with pytest.raises(UserError, match=r"images cannot be read.*--max-skipped-share"):
        go(settings)


def test_without_a_validation_split_a_fraction_is_held_out(settings):
    result = go(settings, data_dir="data/train").summary
    assert result["train_samples"] + result["val_samples"] == 48 and 3 <= result["val_samples"] <= 10


def test_open_files_stay_flat_and_no_workers_means_no_process(settings):
    seen = []

    def watching(num_classes):
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 24 * 24, num_classes))
        model.register_forward_hook(lambda *_: seen.append((psutil.Process().num_fds(), psutil.Process().children())))
        return model

    before = psutil.Process().children()
    train(
        load_config(**{k: v for k, v in settings.items() if k != "config"} | {"epochs": 20, "num_workers": 0}),
        model=watching,
    )
    assert seen[-1][0] <= seen[10][0] + 3 and all(set(children) <= set(before) for _, children in seen)


@pytest.mark.skipif(not shutil.which("unshare"), reason="needs unshare")
@pytest.mark.ci
def test_workers_need_no_shared_memory_and_no_short_tmpdir(photo_flags):
    if run("unshare", "-rm", "true", code=None).process.returncode:
        pytest.skip("needs a mount namespace")
    (deep := Path("t" * 120).absolute()).mkdir()
    tiny = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=4k none /dev/shm && exec "$@"', "sh"]
    assert (
        "loader processes per rank: 2"
        in run(*tiny, *TRAIN, *photo_flags, "--num-workers", 2, env={"TMPDIR": deep}).output
    )


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_packed_shards_read_back_here_and_in_webdataset(photos):
    run(*HVDTRAIN, "pack", photos, "packed", "--shard-images", 20)
    original, packed = open_or_build(Request(photos)), open_or_build(Request(Path("packed").absolute()))
    assert samples_of(packed) == samples_of(original) and packed.classes == original.classes
    streamed = webdataset.WebDataset("packed/train-{000000..000002}.tar", shardshuffle=False)
    assert sorted((int(each["cls"]), each["jpg"]) for each in streamed) == sorted(samples_of(original)[0])
    shutil.rmtree("packed/index")
    assert samples_of(open_or_build(Request(Path("packed").absolute()))) == samples_of(original)
    Path("packed/train-000001.tar").unlink()
    with pytest.raises(UserError, match="lacks 1 of its shards"):
        open_or_build(Request(Path("packed").absolute()))


def test_packing_downscales_and_resumes(photos):
    index, target, done = open_or_build(Request(photos)), Path("packed").absolute(), []

    def interrupt(images):
        done.append(images)
        if len(done) == 30:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        packing.pack(index, target, packing.Packing(32, 90, 20, 2), interrupt)
    with pytest.raises(UserError, match="interrupted"):
        open_or_build(Request(target))
    with pytest.raises(UserError, match="other data or settings"):
        packing.pack(index, target, packing.Packing(16, 90, 20, 2), print)
    done = []
    packing.pack(index, target, packing.Packing(32, 90, 20, 2), done.append)
    assert done == [20] + [1] * 43
    assert {min(Image.open(io.BytesIO(image)).size) for _, image in samples_of(open_or_build(Request(target)))[0]} == {
        32
    }


@pytest.mark.parametrize("packed", [False, True])
def test_staged_data_is_copied_once_and_read_from_the_copy(packed, photos):
    data = Path("data").absolute()
    if packed:
        packing.pack(open_or_build(Request(photos)), data, packing.Packing(None, 90, 20, 1), int)
    else:
        shutil.copytree(photos, data)
    index, stage = open_or_build(Request(data)), Path("local")
    expected = samples_of(index)
    staging.stage(index, stage, lambda: None)
    shutil.rmtree(data)
    staging.stage(index, stage, pytest.fail)
    assert samples_of(Index(index.path, staging.staged_folder(stage))) == expected


def test_staging_waits_for_another_job_and_reports_progress_meanwhile(photos):
    index = open_or_build(Request(photos))
    folder = staging.staged_folder(Path("local"))
    seen_while_waiting = []
    with (folder / "lock").open("w") as other_job:
        fcntl.flock(other_job, fcntl.LOCK_EX)

        def on_progress():
            if not other_job.closed:
                seen_while_waiting.extend(os.listdir(folder))
                other_job.close()

        staging.stage(index, Path("local"), on_progress)
    assert seen_while_waiting == ["lock"]
    assert list(folder.glob("*.list"))
