"""Every layout of the same images yields the same samples and labels as clean class folders."""

import gzip
import io
import os
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain import UserError
from hvdtrain.data.formats import archives, idx
from hvdtrain.data.formats.entries import Entries
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.formats.scanning import Entry, Scanner
from hvdtrain.data.index import Index, serialise
from hvdtrain.data.index_cache import open_or_build
from tests.support import samples
from tests.support.samples import CLASSES, tar_bytes, write_files

TRAIN, VAL = list(samples.photo_files("train", 4)), list(samples.photo_files("val", 2))
EXPECTED = [[(CLASSES.index(c), content) for c, _, content in sorted(split)] for split in (TRAIN, VAL)]
JUNK = [
    ".DS_Store",
    "n01/._n01_000.JPEG",
    ".ipynb_checkpoints/a.jpg",
    "__MACOSX/n01/a.JPEG",
    "n02/Thumbs.db",
    "n03/a.jpg~",
]


def folders(split, under):
    return {f"{under}{label}/{name}": content for label, name, content in split}


def flat(split, under):
    return {f"{under}{name}": content for _, name, content in split}


def table(split, under, row="{path},{label}\n"):
    return "".join(row.format(path=under + name, label=label) for label, name, _ in reversed(split))


def devkit():
    """Its class numbers are in another order than the sorted synsets, as in the real one."""
    order = ["n03", "n01", "n02"]
    synsets = np.array(
        [(n + 1, name, "words") for n, name in enumerate(order)], [(f, "O") for f in ("ILSVRC2012_ID", "WNID", "words")]
    )
    scipy.io.savemat(meta := io.BytesIO(), {"synsets": synsets})
    truth = "".join(f"{order.index(label) + 1}\n" for label, _, _ in VAL).encode()
    return {
        "ILSVRC2012_devkit_t12/data/meta.mat": meta.getvalue(),
        "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt": truth,
    }


def class_tars():
    return {f"{c}.tar": tar_bytes(flat([each for each in TRAIN if each[0] == c], "")) for c in CLASSES}


def shard(split):
    pairs = (((".jpg", content), (".cls", b"%d\n" % CLASSES.index(label))) for label, _, content in split)
    return tar_bytes(
        {name[:-5] + suffix: data for (_, name, _), pair in zip(split, pairs, strict=True) for suffix, data in pair}
    )


CLEAN_TRAIN, FLAT = folders(TRAIN, "train/"), flat(TRAIN + VAL, "images/")
KAGGLE = "ImageId,PredictionString\n" + "".join(
    f"{name[:-5]},{c} 1 2 30 40 {c} 5 6 7 8 \n" for c, name, _ in reversed(VAL)
)
LAYOUTS = {
    "class folders": CLEAN_TRAIN | folders(VAL, "val/"),
    "with leftovers": CLEAN_TRAIN | folders(VAL, "Validation/") | {f"train/{name}": b"junk" for name in JUNK},
    "unzipped a level down": folders(TRAIN, "set/train/") | folders(VAL, "set/test/"),
    "flat val and a list": CLEAN_TRAIN | flat(VAL, "val/") | {"val_labels.txt": "\r\n".join(c for c, _, _ in VAL)},
    "flat val and Caffe's list": CLEAN_TRAIN
    | flat(VAL, "val/images/")
    | {"val.txt": "".join(f"{n} {CLASSES.index(c)}\n" for c, n, _ in VAL)},
    "flat val and the devkit": CLEAN_TRAIN | flat(VAL, "val/") | devkit(),
    "Kaggle": folders(TRAIN, "ILSVRC/Data/CLS-LOC/train/")
    | flat(VAL, "ILSVRC/Data/CLS-LOC/val/")
    | flat(VAL, "ILSVRC/Data/CLS-LOC/test/")
    | {"LOC_val_solution.csv": KAGGLE, "LOC_train_solution.csv": "ImageId,PredictionString\n"},
    "official tars": {
        "ILSVRC2012_img_train.tar": tar_bytes(class_tars()),
        "ILSVRC2012_img_train_t3.tar": b"not this one",
        "ILSVRC2012_img_val.tar": tar_bytes(flat(VAL, "")),
        "ILSVRC2012_devkit_t12.tar.gz": tar_bytes(devkit(), "w:gz"),
    },
    "half unpacked": {f"train/{name}": tar for name, tar in class_tars().items()} | folders(VAL, "val/"),
    "one tar of folders": {
        "all.tar": tar_bytes(
            folders(TRAIN, "./x/train/") | folders(VAL, "./x/val/") | {f"x/train/{n}": b"" for n in JUNK}
        )
    },
    "WebDataset": {
        "in-train-0000.tar": shard(TRAIN[5:]),
        "in-train_shard_1.tar": shard(TRAIN[:5]),
        "in-validation-00.tar": shard(VAL),
    },
    "two tables": FLAT | {"train.csv": table(TRAIN, "images/"), "val.csv": "file,class\n" + table(VAL, "")},
    "Excel's table": FLAT
    | {
        "labels.csv": (
            "sep=;\r\nMy images;;\r\n;;\r\nSplit;Label;File name\r\n"
            + table(TRAIN, "images\\", 'Train; {label} ;"{path}"\r\n')
            + table(VAL, "images\\", "valid;{label};{path}\r\n")
            + ";;\r\n"
        ).encode("utf-8-sig")
    },
    "Unicode text": FLAT
    | {
        f"{name}.tsv": table(split, "./images/", "{label}\t{path}\n").encode("utf-16")
        for name, split in (("train", TRAIN), ("val", VAL))
    },
}


