"""What release 0.1.0 stored opens whole, and gives what that release got. Its files are never to be written again."""

import json
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import webdataset

from hvdtrain import load_config, train
from hvdtrain.data.index import Index
from tests.support import release, samples
from tests.support.jobs import HVDTRAIN, PROJECT, assert_same, metrics, mpirun, run, summary, weights
from tests.support.release import COMMANDS, RESULTS, assert_ended_as_the_release_did, assert_holds, folder_of

pytestmark = pytest.mark.usefixtures("released_project")
FLOWERS = ["flowers.safetensors", "--model", "release_models:colour"]


def assert_scores(printed, recorded):
    then = release.result(recorded)
    del then["model"]  # a path
    assert_holds(json.loads(printed.out), then)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_run_is_evaluated(name, hvdtrain):
    flags = COMMANDS[name]
    printed = hvdtrain("evaluate", folder_of(name), "--data-dir", flags[flags.index("--data-dir") + 1], "--json")
    assert_scores(printed, f"{name}/evaluated.json")


@pytest.mark.parametrize("name", ["averaged", "finetuned", "packed"])
def test_a_run_resumes(name, hvdtrain):
    logged = metrics(folder_of(name))
    assert "Resuming" in hvdtrain("train", *COMMANDS[name]).out
    assert_ended_as_the_release_did(name)
    assert metrics(folder_of(name))[: len(logged)] == logged


def test_a_finished_run_gets_its_best_weights(hvdtrain):
    printed = hvdtrain("evaluate", "runs/finetuned/best.safetensors", "--data-dir", "flowers", "--json")
    assert_scores(printed, "finetuned/evaluated.json")
    assert "already finished" in hvdtrain("train", *COMMANDS["finetuned"], "--max-steps", 3).out
    assert_same(safetensors.torch.load_file("runs/finetuned/best.safetensors"), weights("runs/finetuned"))


@pytest.mark.ci
def test_a_gossip_run_resumes():
    run(*mpirun(2), *HVDTRAIN, "train", *COMMANDS["gossip"])
    assert_ended_as_the_release_did("gossip")


def test_a_requeue_finds_the_folder_that_the_release_named(hvdtrain):
    os.environ.update(SLURM_JOB_ID=release.JOB, SLURM_RESTART_COUNT="1")
    hvdtrain("train", *COMMANDS["mnist"])
    assert_ended_as_the_release_did("mnist")


def test_a_config_file_resumes_its_run_and_repeats_it(hvdtrain):
    flags = ["--config", "runs/averaged/config.yaml", "--data-dir", "photos"]
    hvdtrain("train", *flags, "--run-dir", "again")
    assert_same(weights("again"), weights(RESULTS / "averaged"), release.TOLERANCE)
    hvdtrain("train", *flags, "--run-dir", "runs/averaged")
    assert_ended_as_the_release_did("averaged")


def test_status_reads_a_stopped_run(hvdtrain):
    status = json.loads(hvdtrain("status", "runs/averaged", "--json").out)
    assert_holds(status, {"status": "stopped", "stop_reason": "stop_file", "step": summary("runs/averaged")["step"]})


def test_a_weights_file_is_evaluated_on_what_it_held_out_and_predicts(hvdtrain):
    assert_scores(hvdtrain("evaluate", *FLOWERS, "--data-dir", "flowers", "--json"), "weights-evaluated.json")
    predicted = json.loads(hvdtrain("predict", *FLOWERS, "flowers/rose", "--json").out)
    assert_holds(predicted, release.result("weights-predicted.json"))


def test_a_weights_file_starts_a_run_with_its_head(hvdtrain):
    start = ["--config", "finetune.yaml", "--pretrained", *FLOWERS, "--data-dir", "flowers", "--image-size", 24]
    hvdtrain("train", *start, "--max-steps", 0, "--run-dir", "run")
    assert_same(weights(), weights(RESULTS / "finetuned"))


def test_a_checkpoint_serves_as_weights(hvdtrain):
    checkpoint = "runs/finetuned/checkpoints/step-000000003.pt"
    assert_scores(hvdtrain("evaluate", checkpoint, "--data-dir", "flowers", "--json"), "finetuned/evaluated.json")


def test_an_interrupted_pack_is_completed(hvdtrain):
    Path("pack/train-000001.tar").unlink()
    hvdtrain("pack", "photos", "pack", "--shorter-side", 32, "--shard-images", 6)
    shards = (
        [str(root / f"pack/train-00000{n}.tar") for n in (0, 1)] for root in (Path(), release.RELEASE / "project")
    )
    now, then = ([(s["__key__"], s["cls"]) for s in webdataset.WebDataset(each, shardshuffle=False)] for each in shards)
    assert now == then and len(now) == 12


def test_an_index_opens_whole_and_its_data_is_read_again_to_the_same_rows(hvdtrain):
    """It is not trusted, since it may hold a wrong reading, and says nothing of what was left out."""
    for path in Path("pack").rglob("*"):
        os.utime(path, (1_700_000_000, 1_700_000_000))  # git keeps no times
    os.environ["HVDTRAIN_CACHE"] = "cache"
    before = {path: path.stat().st_mtime_ns for path in Path("cache/indexes").iterdir()}
    train_shard, val_shard = (f"/proc/self/cwd/pack/{split}-000000.tar" for split in ("train", "val"))
    printed = hvdtrain(
        "evaluate", "runs/packed", "--train-dir", train_shard, "--val-dir", val_shard, *FLOWERS[1:], "--json"
    )
    assert_scores(printed, "index-evaluated.json")
    assert {path: path.stat().st_mtime_ns for path in before} == before
    (then,), (now,) = map(Index, before), map(Index, set(Path("cache/indexes").iterdir()) - set(before))
    assert then.facts["fingerprint"] == now.facts["fingerprint"] and then.classes == now.classes
    rows = range(len(now.labels))
    assert list(map(then.load, rows)) == list(map(now.load, rows)) and then.val_rows == now.val_rows


def test_a_version_1_run_resumes():
    fixture = PROJECT / "tests/fixtures/format-1"
    shutil.copytree(fixture / "run", "run")
    data = samples.write_idx(Path("more-digits"), train=40, val=10)
    result = train(load_config("run/config.yaml", run_dir="run", data_dir=data, max_steps=None))
    assert result.summary["step"] == 8 and result.summary["attempt"] == 2
    assert_same(weights(), weights(fixture / "finished"), 1e-5)
