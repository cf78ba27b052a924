"""Jobs on other nodes have an index mapped. Under NFS 3, one whose file is replaced or removed dies of SIGBUS."""

import errno
import os
import time
from pathlib import Path

import pytest

from hvdtrain.data import index_cache
from hvdtrain.data.formats.reading import Request
from tests.support import samples


@pytest.mark.parametrize("has_links", [True, False])
def test_a_second_job_leaves_an_intact_index_alone_and_replaces_a_damaged_one(has_links, photos, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links here")

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    path = index_cache.open_or_build(Request(photos)).path
    content = path.read_bytes()
    with path.open("rb") as mapped:
        index_cache.store(path.name, content)
        assert os.fstat(mapped.fileno()).st_nlink == 1
    path.write_bytes(content[:-1])
    assert index_cache.store(path.name, content).read_bytes() == content
    assert list(path.parent.iterdir()) == [path]


def test_old_versions_go_only_after_weeks_without_use():
    data = samples.write_folders(Path("data").absolute(), train=2, val=1)

    def with_another_image(number):
        samples.write_files(
            data, {f"train/{samples.CLASSES[0]}/{number}.jpg": samples.encoded(samples.photo(0, number))}
        )
        os.utime(data / "train" / samples.CLASSES[0], (number, number))
        return index_cache.open_or_build(Request(data)).path

    versions = [with_another_image(number) for number in range(100, 105)]
    assert all(path.exists() for path in versions)
    long_ago = time.time() - 2 * index_cache.KEPT_SECONDS
    for path in (versions[0], versions[-1]):
        os.utime(path, (long_ago, long_ago))
    index_cache.open_or_build(Request(data))  # uses the last
    with_another_image(105)
    assert [path.exists() for path in versions] == [False, True, True, True, True]
