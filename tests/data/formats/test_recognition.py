"""Data is read as it was published; where it could be read in two ways, the user is asked."""

import errno
import gzip
import io
import struct
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hvdtrain import UserError, load_config
from hvdtrain.data.datasets import of_index
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.index_cache import open_or_build
from hvdtrain.data.shared_index import find_index
from hvdtrain.data.splits import choosing
from hvdtrain.data.tools import packing, report
from tests.support import samples
from tests.support.samples import tar_bytes, write_files

PETS = [("cat" if number % 3 else "dog", number) for number in range(9)]
TRAIN, VAL = PETS[:6], PETS[6:]
BOTH = [{"cat": 4, "dog": 2}, {"cat": 2, "dog": 1}]
ALL_IN_TRAINING = [{"cat": 6, "dog": 3}, {}]


def images(pets, path):
    """Each holds the name of its true class."""
    return {path.format(pet=pet, n=n): pet for pet, n in pets}


def lines(pets, line, header=""):
    rows = (line.format(pet=pet, n=n, number=int(pet == "dog"), trains=int(n < 6)) for pet, n in pets)
    return "".join(f"{row}\n" for row in [header, *rows] if row)


def shard(*members):
    return tar_bytes({name.format(n=n): pet.encode() for pet, n in PETS for name in members})


def read(files, **flags):
    """The flags pass through the config, as a user's do."""
    root = write_files(Path("data").absolute(), files)
    paths = {name: root / flags[name] for name in flags if name.endswith(("_dir", "_root"))}
    if "train_dir" not in flags:
        paths.setdefault("data_dir", root)
    config = load_config(**flags | paths)
    return find_index(config, tell=print, on_progress=int)


def counts(index):
    assert all(index.load(row)[0].decode() == index.entry(row).label for row in range(len(index.labels)))
    return [Counter(index.entry(row).label for row in rows) for rows in (index.train_rows, index.val_rows)]


