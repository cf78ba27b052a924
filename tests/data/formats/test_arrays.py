"""Pixels in CIFAR's batches and in .npz files."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from hvdtrain import Config, UserError, train
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.index_cache import open_or_build
from tests.support import samples

IMAGES = np.random.RandomState(0).randint(0, 256, (24, 32, 32, 3), np.uint8)
PLANES = IMAGES.transpose(0, 3, 1, 2).reshape(24, -1)
LABELS = np.arange(24) % 3
NAMES = ["ship", "cat", "frog"]
TEN = {f"data_batch_{n + 1}": slice(4 * n, 4 * n + 4) for n in range(5)} | {"test_batch": slice(20, 24)}
HUNDRED = {"train": slice(0, 20), "test": slice(20, 24)}


def index_of(path="data", **more):
    return open_or_build(Request(Path(path).absolute(), **more))


def assert_read(index, classes, images=IMAGES):
    assert np.array_equal(index.pixels, images) and np.array_equal(index.labels, LABELS)
    assert (index.classes, len(index.train_rows), index.channels) == (classes, 20, images.shape[3])


def as_python_2_wrote(rows):
    """Strings are bytes, and NumPy is under its old name."""

    def text(content):
        return b"T" + len(content).to_bytes(4, "little") + content

    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R(K\1K\4M\0\x0c\x86"
    kind = b"cnumpy\ndtype\nU\2u1K\0K\1\x87R(K\3U\1|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
    labels = b"](" + b"".join(b"K%c" % label for label in LABELS[rows].tolist()) + b"e"
    data = array + kind + b"\x89" + text(PLANES[rows].tobytes()) + b"tb"
    return b"\x80\2}(" + text(b"data") + data + text(b"labels") + labels + b"u."


@pytest.fixture
def cifar():
    files = {name: as_python_2_wrote(rows) for name, rows in TEN.items()}
    files["batches.meta"] = pickle.dumps({b"label_names": [name.encode() for name in NAMES]}, 2)
    return samples.write_files(Path("data/cifar-10-batches-py"), files)


def test_cifar_10_trains_in_colour(cifar):
    assert_read(index_of(), NAMES)
    settings = {"model": "mlp", "image_size": 32, "global_batch_size": 10, "batch_size": 10, "lr": 0.01, "epochs": 1}
    assert train(Config(**settings, data_dir=cifar)).summary["val_samples"] == 4


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_cifar_100_has_fine_and_coarse_labels(protocol):
    files = {
        name: {"data": PLANES[rows], "fine_labels": list(LABELS[rows]), "coarse_labels": LABELS[rows] // 2}
        for name, rows in HUNDRED.items()
    }
    files["meta"] = {"fine_label_names": NAMES, "coarse_label_names": ["large", "small"]}
    samples.write_files(Path("data"), {name: pickle.dumps(content, protocol) for name, content in files.items()})
    assert_read(index_of(), NAMES)
    coarse = index_of(label_column="coarse_labels")
    assert coarse.classes == ["large", "small"] and np.array_equal(coarse.labels, LABELS // 2)


@pytest.mark.parametrize(
    ("batches", "labels", "names"),
    [(TEN, [LABELS], "batches.meta"), (HUNDRED, [LABELS * 0, LABELS], "fine_label_names")],
)
def test_cifar_s_binary_version(batches, labels, names):
    records = np.column_stack([*labels, PLANES]).astype(np.uint8)
    files = {f"{name}.bin": records[rows].tobytes() for name, rows in batches.items()}
    samples.write_files(Path("data"), files | {f"{names}.txt": "\n".join(NAMES) + "\n\n"})
    assert_read(index_of(), NAMES)


def test_a_batch_runs_no_code(cifar):
    class Mkdir:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    for content, message in ((Mkdir(), "no code is run"), (np.array([None]), "an array of O8")):
        (cifar / "data_batch_2").write_bytes(pickle.dumps({"data": content}))
        with pytest.raises(UserError, match=message):
            index_of()
    assert not Path("ran").exists()


def test_a_missing_or_cut_batch_is_named(cifar):
    (cifar / "data_batch_3").unlink()
    with pytest.raises(UserError, match=r"CIFAR-10 has 5.*--allow-partial-data"):
        index_of()
    os.truncate(cifar / "test_batch", 5000)
    with pytest.raises(UserError, match="test_batch is not a whole CIFAR file"):
        index_of()


def keras(images=IMAGES, labels=LABELS):
    return {"x_train": images[:20], "y_train": labels[:20], "x_test": images[20:], "y_test": labels[20:]}


@pytest.mark.parametrize(
    "arrays",
    [
        keras(),
        keras(IMAGES.transpose(0, 3, 1, 2), LABELS[:, None]),
        keras(IMAGES / 255, np.eye(3)[LABELS]),
        keras(IMAGES.astype(np.int64), LABELS.astype(str)),
    ],
    ids=["plain", "channels first", "floats and one-hot", "wide integers and text"],
)
def test_npz_arrays(arrays):
    np.savez_compressed("set.npz", **arrays)
    assert_read(index_of("set.npz"), ["0", "1", "2"])


def test_npz_files_for_each_split_and_part():
    os.mkdir("data")
    for split, rows in (("train", slice(20)), ("val", slice(20, 24)), ("test", slice(2))):
        np.savez(f"data/k-{split}-imgs.npz", IMAGES[rows, ..., 0])
        np.savez(f"data/k-{split}-labels.npz", LABELS[rows])
    np.savez("data/names.npz", classes=NAMES)
    index = index_of()
    assert_read(index, NAMES, IMAGES[..., :1])
    assert [(kind["count"], "test split" in kind["reason"]) for kind in index.facts["left_out"]] == [(2, True)]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": IMAGES, "fine": LABELS, "coarse": LABELS}, "2 of these could be the labels.*--label-column"),
        ({"x": IMAGES, "y": LABELS[:5]}, "None of these could be the labels"),
        ({"x": PLANES, "y": LABELS}, "None of these could be the images"),
        ({"x": IMAGES, "y": np.ones((24, 3))}, "several labels for one image"),
        ({"x": IMAGES, "y": LABELS / 2}, "not classes"),
        ({"x": IMAGES - 128.0, "y": LABELS}, "its values run from -128"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "plain arrays"),
    ],
)
def test_arrays_that_need_a_word_from_the_user(arrays, message):
    np.savez("set.npz", **arrays)
    with pytest.raises(UserError, match=message):
        index_of("set.npz")
    if "fine" in arrays:
        assert len(index_of("set.npz", label_column="fine").train_rows) == 24