def index_of(files, folder="data", **request):
    return open_or_build(Request(write_files(Path(folder).absolute(), files), **request))


def samples_of(index):
    return [[index.load(row)[::-1] for row in rows] for rows in (index.train_rows, index.val_rows)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_reads_as_clean_class_folders(layout):
    index = index_of(LAYOUTS[layout])
    assert samples_of(index) == EXPECTED
    assert index.classes == (["0", "1", "2"] if layout == "WebDataset" else list(CLASSES))
    assert {str(path.relative_to("data")) for path in Path("data").rglob("*") if path.is_file()} == set(LAYOUTS[layout])


def test_a_class_missing_from_validation_shifts_no_label():
    index = index_of(CLEAN_TRAIN | folders([each for each in VAL if each[0] != "n01"], "val/"))
    assert samples_of(index)[1] == EXPECTED[1][2:] and "n01" in index.facts["notices"][0]


def test_a_class_named_train_is_a_class():
    assert index_of({f"{name}/a.jpg": b"" for name in ("train", "tank", "bus")}).classes == ["bus", "tank", "train"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (CLEAN_TRAIN | folders(VAL, "val/") | {"val/n04/a.jpg": b""}, "training lacks: n04"),
        (CLEAN_TRAIN | flat(VAL, "val/"), "not in class folders.*--val-labels"),
        (CLEAN_TRAIN | flat(VAL, "val/unsorted/"), "not in class folders"),
        (CLEAN_TRAIN | flat(VAL, "val/") | folders(VAL[:1], "val/"), "images in none"),
        (CLEAN_TRAIN | flat(VAL, "val/") | {"val.txt": "n01\nn02\n"}, "2 labels for 6 images"),
        (CLEAN_TRAIN | flat(VAL, "val/") | {"val.txt": "1\n2\n3\n" * 2}, "unclear"),
        (flat(TRAIN, ""), "has no class"),
        (folders(TRAIN, "train_blurred/") | folders(VAL, "val_blurred/"), "look like splits"),
        (flat(TRAIN, "train/") | flat(VAL, "test/"), "look like splits"),
        ({"a_train_x.tar": shard(TRAIN), "a_val_x.tar": shard(VAL)}, "read as one split"),
        (
            CLEAN_TRAIN | flat(VAL, "val/") | {"val.csv": table(VAL, "a/") + table(VAL, "b/").replace(",n01", ",n02")},
            "second label",
        ),
        ({"notes.md": b""}, "no images"),
        ({"images.zip": b""}, "Unpack it"),
        (FLAT | {"all.csv": table(TRAIN, "images/") + "images/gone.jpg,n01\n"}, "line 13: there is no image"),
        (FLAT | {"all.csv": table(TRAIN, "images/") + table(VAL[:1], "images/").replace("n01", "N01")}, "only in case"),
        ({"train.tar": tar_bytes(class_tars(), "w:gz")}, "uncompressed"),
    ],
)
def test_what_would_be_silently_wrong_is_refused(files, message):
    with pytest.raises(UserError, match=message):
        index_of(files)


