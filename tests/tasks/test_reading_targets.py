"""Targets that are vectors, as people save them. Every form gives the same arrays, or an error that names the fix."""

import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from hvdtrain.data.formats.reading import Request
from hvdtrain.data.index_cache import open_or_build
from hvdtrain.data.targets import as_floats
from hvdtrain.errors import UserError
from tests.support.samples import encoded, photo, write_files

NAN = float("nan")
TAGS = [[1, 0, 1], [0, 1, 0], [0, 0, 0], [1, 1, 0]]
IMAGES = {f"{number}.jpg": encoded(photo(0, number)) for number in range(4)}


def read(place, **request):
    """The names, and the targets in the order of the images' names."""
    index = open_or_build(Request(data_dir=Path(place).absolute(), **request))
    order = sorted(index.train_rows, key=index.name)
    return index.classes, as_floats(index.targets)[order]


def table(heading, cells, separator=","):
    lines = [
        f"path{separator}{heading}",
        *(f"{name}{separator}{cell}" for name, cell in zip(IMAGES, cells, strict=True)),
    ]
    return write_files(Path("data"), IMAGES | {"t.csv": "\n".join(lines)}) / "t.csv"


@pytest.mark.parametrize(
    ("heading", "cells", "label_column"),
    [
        ("a,b,c", ["1,0,1", "0,1,0", "0,0,0", "1,1,0"], None),
        ("a,b,c,note", ["1.0,0.0,1.0,x", "0,1,0,x", "0,0,0,x", "1,1,0,x"], "a, b, c"),
        ("a,b,c", ["TRUE,FALSE,TRUE", "no,yes,no", "0,0,0", "1,1,0"], None),
        ("a,b,c", ["1,-1,1", "-1,1,-1", "-1,-1,-1", "1,1,-1"], None),
        ("labels", ["a|c", "b", "[]", "b|a"], None),
        ("tags", ["a; c", "b", "[]", "a; b"], None),
        ("tags", ['"a,c"', "b", "[]", '"a, b"'], None),
        ("tags", ["\"{'a', 'c'}\"", "{b}", "{}", "\"('a', 'b')\""], None),
        ("tags", ["a c", "b", "[]", "a b"], None),
        ("tags", ["\"['a', 'c']\"", "['b']", "[]", "['a' 'b']"], None),
    ],
)
def test_several_labels_in_a_table(heading, cells, label_column):
    names, targets = read(table(heading, cells), task="multilabel", label_column=label_column)
    assert names == ["a", "b", "c"] and targets.tolist() == TAGS


@pytest.mark.parametrize(
    ("heading", "cells"), [("a,b,c", ["1,,1", ",1,", ",,", "1,1,"]), ("tags", ["a|c", "b", "", "a|b"])]
)
def test_ticked_cells_are_a_question(heading, cells):
    with pytest.raises(UserError, match="--empty-means-absent"):
        read(table(heading, cells), task="multilabel")
    assert read(table(heading, cells), task="multilabel", empty_means_absent=True)[1].tolist() == TAGS


def test_a_list_has_all_its_targets_read_or_is_refused():
    def listed(*lines):
        return write_files(Path("data"), IMAGES | {"t.txt": "\n".join(lines)}) / "t.txt"

    signs = [f"{name} {' '.join(str(2 * each - 1) for each in row)}" for name, row in zip(IMAGES, TAGS, strict=True)]
    assert read(listed("4", "a b c", *signs), task="multilabel")[1].tolist() == TAGS
    with pytest.raises(UserError, match="cannot tell which column"):
        read(listed(*(f"{name},3,0.5,7" for name in IMAGES)), task="regression")
    with pytest.raises(UserError, match="more cells"):
        read(listed("0.jpg 3", "1.jpg 1 2", "2.jpg 4 5 6"), task="multilabel", label_column="2")


def test_the_test_split_changes_nothing_of_training_and_may_be_unusable():
    found = []
    for tested in ("a", "b", "unknown"):
        cells = ["a|b,train", "a,train", "b,val", f"{tested},test"]
        found.append(open_or_build(Request(data_dir=table("tags,split", cells).absolute(), task="multilabel")))
    assert len({index.facts["fingerprint"] for index in found}) == 1
    assert [len(index.test_rows) for index in found] == [1, 1, 0] and found[2].facts["left_out"][0]["warn"]


def test_a_tag_may_have_spaces():
    path = table("labels", ["No Finding", "Mass|Pleural Thickening"] * 2)
    assert read(path, task="multilabel")[0] == ["Mass", "No Finding", "Pleural Thickening"]


def test_an_empty_cell_is_missing_and_so_is_an_uncertain_one_if_the_user_says_so():
    path = table("a,b", ["1,", "NA,1", "0,-1", "1,0"])
    with pytest.raises(UserError, match="--drop-unlabelled"):
        read(path, task="multilabel")
    _, targets = read(path, task="multilabel", drop_unlabelled=True)
    np.testing.assert_equal(targets, [[1, NAN], [NAN, 1], [0, NAN], [1, 0]])


@pytest.mark.parametrize(
    ("cells", "separator"),
    [(["-1", "0.5", "1e9", "1700000000.25"], ","), (["-1", "0,5", "1E+09", "1700000000,25"], ";")],
)
def test_numbers_keep_their_value(cells, separator):
    names, targets = read(table("age", cells, separator), task="regression", drop_unlabelled=True)
    assert names == ["age"] and targets[:, 0].tolist() == [-1, 0.5, 1e9, 1700000000.25]


