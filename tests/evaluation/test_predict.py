"""What `predict` reads: folders, packs, tars, tables and arrays, with labels or without."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from hvdtrain import UserError, cli, load_config, train
from hvdtrain.data.index_cache import index_dir
from tests.support import samples
from tests.support.models import smooth
from tests.support.using import predictions


@pytest.fixture
def predict(photos):
    small = {"model": "tests.support.models:convolutional", "image_size": 16, "global_batch_size": 12, "batch_size": 12}
    train(load_config("resnet50.yaml", data_dir=photos, max_steps=2, run_dir="run", **small))
    return lambda *places, **settings: predictions("run", places, load_config(model=small["model"], **settings), 1)


def chances(found):
    return [each.guesses[0][1] for each in found]


def test_packs_tars_and_arrays_give_what_their_files_do(predict, photos):
    loose = predict(photos)
    assert len(loose) == 63 and all(Path(each.path).parent.name == each.label for each in loose)
    with pytest.raises(SystemExit, match="0"):
        cli.main(["pack", str(photos), "pack"])
    packed = predict("pack")
    assert sorted(each.label for each in packed) == sorted(each.label for each in loose)
    assert sorted(chances(packed)) == pytest.approx(sorted(chances(loose)), abs=0.01)
    assert predict("pack/val-000000.tar")[0].label == packed[48].label

    files = [Path(each.path) for each in loose[:3]]
    Path("flat.tar").write_bytes(samples.tar_bytes({file.name: file.read_bytes() for file in files}))
    pixels = np.stack([samples.photo(label, label, (20, 20)) for label in range(3)])
    np.savez("arrays.npz", images=pixels, labels=np.arange(3))
    Image.fromarray(pixels[2]).save("last.png")
    mixed = predict("flat.tar", "arrays.npz", "last.png")
    assert [each.label for each in mixed] == ["", "", "", "0", "1", "2", ""]
    assert chances(mixed[:3] + mixed[5:6]) == pytest.approx(chances(loose[:3] + mixed[6:]), abs=1e-5)
    assert not list(index_dir().glob("listed-*"))


@pytest.mark.parametrize(
    ("table", "labels"),
    [
        ("id\nc\ngone\na\nc", ["", "", "", ""]),
        ("path,label,split\nc.jpg,n03,odd\ngone.jpg,n01,val\na.jpg,,train\nc.jpg,new,test", ["n03", "n01", "", "new"]),
    ],
)
def test_a_table_gets_a_row_for_each_of_its_own(table, labels, predict):
    files = {f"far/away/in/{name}.jpg": samples.encoded(samples.photo(seed, seed)) for seed, name in enumerate("abc")}
    samples.write_files(Path(), files | {"far/list.csv": table})
    found = predict("far/list.csv", image_root="far/away/in")
    assert [(Path(each.path).stem, each.label) for each in found] == list(
        zip(["c", "gone", "a", "c"], labels, strict=True)
    )
    assert found.pop(1).error == "No such file or directory"
    assert chances(found) == pytest.approx(chances(predict(*(each.path for each in found))), abs=1e-6)


def test_places_without_images_are_refused(predict):
    os.mkdir("empty")
    Path("list.csv").write_text("path\nabsent.jpg")
    for place, message in (("empty", "no images in empty"), ("list.csv", "--image-root")):
        with pytest.raises(UserError, match=message):
            predict(place)


def test_the_interpolation_is_a_flag(hvdtrain, released_project):
    command = ["predict", "runs/packed", "flowers/rose/rose_0_0.jpg", "--model", "release_models:colour"]
    said = hvdtrain(*command, "--interpolation", "bicubic")
    assert "bicubic resize" in said.err and said.out.startswith("flowers/rose/rose_0_0.jpg\n")


def test_weights_that_do_not_say_their_model_s_options_take_them_as_a_flag(hvdtrain, photos):
    torch.save(smooth(3, channels=3).state_dict(), "weights.pt")
    model = ["--model", "tests.support.models:smooth", "--model-options", "channels=3"]
    said = hvdtrain(
        "predict", "weights.pt", next(photos.glob("val/*/*")), *model, "--image-size", 28, "--mean", 0, "--std", 1
    )
    assert said.out.count("%") == 3
