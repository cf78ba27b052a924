"""The page of `evaluate --report`."""

import base64
import io
import json
import re
import shlex
import socket
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from bs4 import BeautifulSoup
from PIL import Image
from torch import nn

from hvdtrain import load_config, train
from hvdtrain.config.flags import read_flags
from hvdtrain.config.loading import load
from hvdtrain.evaluation.pooling import pooled
from hvdtrain.evaluation.report import render
from hvdtrain.evaluation.suspects import Suspect
from hvdtrain.files import write_json
from tests.support import samples, tasks
from tests.support.browser import CHROMIUM, browser
from tests.support.jobs import summary
from tests.support.using import evaluation

HOSTILE = ['<img src="x" onerror=alert(1)>', "{{ 7*7 }}$\\frac{$", "'\"><script>é"]
OWN_MODEL = ["--model", "tests.support.models:convolutional", "--threads", 1]


def with_a_file(num_classes, file):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, num_classes))


def page_of(data):
    small = {"model": "mnist_cnn", "image_size": 16, "global_batch_size": 3, "batch_size": 64, "threads": 1}
    train(load_config("mnist.yaml", data_dir=data, lr=0, max_steps=1, run_dir="<b>run", **small))
    found = evaluation("<b>run", "--threads", 1, "--batch-size", 256)
    return found, parsed(found)


def parsed(found, suspects=None):
    return BeautifulSoup(render(found, suspects), "html.parser")


def hostile_folders(names):
    files = {
        f"{split}/{name}/{name}{number}.jpg": samples.encoded(samples.photo(label % 3, number + 9 * len(split)))
        for split in ("train", "val")
        for label, name in enumerate(names)
        for number in range(2)
    }
    return samples.write_files(Path("data"), files)


def on_table(table, task, *flags, run_dir="run"):
    words = [*tasks.train_flags(table, task), "--threads", 1, "--num-workers", 0, "--run-dir", run_dir, *flags]
    train(load(*read_flags(list(map(str, words)))))
    return evaluation(run_dir, *OWN_MODEL)


def captions_of(section):
    """By the name of each picture's file."""
    return {
        figure.code.text: dict(line.text.split(": ", 1) for line in figure.select("figcaption div"))
        for figure in section.select("figure")
    }


def matrix_of(page):
    head, *rows = page.select(".matrix tr")
    columns = [cell.text for cell in head.select("th")]
    counts = {row.th.text: [int(cell.text or 0) for cell in row.select("td")] for row in rows}
    return {label: dict(zip(columns, cells, strict=True)) for label, cells in counts.items()}


def test_the_page_loads_nothing_keeps_names_as_text_and_shows_the_right_pictures():
    _, page = page_of(hostile_folders(HOSTILE))
    assert page.h1.text == "mnist_cnn on data" and "of the run <b>run" in page.header.text
    assert not page.select("script, link, [onerror]")
    assert all(page.select(link["href"]) for link in page.select("[href]"))
    assert all(tag["src"].startswith("data:image/") for tag in page.select("[src]"))
    matrix = matrix_of(page)
    assert {label: sum(row.values()) for label, row in matrix.items()} == dict.fromkeys(HOSTILE, 2)
    assert len(page.select("#mistakes figure")) == 6 - sum(matrix[name][name] for name in HOSTILE) > 0
    for figure in page.select("#mistakes figure"):
        label = Path(figure.code.text).parent.name
        picture = Image.open(io.BytesIO(base64.b64decode(figure.img["src"].partition(",")[2])))
        assert figure.div.text == f"Label: {label}"
        assert np.mean(picture, axis=(0, 1)).argmax() == HOSTILE.index(label)  # each class has its colour
    chances = [float(each["Predicted"].split()[-1][:-1]) for each in captions_of(page.find(id="mistakes")).values()]
    assert chances == sorted(chances, reverse=True)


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
        restarts = [{"attempt": 1, "cause": "stall", "host": "node3", "steps_lost": 4}]
        ending = {"status": status, "message": f"node3 cannot read {home}.", "restarts": restarts}
        write_json(run / "summary.json", summary(run) | ending)
    page = render(evaluation(run, "--model", small["model"], "--threads", 1), None)
    pictures = [base64.b64decode(each).decode("latin-1") for each in re.findall(r'base64,([^"]+)', page)]
    words = re.sub(r'base64,[^"]+', "", page)
    for private in (Path.cwd().name, "acme", "contract", "jdoe", "gpu7", "node3"):
        assert private not in "".join([words, *pictures])
    assert "name run/best.safetensors" in words and "table.pt" in words
    assert re.search(r"<code>val/n0\d/\w+\.JPEG<", words)
    for text in ("The run failed at step", "1 restart, after: stall", "4 repeated steps"):
        assert (text in words) == (status == "failed")