FOLDERS, FLAT = images(TRAIN, "train/{pet}/{n}.jpg"), images(PETS, "images/img_{n}.jpg")
TWO_TABLES = FLAT | {"train.csv": lines(TRAIN, "img_{n}.jpg,{pet}"), "val.csv": lines(VAL, "img_{n}.jpg,{pet}")}
IN_BATCHES = images(PETS[:4], "part_1/{n}.jpg") | images(PETS[4:], "part_2/{n}.jpg")
BATCH_TABLE = lines(PETS[:4], "part_1/{n}.jpg,{pet}", "path,label") + lines(PETS[4:], "part_2/{n}.jpg,{pet}")
WIDE = {"all.csv": lines(PETS, "{n},img_{n},x{number},{pet},{trains}", "row,shot,site,animal,is_train")}
ONE_HOT_ROWS = [f"img_{n},{pet == 'cat':.1f},{pet == 'dog':.1f},{'train' if n < 6 else 'val'}\n" for pet, n in PETS]
PUBLISHED = {
    "Caffe, numbered against the alphabet": FOLDERS
    | images(VAL, "val/{n}.jpg")
    | {
        "train.txt": lines(TRAIN, "{pet}/{n}.jpg {number}").replace(" 0", " 7"),
        "val.txt": lines(VAL, "{n}.jpg {number}").replace(" 0", " 7"),
    },
    "Tiny ImageNet": images(TRAIN, "train/{pet}/images/{n}.JPEG")
    | images(VAL, "val/images/val_{n}.JPEG")
    | images(VAL, "test/images/test_{n}.JPEG")
    | {"val/val_annotations.txt": lines(VAL, "val_{n}.JPEG\t{pet}\t0\t{n}\t30\t39"), "wnids.txt": "cat\ndog\n"},
    "Food-101": images(PETS, "images/{pet}/{n}.jpg")
    | {"meta/train.txt": lines(TRAIN, "{pet}/{n}"), "meta/test.txt": lines(VAL, "{pet}/{n}")},
    "CUB": images(PETS, "images/{pet}/{n}.jpg")
    | {"images.txt": lines(PETS, "{n} {pet}/{n}.jpg"), "train_test_split.txt": lines(PETS, "{n} {trains}")},
    "Places": images(TRAIN, "data_256/a/{pet}/{n}.jpg")
    | images(VAL, "val_256/{n}.jpg")
    | {"x_train_standard.txt": lines(TRAIN, "/a/{pet}/{n}.jpg {pet}"), "x_val.txt": lines(VAL, "{n}.jpg {pet}")},
    "Hugging Face's metadata.csv": images(TRAIN, "train/{n}.png")
    | images(VAL, "test/{n}.png")
    | {
        f"{s}/metadata.csv": lines(pets, "{n}.png,{pet}", "file_name,label")
        for s, pets in (("train", TRAIN), ("test", VAL))
    },
    "a split column under any heading": FLAT
    | {"all.csv": lines(TRAIN, "img_{n},{pet},train", "id,label,data set") + lines(VAL, "img_{n},{pet},test")},
    "a table that repeats the folders": FOLDERS
    | images(VAL, "val/{pet}/{n}.jpg")
    | {"labels.csv": lines(TRAIN, "train/{pet}/{n}.jpg,{pet},train") + lines(VAL, "val/{pet}/{n}.jpg,{pet},val")},
    "paths from another machine": images(PETS, "photos/{n}.jpg")
    | {"train.csv": lines(TRAIN, "/home/me/set/photos/{n}.jpg,{pet}"), "val.csv": lines(VAL, "D:\\photos\\{n},{pet}")},
    "a column for each class": FLAT | {"all.csv": "image,cat,dog,split\n" + "".join(ONE_HOT_ROWS)},
    "unzipped twice": images(TRAIN, "train/train/{pet}/{n}.jpg") | images(VAL, "val/val/{pet}/{n}.jpg"),
}
UNSPLIT = {
    "Kaggle's ids": images(PETS, "train/{n}.jpg")
    | images(PETS, "test/{n}.jpg")
    | {"labels.csv": lines(PETS, "{n},{pet}", "id,breed"), "sample_submission.csv": "id,label\n1,0\n"},
    "train_images": images(PETS, "train_images/{n}.jpg")
    | {"train.csv": lines(PETS, "{n}.jpg,{pet}", "image_id,label")},
    "a list with spaces in its paths": images(PETS, "Real World/my  {n}.jpg")
    | {"train.txt": lines(TRAIN, "Real World/my  {n}.jpg   {pet} ") + lines(VAL, '"Real World/my  {n}.jpg" {pet}')},
    "a list with boxes": FLAT | {"train.txt": lines(PETS, "img_{n}.jpg {pet} 0 {n} 30 39")},
    "a licence beside classes": images(PETS, "{pet}/{n}.jpg") | {"LICENSE.txt": 'Given "AS\nIS" and "so"on\n'},
    "ids that look like headings": FLAT | {"train.csv": lines(PETS, "img_{n},{pet}")},
    "an unknown heading": FLAT | {"train.csv": lines(PETS, "img_{n},{pet}", "id,diagnosis")},
    "folders that are batches": IN_BATCHES | {"labels.csv": BATCH_TABLE, "notes.csv": "day,mood\n1,good\n"},
    "checksums beside classes": images(PETS, "{pet}/{n}.jpg") | {"md5.txt": lines(PETS, "a{n}f {pet}/{n}.jpg")},
    "a log beside classes": images(PETS, "{pet}/{n}.jpg") | {"log.csv": lines(PETS, "{n},0.{n}", "epoch,loss")},
    "a column that repeats the folders": images(PETS, "{pet}/{n}.jpg")
    | {"all.csv": lines(PETS, "{pet}/{n}.jpg,64,{pet}", "photo,width,animal")},
    "ids far below the table": images(PETS, "a/b/c/{n}.jpg") | {"train.csv": lines(PETS, "{n}.jpg,{pet}")},
    "a header without a cell for the paths": FLAT | {"train.txt": lines(PETS, "img_{n}.jpg {n} {pet}", "age label")},
    "people who wear masks": images(PETS, "{pet}/{n}_mask.jpg"),
    "keys with dots": {"train-0.tar": shard("at_10.{n}.07.jpg", "at_10.{n}.07.cls")},
    "masks": {"train-0.tar": shard("{n}.jpg", "{n}.mask.png", "{n}.cls")},
}


