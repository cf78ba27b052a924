"""How often a run logs its training, to metrics.jsonl and to the console."""

import re
from pathlib import Path

import numpy as np
import pytest

from hvdtrain import load_config, train
from tests.support.jobs import metrics


@pytest.mark.parametrize(
    ("settings", "logged", "printed"),
    [
        pytest.param({"max_steps": 200}, range(4, 201, 4), [200], marks=pytest.mark.ci),
        ({"max_steps": 10}, [3, 6, 9, 10], [10]),
        pytest.param({"max_steps": 10, "log_steps": 5}, [5, 10], [5, 10], marks=pytest.mark.ci),
    ],
)
def test_a_short_run_logs_enough_points_for_a_curve_and_prints_few_of_them(settings, logged, printed, monkeypatch):
    monkeypatch.setattr("hvdtrain.runtime.supervision.votes.LOG_SECONDS", 10**6)  # a slow machine would add points
    images = np.random.RandomState(0).randint(0, 256, (420, 4, 4), np.uint8)
    labels = np.arange(420) % 2
    np.savez("data.npz", x_train=images[:410], y_train=labels[:410], x_test=images[410:], y_test=labels[410:])
    small = {"model": "mlp", "image_size": 4, "global_batch_size": 2, "lr": 0.001, "threads": 1, "num_workers": 0}
    train(load_config(data_dir="data.npz", run_dir="run", **small, **settings))
    assert [line["step"] for line in metrics(having="train_loss")] == list(logged)
    assert list(map(int, re.findall(r"step (\d+)/\d+  loss", Path("run/logs/train.log").read_text()))) == printed