@pytest.mark.parametrize(
    ("heading", "cells", "request_", "words"),
    [
        ("a,b,c", ["1,0,1", "0,1,1", "0,0,0", "1,1,0"], {}, "--task multilabel"),
        ("a,b,c", ["1,0,0", "0,1,0", "0,0,1", "1,1,0"], {}, "--task multilabel"),
        ("a,b", ["1,1", "0,1", "0,0", "1,0"], {"label_column": "a,b"}, "--task multilabel"),
        ("a,b", ["5,1", "0,1", "0,0", "1,0"], {"label_column": "a,b"}, "--task regression"),
        ("labels", ["a|c", "b", "a", "b|a"], {}, "--task multilabel"),
        ("label", ["0.5", "1.5", "0.5", "2"], {}, "--task regression"),
        ("label", ["0.5", "1.5", "0.5", "2"], {"task": "multilabel"}, "--task regression"),
        ("label", ["1", "tall", "3", "4"], {"task": "regression"}, "'tall', which is not a number"),
        ("label", ["1", "inf", "3", "4"], {"task": "regression"}, "infinite"),
        ("label", ["1", '"1,200"', "3", "4"], {"task": "regression"}, "decimals or thousands"),
        ("labels", ["a|b", "", "a", "b"], {"task": "multilabel"}, "--empty-means-absent"),
        ("labels", ["1 0 1", "0 1 1", "0 0 0", "1 1 0"], {"task": "multilabel"}, "look like values"),
        ("labels", ['"[1,0,2]"', '"[0,1,1]"'] * 2, {"task": "multilabel"}, "look like values"),
        ("labels", ["a|b", '"a,b"', "a", "b"], {"task": "multilabel"}, "looks like several"),
        ("label", ["1", "(1.5)", "3", "4"], {"task": "regression"}, "not a number"),
        ("weight", ["1", "2", "3", "4"], {"task": "regression", "classes": ("age",)}, "'weight', which training lacks"),
        ("labels", ["a|b", "A", "a", "b"], {"task": "multilabel"}, "differ only in case"),
        ("a,b", ["1,1", "0,1", "0,0", "1,0"], {"task": "multilabel", "label_column": "a,bb"}, "no column 'bb'"),
    ],
)
def test_an_error_names_the_fix(heading, cells, request_, words):
    with pytest.raises(UserError, match=words):
        read(table(heading, cells), **request_)


def test_columns_are_matched_by_name_and_soft_labels_may_be_validated_on_classes():
    files = {"train.csv": "path,a,b\n0.jpg,1,0\n1.jpg,1,1", "val.csv": "path,b,a\n2.jpg,1,0"}
    index = open_or_build(Request(data_dir=write_files(Path("data").absolute(), IMAGES | files), task="multilabel"))
    assert index.targets[index.val_rows[0]].tolist() == [0, 1]
    pixels = np.arange(4 * 8 * 8).reshape(4, 8, 8).astype(np.uint8)
    np.savez(
        "soft.npz",
        x_train=pixels,
        y_train=[[0.25, 0.75], [0.5, 0.5], [1, 0], [0.33, 0.66]],
        x_val=pixels[:2],
        y_val=[1, 0],
    )
    index = open_or_build(Request(data_dir=Path("soft.npz").absolute()))
    np.testing.assert_allclose(index.targets, [[0.25, 0.75], [0.5, 0.5], [1, 0], [1 / 3, 2 / 3], [0, 1], [1, 0]])


@pytest.mark.parametrize(
    ("columns", "label_column", "feature"),
    [
        ({"labels": [["a", "c"], ["b"], [], ["a", "b"]]}, None, None),
        ({"labels": [[0, 2], [1], [], [0, 1]]}, None, {"feature": {"names": list("abc")}, "_type": "List"}),
        ({"labels": TAGS}, None, None),
        (dict(zip("abc", np.array(TAGS, bool).T.tolist(), strict=True)), "a,b,c", None),
    ],
)
def test_several_labels_in_parquet(columns, label_column, feature):
    metadata = {"huggingface": json.dumps({"info": {"features": {"labels": feature}}})} if feature else None
    pyarrow.parquet.write_table(
        pyarrow.table({"image": list(IMAGES.values()), **columns}, metadata=metadata), "t.parquet"
    )
    assert read("t.parquet", task="multilabel", label_column=label_column)[1].tolist() == TAGS
    with pytest.raises(UserError, match="--task multilabel"):
        read("t.parquet", label_column=label_column)


def test_numbers_in_parquet_npz_and_folder_names():
    values = [-1, 2.5, 7, 100]
    pyarrow.parquet.write_table(pyarrow.table({"image": list(IMAGES.values()), "label": values}), "t.parquet")
    np.savez("t.npz", x=np.zeros((4, 8, 8), np.uint8), y=values)
    write_files(Path("folders"), {f"{value}/{name}": IMAGES[name] for value, name in zip(values, IMAGES, strict=True)})
    for place in ("t.parquet", "t.npz", "folders"):
        assert sorted(read(place, task="regression")[1][:, 0]) == values


def test_several_labels_in_npz():
    np.savez("t.npz", x=np.zeros((4, 8, 8), np.uint8), y=TAGS, classes=list("abc"))
    names, targets = read("t.npz", task="multilabel")
    assert names == list("abc") and targets.tolist() == TAGS
    with pytest.raises(UserError, match="--task multilabel"):
        read("t.npz")