@pytest.mark.parametrize("layout", PUBLISHED | UNSPLIT)
def test_a_data_set_is_read_as_it_lies_and_raises_no_alarm(layout, caplog):
    index = read((PUBLISHED | UNSPLIT)[layout])
    assert counts(index) == (BOTH if layout in PUBLISHED else ALL_IN_TRAINING)
    assert "WARNING" not in "".join(report.short_form(index))
    assert not caplog.records


@pytest.mark.parametrize(
    ("files", "question", "answer", "expected"),
    [
        (FLAT | WIDE, "holds the label.*4 'animal'.*--label-column", {"label_column": "animal"}, BOTH),
        (FLAT | WIDE, "--label-column", {"label_column": "4", "split_column": "none"}, ALL_IN_TRAINING),
        (
            FLAT | {"all.csv": lines(PETS, "img_{n},{pet},{trains}", "id,label,split")},
            "the split is '1'.*--split-values",
            {"split_values": "1,0"},
            BOTH,
        ),
        (
            FLAT | {"all.csv": lines(TRAIN, "img_{n},{pet}", "id,label") + "img_6,NA\nimg_7,-1\n"},
            "looks like no label.*--drop-unlabelled",
            {"drop_unlabelled": True},
            [BOTH[0], {}],
        ),
        (
            images(PETS, "{pet}/{n}.jpg") | images(PETS, "fox/{n}.HEIC"),
            "9 files beside the 9 images.*--allow-partial-data",
            {"allow_partial_data": True},
            ALL_IN_TRAINING,
        ),
        (
            images(PETS, "{pet}/{n}.jpg") | {"labels.xlsx": ""},
            "labels.xlsx looks as if it held labels.*--label-column top-folder",
            {"label_column": "top-folder"},
            ALL_IN_TRAINING,
        ),
        (
            images(PETS, "large/{n}.jpg") | images(PETS, "small/{n}.jpg") | {"train.csv": lines(PETS, "{n},{pet}")},
            "large/0.jpg or .*small/0.jpg.*--image-root",
            {"image_root": "small"},
            ALL_IN_TRAINING,
        ),
        (
            FLAT | {"all.csv": lines(PETS, "img_{n},{pet},f{n},{trains}", "id,label,set,trainFlag")},
            "the split is 'f0'.*--split-column",
            {"split_column": "trainFlag"},
            BOTH,
        ),
        (
            images(PETS, "train/{pet}.{n}.jpg") | images(PETS, "test1/{n}.jpg"),
            "without class folders.*--label-column file-name",
            {"label_column": "file-name"},
            ALL_IN_TRAINING,
        ),
        (
            IN_BATCHES | {"metadata.csv": lines(PETS, "{n},{pet}", "image_id,label")},
            "otherwise than the folders.*--train-dir",
            {"train_dir": "metadata.csv"},
            ALL_IN_TRAINING,
        ),
        (
            images(TRAIN, "train_{n}.jpg")
            | images(VAL, "test_{n}.jpg")
            | {"list.txt": lines(TRAIN, "train_{n}.jpg {pet}") + lines(VAL, "test_{n}.jpg {pet}")},
            "Every path in .* names a split.*--split-column 1",
            {"split_column": "1"},
            BOTH,
        ),
        (
            images(PETS, "{pet}/{n}.png") | images(PETS, "{pet}/{n}_mask.png"),
            "1_mask.png looks like a mask.*--label-column top-folder",
            {"label_column": "top-folder"},
            [{"cat": 12, "dog": 6}, {}],
        ),
        (
            {"0.jpg": "a", "1.jpg": "A", "2.jpg": "A", "all.csv": "0.jpg,a\n1.jpg,A\n2.jpg,A\n"},
            "differ only in case.*--literal-labels",
            {"literal_labels": True},
            [{"a": 1, "A": 2}, {}],
        ),
        (images(TRAIN, "{pet}/{n}.jpg") | images(VAL, "val/{pet}/{n}.jpg"), "a split", {"val_dir": "val"}, BOTH),
        (FOLDERS | images(VAL, "eval/{pet}/{n}.jpg"), "eval looks like.*--val-dir", {"val_dir": "eval"}, BOTH),
        (FOLDERS | {"val.zip": ""}, "val.zip.*Unpack it.*--train-dir", {"train_dir": "train"}, [BOTH[0], {}]),
        (
            {f"train/{name}": pet for name, pet in IN_BATCHES.items()} | {"train.csv": BATCH_TABLE},
            "otherwise than the folders.*--train-dir",
            {"train_dir": "train.csv"},
            ALL_IN_TRAINING,
        ),
        (
            TWO_TABLES | {"train_2.csv": lines(VAL, "img_{n},{pet}")},
            "several",
            {"train_dir": "train.csv"},
            [BOTH[0], {}],
        ),
    ],
)
def test_two_readings_or_none_are_a_question_that_a_flag_answers(files, question, answer, expected):
    with pytest.raises(UserError, match=question):
        read(files)
    assert counts(read(files, **answer)) == expected


