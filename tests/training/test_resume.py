"""Going on from a checkpoint, and never losing or mixing up a run."""

import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hvdtrain import UserError, load_config, train
from hvdtrain.files import guarding
from hvdtrain.runtime.folder import lease
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.state import checkpoints
from tests.support import samples
from tests.support.jobs import (
    HVDTRAIN,
    TRAIN,
    Job,
    assert_same,
    metrics,
    mpirun,
    run,
    saved_steps,
    summary,
    train_many,
    until,
    weights,
)


@pytest.fixture
def go(digits):
    def go(**settings):
        base = {"data_dir": digits, "global_batch_size": 64, "run_dir": "run", "batch_size": 64}
        return train(load_config("mnist.yaml", **base | settings))

    return go


@pytest.mark.slow
def test_every_ingredient_resumes_bit_for_bit(photos):
    base = {"data_dir": photos, "own_model": ("convolutional", {}), "image_size": 32, "global_batch_size": 12}
    base |= {"epochs": 3, "batch_size": 4, "num_workers": 0, "log_steps": 1, "dropout": 0.3}
    recipes = {
        "v2": {"config": "resnet50-v2.yaml", "ema_steps": 2, "ema_decay": 0.95},
        "fast": {"config": "resnet50-fast.yaml", "start_image_size": 16, "optimizer": "adamw", "fp16_allreduce": True},
        "lars": {"config": "resnet50-lars.yaml", "fp16_allreduce": True},
        "goyal": {"config": "resnet50-goyal.yaml"},
    }
    runs = []
    for name, recipe in recipes.items():
        broken = base | recipe | {"run_dir": f"{name}-broken"}
        runs += [broken | {"max_steps": 3, "num_workers": 1}, broken | {"max_steps": 8}, broken]
        runs.append(base | recipe | {"run_dir": name})
    train_many(2, runs)
    for name in recipes:
        assert summary(name)["step"] == 12
        assert_same(weights(f"{name}-broken"), weights(name))
        curves = [[(m["step"], m["train_loss"], m["lr"]) for m in metrics(n, "lr")] for n in (name, f"{name}-broken")]
        assert curves[0] == curves[1]
    saved = torch.load("v2/checkpoints/step-000000012.pt", weights_only=True)
    assert_same(weights("v2"), saved["ema"])
    assert not torch.equal(saved["ema"]["0.weight"], saved["model"]["0.weight"])


@pytest.mark.slow
def test_three_ranks_resume_bit_for_bit_when_deterministic(digits):
    base = {"data_dir": digits, "global_batch_size": 64, "deterministic": True}
    train_many(3, [base | {"run_dir": "whole"}, base | {"run_dir": "run", "max_steps": 7}, base | {"run_dir": "run"}])
    assert_same(weights(), weights("whole"))


@pytest.mark.ci
def test_another_topology_goes_on_with_the_same_samples_and_rates(go, digits):
    model = "tests.support.models:smooth"
    go(run_dir="whole", model=model)
    train_many(2, [{"data_dir": digits, "global_batch_size": 64, "run_dir": "run", "model": model, "max_steps": 7}])
    go(model=model, batch_size=9, channels_last=False)
    assert_same(weights(), weights("whole"), 1e-5)


@pytest.mark.ci
def test_a_killed_job_resumes_from_its_checkpoint_and_its_logs_read_as_one(photo_flags):
    command = [*mpirun(2), *TRAIN, *photo_flags, "--checkpoint-steps", 3, "--log-steps", 1]
    run(*command, "--run-dir", "whole")
    run(*command, env={"FAULT": "SIGKILL 0 12"}, code=None)
    assert "rank 0 on" in summary()["message"] and "was killed" in summary()["message"]
    for step in (10, 11):  # as if no rank had survived; under a bare mpirun, that is a race
        Path(f"run/checkpoints/step-{step:09d}.pt").unlink(missing_ok=True)
    resumed = run(*command)
    assert "from step 9" in resumed.output and "as before" in resumed.output
    assert_same(weights(), weights("whole"))
    assert [line["step"] for line in metrics(having="lr")] == list(range(1, 21))
    events = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 21))
    assert {"val/top1", "run/lr", "run/images_per_second", "run/memory_mib", "share/data"} <= set(
        events.Tags()["scalars"]
    )
    assert events.Tags()["images"] == ["samples"] and events.Tags()["tensors"] == ["config", "val/split"]


