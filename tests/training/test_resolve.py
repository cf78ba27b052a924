"""`train`, `--dry-run` and `tune` accept and refuse the same input."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from hvdtrain import load_config, train
from hvdtrain.config.loading import RUN_CONFIG_HEADING
from hvdtrain.models.card import read_weights
from tests.support import samples

COMMANDS = {"train": ["train"], "dry run": ["train", "--dry-run"], "tune": ["tune", "--seconds", 1]}
MISTAKES = {
    "--best-by nonsense": "no metric of this run",
    "--loss-options class_weights=1,2": "class_weights must be balanced",
    "--model tests.support.models:tiny --batch-size 1": "BatchNorm cannot train on one sample",
    "--pretrained other.pt": "does not fit",
    "--run-dir foreign": "is not a run of hvdtrain",
    "--run-dir begun --lr 9": "another recipe",
    "--data-dir nested": "--label-column",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_gets_the_same_message_from_each(mistake, mnist_flags, hvdtrain):
    flags = [*mnist_flags, *mistake.split()]
    torch.save(nn.Linear(2, 2).state_dict(), "other.pt")
    samples.write_files(Path("foreign"), {"summary.json": "{}"})
    folders = ("birds/crow", "birds/wren", "fish/carp")
    samples.write_files(
        Path("nested"), {f"{folders[n % 3]}/{n}.jpg": samples.encoded(samples.photo(n, n)) for n in range(9)}
    )
    if "begun" in mistake:
        hvdtrain("train", *mnist_flags, "--run-dir", "begun", "--max-steps", 0)
    errors = {hvdtrain(*command, *flags, code=2).err.partition("error: ")[2] for command in COMMANDS.values()}
    assert len(errors) == 1 and MISTAKES[mistake] in errors.pop()


def test_a_dry_run_of_a_resume_says_so_and_writes_nothing(mnist_flags, hvdtrain):
    hvdtrain("train", *mnist_flags, "--max-steps", 1)
    before = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    assert "would resume from step 1" in hvdtrain("train", *mnist_flags, "--dry-run").out
    assert {path: path.stat().st_mtime_ns for path in Path().rglob("*")} == before


@pytest.mark.parametrize(("overrides", "split_seed"), [({}, 7), ({"split_seed": 0}, 0)])
def test_a_run_config_without_split_seed_draws_its_hold_out_by_its_seed_in_python(overrides, split_seed, digits):
    Path("old.yaml").write_text(f"{RUN_CONFIG_HEADING}model: mnist_cnn\nimage_size: 28\nval_holdout: 10\nseed: 7\n")
    config = replace(load_config("old.yaml", data_dir=digits, **overrides), max_steps=1, batch_size=256)
    result = train(config)
    _, card, step = read_weights(result.run_dir / "model.safetensors")
    assert (card.split_seed, step) == (split_seed, 1)
