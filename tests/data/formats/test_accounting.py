"""Whatever lies in a data set is used or counted: the sums are held to what the test itself wrote."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from hvdtrain.data.formats.reading import Request
from hvdtrain.data.index_cache import open_or_build
from hvdtrain.data.tools import report
from tests.support.samples import tar_bytes, write_files

SOUND = [f"{split}/{pet}/0.jpg" for split in ("train", "val") for pet in ("cat", "dog")]
PATHS = st.builds(
    "{}/{}/{}{}".format,
    st.sampled_from(["train", "val", "test"]),
    st.sampled_from(["cat", "dog", "cat/more"]),
    st.sampled_from(["a", "b.c", "\xe9", "._a", "#1"]),
    st.sampled_from([".jpg", ".PNG", ".heic", ".xml", ".jpg~", ""]),
)
ELSEWHERE = st.sets(st.sampled_from(["README.md", "train/stray.jpg", "extra/a.jpg", "extra/b/c.txt", ".DS_Store"]))
ROWS = st.tuples(st.integers(4, 12), st.sampled_from(["train", "val", "test", "# note", "header"]))


def read(folder, files, label_column="top-folder"):
    index = open_or_build(Request(write_files(folder, files), label_column=label_column, allow_partial_data=True))
    left_out = Counter()
    for kind in index.facts["left_out"]:
        left_out[kind["unit"]] += kind["count"]
    return index, left_out, report.describe(index)["account"]


def is_sample(path):
    return path.startswith(("train/", "val/")) and path.endswith((".jpg", ".PNG")) and "/._" not in path


@given(st.sets(PATHS), ELSEWHERE)
def test_every_file_of_a_tree(tmp_path_factory, paths, elsewhere):
    folder, files = tmp_path_factory.mktemp("tree"), dict.fromkeys([*SOUND, *paths, *elsewhere], b"")
    index, left_out, account = read(folder, files)
    used = [index.name(row) for row in range(len(index.labels))]
    assert sorted(used) == sorted(str(folder / path) for path in {*SOUND, *paths} if is_sample(path))
    assert account == {"files": {"found": len(files), "used": len(used), "left_out": left_out["files"]}}
    assert len(used) + left_out["files"] == len(files)


@given(st.sets(PATHS))
def test_every_member_of_a_tar(tmp_path_factory, paths):
    members = dict.fromkeys([*SOUND, *sorted(paths)], b"")
    index, left_out, account = read(tmp_path_factory.mktemp("tar"), {"all.tar": tar_bytes(members)})
    assert len(index.labels) == sum(map(is_sample, members))
    assert len(index.labels) + left_out["members"] == len(members) == account["members"]["found"]


@given(st.lists(ROWS, max_size=20), st.sampled_from(",;\t"), st.sampled_from(["", ".jpg"]), st.integers(0, 2))
def test_every_row_of_a_table_and_every_image_beside_it(tmp_path_factory, rows, separator, suffix, titles):
    header, rows = ["id", "label", "split"], [(0, "train"), (1, "train"), (2, "val"), (3, "val"), *rows]
    others = {"header": header, "# note": ["# note", "", ""]}
    cells = [others.get(kind, [f"img_{n}{suffix}", ("cat", "dog")[n % 2], kind]) for n, kind in rows]
    table = "\n".join(map(separator.join, [*[["My pets", "", ""]] * titles, header, *cells]))
    files = {f"images/img_{n}.jpg": b"" for n in range(13)} | {"all.csv": table}
    index, left_out, account = read(tmp_path_factory.mktemp("table"), files, label_column=None)
    wanted = [n for n, kind in rows if kind in ("train", "val")]
    assert sorted(index.entry(row).name for row in range(len(index.labels))) == sorted(f"img_{n}.jpg" for n in wanted)
    assert len(wanted) + left_out["rows"] == titles + len(rows) == account["rows"]["found"]
    assert len(set(wanted)) + 1 + left_out["files"] == len(files) == account["files"]["found"]
