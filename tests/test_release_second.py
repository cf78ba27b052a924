"""What the second release stored opens whole, and gives what that release got. make.py, beside the files, made them."""

import functools
import importlib
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import yaml

from hvdtrain import load_config, train
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.index_cache import open_or_build
from tests.data.formats.test_layouts import samples_of
from tests.support import release
from tests.support.flags import config_from_flags
from tests.support.jobs import assert_same, metrics, summary, weights
from tests.support.release import SECOND_RELEASE, assert_holds
from tests.support.using import evaluation

COMMANDS = {name: line.split() for name, line in yaml.safe_load((SECOND_RELEASE / "commands.yaml").read_text()).items()}
SHARED_FLAGS = [*COMMANDS.pop("all"), "--threads", "1"]
MODEL = ["--model", "second_parts:network"]
RESULTS = "step val_samples val_top1 val_top5 val_loss val_balanced_accuracy val_macro_f1 per_class"

pytestmark = pytest.mark.usefixtures("second_project")


@pytest.fixture
def second_project(tmp_path, monkeypatch):
    shutil.copytree(SECOND_RELEASE / "project", tmp_path, dirs_exist_ok=True)
    monkeypatch.syspath_prepend(tmp_path)


def data_flags(name):
    pairs = zip(COMMANDS[name], COMMANDS[name][1:], strict=False)
    return [word for pair in pairs if pair[0] in ("--data-dir", "--label-column") for word in pair]


def assert_scores(model, name, recorded):
    then = json.loads((SECOND_RELEASE / f"results/{name}-{recorded}.json").read_text())
    now = evaluation(model, *MODEL, *data_flags(name), "--threads", 1).facts
    assert_holds(now, {key: then[key] for key in RESULTS.split()})
    return now


def resume(name, folder, *flags):
    config, _ = config_from_flags([*COMMANDS[name], *SHARED_FLAGS, "--run-dir", str(folder), *flags])
    hooks = [importlib.import_module("second_parts").Shrinking()] if name == "hooked" else []
    return train(config, hooks=hooks)


@pytest.mark.parametrize("name", COMMANDS)
def test_its_runs_and_their_files_give_the_stored_metrics(name):
    assert_scores(f"stopped/{name}", name, "stopped")
    assert_scores(max(Path(f"stopped/{name}/checkpoints").iterdir()), name, "stopped")
    assert_scores(f"finished/{name}/best.safetensors", name, "best")
    now = assert_scores(f"finished/{name}", name, "finished")
    assert_holds(summary(f"finished/{name}"), {key: now[key] for key in ("val_top1", "val_loss")})


@pytest.mark.parametrize("name", COMMANDS)
def test_a_stopped_run_resumes_to_the_weights_that_the_release_reached(name):
    stopped, finished = f"stopped/{name}", f"finished/{name}"
    logged = metrics(stopped)
    assert summary(stopped)["status"] == "stopped"
    resume(name, stopped)
    assert_same(weights(stopped), weights(finished), release.TOLERANCE)
    best_now, best_then = (safetensors.torch.load_file(f"{run}/best.safetensors") for run in (stopped, finished))
    assert_same(best_now, best_then, release.TOLERANCE)
    assert_holds(summary(stopped), {key: summary(finished)[key] for key in release.SAME_ON_ANY_MACHINE.split()})
    assert metrics(stopped)[: len(logged)] == logged


@pytest.mark.parametrize("name", COMMANDS)
def test_a_finished_run_stays_finished(name):
    then = summary(f"finished/{name}")
    assert_holds(resume(name, f"finished/{name}").summary, {key: then[key] for key in ("status", "step", "val_loss")})
    assert_same(weights(f"finished/{name}"), weights(SECOND_RELEASE / f"project/finished/{name}"))


def test_a_run_with_a_token_resumes_with_it_and_writes_it_nowhere(hvdtrain, monkeypatch):
    run, parts, tokens = Path("stopped/token"), importlib.import_module("second_parts"), set()
    network = parts.network

    @functools.wraps(network)
    def watched(num_classes, token=None):
        tokens.add(token)
        return network(num_classes)

    monkeypatch.setattr(parts, "network", watched)
    assert "made-up" not in hvdtrain("compare", run, "stopped/parquet").out
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    resume("token", run, "--max-steps", "7")
    resume("token", run)
    assert tokens == {"made-up-token"}
    assert_same(weights(run), weights("finished/token"), release.TOLERANCE)
    written = [file for file in run.rglob("*") if file.is_file() and file.read_bytes() != before.get(file)]
    assert not [file for file in written if b"made-up" in file.read_bytes()]


def test_a_weights_file_alone_knows_its_hold_out_and_starts_a_run():
    shutil.copy("finished/table/model.safetensors", "table.safetensors")
    assert_scores("table.safetensors", "table", "finished")
    start = {"pretrained": "table.safetensors", "model": MODEL[1], "data_dir": "table", "image_size": 16}
    train(load_config("finetune.yaml", **start, group_column="none", batch_size=4, max_steps=0, run_dir="run"))
    assert_same(weights(), weights("finished/table"))


def test_its_pack_holds_every_image_of_its_source():
    packed = open_or_build(Request(Path("pack").absolute()))
    source = open_or_build(Request(Path("nested").absolute(), label_column="folder"))
    assert packed.classes == source.classes
    assert samples_of(packed) == samples_of(source)
    assert packed.identities.tolist() == source.identities.tolist()
