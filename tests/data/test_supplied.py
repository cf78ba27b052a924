"""Data sets from Python; and what a run says of pixels and batches that it cannot use."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from hvdtrain import Config, UserError, train
from hvdtrain.data import supplied
from tests.support import samples
from tests.support.jobs import assert_same, weights

SMALL = {"model": "mlp", "image_size": 8, "global_batch_size": 8, "batch_size": 8, "lr": 0.01, "max_steps": 2}


class Counting:
    def __init__(self, count, shift=0):
        self.targets, self.shift, self.reads = [row % 3 for row in range(count)], shift, 0

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, row):
        self.reads += 1
        return np.zeros((4, 4, 3), np.uint8), self.targets[row] + self.shift


def test_a_subset_s_labels_are_found_without_reading_it():
    first, second = Counting(1000), Counting(500)
    data = Subset(ConcatDataset([Subset(first, range(1, 1000, 2)), second]), np.random.RandomState(0).permutation(900))
    labels = supplied.labels(data)
    assert first.reads + second.reads == supplied.CHECKED_ROWS
    assert labels.tolist() == [data[row][1] for row in range(900)]


def test_listed_labels_are_believed_only_if_the_items_agree(photos):
    assert set(supplied.labels(Subset(Counting(30, shift=1), range(20)))) == {1, 2, 3}
    merged = torchvision.datasets.ImageFolder(photos / "train", target_transform=lambda label: label // 2)
    assert supplied.labels(Subset(merged, [47, 0, 20])).tolist() == [1, 0, 0]


def test_rows_may_be_mappings(photos):
    pairs = torchvision.datasets.ImageFolder(photos / "train").samples
    forms = {
        "pairs": pairs,
        "paths": [{"id": 1, "image": path, "label": label} for path, label in pairs],
        "stored": [{"img": {"bytes": Path(path).read_bytes()}, "labels": torch.tensor(label)} for path, label in pairs],
    }
    for name, rows in forms.items():
        train(Config(**SMALL, run_dir=name), train_data=rows)
        assert_same(weights(name), weights("pairs"))


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"photo": b"", "kind": 1}, r"keys \['photo', 'kind'\]"),
        ({"image": b"", "label": "cat"}, "one class number"),
        ((b"", 1, 2), "an image and its label"),
        ((b"", torch.ones(3)), "--task multilabel"),
        ({"image": b"", "label": -1}, "unlabelled"),
        ((b"", 0.125), "the label 0.125, which is not a class"),
    ],
)
def test_an_item_that_is_no_image_and_label_is_named(item, message):
    with pytest.raises(UserError, match=message):
        train(Config(**SMALL), train_data=[item] * 20)


@pytest.mark.parametrize("channels", [4, 6])
def test_channels_are_never_mixed_into_grey(channels):
    items = [(torch.full((channels, 8, 8), n, dtype=torch.uint8), n % 2) for n in range(20)]
    with pytest.raises(UserError, match=f"{channels} channels, and are neither grey nor RGB"):
        train(Config(**SMALL), train_data=items)


def test_images_that_use_few_of_their_16_bits_are_refused_or_get_a_warning():
    deep = [Image.fromarray(np.random.RandomState(n).randint(0, 4096, (8, 8), np.uint16)) for n in range(20)]
    samples.write_files(
        Path("data"), {f"{n % 2}/{n}.tif": samples.encoded(each, "TIFF") for n, each in enumerate(deep)}
    )
    with pytest.raises(UserError, match="under 32 of 256 levels"):
        train(Config(**SMALL, data_dir="data", run_dir="run"))
    train(Config(**SMALL, data_dir="data", run_dir="run", allow_partial_data=True))
    assert "WARNING: the first images are nearly black" in Path("run/logs/train.log").read_text()


def test_a_batch_too_large_to_load_is_not_blamed_on_the_model():
    settings = SMALL | {"image_size": 32, "global_batch_size": 1_000_000, "memory_limit": "6GiB"}
    with pytest.raises(UserError, match=r"batches that it loads ahead.*--global-batch-size"):
        train(Config(**settings, synthetic=True))
