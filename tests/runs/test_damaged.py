"""A run folder with a damaged file, or an awkward name, is not misreported."""

import os
from pathlib import Path

import pytest

from hvdtrain import load_config, train
from hvdtrain.runs import standing
from hvdtrain.runtime.folder.run_folder import RunFolder
from tests.support.using import evaluation


@pytest.fixture
def run(photos):
    """Its name is in Latin-1."""
    small = {"model": "mlp", "image_size": 8, "epochs": 1, "global_batch_size": 24, "batch_size": 24}
    folder = Path(os.fsdecode(b"caf\xe9"))
    return RunFolder(train(load_config(**small, data_dir=photos, best_by="val_loss", run_dir=folder)).run_dir)


def test_its_weights_are_read_and_its_own_criterion_is_named_without_a_summary(run):
    run.summary.unlink()
    assert "They are the run's best by val_loss." in evaluation(run.path).facts["notes"]
    os.truncate(run.best_weights, 1000)
    assert any("best by val_loss cannot be read" in note for note in evaluation(run.path).facts["notes"])


def test_an_empty_lease_is_no_sign_of_life(run, monkeypatch):
    monkeypatch.setattr("hvdtrain.runtime.folder.lease.RENEW_SECONDS", 0.1)
    attempt = run.latest_attempt()
    (attempt.folder / "lease.json").write_text("")
    assert standing.inspect(run, {})["status"] == "finished"
    run.summary.unlink()
    os.utime(attempt.folder, (0, 0))
    assert standing.inspect(run, {})["status"] == "dead"
