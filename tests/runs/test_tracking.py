"""A real MLflow server on loopback, and Weights & Biases in its offline mode."""

import json
import os
import shutil
import socket
import struct
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

from hvdtrain.commands import track
from hvdtrain.errors import UserError
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.tracking.follower import Follower, run_key
from tests.support.jobs import HVDTRAIN, PYTHON, Job, metrics, ranks, run, summary, until

BLOCK_BYTES = 2**15


@pytest.fixture(autouse=True)
def own_folders(isolated):
    os.environ.update({f"WANDB_{kind}_DIR": str(Path(kind).absolute()) for kind in ("CACHE", "CONFIG", "DATA")})


@pytest.fixture
def flags(mnist_flags):
    return [*mnist_flags, "--model", "mlp", "--epochs", 2, "--log-steps", 2]


def logged(metric, folder="run"):
    return [(line["step"], pytest.approx(line[metric])) for line in metrics(folder, having=metric)]


def wandb_records(file):
    """What `wandb sync` would upload: protocol buffers in LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    raw, at, record = file.read_bytes(), 7, b""
    while at < len(raw):
        _, length, kind = struct.unpack_from("<IHB", raw, at)
        record, at = record + raw[at + 7 : at + 7 + length], at + 7 + length
        at += -at % BLOCK_BYTES if -at % BLOCK_BYTES < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def in_wandb(folder, metric):
    """The run's id, the metric's curve, and the exit code."""
    (file,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(file))
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item} for r in records]
    (code,) = (record.exit.exit_code for record in records if record.HasField("exit"))
    (key,) = {record.run.run_id for record in records if record.HasField("run")}
    return key, [(row["step"], row[metric]) for row in rows if metric in row], code


@pytest.mark.ci
def test_a_resumed_run_stays_one_run_in_wandb(hvdtrain, flags):
    assert (
        f"The run is in wandb. It is at {Path('run/wandb').absolute()}"
        in hvdtrain("train", *flags, "--max-steps", 5, "--track", "wandb").out
    )
    key, curve, _ = in_wandb("run", "train_loss")
    assert curve == logged("train_loss") and len(curve) == 3
    hvdtrain("train", *flags)
    hvdtrain("track", "run", "--to", "wandb")
    for metric in ("train_loss", "val_top1"):
        assert in_wandb("run", metric) == (key, logged(metric), 0)
    assert logged("val_top1")[-1][0] == 20


def test_a_run_of_the_release_is_followed_through_a_resume_that_cuts_its_metrics(released_project):
    folder = Path("runs/averaged")
    file, follower = folder / "metrics.jsonl", Follower(RunFolder(folder), "wandb")
    saved = file.read_text()
    file.write_text(
        saved + json.dumps({"step": 4, "train_loss": 0.9, "note": "long " * 50}) + '\n{"step": 5, "train_lo'
    )
    follower.catch_up()
    file.write_text(saved + '{"step": 4, "train_loss": 0.875, "lr": null}\ndamaged\n{"step": 6, "train_loss": 0.5}\n')
    follower.close(has_ended=True)
    sys.modules["wandb"].teardown()
    assert in_wandb(folder, "train_loss")[1:] == (
        [(3, json.loads(saved.splitlines()[0])["train_loss"]), (4, 0.9), (6, 0.5)],
        75,
    )


def test_wandb_gets_the_epoch_beside_each_validation_in_the_run_that_its_variable_names(released_project):
    os.environ["WANDB_RUN_ID"] = "given"
    folder = Path("runs/packed")
    Follower(RunFolder(folder), "wandb").close(has_ended=True)
    sys.modules["wandb"].teardown()
    assert in_wandb(folder, "epoch")[:2] == ("given", logged("epoch", folder))
    with pytest.raises(UserError, match="WANDB_RUN_ID names one run in wandb, and these are 2"):
        track.main(["runs/packed", "runs/averaged", "--to", "wandb"], None)


@pytest.mark.ci
def test_mlflow_s_own_run_a_deleted_experiment_and_the_run_s_times(released_project, capsys, monkeypatch):
    import mlflow

    os.environ["MLFLOW_TRACKING_URI"] = uri = f"sqlite:///{Path('store.db').absolute()}"
    client = mlflow.MlflowClient()
    experiment = client.create_experiment("hvdtrain")
    os.environ["MLFLOW_RUN_ID"] = given = client.create_run(experiment).info.run_id
    with monkeypatch.context() as patch:
        patch.delattr(mlflow.MlflowClient, "get_metric_history")  # it takes long for a long run
        assert [track.main([f"runs/{name}", "--to", "mlflow"], None) for name in ("packed", "packed", "gossip")] == [
            0,
            0,
            2,
        ]
    printed = capsys.readouterr()
    assert uri in printed.out and "MLFLOW_RUN_ID names a run that holds another" in printed.err
    history = client.get_metric_history(given, "train_loss")
    assert sorted((each.step, each.value) for each in history) == logged("train_loss", "runs/packed")

    del os.environ["MLFLOW_RUN_ID"]
    Path("runs/gossip/logs/attempt-0001/cost.json").write_text('{"began": 1000}')
    track.main(["runs/gossip", "--to", "mlflow"], None)
    (sent,) = (each.info for each in client.search_runs([experiment]) if each.info.run_name == "gossip")
    ended = json.loads(Path("runs/gossip/logs/attempt-0001/lease.json").read_text())["renewed"]
    assert (sent.start_time, sent.end_time) == (1_000_000, round(1000 * ended))

    client.delete_experiment(experiment)
    assert track.main(["runs/averaged", "--to", "mlflow"], None) == 2
    assert f"mlflow experiments restore --experiment-id {experiment}" in capsys.readouterr().err


@pytest.mark.ci
def test_a_tracker_s_first_error_is_told_while_the_run_trains(photo_flags):
    variables = {"MLFLOW_TRACKING_URI": "unknown://store", "PASS_SECONDS": 0.5}
    job = Job(*HVDTRAIN, "train", *photo_flags, "--epochs", 1000, "--track", "mlflow", env=variables)
    log = Path("run/logs/train.log")
    until(lambda: log.exists() and "WARNING: mlflow does not take the run" in log.read_text(), 120)
    assert job.process.poll() is None and "unknown://store" in log.read_text()


def test_a_run_keeps_its_key_on_another_host_and_a_copy_by_another_name_does_not(released_project):
    moved, fork = (shutil.copytree("runs/packed", Path(to)) for to in ("laptop/packed", "runs/fork"))
    assert run_key(RunFolder(moved)) == run_key(RunFolder(Path("runs/packed"))) != run_key(RunFolder(fork))


def test_a_missing_tracker_or_run_is_refused(monkeypatch):
    with pytest.raises(UserError, match="holds no run"):
        track.main([".", "--to", "wandb"], None)
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(UserError, match="pip install mlflow"):
        track.main([".", "--to", "mlflow"], None)


@pytest.mark.slow
def test_a_tracker_that_never_answers_neither_stalls_nor_ends_training(flags):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        line = [*ranks(2), *HVDTRAIN, "train", *flags, "--track", "mlflow", "--stall-timeout", 15]
        job = run(*line, env={"MLFLOW_TRACKING_URI": uri, "MLFLOW_HTTP_REQUEST_TIMEOUT": 600})
        silent.settimeout(0)
        with silent.accept()[0] as asked:
            assert b"/mlflow/" in asked.recv(1000)
    assert summary()["status"] == "finished" and "To send it: hvdtrain track" in job.output


def is_healthy(uri):
    with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{uri}/health"):
        return True


@pytest.mark.slow
def test_a_run_stays_one_run_in_mlflow_through_an_outage_a_kill_and_a_resume(hvdtrain, photo_flags, released_project):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    os.environ["MLFLOW_TRACKING_URI"] = uri = f"http://127.0.0.1:{port}"
    slow = [
        "--epochs",
        100,
        "--checkpoint-steps",
        4,
        "--track",
        "mlflow",
    ]
    job = Job(*HVDTRAIN, "train", *photo_flags, *slow, "--log-steps", 1, env={"PASS_SECONDS": 0.5})
    log = Path("run/logs/attempt-0001/tracker.log")
    until(lambda: log.exists() and "Trying again" in log.read_text(), 120)
    assert "is not in mlflow" in hvdtrain("track", "runs/averaged", "--to", "mlflow", code=2).err

    quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
    options = ["--host", "127.0.0.1", "--port", port, "--workers", 1, "--backend-store-uri", "sqlite:///mlflow.db"]
    Job(PYTHON, "-m", "mlflow", "server", *options, env=quiet)
    until(lambda: is_healthy(uri), 180)
    import mlflow

    client = mlflow.MlflowClient(uri)

    def runs():
        experiment = client.get_experiment_by_name("hvdtrain")
        return client.search_runs([experiment.experiment_id]) if experiment else []

    def curve(run, metric):
        return sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, metric))

    until(lambda: [each for each in runs() if each.info.status == "RUNNING" and "train_loss" in each.data.metrics], 150)
    job.process.kill()
    until(lambda: runs()[0].info.status == "FAILED")
    job.wait(None)
    last = metrics()[-1]["step"] + 3
    assert "The run is in mlflow." in hvdtrain("train", *photo_flags, *slow, "--log-steps", 1, "--max-steps", last).out
    hvdtrain("track", "run", "runs/averaged", "--to", "mlflow")
    released, ours = sorted(runs(), key=lambda each: each.info.run_name)
    assert (ours.info.status, ours.data.params["epochs"], ours.data.tags["now.max_steps"]) == (
        "FINISHED",
        "100",
        str(last),
    )
    assert curve(ours, "train_loss") == logged("train_loss") and curve(ours, "val_top1") == logged("val_top1")
    assert released.info.status == "KILLED" and curve(released, "val_loss") == logged("val_loss", "runs/averaged")