def test_two_questions_are_one_line():
    with pytest.raises(UserError, match=r"looks like a mask.*\. The folders in"):
        read(images(PETS, "images/{n}.jpg") | images(PETS, "annotations/trimaps/{n}.png"))


@pytest.mark.parametrize("split", ["val", "test"])
def test_a_pack_remembers_whether_it_validates_on_a_test_split(split):
    files = {
        f"{folder}/{pet}/{n}.jpg": samples.encoded(samples.photo(0, n))
        for folder, pets in (("train", TRAIN), (split, VAL))
        for pet, n in pets
    }
    index = read(files)
    for name in ("pack", "pack-of-the-pack"):
        folder = Path(name).absolute()
        packing.pack(index, folder, packing.Packing(None, 90, 20, 1), int)
        index = open_or_build(Request(folder))
        assert len(index.val_rows) == len(VAL)
        assert index.facts["validates_on_test"] == (split == "test")
    chosen_by_the_user = open_or_build(Request(train_dir=folder, val_dir=folder))
    assert not chosen_by_the_user.facts["validates_on_test"]


def test_a_path_column_can_be_named():
    table = lines(PETS, "img_0.jpg,img_{n}.jpg,{pet}", "thumbnail,photo,label")
    assert counts(read(FLAT | {"all.csv": table}, path_column="photo")) == ALL_IN_TRAINING
    with pytest.raises(UserError, match="no table"):
        read(FOLDERS, train_dir="train", path_column="photo")


