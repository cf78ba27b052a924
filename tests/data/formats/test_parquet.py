"""The Hugging Face Hub's Parquet layout."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from hvdtrain import Config, UserError, train
from hvdtrain.data.formats import parquet_rows
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.index import Index
from hvdtrain.data.index_cache import open_or_build
from hvdtrain.data.loading import staging
from hvdtrain.data.splits import identities
from hvdtrain.data.tools import packing, report
from tests.support import samples

NAMES = ["tulip", "daisy", "rose"]


def write(name, images, labels, names=NAMES, more=(), **options):
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"} if names else {}}
    columns = {"image": [{"bytes": image, "path": None} for image in images], "label": labels, **dict(more)}
    table = pyarrow.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, name, **{"row_group_size": 5} | options)


def photos(count, seed=0):
    return [samples.encoded(samples.photo(n, seed + n)) for n in range(count)], [n % 3 for n in range(count)]


def index_of(data_dir="hub", **more):
    return open_or_build(Request(data_dir and Path(data_dir).absolute(), **more))


def contents(index, rows):
    return sorted(index.load(row) for row in rows)


@pytest.fixture
def hub():
    write("hub/data/train-00000-of-00002.parquet", *photos(12))
    write("hub/data/train-00001-of-00002.parquet", *photos(12, 100))
    write("hub/data/validation-00000-of-00001.parquet", *photos(6, 200))
    write("hub/data/test-00000-of-00001.parquet", photos(4, 300)[0], [-1] * 4)


def test_the_hub_s_layout_is_read_and_accounted_for(hub):
    index = index_of()
    assert index.classes == NAMES and contents(index, index.val_rows) == sorted(zip(*photos(6, 200), strict=True))
    assert report.describe(index)["account"]["rows"] == {"found": 34, "used": 30, "left_out": 4}
    assert "Left out 4 table rows (without a label)" in "".join(report.short_form(index))
    assert index.identities.tolist() == [identities.of_content(index.load(row)[0]) for row in range(30)]
    staging.stage(index, Path("local"), lambda: None)
    expected = contents(index, range(30))
    os.rename("hub", "gone")
    assert contents(Index(index.path, staging.staged_folder(Path("local"))), range(30)) == expected


def test_it_trains_evaluates_and_packs(hub, hvdtrain):
    settings = {"model": "mlp", "image_size": 8, "global_batch_size": 8, "batch_size": 8, "lr": 0.01, "epochs": 1}
    logged = train(Config(**settings, data_dir="hub", run_dir="run")).summary
    hvdtrain("pack", "hub", "packed")
    for data in (["--data-dir", "packed"], ["--val-dir", "hub/data/validation-00000-of-00001.parquet"]):
        scored = json.loads(hvdtrain("evaluate", "run", *data, "--json").out)
        assert (scored["val_samples"], scored["val_loss"]) == (6, pytest.approx(logged["val_loss"], rel=1e-4))


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize(
    "options",
    [{}, {"compression": "none"}, {"use_dictionary": False}, {"write_batch_size": 2, "dictionary_pagesize_limit": 9}],
    ids=str,
)
def test_an_image_is_read_without_its_row_group(options, version, monkeypatch):
    random = np.random.RandomState(0)
    images = [random.randint(0, 2 + 254 * (n % 2), random.randint(1, 200_000), np.uint8).tobytes() for n in range(16)]
    images[7] = images[2]
    write("hub/train.parquet", images, [0, 1] * 8, row_group_size=10, data_page_version=version, **options)
    index, sizes, real = index_of(), [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, offset: sizes.append(size) or real(file, size, offset))
    assert contents(index, index.train_rows) == sorted(zip(images, [0, 1] * 8, strict=True))
    assert len(sizes) == 16 and max(sizes) < 200_000 + 2**17 and not index.facts["notices"]


def test_row_groups_that_must_be_unpacked_ask_to_be_packed_and_are_then_read_once(monkeypatch):
    images = [samples.encoded(samples.photo(n, n, (150, 150)), "BMP") for n in range(40)]
    write("hub/train.parquet", images, [0, 1] * 20, row_group_size=20, compression="zstd")
    monkeypatch.setattr(parquet_rows, "BATCH_BYTES", 150_000)
    index, opened, real = index_of(), [], parquet_rows.open_file
    assert "hvdtrain pack" in index.facts["notices"][0]
    assert contents(index, np.random.RandomState(0).permutation(40)) == sorted(zip(images, [0, 1] * 20, strict=True))
    monkeypatch.setattr(parquet_rows, "open_file", lambda path: opened.append(path) or real(path))
    packing.pack(index_of(), Path("packed").absolute(), packing.Packing(16, 90, 15, 1), int)
    assert len(opened) == 2 and len(index_of("packed").train_rows) == 40


def test_splits_come_from_folders_or_a_column_and_a_labelled_test_split_validates():
    write("folders/plain/train/0000.parquet", *photos(6))
    write("folders/plain/test/0000.parquet", *photos(3, 50))
    write("column/all.parquet", *photos(9), more={"split": ["train"] * 6 + ["test"] * 3})
    for index in map(index_of, ("folders", "column")):
        assert (len(index.train_rows), len(index.val_rows)) == (6, 3)
        assert index.facts["validates_on_test"]


def test_rows_without_a_label_or_an_image_are_counted():
    images, _ = photos(6)
    write("hub/train.parquet", [*images[:5], None], ["b", "a", None, "a", "b", "a"], names=None)
    index = index_of()
    assert index.classes == ["a", "b"] and len(index.train_rows) == 4
    assert [(kind["count"], kind["warn"]) for kind in index.facts["left_out"]] == [(1, True), (1, True)]


def test_imagenet_s_words_stand_for_a_model_s_synsets():
    words = ["tench, Tinca tinca", "crane", "crane", *(f"word {n}" for n in range(997))]
    synsets = ("n01440764", *(f"n{n}" for n in range(999)))
    write("validation.parquet", *photos(3), names=words)
    assert len(set(index_of("validation.parquet").classes)) == 1000
    index = index_of(None, val_dir=Path("validation.parquet").absolute(), classes=synsets)
    assert index.classes == list(synsets) and index.labels.tolist() == [0, 1, 2]


SECOND = "hub/data/train-00001-of-00002.parquet"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: os.unlink(SECOND), "should be 2 files, but there are 1"),
        (lambda: os.truncate(SECOND, 999), "not a whole Parquet file"),
        (lambda: write("hub/cropped/train-00000-of-00001.parquet", *photos(3)), "several sets of train files"),
        (lambda: write(SECOND, *photos(3), names=NAMES[::-1]), "has other classes than"),
        (lambda: write(SECOND, photos(2)[0], [0, 3]), "the label 3, which is not a class"),
        (lambda: write(SECOND, photos(2)[0], [[0], [1, 2]]), "several labels for one image"),
        (lambda: pyarrow.parquet.write_table(pyarrow.table({"path": ["a"], "label": [0]}), SECOND), "holds images"),
        (lambda: pyarrow.parquet.write_table(pyarrow.table({"img": [b"a"], "a": [0]}), SECOND), "--label-column"),
    ],
)
def test_what_cannot_be_read_is_named(spoil, message, hub):
    spoil()
    with pytest.raises(UserError, match=message):
        index_of()


def test_a_split_column_can_be_ignored():
    write("hub/all.parquet", *photos(6), more={"split": ["train"] * 4 + ["val"] * 2})
    assert len(index_of().val_rows) == 2
    assert len(index_of(split_column="none").train_rows) == 6
