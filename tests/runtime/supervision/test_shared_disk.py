"""Whoever waits for another node's file sees it at once, although NFS remembers that it was absent."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from hvdtrain import shared_files
from hvdtrain.runtime.folder.lease import has_ended
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.options import RuntimeOptions
from hvdtrain.runtime.ranks.secret import Secret, SecretFile
from hvdtrain.runtime.supervision import rescue, votes
from hvdtrain.runtime.supervision.batch_script import FOLDER_VARIABLE, Note
from hvdtrain.runtime.supervision.blame import Failure
from hvdtrain.runtime.supervision.stopping import StopSignals
from tests.support import nfs


@pytest.fixture
def client(monkeypatch, tmp_path):
    return nfs.Client(monkeypatch, tmp_path)


def test_a_file_is_seen_below_folders_that_were_absent_too(client):
    path = Path("runs/new/logs/file")
    assert not shared_files.exists(path)
    client.written_elsewhere(path).wait()
    assert not path.exists()  # what a plain look is told
    assert shared_files.exists(path)


@pytest.mark.parametrize(
    ("file", "reason"),
    [("run/STOP", "stop_file"), ("job/stop-signal", "signal"), ("job/stop-time_limit", "time_limit")],
)
def test_a_request_to_stop(file, reason, client, monkeypatch):
    monkeypatch.setattr(votes, "STOP_FILE_SECONDS", 0)
    os.environ[FOLDER_VARIABLE] = "job"
    signals = StopSignals()
    signals.restore()
    voter = votes.Voter(SimpleNamespace(is_root=True), signals, RuntimeOptions(), Path("run/STOP"))
    assert voter.cast().stop_reason is None
    client.written_elsewhere(file).wait()
    assert voter.cast().stop_reason == reason


def test_the_exit_code_and_the_end_of_an_attempt(client):
    os.environ[FOLDER_VARIABLE] = "job"
    attempt = RunFolder(Path("run")).attempt(1)
    assert Note.EXIT_CODE.read() is None and not has_ended(attempt)
    client.written_elsewhere("job/exit-code", "1").wait()
    client.written_elsewhere(attempt.folder / "failure.json").wait()
    assert Note.EXIT_CODE.read() == "1" and has_ended(attempt)


def test_the_rendezvous_in_a_new_run_folder(client):
    folder = Path("runs/new/.start-1")
    file = SecretFile(folder)
    assert file.read() is None
    client.written_elsewhere(file.path, '{"key": "k", "rendezvous": ["a", 1]}').wait()
    file.path.chmod(0o600)
    assert file.read() == (Secret("k"), ("a", 1))


def test_a_rank_that_cannot_save_waits_for_the_one_that_does(client, monkeypatch):
    monkeypatch.setattr(rescue, "OFFER_SECONDS", 1)
    unfit = SimpleNamespace(has_unsaved_steps=lambda: True, hold=lambda seconds: False)
    claim = client.written_elsewhere("attempt/rescue.json", after=0.3)
    saved = client.written_elsewhere("attempt/rescue.json", '{"rank": 0}', after=2)
    rescue.Rescue(unfit, Path("attempt"), 1, 2, print).run(Failure("rank 2 was killed."))
    assert Path("attempt/rescue.json").read_text() == '{"rank": 0}'
    claim.wait(), saved.wait()


@pytest.mark.parametrize(
    ("fault", "said"), [("error", "step: CUDA error: unspecified launch failure"), ("hang", "did not answer within")]
)
def test_a_survivor_that_cannot_copy_its_state_says_why(fault, said, monkeypatch):
    def hold(seconds):
        if fault == "error":
            raise RuntimeError("CUDA error: unspecified launch failure\nFor debugging...")
        time.sleep(1)

    monkeypatch.setattr(rescue, "RESCUE_SECONDS", 0.2)
    told, survivor = [], SimpleNamespace(has_unsaved_steps=lambda: True, hold=hold)
    rescue.Rescue(survivor, Path(), 0, 1, told.append).run(Failure("The GPU failed."))
    assert len(told) == 1 and told[0].startswith("Rank 0 could not save") and said in told[0]
