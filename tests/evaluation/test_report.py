"""The page of `evaluate --report`."""

import base64
import io
import re
import socket
from pathlib import Path

import numpy as np
import pytest
from bs4 import BeautifulSoup
from PIL import Image
from torch import nn

from hvdtrain import load_config, train
from hvdtrain.evaluation.report import render
from hvdtrain.files import write_json
from tests.support import samples
from tests.support.jobs import summary
from tests.support.using import evaluation

HOSTILE = ['<img src="x" onerror=alert(1)>', "{{ 7*7 }}$\\frac{$", "'\"><script>é"]


def with_a_file(num_classes, file):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, num_classes))


def page_of(data):
    small = {"model": "mnist_cnn", "image_size": 16, "global_batch_size": 3, "batch_size": 64, "threads": 1}
    train(load_config("mnist.yaml", data_dir=data, lr=0, max_steps=1, run_dir="<b>run", **small))
    found = evaluation("<b>run", "--threads", 1, "--batch-size", 256)
    return found, BeautifulSoup(render(found), "html.parser")


def matrix_of(page):
    head, *rows = page.select(".matrix tr")
    columns = [cell.text for cell in head.select("th")[1:]]
    counts = {row.th.text: [int(cell.text or 0) for cell in row.select("td")] for row in rows}
    return {label: dict(zip(columns, cells, strict=True)) for label, cells in counts.items()}


def test_the_page_loads_nothing_keeps_names_as_text_and_shows_the_right_pictures():
    files = {
        f"{split}/{name}/{name}{number}.jpg": samples.encoded(samples.photo(label, number + 9 * len(split)))
        for split in ("train", "val")
        for label, name in enumerate(HOSTILE)
        for number in range(2)
    }
    found, page = page_of(samples.write_files(Path("data"), files))
    assert page.h1.text == "<b>run on data" and not page.select("script, link, [onerror], [href]")
    assert all((tag.get("src") or tag["srcset"]).startswith("data:image/") for tag in page.select("img, source"))
    matrix = matrix_of(page)
    assert {label: sum(row.values()) for label, row in matrix.items()} == dict.fromkeys(HOSTILE, 2)
    assert len(page.select("figure")) == 6 - sum(matrix[name][name] for name in HOSTILE) > 0
    for figure in page.select("figure"):
        label = Path(figure.img["title"]).parent.name
        picture = Image.open(io.BytesIO(base64.b64decode(figure.img["src"].partition(",")[2])))
        assert figure.figcaption.text.startswith(f"{label}, taken for")
        assert np.mean(picture, axis=(0, 1)).argmax() == HOSTILE.index(label)  # each class has its colour
    chances = [mistake.probability for mistake in found.mistakes.surest]
    assert chances == sorted(chances, reverse=True)
    assert page.select("picture img") and "computing" in page.text and "max_steps1" in page.text


@pytest.mark.parametrize("status", ["finished", "failed"])
def test_the_page_names_no_folder_user_or_host_of_the_machine(status, monkeypatch):
    monkeypatch.setenv("LOGNAME", "jdoe")
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu7.example")
    home = Path("acme contract/jdoe").absolute()
    samples.write_folders(home, train=2, val=2)
    small = {
        "model": f"{__name__}:with_a_file",
        "image_size": 16,
        "global_batch_size": 3,
        "batch_size": 3,
        "threads": 1,
    }
    places = {"data_dir": home, "stage_dir": "scratch/jdoe", "model_options": {"file": home / "table.pt"}}
    run = train(load_config("mnist.yaml", lr=0, epochs=2, run_dir=home.parent / "run", **small, **places)).run_dir
    if status == "failed":
        write_json(run / "summary.json", summary(run) | {"status": status, "message": f"node3 cannot read {home}."})
    page = render(evaluation(run, "--model", small["model"], "--threads", 1))
    pictures = [base64.b64decode(each).decode("latin-1") for each in re.findall(r'base64,([^"]+)', page)]
    words = re.sub(r'base64,[^"]+', "", page)
    for private in (Path.cwd().name, "acme", "contract", "jdoe", "gpu7", "node3"):
        assert private not in "".join([words, *pictures])
    assert "name run/best.safetensors" in words and "table.pt" in words
    assert re.search(r'title="val/n0\d/\w+\.JPEG"', words)


def test_a_thousand_classes_give_a_small_matrix_of_the_commonest_confusions():
    labels = np.concatenate([np.arange(1000), np.full(50, 777)])
    images = np.random.RandomState(0).randint(0, 256, (len(labels), 16, 16), np.uint8)
    np.savez("many.npz", x_train=images, y_train=labels, x_test=255 - images, y_test=labels)
    found, page = page_of("many.npz")
    matrix, commonest = matrix_of(page), found.facts["most_confused"][0]
    assert len(matrix) == 20 and sum(matrix["777"].values()) == 51
    assert next(iter(matrix)) == "777" and matrix["777"][commonest["predicted"]] == commonest["count"]
    assert len(page.select("figure")) == 24 and len(str(page)) < 2**20


@pytest.mark.usefixtures("released_project")
def test_a_run_of_the_release_has_a_report(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    flags = ["--model", "release_models:colour", "--data-dir", "flowers", "--threads", 1]
    page = BeautifulSoup(render(evaluation("runs/finetuned", *flags)), "html.parser")
    assert page.select("picture img") and set(matrix_of(page)) == {"daisy", "rose", "tulip"}
    assert "computing" in page.text
