"""Whatever happens to the folder, the disk or the clocks, one job writes a run, and its message is not lost."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest

from hvdtrain import UserError
from hvdtrain.files import atomic_write, guarding, read_json, write_json
from hvdtrain.runtime.folder import lease
from hvdtrain.runtime.folder.run_folder import Attempt, RunFolder
from tests.support.jobs import metrics, summary

UNLUCKY = ["--model", "tests.support.mishaps:Unlucky", "--batch-size", 64]


def contents(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file() and path.name != "lease.json"]
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.parametrize(
    ("mishap", "flags", "words"),
    [
        ("taken_over", ["--log-steps", 1], "Another job took over"),
        ("replaced", ["--checkpoint-steps", 3], "was moved, removed or replaced"),
        ("replaced_and_failing", [], "was moved, removed or replaced"),
    ],
)
def test_a_job_that_has_lost_its_folder_writes_nothing_more(mishap, flags, words, hvdtrain, mnist_flags):
    os.environ["MISHAP"] = mishap
    ended = hvdtrain("train", *mnist_flags, *UNLUCKY, *flags, code=2)
    assert ended.err.count("hvdtrain: error") == 1 and words in ended.err
    assert contents("run") == contents("as-left")


def test_a_folder_that_was_moved_is_not_made_again(hvdtrain, mnist_flags):
    os.environ["MISHAP"] = "moved"
    assert "was moved" in hvdtrain("train", *mnist_flags, *UNLUCKY, code=2).err
    assert not Path("run").exists()


def test_a_write_that_is_under_way_when_the_folder_is_lost_is_dropped():
    run = RunFolder(Path("run"))
    run.logs.mkdir(parents=True)
    attempt = Attempt(run, 1, "first")
    attempt.claim()

    def guard():
        if not attempt.owns_run():
            raise SystemExit

    with guarding(run.path, guard), pytest.raises(SystemExit), atomic_write(run.weights) as file:
        file.write(b"old")
        Attempt(run, 2, "second").claim()
    assert os.listdir(run.path) == ["logs"]


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_a_live_job_is_known_by_its_renewals_and_not_by_their_dates(skew, monkeypatch):
    def skewed(path, content, durable):
        write_json(path, content | {"machine": "far", "renewed": time.time() + skew}, durable)

    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.5)
    monkeypatch.setattr(lease, "write_json", skewed)
    live = lease.Lease(RunFolder(Path("run")), print)
    with pytest.raises(UserError, match="in use by a live job"):
        lease.Lease(live.attempt.run, print)
    assert lease.is_alive(live.attempt)
    live.release()
    write_json(live.attempt.folder / "lease.json", lease.read_lease(live.attempt) | {"ended": False})
    assert not lease.is_alive(live.attempt)


@pytest.fixture
def small_disk():
    Path("run").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", "run"], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    yield
    subprocess.run(["umount", "run"], check=True)


def test_a_disk_that_fills_is_named_in_the_summary(small_disk, hvdtrain, mnist_flags):
    command = ["train", *mnist_flags, *UNLUCKY, "--log-steps", 1, "--global-batch-size", 4]
    hvdtrain(*command, "--max-steps", 1)
    os.environ["MISHAP"] = "disk_fills"
    ended = hvdtrain(*command, code=1)
    assert "No space left on device" in ended.err and "Traceback" not in ended.err
    assert (summary()["status"], summary()["stop_reason"]) == ("failed", "save_failed")
    assert summary()["message"] in ended.err and metrics()[-1]["step"] >= 3


def test_a_summary_that_cannot_be_written_does_not_stay_finished(small_disk):
    run = RunFolder(Path("run"))
    run.attempt(1).write_summary({"status": "finished"})
    subprocess.run("cat /dev/zero > run/filler", shell=True, stderr=subprocess.DEVNULL)
    with pytest.raises(OSError, match="No space"):
        run.attempt(2).write_summary({"status": "failed"})
    assert not read_json(run.summary)


def test_a_config_that_lies_in_the_folder_it_names_is_left_alone(hvdtrain, digits):
    own = {"data_dir": str(digits), "dataset": "mnist", "model": "tests.support.models:tiny", "image_size": 28}
    Path("run").mkdir()
    Path("run/config.yaml").write_text(text := json.dumps(own | {"run_dir": "run", "batch_size": 64}))
    hvdtrain("train", "--config", "run/config.yaml", "--max-steps", 1)
    assert "from step 1" in hvdtrain("train", "--config", "run/config.yaml", "--max-steps", 2).out
    assert Path("run/config.yaml").read_text() == text
    assert "max_steps: 2" in Path("run/config.full.yaml").read_text()


def test_a_suspended_job_goes_on(hvdtrain, mnist_flags):
    os.environ["MISHAP"] = "suspended"
    hvdtrain("train", *mnist_flags, *UNLUCKY, "--max-steps", 4, "--stall-timeout", 3)
    assert summary()["step"] == 4


def test_a_stall_is_noticed_although_the_clock_is_set_back(hvdtrain, mnist_flags):
    os.environ["MISHAP"] = "stuck_as_the_clock_goes_back"
    assert (
        "stuck in computing"
        in hvdtrain("train", *mnist_flags, *UNLUCKY, "--max-steps", 4, "--stall-timeout", 3, code=1).err
    )


def test_the_cause_is_told_and_not_a_print_that_failed_before_it(hvdtrain, mnist_flags):
    os.environ["MISHAP"] = "failing_with_stdout_full"
    ended = hvdtrain("train", *mnist_flags, *UNLUCKY, code=1)
    assert "the model is unwell" in summary()["message"] and summary()["message"] in ended.err


def test_launch_does_not_start_afresh_in_place_of_a_folder_that_was_moved(hvdtrain, mnist_flags):
    os.environ["MISHAP"] = "moved"
    ended = hvdtrain("launch", "--launcher", "local", "-np", 1, *mnist_flags, *UNLUCKY, code=2)
    assert "was moved" in ended.err and "No rank started" not in ended.err
    assert not Path("run").exists()
