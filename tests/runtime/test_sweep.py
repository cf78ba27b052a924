"""The job-array template, as `init` writes it, on a real Slurm."""

import csv
from pathlib import Path

import pytest
import yaml

from tests.support.jobs import until
from tests.support.slurm import can_start_slurm, start_slurm

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not can_start_slurm(), reason="needs root, slurm-wlm and munge")]
LINES = [
    "\ufeff# as a Windows editor saves it",
    "--seed 1",
    "",
    "--seed 2",
    "--lr 0.002 --mnist-mirror 'a b; $(touch ran)'",
    "--lr 'unclosed",
]


def test_each_task_trains_its_line_and_the_runs_compare(hvdtrain, digits):
    hvdtrain("init", ".")
    Path("my rates.txt").write_text("\r\n".join(LINES))
    shared = ["--config", "mnist.yaml", "--model", "mlp", "--data-dir", digits, "--max-steps", 2]
    with start_slurm() as slurm:
        array = slurm.submit("--array=1-5", "--cpus-per-task=1", "slurm/sweep.sh", "my rates.txt", *shared)
        until(lambda: all(Path(f"slurm-{array}_{task}.out").exists() for task in range(1, 6)), 120)
        for task in (1, 2, 3):
            slurm.finish(f"{array}_{task}")
        assert "quote that is not closed" in slurm.finish(f"{array}_4", "FAILED")
        assert "Submit with --array=1-4" in slurm.finish(f"{array}_5", "FAILED")
    table = list(csv.DictReader(hvdtrain("compare", "runs/my rates", "--csv").out.splitlines()))
    assert [(row["run"], row["seed"], row["status"]) for row in table] == [
        ("1", "1", "finished"),
        ("2", "2", "finished"),
        ("3", "0", "finished"),
        ("4", "", "submitted"),  # only Slurm knew that it failed, and Slurm is gone
        ("1, 2", "", "mean"),
        ("1, 2", "", "std"),
    ]
    third = yaml.safe_load(Path("runs/my rates/3/config.yaml").read_text())
    assert (third["lr"], third["mnist_mirror"]) == (0.002, "a b; $(touch ran)") and not Path("ran").exists()