@pytest.mark.parametrize("damage", ["cut", "empty", "flipped"])
def test_a_damaged_checkpoint_is_named_and_passed_over(damage, go, capsys):
    go(run_dir="whole")
    go(max_steps=8, checkpoint_steps=4)
    newest = Path("run/checkpoints/step-000000008.pt")
    content = bytearray(newest.read_bytes())
    content[len(content) // 2] ^= 1
    newest.write_bytes({"cut": content[:-999], "empty": b"", "flipped": content}[damage])
    go()
    assert "step-000000008.pt is damaged" in capsys.readouterr().out
    assert Path(f"{newest}.damaged").exists()
    assert_same(weights(), weights("whole"))


@given(st.data())
def test_any_flipped_bit_is_noticed(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("flip") / "checkpoint.pt"
    checkpoints.write(path, {"model": torch.arange(5.0)})
    assert checkpoints.is_intact(path) and torch.load(path, weights_only=True)["format_version"] == 2
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(content)
    assert not checkpoints.is_intact(path)


@pytest.mark.parametrize("harm", [lambda path: path.write_bytes(b"x"), Path.unlink])
def test_a_run_without_a_good_checkpoint_never_starts_afresh(harm, go):
    go(max_steps=2)
    harm(Path("run/checkpoints/step-000000002.pt"))
    for _ in range(2):
        with pytest.raises(UserError, match="no good checkpoint"):
            go()


def test_the_latest_few_and_the_best_are_kept(go, digits):
    go(epochs=4, checkpoint_steps=2, lr=0, val_dir=digits)  # every validation ties with the first
    assert saved_steps() == [10, 36, 38, 40]
    assert summary()["best_checkpoint"] == "step-000000010.pt"


def test_checkpoints_come_by_time(go):
    go(checkpoint_minutes=1e-9, max_steps=4, keep_checkpoints=9)
    assert saved_steps() == [1, 2, 3, 4]


@pytest.mark.ci
def test_a_full_disk_harms_no_earlier_checkpoint(go, mnist_flags):
    go(max_steps=2)
    limit = Path("run/checkpoints/step-000000002.pt").stat().st_size // 2
    job = run(
        *TRAIN, *mnist_flags, code=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    )
    assert len(job.errors) == 1 and "Cannot save step 10" in job.errors[0]
    assert os.listdir("run/checkpoints") == ["step-000000002.pt"]
    assert go().status == "finished"


def test_an_unwritable_folder_fails_before_the_first_step(go):
    Path("file").touch()
    with pytest.raises(UserError, match=r"Cannot write to .*Choose another --run-dir"):
        go(run_dir="file/run")


def test_a_changed_recipe_or_data_set_is_refused_by_name(go, digits):
    go(max_steps=2)
    before = Path("run/summary.json").read_text()
    with pytest.raises(UserError, match=r"lr was 0.15, and is now 0.2; seed was 0, and is now 1"):
        go(lr=0.2, seed=1)
    with pytest.raises(UserError, match="epochs was 2, and is now 1"):
        go(epochs=1)
    with pytest.raises(UserError, match=r"another data set.*train_samples was 640, and is now 650"):
        go(data_dir=samples.write_idx(Path("other"), train=650))
    assert Path("run/summary.json").read_text() == before
    assert go(data_dir=shutil.copytree(digits, "moved")).summary["step"] == 20


def test_more_epochs_go_on_at_the_final_rate(go, capsys):
    go(log_steps=1)
    go(log_steps=1)
    assert "already finished" in capsys.readouterr().out
    go(epochs=3, log_steps=1)
    go(epochs=4, log_steps=1)
    rates = [line["lr"] for line in metrics(having="lr")]
    assert rates[20:] == [pytest.approx(1e-3)] * 20 and rates[19] > 1e-3
    assert_same(weights(train(load_config("run/config.yaml", run_dir="again")).run_dir), weights())


def test_more_epochs_at_a_rate_of_zero_point_to_a_branch(go):
    go(final_lr=0)
    with pytest.raises(UserError, match=r"ends at zero.*--from .*run"):
        go(final_lr=0, epochs=3)


@pytest.mark.ci
def test_a_live_job_holds_its_folder_and_a_dead_one_does_not(photo_flags):
    first = Job(*TRAIN, *photo_flags, "--epochs", 1000, "--log-steps", 1, env={"PASS_SECONDS": 0.1}).wait_for("step 2/")
    second = run(*TRAIN, *photo_flags, "--epochs", 1000, code=2)
    assert f"in use by a live job (pid {first.process.pid}" in second.errors[0]
    status = json.loads(run(*HVDTRAIN, "status", "run", "--json").output)
    assert status["status"] == "running" and status["step"] > 1 and status["seconds_left"] > 60
    first.process.send_signal(signal.SIGKILL)
    first.wait(-9)
    assert "killed before it could report" in run(*HVDTRAIN, "status", "run").output
    assert "gone quiet" not in run(*TRAIN, *photo_flags, "--epochs", 1000, "--max-steps", 1).output


@pytest.mark.parametrize(("job", "waits"), [("7.0.0", False), ("8.0.0", True)])
def test_a_lease_from_another_host_is_taken_once_it_is_known_dead(job, waits, monkeypatch):
    run_folder = RunFolder(Path("run"))
    old = lease.Lease(run_folder, print)
    old.release()
    path = old.attempt.folder / "lease.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"ended": False, "machine": "far", "slurm": job}))
    os.environ.update(SLURM_JOB_ID="7", SLURM_RESTART_COUNT="1")
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    said, lost = [], []
    new = lease.Lease(run_folder, said.append)
    assert bool(said) == waits and new.attempt.owns_run() and not old.attempt.owns_run()
    with guarding(run_folder.path, lambda: new.attempt.owns_run() or lost.append(True)):
        run_folder.attempt(3).folder.mkdir()
        until(lambda: lost, 5)
    new.release()


def test_the_default_folder_is_new_each_time_but_the_same_for_a_requeue(go):
    assert go(run_dir=None, max_steps=1).run_dir != go(run_dir=None, max_steps=1).run_dir
    os.environ["SLURM_JOB_ID"] = "12"
    folders = [go(run_dir=None, max_steps=1, seed=seed).run_dir for seed in (0, 0, 1)]
    assert folders[0] == folders[1] != folders[2]


def test_a_run_without_a_recipe_resumes_through_its_own_config(digits):
    settings = {"model": "tests.support.models:tiny", "image_size": 28, "batch_size": 64, "data_dir": digits}
    train(load_config(**settings, run_dir="run", max_steps=1))
    assert train(load_config("run/config.yaml", run_dir="run", max_steps=2)).summary["step"] == 2
