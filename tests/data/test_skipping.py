"""The limit on unreadable images, and `pack` under it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from hvdtrain import UserError
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.index_cache import open_or_build
from hvdtrain.data.loading.skipping import check_unreadable


@pytest.mark.parametrize(
    ("sizes", "unreadable", "max_fraction", "expected"),
    [
        ((20, 20), [0] * 5, 0.02, ""),
        ((20, 20), [0] * 6, 0.02, "6 of the 40 training images cannot be read, which is over the limit of 2%."),
        ((20, 20), [0], 0, "1 of the 40 training images"),
        ((990, 10), [0] * 15 + [1] * 5, 0.02, ""),
        ((990, 10), [1] * 6, 0.49, "6 of the 10 training images of the class 'cow'"),
        ((990, 10), [1] * 10, 0.5, ""),
    ],
)
def test_the_limit_holds_for_a_split_and_for_each_class(sizes, unreadable, max_fraction, expected):
    cause = check_unreadable("training", np.repeat([0, 1], sizes), unreadable, ["ant", "cow"], max_fraction)
    assert cause.startswith(expected) and bool(cause) == bool(expected)


def test_a_pack_that_loses_a_class_is_unusable_until_the_images_are_repaired(photos, hvdtrain):
    shutil.copytree(photos, "data")
    for path in Path("data/val/n02").iterdir():
        path.write_bytes(b"")
    assert "5 of the 5 validation images of the class 'n02'" in hvdtrain("pack", "data", "pack", code=2).err
    pack = Path("pack").absolute()
    for request in (Request(pack), Request(train_dir=pack / "train-000000.tar", val_dir=pack / "val-000000.tar")):
        with pytest.raises(UserError, match="interrupted"):
            open_or_build(request)
    assert "Packed 58 images" in hvdtrain("pack", "data", "pack", "--max-skipped-share", 0.5).out
    shutil.copytree(photos, "data", dirs_exist_ok=True)
    assert "Packed 63 images" in hvdtrain("pack", "data", "pack").out