def labelled(*labels):
    return FLAT | {"train.csv": "id,label\n" + "".join(f'img_{n},"{label}"\n' for n, label in enumerate(labels))}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (TWO_TABLES | {"val.csv": "img_6.jpg,dog\nimg_7.jpg,\n"}, "val.csv, line 2: the label is empty"),
        (TWO_TABLES | {"val.csv": "gone.jpg,dog\nimg_7.jpg,cat\n"}, "val.csv, line 1: there is no image"),
        (FLAT | {"train.csv": "gone,cat\n" + lines(PETS, "img_{n},{pet}")}, "line 1: there is no image"),
        ({f"train/{name}": "" for name in IN_BATCHES} | {"labels.csv": BATCH_TABLE}, "otherwise than the folders"),
        (TWO_TABLES | {"val.csv": "what is this"}, "val.csv looks like a validation split"),
        (TWO_TABLES | {"val.csv": 'img_6.jpg,dog\nimg_7.jpg,"cat\nimg_8.jpg,cat\n'}, "line 2.*quote"),
        (TWO_TABLES | {"val.csv": "img_6.jpg,dog\n".encode("utf-16-le")}, "val.csv"),
        (TWO_TABLES | {"val.csv": "img_6.jpg,、\n".encode("shift-jis")}, "classes that training lacks"),
        (TWO_TABLES | {"val.csv": "img_6.jpg,dog\na\0b/img_7.jpg,cat\n"}, "val.csv, line 2: there is no image"),
        (IN_BATCHES | {"labels.csv": BATCH_TABLE + "that is all\n"}, "different numbers of cells"),
        (FLAT | {"train.csv": lines(PETS, "img_{n},{pet}") + "img_0,cat\n"}, "line 10: a second label"),
        (FLAT | {"train.txt": "img_0.jpg dog\nimg_1.jpg tabby cat\n"}, "line 2 has more cells than the first"),
        (FLAT | {"train.txt": lines(PETS, "img_{n}.jpg {pet}") + "img_1.jpg\tcat\n"}, "line 10 has a tab"),
        (labelled("shirt", "dress", "shirt dress", "hat"), "several labels for one image, such as 'shirt dress'"),
        (labelled("tabby cat", "dog", "tabby\xa0cat"), "differ only in case, spaces"),
        (labelled("18.15", "20", "31.5"), "numbers and not classes, such as '18.15'"),
        (labelled("0", "1", "2", "#DIV/0!"), "looks like no label"),
        (labelled("0", "1", "2", "about 2"), "has 'about 2' among its labels"),
        (labelled("it's", "it\u2019s", "other"), "look alike"),
        (images(PETS, "train/images/{n}.jpg") | images(PETS, "train/masks/{n}.png"), "do not look like classes"),
        ({f"train-{n}.tar": shard("{n}.jpg", "{n}.cls") for n in (0, 2)}, "skip 1"),
        (FOLDERS | {"val/9.jpg": "", "val/10.jpg": "", "val.txt": "cat\ndog\n"}, "sort in two ways"),
        (images(PETS, "{pet}/images/{n}.png") | images(PETS, "{pet}/masks/{n}.png"), "looks like a mask"),
        (labelled("1", "01", "2"), "leading zeros"),
        (labelled("1", "\uff11", "2"), "width"),
        (FLAT | {"all.csv": "path,label\n"}, "only the class images.*all.csv.*--train-dir"),
        (images(PETS, "Images/{pet}/{n}.jpg") | {"Notes/0": ""}, "If the folders in .*Images are the classes"),
        (images(PETS, "Image/all/{n}.jpg") | {"Label/list.txt": lines(PETS, "{n}.jpg {pet}")}, "list.txt labels the"),
        ({"train-0.tar": shard("{n}.left.jpg", "{n}.right.jpg", "{n}.cls")}, "0.left.jpg and 0.right.jpg"),
        ({f"train-{n}-of-3.tar": shard("{n}.jpg", "{n}.cls") for n in (0, 2)}, "Only 2 of the 3 shards"),
        (FOLDERS | {"val/9a.jpg": "", "val/10b.jpg": "", "val.txt": "cat\ndog\n"}, "sort in two ways"),
    ],
)
def test_what_is_there_but_cannot_be_read_stops_the_run(files, message):
    with pytest.raises(UserError, match=message):
        read(files)