def test_a_cached_index_lists_no_folder_and_notices_changes(monkeypatch):
    first = index_of(LAYOUTS["class folders"])
    assert not any(path.endswith(".JPEG") for path in first.facts["stamps"])
    with monkeypatch.context() as patch:
        patch.delattr(Scanner, "listing")
        assert index_of({}).path == first.path
    first.path.write_bytes(first.path.read_bytes()[:-1] + b"x")
    assert samples_of(index_of({})) == EXPECTED
    assert len(index_of({"train/n02/new.png": b""}).train_rows) == 13


@pytest.mark.parametrize(
    "name",
    [
        "{split}-{part}-idx{rank}-ubyte",
        "MNIST/raw/{split}-{part}-idx{rank}-ubyte.gz",
        "{split}-{part}.idx{rank}-ubyte",
        "{split}-{part}-idx{rank}-ubyte/{split}-{part}-idx{rank}-ubyte",
    ],
)
def test_idx_files_under_their_usual_names(name):
    index = open_or_build(Request(samples.write_idx(Path("data").absolute(), 30, 10, name)))
    images, labels = samples.digit_arrays(10, seed=10)
    assert np.array_equal(index.pixels[30:, ..., 0], images) and np.array_equal(index.labels[30:], labels)


@given(st.tuples(*[st.integers(1, 6)] * 3), st.booleans(), st.data())
def test_an_idx_file_is_read_exactly_or_refused(tmp_path_factory, shape, packed, data):
    array, path = np.random.RandomState(0).randint(0, 256, shape), tmp_path_factory.mktemp("idx") / "file"
    content = gzip.compress(samples.idx_bytes(array)) if packed else samples.idx_bytes(array)
    path.write_bytes(content)
    assert np.array_equal(idx.read(path, 3), array)
    path.write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
    with pytest.raises(UserError, match="not a whole IDX file"):
        idx.read(path, 3)


NAMES = st.text("ab\xe9 _-", min_size=1, max_size=120).map("{}.jpg".format)


@given(
    st.dictionaries(NAMES, st.binary(max_size=1100), min_size=1),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    st.data(),
)
def test_a_tar_of_tars_is_read_exactly_or_refused(tmp_path_factory, files, kind, data):
    path, inner = tmp_path_factory.mktemp("tar") / "a.tar", tar_bytes(files, format=kind)
    content = tar_bytes({"x.tar": inner}, format=kind)
    path.write_bytes(content)
    entries = archives.read(Scanner(), path, [])
    assert {(e.label, e.name): content[e.offset : e.offset + e.size] for e in entries} == {
        ("x", n): c for n, c in files.items()
    }
    path.write_bytes(content[: data.draw(st.integers(0, len(inner) + 512))])
    with pytest.raises(UserError, match="not a whole"):
        archives.read(Scanner(), path, [])


@given(
    st.lists(
        st.builds(
            Entry,
            st.sampled_from(CLASSES),
            NAMES | st.just(os.fsdecode(b"\xff.jpg")),
            NAMES,
            st.integers(-1, 2**40),
            st.integers(0, 2**30),
        ),
        min_size=1,
    )
)
def test_an_index_gives_back_its_entries(tmp_path_factory, entries):
    path = tmp_path_factory.mktemp("index") / "a.index"
    columns = Entries(entries)
    facts = {"classes": columns.label_numbers.names, "containers": columns.container_numbers.names, "train_samples": 1}
    path.write_bytes(b"".join(serialise(facts, columns.arrays())))
    index = Index(path)
    assert list(map(index.entry, index.all_rows)) == entries


def test_headers_that_claim_too_much_are_refused_unread():
    Path("huge").write_bytes(struct.pack(">4I", 0x803, 2**20, 2**10, 2**10))
    with pytest.raises(UserError, match="the limit is"):
        idx.read(Path("huge"), 3)
    long_name = tarfile.TarInfo("name")
    long_name.type, long_name.size = tarfile.GNUTYPE_LONGNAME, 2**32
    Path("huge.tar").write_bytes(long_name.tobuf(tarfile.GNU_FORMAT))
    with pytest.raises(UserError, match="header or a label of more than"):
        archives.read(Scanner(), Path("huge.tar"), [])
