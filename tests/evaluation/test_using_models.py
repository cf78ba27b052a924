"""After training: evaluate, predict, fine-tune; and bringing your own model and data."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
import torchvision
from PIL import Image
from torchvision import transforms

from hvdtrain import UserError, load_config, train
from hvdtrain.models import fitting, pretrained
from hvdtrain.models.card import Card
from tests.support import models, samples
from tests.support.jobs import HVDTRAIN, PYTHON, assert_same, mpirun, ranks, run, summary, weights

SMALL = {"image_size": 32, "global_batch_size": 16, "batch_size": 16}


@pytest.fixture(scope="module")
def trained(photos, tmp_path_factory):
    """A ResNet-18, validated on a held-out fraction."""
    folder = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HVDTRAIN_CACHE", str(folder))
        patch.chdir(folder)
        flags = "--config resnet50.yaml --model resnet18 --zero-gamma --image-size 32 --global-batch-size 12 "
        flags += "--epochs 10 --val-holdout 12 --run-dir run --device cpu"
        run(*HVDTRAIN, "train", *flags.split(), "--data-dir", photos / "train")
    return folder / "run"


def read_csv(name):
    with open(name, newline="") as file:
        return list(csv.DictReader(file))


def assert_same_rows(first, second):
    for one, other in zip(first, second, strict=True):
        assert one == other | {"probability": one["probability"]}
        assert float(one["probability"] or 0) == pytest.approx(float(other["probability"] or 0), abs=1e-4)


@pytest.mark.ci
def test_evaluate_gives_the_logged_metric_on_any_number_of_ranks(trained):
    tables = []
    for launcher in ([], mpirun(3)):
        outputs = ["--output", "report.json", "--predictions", "each.csv"]
        assert "top-1" in run(*launcher, *HVDTRAIN, "evaluate", trained, *outputs).output
        report = json.loads(Path("report.json").read_text())
        assert (report["val_top1"], report["val_samples"]) == (summary(trained)["val_top1"], 12)
        assert report["val_loss"] == pytest.approx(summary(trained)["val_loss"], rel=1e-4)
        assert [each["samples"] for each in report["per_class"]] == [4, 4, 4]
        for metric in ("val_balanced_accuracy", "val_macro_f1"):
            assert report[metric] == summary(trained)[metric]
        tables.append(read_csv("each.csv"))
    assert_same_rows(*tables)
    assert len({row["path"] for row in tables[0]}) == 12
    assert all(Path(row["path"]).parent.name == row["label"] for row in tables[0])


def test_evaluate_never_scores_on_images_that_were_trained_on(photos, hvdtrain):
    data = shutil.copytree(photos / "train", Path("data"))
    train(
        load_config(
            "resnet50.yaml",
            model="mnist_cnn",
            data_dir=data,
            seed=3,
            val_holdout=9,
            max_steps=2,
            run_dir="run",
            **SMALL,
        )
    )
    shutil.copy("run/model.safetensors", "copy.safetensors")
    report = json.loads(hvdtrain("evaluate", "copy.safetensors", "--data-dir", data, "--json").out)
    assert (report["val_samples"], report["val_loss"]) == (9, pytest.approx(summary()["val_loss"], rel=1e-5))
    next(data.glob("*/*")).unlink()
    report = json.loads(hvdtrain("evaluate", "run", "--json").out)
    assert report["val_samples"] in (8, 9) and report["val_trained_on"] == 0


def test_evaluate_matches_classes_by_name_and_lists_the_confusions(trained, photos, hvdtrain):
    shutil.copytree(photos / "val/n03", "some/n03")
    shutil.copytree(photos / "val/n01", "some/n02")
    report = json.loads(hvdtrain("evaluate", trained, "--val-dir", "some", "--data-dir", "none", "--json").out)
    assert all(each.pop("auroc") for each in report["per_class"])
    assert report["per_class"] == [
        {"class": "n02", "samples": 5, "top1": 0, "precision": 0, "recall": 0, "f1": 0},
        {"class": "n03", "samples": 5, "top1": 100, "precision": 100, "recall": 100, "f1": 100},
    ]
    assert report["most_confused"] == [{"class": "n02", "predicted": "n01", "count": 5}]


def test_predict_agrees_with_stock_torchvision_given_only_the_file(trained, photos):
    files = sorted((photos / "val/n02").iterdir())
    Path("bad.jpg").write_bytes(b"")
    job = run(*HVDTRAIN, "predict", trained, photos / "val/n02", "bad.jpg", "--json", code=2)
    *results, bad = json.loads(job.output[job.output.index("[") :])
    assert bad == {"image": "bad.jpg", "error": "an empty file"}

    with safetensors.safe_open(trained / "model.safetensors", "pt") as file:
        card = file.metadata()
    classes, resize, crop, mean, std = (json.loads(card[key]) for key in ("classes", "resize", "crop", "mean", "std"))
    model = torchvision.models.get_model(card["model"], num_classes=len(classes)).eval()
    model.load_state_dict(weights(trained))
    prepare = transforms.Compose(
        [transforms.Resize(resize), transforms.CenterCrop(crop), transforms.ToTensor(), transforms.Normalize(mean, std)]
    )
    for file, result in zip(files, results, strict=True):
        expected = dict(zip(classes, model(prepare(Image.open(file))[None]).softmax(1)[0].tolist(), strict=True))
        assert {each["class"]: each["probability"] for each in result["predictions"]} == pytest.approx(
            expected, abs=0.01
        )


@pytest.mark.slow
def test_ranks_that_a_script_gives_their_own_images_predict_alone(trained, photos):
    first, second = sorted(photos.glob("val/*"))[:2]
    own = 'rank=${OMPI_COMM_WORLD_RANK:-$RANK}; shift "$rank"; exec $PREDICT "$1" --json > "rank-$rank.json"'
    predict = " ".join(map(str, [*HVDTRAIN, "predict", trained]))
    run(*ranks(2), "sh", "-c", own, "sh", first, second, env={"PREDICT": predict})
    for rank, folder in enumerate((first, second)):
        answered = [each["image"] for each in json.loads(Path(f"rank-{rank}.json").read_text())]
        assert answered == sorted(map(str, folder.iterdir()))


@pytest.mark.ci
def test_predict_on_several_ranks_writes_the_rows_that_evaluate_does(trained, photos, hvdtrain):
    shutil.copytree(photos / "val", "val")
    Path("val/n02/cut.jpg").write_bytes(b"")
    hvdtrain("evaluate", trained, "--val-dir", "val", "--predictions", "evaluated.csv", "--report", "page.html")
    assert "leaving out 1 that are unreadable" in Path("page.html").read_text()
    command = ["predict", trained, Path("val").absolute(), "--predictions", "predicted.csv"]
    job = run(*HVDTRAIN, "launch", "-np", 2, *command, code=2)
    assert len(job.errors) == 1 and job.output.count("Weights: those saved at step 30") == 1
    rows = read_csv("predicted.csv")
    assert_same_rows([row | {"split": "validation"} for row in rows], read_csv("evaluated.csv"))
    assert len(rows) == 16 and list(rows[10].values())[1:] == ["n02", "", "", "an empty file"]


def test_names_stay_text_in_the_csv_file_and_no_input_is_replaced(trained, photos, hvdtrain):
    names = ["=1+1.jpg", '@a,"b"\n.jpg', "\udcff.jpg"]
    for name in names:
        shutil.copy(next(photos.glob("val/n01/*")), name)
    Path("classes.txt").write_text("=cmd()\n+2\n-x")
    hvdtrain("predict", trained, *names, "--classes", "classes.txt", "--top", 9, "--predictions", "out.csv")
    rows = read_csv("out.csv")
    assert [row["path"] for row in rows] == ["'=1+1.jpg", '\'@a,"b"\n.jpg', "\\udcff.jpg"]
    assert {rows[0][f"predicted{place}"] for place in ("", "_2", "_3")} == {"'=cmd()", "'+2", "'-x"}
    assert "also read" in hvdtrain("predict", trained, "out.csv", "--predictions", "out.csv", code=2).err
    assert "Cannot write" in hvdtrain("evaluate", trained, "--predictions", "absent/out.csv", code=2).err
    assert read_csv("out.csv") == rows


@pytest.mark.ci
def test_the_head_is_kept_for_the_same_classes_and_replaced_for_others(trained, photos):
    same = train(load_config("finetune.yaml", pretrained=trained, data_dir=photos, max_steps=0, **SMALL))
    assert_same(weights(same.run_dir), weights(trained))
    shutil.copytree(photos / "train", "renamed")
    Path("renamed/n01").rename("renamed/zebra")
    checkpoint = max(trained.glob("checkpoints/*.pt"))
    other = train(
        load_config("finetune.yaml", pretrained=checkpoint, data_dir="renamed", freeze_backbone=True, epochs=2, **SMALL)
    )
    changed = {
        name for name, tensor in weights(other.run_dir).items() if not torch.equal(tensor, weights(trained)[name])
    }
    assert changed == {"fc.weight", "fc.bias"}
    assert (weights(other.run_dir)["fc.weight"] - weights(trained)["fc.weight"]).abs().max() > 0.01


def test_weights_by_hub_name_torchvision_name_or_file_from_the_caches(monkeypatch):
    state = torchvision.models.resnet18().state_dict()
    snapshot = f"hub/models--timm--small/snapshots/{'0' * 40}"
    description = {
        "architecture": "resnet18",
        "num_classes": 1000,
        "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3},
    }
    files = {
        f"{snapshot}/config.json": json.dumps(description),
        f"{snapshot}/model.safetensors": safetensors.torch.save(state),
    }
    samples.write_files(Path(), files | {"hub/models--timm--small/refs/main": "0" * 40, "hub/checkpoints/.keep": ""})
    torch.save(state, "hub/checkpoints/resnet18-f37072fd.pth")
    torch.save({"model": {f"module.{name}": tensor for name, tensor in state.items()}}, "ddp.pth")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setenv("TORCH_HOME", str(Path.cwd()))
    for name in ("timm/small", "ResNet18_Weights.IMAGENET1K_V1", "IMAGENET1K_V1", "ddp.pth"):
        found = pretrained.fetch(name, "resnet18", offline=True)
        model = torchvision.models.resnet18()
        fitting.load_into(model, found, Card("resnet18", found.classes or ["unnamed"] * 1000, 3, 32, 32, 32, [0], [1]))
        assert_same(model.state_dict(), state)
        assert name == "ddp.pth" or (found.model, found.classes[0], len(found.classes)) == (
            "resnet18",
            "n01440764",
            1000,
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pretrained": "timm/absent"}, "offline"),
        ({"pretrained": "ResNet18_Weights.IMAGENET1K_V9"}, "it has: IMAGENET1K_V1"),
        ({"pretrained": "wieghts.pth"}, "Did you mean .*weights.pth"),
        ({"pretrained": "weights.pth"}, "not a file of weights"),
        ({"model": "resnet34"}, "does not fit resnet34.*--model resnet18"),
        ({"pretrained": None, "model": "tests.support.models:wdie"}, "Did you mean wide"),
        ({"pretrained": None, "model": "tests.support.models:tiny"}, "cannot take images of shape"),
    ],
)
def test_weights_or_a_model_that_cannot_be_used(settings, message, trained, photos):
    Path("weights.pth").write_text("<html>")
    with pytest.raises(UserError, match=message):
        train(load_config("finetune.yaml", **{"pretrained": trained, "data_dir": photos, **SMALL} | settings))


def test_the_api_takes_a_module_and_a_torchvision_data_set(photos):
    config = load_config("resnet50.yaml", epochs=2, **SMALL)
    splits = {f"{split}_data": torchvision.datasets.ImageFolder(photos / split) for split in ("train", "val")}
    torch.manual_seed(0)
    own = train(config, model=models.convolutional, **splits)
    read = train(load_config("resnet50.yaml", epochs=2, data_dir=photos, **SMALL), model=models.convolutional)
    assert (own.summary["val_samples"], own.summary["dataset"]) == (15, "ImageFolder")
    assert own.summary["val_loss"] == pytest.approx(read.summary["val_loss"], rel=0.01)
    assert_same(weights(own.run_dir), weights(read.run_dir), 0.05)  # the two decoders round differently


SCRIPT = """
import torch, hvdtrain

class Points(torch.utils.data.Dataset):
    def __len__(self): return 200
    def __getitem__(self, row): return torch.full((2, 3, 3), row % 2 - 0.5), row % 2

model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(18, 2))
config = hvdtrain.load_config(epochs=3, global_batch_size=20, num_workers=1)
result = hvdtrain.train(config, model=model, train_data=Points())
print("result", result.status, result.val_top1)
"""


@pytest.mark.slow
def test_a_user_s_script_needs_no_main_guard_even_with_workers():
    Path("mine.py").write_text(SCRIPT)
    assert run(*mpirun(2), PYTHON, "mine.py").output.count("result finished 100.0") == 2
