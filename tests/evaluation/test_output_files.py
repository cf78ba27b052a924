"""No command writes over a file that it reads."""

import shutil
from pathlib import Path

import pytest

from hvdtrain import UserError, load_config, train
from hvdtrain.commands import export

SMALL = {"model": "mlp", "image_size": 8, "epochs": 1, "global_batch_size": 16, "batch_size": 16}
IMAGE = "data/val/n01/first.jpg"


@pytest.fixture(scope="module")
def original(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HVDTRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        train(load_config(**SMALL, data_dir=photos, run_dir=folder / "run"))
    return folder


@pytest.fixture(autouse=True)
def project(original, photos):
    shutil.copytree(original / "run", "run")
    shutil.copytree(photos, "data")
    min(Path("data/val/n01").iterdir()).rename(IMAGE)
    Path("listed").mkdir()
    files = sorted(Path("data/val").glob("*/*"))
    rows = [f"{Path(shutil.copy(file, 'listed')).name},{file.parent.name}" for file in files]
    Path("listed/labels.csv").write_text("\n".join(["path,label", *rows]))
    Path("link").symlink_to("listed")
    Path("names.txt").write_text("n01\nn02\nn03\n")
    Path("base.yaml").write_text("val_dir: data/val\n")
    Path("own.yaml").write_text("extends: base.yaml\n")
    Path("net.py").write_text("from hvdtrain.models.constructing import factory\nmake = factory('mlp', 3, (8, 8))\n")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.ci
@pytest.mark.parametrize(
    "command",
    [
        "evaluate run --val-dir listed/labels.csv --output link/labels.csv",
        "evaluate run --val-dir listed --predictions listed/labels.csv",
        "evaluate run/best.safetensors --predictions run/best.safetensors",
        "evaluate run --output run/summary.json",
        "evaluate run --classes names.txt --output names.txt",
        "evaluate run --config own.yaml --output base.yaml",
        "evaluate run --model net:make --accept-changed-code --output net.py",
        f"predict run data/val --predictions {IMAGE}",
        "compare run --csv run/metrics.jsonl",
        f"inspect data --contact-sheet {IMAGE}",
    ],
)
def test_an_output_that_is_also_an_input_is_refused(command, hvdtrain):
    before = contents()
    assert "also read by this command" in hvdtrain(*command.split(), code=2).err
    assert contents() == before


@pytest.mark.ci
def test_an_earlier_output_is_replaced_even_in_the_run_folder(hvdtrain):
    Path("run/scores.json").write_text("earlier")
    hvdtrain("evaluate", "run", "--output", "run/scores.json")
    assert "val_loss" in Path("run/scores.json").read_text()


def test_an_export_does_not_replace_its_weights():
    shutil.copy("run/model.safetensors", "weights.pt2")
    with pytest.raises(UserError, match="also read by this command"):
        export.main(["weights.pt2", "weights.pt2"], None)


def test_a_new_run_does_not_replace_the_weights_that_it_starts_from():
    for checkpoint in Path("run/checkpoints").iterdir():
        checkpoint.unlink()
    before = contents()
    with pytest.raises(UserError, match="which it starts from"):
        train(load_config(**SMALL, data_dir="data", pretrained="run", run_dir="run"))
    assert contents() == before
