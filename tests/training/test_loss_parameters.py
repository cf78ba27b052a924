"""A loss's own parameters are trained, summed and saved with the model's. A teacher's are not."""

from functools import partial
from pathlib import Path

import pytest
import torch

from hvdtrain import load_config, train
from tests.support import parts, reference
from tests.support.jobs import assert_same, train_many, weights

SETTINGS = reference.SETTINGS | {"model": "tests.support.parts:TwoHeads", "label_smoothing": 0, "batch_size": 50}


def saved_loss(run_dir):
    return torch.load(f"{run_dir}/checkpoints/step-000000006.pt")["loss"]


def test_they_learn_as_in_a_plain_loop_and_resume_exactly(digits):
    loss = parts.Centres(10)
    settings = SETTINGS | {"data_dir": digits, "batch_size": "auto", "clip_grad_norm": 0.5}
    train(load_config("mnist.yaml", **settings | {"run_dir": "whole", "max_steps": 6}), loss=lambda num_classes: loss)
    for last in (3, 6):
        train(load_config("mnist.yaml", **settings | {"run_dir": "run", "max_steps": last}), loss=loss)
    assert_same(weights(), weights("whole"))
    assert "trained too: log_scale, centres.weight." in Path("run/logs/train.log").read_text()

    model = reference.seeded(partial(parts.TwoHeads, 10))
    learnt = {"log_scale": loss.log_scale, "centres.weight": loss.centres.weight}
    everything = torch.nn.ParameterList([*model.parameters(), *learnt.values()])
    optimizer = reference.sgd(everything)
    loss.teacher.eval()
    for step, (inputs, labels) in enumerate(reference.batches(6)):
        optimizer.param_groups[0]["lr"] = reference.rate(step)
        optimizer.zero_grad()
        sum(loss(model(inputs), labels, inputs).values()).mean().backward()
        torch.nn.utils.clip_grad_norm_(everything, 0.5)
        optimizer.step()
    assert_same(weights(), model.state_dict(), 1e-5)
    assert_same(saved_loss("run"), learnt, 1e-5)


@pytest.mark.ci
def test_they_are_the_same_on_any_ranks(digits):
    settings = SETTINGS | {"data_dir": digits, "loss": "tests.support.parts:Centres", "max_steps": 6}
    train(load_config("mnist.yaml", **settings, run_dir="one"))
    train_many(2, [settings | {"run_dir": "two"}])
    assert_same(saved_loss("two"), saved_loss("one"), 1e-5)
    assert_same(weights("two"), weights("one"), 1e-5)
