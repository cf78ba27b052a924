"""Three loops that were written in plain PyTorch first, and their ports."""

import difflib
import json
import re
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch

import hvdtrain
from tests.support import own_loop
from tests.support.jobs import HVDTRAIN, PROJECT, PYTHON, metrics, run, summary
from tests.support.own_loop import EXAMPLES, SMALL, run_example, with_settings

EXACT = json.dumps({"deterministic": True, "micro_batch_size": 4})


def diff_of(name):
    plain, ported = ((EXAMPLES / file).read_text().splitlines() for file in (f"{name}_plain.py", f"{name}.py"))
    return [line for line in difflib.unified_diff(plain, ported, lineterm="", n=0) if re.match(r"[-+](?![-+])", line)]


@pytest.mark.parametrize("name", SMALL)
def test_a_port_adds_or_changes_about_ten_lines(name):
    assert 0 < sum(line.startswith("+") for line in diff_of(name)) <= 11


def test_the_manual_shows_a_whole_port():
    page = (PROJECT / "docs/reference/own-script.md").read_text()
    shown = page.partition("```diff")[2].partition("```")[0].splitlines()
    assert [line for line in shown if line.startswith(("+", "-"))] == diff_of("segmentation")


class InOurOrder:
    def __init__(self, dataset, batch_size, shuffle=False, drop_last=False, loader=torch.utils.data.DataLoader):
        self.epochs = count()
        self.make = lambda order: loader(dataset, batch_size, sampler=order, drop_last=drop_last)
        self.samples, self.shuffle = len(dataset), shuffle

    def __iter__(self):
        order = np.random.RandomState([0, next(self.epochs)]).permutation(self.samples)
        return iter(self.make(order.tolist() if self.shuffle else range(self.samples)))


def draw_the_same_batches(monkeypatch, draws=(torch.randint, torch.randn)):
    generator = torch.Generator().manual_seed(5)
    for draw in draws:
        monkeypatch.setattr(torch, draw.__name__, lambda *a, draw=draw, **k: draw(*a, **{"generator": generator} | k))


@pytest.mark.parametrize(("name", "size"), [("language_model", 4), ("gan", 10), ("segmentation", 10)])
def test_on_one_rank_the_curve_is_that_of_the_plain_loop(name, size, monkeypatch, capsys):
    """BatchNorm sees a micro-batch, so those two get the whole batch as one."""
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    arguments = SMALL[name] + ["--dropout", 0] * (name == "language_model")
    monkeypatch.setattr(hvdtrain, "open_run", with_settings(micro_batch_size=size, threads=torch.get_num_threads()))
    draw_the_same_batches(monkeypatch)
    run_example(name, arguments)
    ours = [(name, value) for line in metrics() for name, value in line.items() if name != "step"]
    capsys.readouterr()
    draw_the_same_batches(monkeypatch)
    monkeypatch.setattr(torch.utils.data, "DataLoader", InOurOrder)
    run_example(f"{name}_plain", arguments)
    plain = re.findall(r"(\w+) ([\d.]+)", capsys.readouterr().out)
    assert len(ours) > 12 and ours == [(name, pytest.approx(float(value), abs=1e-4)) for name, value in plain]


@pytest.mark.ci
@pytest.mark.parametrize("name", SMALL)
def test_kills_and_other_ranks_cost_no_step_and_change_no_bit(name):
    """The GAN's sixth backward is the second of a step, when the discriminator has changed already."""
    script = [own_loop.__file__, name, EXACT]
    run(PYTHON, *script)
    Path("run").rename("whole")
    killed = run(
        *HVDTRAIN, "launch", "-np", 3, *script, env={"FAULT": "SIGKILL 1 6", "HVDTRAIN_MAX_RETRIES": 0}, code=1
    )
    assert len(killed.errors) == 1 and "rank 1 on" in killed.errors[0]
    assert f"saved step {2 if name == 'gan' else 5}," in killed.output
    stopped = run(*HVDTRAIN, "launch", "-np", 1, *script, env={"FAULT": "SIGUSR1 0 3"}, code=75)
    assert "Resuming" in stopped.output and summary()["status"] == "stopped"
    restarted = run(*HVDTRAIN, "launch", "-np", 2, *script, env={"FAULT": "SIGSEGV 0 3"})
    assert "restart 1" in restarted.output and "All 2 ranks hold the same weights" in restarted.output
    own_loop.assert_same_state("run", "whole")
    assert metrics() == metrics("whole")
