"""Which images are held out, how they are known again, and which are duplicates."""

import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hvdtrain import UserError
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.index_cache import open_or_build
from hvdtrain.data.splits import duplicates, holdout, identities
from hvdtrain.data.tools import packing
from tests.support import samples


def numbers(count, seed=0):
    return np.random.RandomState(seed).randint(0, 2**64, count, np.uint64)


def index_of(folder):
    return open_or_build(Request(Path(folder).absolute()))


@pytest.mark.parametrize("by_identity", [False, True])
def test_a_count_is_exact_seeded_and_stratified(by_identity):
    labels = np.repeat([0, 1, 2], [100, 50, 1])

    def held(seed):
        return (
            holdout.by_identity(labels, numbers(151), 15, seed)
            if by_identity
            else holdout.by_position(labels, 15, seed)
        )

    assert Counter(labels[held(0)]) == {0: 10, 1: 5} == Counter(labels[held(1)])
    assert np.array_equal(held(0), held(0)) and not np.array_equal(held(0), held(1))
    assert np.array_equal(holdout.by_position(labels, 0.1, 0), holdout.by_position(labels, 15, 0))


@pytest.mark.parametrize("seed", range(5))
def test_a_fraction_is_near_what_was_asked_and_stays_when_images_are_added(seed):
    labels, known = np.arange(6000) % 3, numbers(6000)
    held = holdout.by_identity(labels, known, 0.1, seed)
    assert np.abs(np.bincount(labels[held]) - 200).max() < 50
    for count in (300, 301, 1000):
        assert np.array_equal(holdout.by_identity(labels[:count], known[:count], 0.1, seed), held[:count])


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 30)), min_size=2), st.sampled_from([0.1, 0.5, 0.99, 1, 7]))
def test_duplicates_stay_together_in_any_order_and_every_class_trains(rows, amount):
    labels, images = np.array(sorted(rows)).T
    known = numbers(31)[images]
    held = holdout.by_identity(labels, known, amount, seed=0)
    assert not set(images[held]) & set(images[~held]) and set(labels[~held]) == set(labels)
    assert held.any() or len(set(images)) <= len(set(labels))
    renamed = np.lexsort((-images, labels))
    assert np.array_equal(holdout.by_identity(labels[renamed], known[renamed], amount, seed=0), held[renamed])


@pytest.mark.parametrize("seed", range(10))
def test_each_class_of_five_or_more_is_validated(seed):
    labels = np.repeat([0, 1, 2], [5, 8, 30])
    assert set(labels[holdout.by_identity(labels, numbers(43), 0.1, seed)]) == {0, 1, 2}


def test_an_image_is_known_when_renamed_tarred_or_packed_smaller(photos):
    original = index_of(photos)
    renamed = shutil.copytree(photos, Path("renamed"))
    for number, path in enumerate(sorted(renamed.glob("*/*/*"), reverse=True)):
        path.rename(path.with_name(f"{number:03}.jpg"))
    shutil.make_archive("tarred", "tar", photos)
    packing.pack(original, Path("packed").absolute(), packing.Packing(16, 90, 20, 1), int)
    packing.pack(index_of("packed"), Path("twice").absolute(), packing.Packing(8, 90, 50, 1), int)
    expected = dict(zip(original.identities, original.labels, strict=True))
    assert len(expected) == 63
    for other in map(index_of, ("renamed", "tarred.tar", "packed", "twice")):
        assert dict(zip(other.identities, other.labels, strict=True)) == expected


def test_identities_are_those_that_runs_have_stored():
    assert identities.of_content(bytes(range(256)) * 40 + b"\xff\xd9") == 0x89F8D52FC75B1DC6
    assert identities.of_content(np.arange(12, dtype=np.uint8).reshape(2, 2, 3)) == 0x3D3637DDBCA9F3FF


def test_images_are_read_once_and_a_failing_read_is_not_kept(photos, monkeypatch):
    def failing(*_):
        raise OSError(5, "Input/output error")

    monkeypatch.setenv("HVDTRAIN_CACHE", "empty")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="Input/output error"):
        patch.setattr(os, "pread", failing)
        index_of(photos)
    known = index_of(photos).identities
    monkeypatch.setattr(os, "pread", failing)
    assert np.array_equal(index_of(photos).identities, known)


def test_duplicates_are_counted_by_kind(photos):
    data = shutil.copytree(photos, Path("data"))
    first, val = min(data.glob("train/n01/*")), min(data.glob("val/n02/*"))
    for source, target in ((first, "train/n01/z.jpg"), (first, "val/n03/z.jpg"), (val, "val/n02/z.jpg")):
        shutil.copy(source, data / target)
    index = index_of(data)
    found = duplicates.find(index)
    assert {kind: [[Path(name).name for name in pair] for pair in found[kind]["examples"]] for kind in found} == {
        "within_train": [["z.jpg", first.name]],
        "within_val": [["z.jpg", val.name]],
        "across_splits": [["z.jpg", first.name]],
        "with_another_label": [["z.jpg", first.name]],
    }
    assert len(duplicates.describe(found)) == 4


def test_blank_margins_and_empty_files_are_not_duplicates():
    files = {f"{label}/empty.jpg": b"" for label in "ab"}
    for number in range(6):
        pixels = np.zeros((300, 300), np.uint8)
        pixels[150, 150] = number
        files[f"{'ab'[number % 2]}/{number}.bmp"] = samples.encoded(Image.fromarray(pixels), "BMP")
    index = index_of(samples.write_files(Path("scans"), files))
    assert duplicates.describe(duplicates.find(index)) == ["Duplicates: none."]