def test_the_index_holds_groups_and_the_test_split_and_the_hold_out_keeps_groups_whole():
    rows = [f"{n}.jpg,{n % 2},p{n // 4},{'train' if n < 80 else 'test'}\n" for n in range(88)]
    files = {f"{n}.jpg": str(n) for n in range(88)} | {"all.csv": "path,label,patient,split\n" + "".join(rows)}
    index = read(files, group_column="patient")
    split = choosing.for_training(of_index(index), load_config(val_holdout=0.3))
    trained, held = ({int(index.load(row)[0]) // 4 for row in rows} for rows in (split.train_rows, split.val_rows))
    assert held and trained.isdisjoint(held) and len(trained | held) == 20
    with pytest.raises(UserError, match="patient 'p0' has images in both"):
        read({"all.csv": files["all.csv"].replace("train", "val", 2)}, group_column="patient")
    index = read({"all.csv": files["all.csv"].replace("train", "val", 4)}, group_column="patient")
    assert sorted(int(index.load(row)[0]) for row in index.test_rows) == list(range(80, 88))
    assert (len(index.train_rows), len(index.val_rows)) == (76, 4)


@pytest.mark.parametrize(
    ("pixels", "options", "loss"),
    [
        (np.arange(256, dtype=np.uint8).reshape(8, 8, 4), {}, "a band beyond"),
        (np.arange(30000, 30064, dtype=np.uint16).reshape(8, 8), {}, "values so close together"),
        (np.zeros((8, 8), np.uint8), {"save_all": True, "append_images": [Image.new("L", (8, 8))]}, "further pages"),
    ],
)
def test_pixels_that_would_lose_what_they_hold_are_a_question(pixels, options, loss):
    Image.fromarray(pixels).save(file := io.BytesIO(), "TIFF", **options)
    files = dict.fromkeys(["a/0.tif", "b/0.tif"], file.getvalue())
    with pytest.raises(UserError, match=f"{loss}.*--allow-partial-data"):
        read(files)
    assert loss in read(files, allow_partial_data=True).facts["notices"][0]


def test_no_split_column_needs_no_table():
    assert counts(read(FOLDERS | images(VAL, "val/{pet}/{n}.jpg"), split_column="none")) == BOTH


def test_a_thousand_is_not_one_but_a_spreadsheets_decimal_is_its_number():
    index = read(labelled("1", "1,000", "1.0", "2,0", "10,000"))
    assert index.classes == ["1", "1,000", "10,000", "2"] and not index.facts["notices"]


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        (FLAT | {"train.csv": TWO_TABLES["train.csv"], "test.csv": ""}, "named for a split, but listing no images"),
        (images(PETS, "{pet}/{n}.jpg") | {"train.csv": "epoch,loss\n1,0.3\n2,0.2\n"}, "listing no images"),
        (FOLDERS | images(VAL, "test/{pet}s/{n}.jpg"), "test split with other classes"),
    ],
)
def test_what_may_be_a_loss_or_a_wrong_guess_is_a_warning(files, warning):
    assert any(line.startswith("WARNING") and warning in line for line in report.short_form(read(files)))


def test_folders_of_folders_are_a_question_until_the_user_says_which_are_the_classes():
    files = images(PETS, "pets/{pet}/{n}.jpg") | images(PETS, "toys/{pet}/{n}.jpg")
    with pytest.raises(UserError, match=r"--label-column folder.*--label-column top-folder"):
        read(files)
    assert read(files, label_column="folder").classes == ["pets/cat", "pets/dog", "toys/cat", "toys/dog"]
    outer = read(files, label_column="top-folder")
    assert outer.classes == ["pets", "toys"] and not outer.facts["notices"]
    with pytest.raises(UserError, match="--label-column folder"):
        read({"pets/9.jpg": ""})


@pytest.mark.ci
def test_a_run_on_folders_of_folders_resumes_without_an_answer_but_does_not_start(hvdtrain):
    write_files(Path("data"), {f"{c}/{name[-6]}/{name}": content for c, name, content in samples.photo_files("x", 4)})
    train = ["train", "--data-dir", "data", "--model", "mlp", "--image-size", 8, "--run-dir", "run"]
    train += ["--global-batch-size", 2, "--batch-size", 2]
    assert "--label-column top-folder" in hvdtrain(*train, "--max-steps", 1, code=2).err
    hvdtrain(*train, "--max-steps", 1, "--label-column", "top-folder")  # as the first release read it, unasked
    assert "Resuming" in hvdtrain(*train, "--max-steps", 2).out