def test_each_of_a_thousand_classes_is_listed_and_a_cut_list_says_so():
    labels = np.concatenate([np.arange(1000), np.full(50, 777)])
    images = np.random.RandomState(0).randint(0, 256, (len(labels), 16, 16), np.uint8)
    np.savez("many.npz", x_train=images, y_train=labels, x_test=255 - images, y_test=labels)
    found, page = page_of("many.npz")
    names = [cell.text for cell in page.select("#table tbody th")]
    assert sorted(map(int, names)) == list(range(1000)) and names[0] == "777"
    commonest = found.facts["most_confused"][0]
    first_pair = [cell.text for cell in page.select("#pairs td")[:3]]
    assert first_pair == ["777", commonest["predicted"], f"{commonest['count']} of 51"]
    assert f"10 commonest of {len(found.confusions.pairs):,} pairs. The last of them ties with" in page.text
    assert not page.select(".matrix") and len(page.select("#mistakes figure")) == 24 and len(str(page)) < 2**20


@pytest.mark.usefixtures("released_project")
def test_a_run_of_the_release_has_a_report(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    flags = ["--model", "release_models:colour", "--data-dir", "flowers", "--threads", 1]
    page = parsed(evaluation("runs/finetuned", *flags))
    assert page.select("#learning svg") and set(matrix_of(page)) == {"daisy", "rose", "tulip"}


@pytest.mark.ci
def test_the_page_says_whether_its_images_chose_the_weights_and_whether_the_run_over_fitted(table):
    last = on_table(table, "classification", "--val-holdout", 0.2, "--epochs", 1)
    best = evaluation("run/best.safetensors", *OWN_MODEL)
    tested = evaluation("run/best.safetensors", *OWN_MODEL, split="test")
    assert "hold-out images were not used to choose the weights" in parsed(last).find(id="choice").text
    assert "hold-out images also chose the weights" in parsed(best).find(id="choice").text
    assert "The run validated on another set of images" in parsed(tested).find(id="choice").text

    def verdict(training, validation):
        pairs = enumerate(zip(training, validation, strict=True), 1)
        lines = [{"step": n, "epoch": n, "train_loss": own, "val_loss": held_out} for n, (own, held_out) in pairs]
        Path("run/metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return parsed(last).select_one("#learning p").text

    assert "are signs of over-fitting: the validation loss was lowest at epoch 2" in verdict([3, 2, 1], [3, 2, 2.5])
    assert "no sign" in verdict([3, 2, 1], [3, 2, 1.5])
    assert "no clear sign" in verdict([3, 2, 1], [3, 2, 2.01])
    assert "unstable" in verdict([3, 2, 4], [3, 2, 4])
    assert "too few" in verdict([3, 2], [2, 3])
    bare = parsed(replace(last, runs=[], scored=None)).text
    assert "no curves" in bare and "no pictures" in bare and "It is not known here" in bare


def test_a_regression_shows_its_largest_errors_and_its_time_adds_up(table):
    found = on_table(table, "regression", "--epochs", 1)
    page = parsed(found)
    outputs = found.scored.outputs
    errors = np.abs(outputs.logits - outputs.targets) / found.scored.head.std
    image, target = np.unravel_index(np.nanargmax(errors), errors.shape)
    file, caption = next(iter(captions_of(page.find(id="mistakes")).items()))
    assert found.source.name(outputs.rows[image]).endswith(file) and caption["Target"] == ["grams", "microns"][target]
    assert float(caption["Predicted"]) == pytest.approx(outputs.logits[image, target], rel=1e-5)
    dots = sorted(path["d"].count("M") for path in page.select("#scatter .dots"))
    assert dots == [18, 20]  # two images lack one target
    seconds = [float(row.select("td")[1].text.removesuffix(" s")) for row in page.select("#time tr")]
    assert sum(seconds) == pytest.approx(summary("run")["elapsed_seconds"], abs=0.35)


def test_several_labels_are_all_listed_with_their_mistakes_and_suspects(table):
    found = on_table(table, "multilabel", "--max-steps", 1, "--lr", 0)
    suspects = [Suspect(row, "red", 1, 0, 0.9) for row in range(30)]
    page = parsed(found, suspects)
    assert {cell.text for cell in page.select("#table tbody th")} == set(tasks.COLOURS)
    rows = {row["path"]: row for row in tasks.rows_of(table)}
    mistakes = captions_of(page.find(id="mistakes"))
    assert mistakes
    for file, caption in mistakes.items():
        label = caption.get("Missed") or caption["Wrongly predicted"]
        assert rows[file][label] == ("1" if "Missed" in caption else "0")
    assert "30 labels look wrong in all" in page.text and len(page.select("#suspects img")) == 24
    assert "No label looks wrong" in parsed(found, []).text and not parsed(found).find(id="suspects")


@pytest.mark.ci
def test_the_commands_on_the_page_repeat_a_cross_validation(table, hvdtrain):
    flags = ["--folds", 2, "--epochs", 2, "--warmup-epochs", 1, "--label-smoothing", 0.1]
    folds = [on_table(table, "soft", *flags, "--fold", n, run_dir=f"cv/fold-{n}") for n in (1, 2)]
    page = parsed(pooled(Path("cv"), folds))
    assert "120 out-of-fold images of 2 folds" in page.header.text and "Fold 2: " in page.text
    assert "label smoothing" in page.find(id="learning").text and "The labels are soft" in page.text
    Path("repeat.yaml").write_text(page.find(id="config").text.replace(table.name, str(table)))
    for command in page.find(id="commands").text.splitlines():
        hvdtrain(*shlex.split(command)[1:])
    assert all(summary(f"repeat/fold-{n}")["checksum"] == summary(f"cv/fold-{n}")["checksum"] for n in (1, 2))
    assert BeautifulSoup(Path("report.html").read_text(), "html.parser").strong.text == page.strong.text


MEASURE = """{
  document.querySelectorAll("details").forEach(each => each.open = true);
  const all = [...document.querySelectorAll("html, body, body *")];
  const hasText = each => [...each.childNodes].some(node => node.nodeType == Node.TEXT_NODE && node.data.trim());
  const scrolls = each => each == all[0] || getComputedStyle(each).overflowX == "auto";
  ({
    overflowing: all.filter(each => scrolls(each) && each.scrollWidth > each.clientWidth).map(each => each.className),
    smallest: Math.min(...all.filter(hasText).map(each => parseFloat(getComputedStyle(each).fontSize))),
    broken: [...document.images].filter(each => !each.naturalWidth).length,
    scripts: document.querySelectorAll("script, [onerror]").length,
    background: getComputedStyle(document.body).backgroundColor,
    names: [...document.querySelectorAll("#table tbody th")].map(each => each.innerText),
  })
}"""


@pytest.mark.ci
@pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
def test_in_a_browser_the_page_fits_a_phone_loads_nothing_and_keeps_names_as_text(table, tmp_path):
    names = [*HOSTILE, "W" * 90, *(f"class {number}" for number in range(6))]
    evaluations = [page_of(hostile_folders(names))[0], on_table(table, "regression", "--epochs", 1)]
    file = tmp_path / "page.html"
    with browser(tmp_path / "profile") as tab:
        for found in evaluations:
            file.write_text(render(found, None))
            backgrounds = set()
            for width, scheme in ((390, "light"), (1280, "dark")):
                requests = tab.open(file, width, scheme)
                assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
                seen = tab.value_of(MEASURE)
                assert (seen["overflowing"], seen["broken"], seen["scripts"]) == ([], 0, 0)
                assert seen["smallest"] >= 12
                assert sorted(seen["names"]) == sorted(found.totals.head.names)
                backgrounds.add(seen["background"])
            assert len(backgrounds) == 2