def test_links_back_up_the_tree_add_no_image():
    root = write_files(Path("data"), images(PETS, "{pet}/{n}.jpg"))
    for link, target in {"cat/up": "..", "all": ".", "cat/loop": "loop", "fox": "gone"}.items():
        (root / link).symlink_to(target)
    with pytest.raises(UserError, match="fox is a link that leads nowhere"):
        read({})
    index = read({}, allow_partial_data=True)
    assert counts(index) == ALL_IN_TRAINING
    assert {kind["reason"]: kind["count"] for kind in index.facts["left_out"]} == {
        "links back up the tree": 2,
        "broken links": 2,
    }


def test_odd_names_are_classes_but_hidden_folders_are_not():
    assert read({f"{name}/1.jpg": "" for name in ("#", ".22 LR", ".cache", "A")}).classes == ["#", ".22 LR", "A"]


def test_a_table_that_is_fixed_in_place_is_read_again():
    with pytest.raises(UserError, match="the label is empty"):
        read(TWO_TABLES | {"val.csv": "img_6.jpg,\nimg_7.jpg,cat\n"})
    assert counts(read({"val.csv": TWO_TABLES["val.csv"]})) == BOTH


def test_an_unknown_format_is_not_called_a_damaged_tar():
    with pytest.raises(UserError, match="unknown format"):
        read({"images.lmdb": bytes(range(256)) * 9}, train_dir="images.lmdb")


def test_a_failed_read_of_a_packs_classes_is_not_cached(photos, monkeypatch):
    def fail(path):
        raise OSError(errno.EIO, "Input/output error")

    packing.pack(open_or_build(Request(photos)), Path("data"), packing.Packing(None, 90, 30, 1), int)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", fail)
        with pytest.raises(UserError, match="Input/output error"):
            read({})
    assert read({}).classes == list(samples.CLASSES)


def test_packing_resumed_with_other_shards_holds_each_image_once(photos):
    index = open_or_build(Request(photos))
    packing.pack(index, Path("data"), packing.Packing(None, 90, 30, 1), int)
    Path("data/train-000001.tar").unlink()
    packing.pack(index, Path("data"), packing.Packing(None, 90, 25, 1), int)
    packed = read({})
    assert [packed.load(row) for row in packed.train_rows] == [index.load(row) for row in index.train_rows]


def test_one_of_several_idx_sets_must_be_named_and_emnist_is_said_to_be_transposed():
    for name, count in (("digits", 20), ("letters", 30)):
        samples.write_idx(Path("data"), count, 10, f"emnist-{name}-{{split}}-{{part}}-idx{{rank}}-ubyte")
    with pytest.raises(UserError, match=r"several data sets.*emnist-digits.*emnist-letters"):
        read({})
    index = read({}, train_dir="emnist-letters-train-images-idx3-ubyte")
    assert (len(index.train_rows), len(index.val_rows)) == (30, 10) and "turned upright" in index.facts["notices"][0]


@pytest.mark.parametrize("layout", ["QMNIST", "Kaggle"])
def test_digits_in_other_files(layout):
    pixels, labels = samples.digit_arrays(20, seed=0)
    if layout == "QMNIST":
        table = struct.pack(">3I", 0xC02, 20, 2) + np.stack([labels, labels + 300], 1).astype(">i4").tobytes()
        files = {
            "q-train-images-idx3-ubyte": samples.idx_bytes(pixels),
            "q-train-labels-idx2-int.gz": gzip.compress(table),
        }
    else:
        rows = [["label", *range(784)], *np.column_stack([labels, pixels.reshape(20, -1)]).tolist()]
        files = {"train.csv": "\n".join(",".join(map(str, row)) for row in rows), "test.csv": "pixel0,pixel1\n0,0\n"}
    index = read(files)
    assert np.array_equal(index.pixels[..., 0], pixels) and np.array_equal(index.labels, labels)
