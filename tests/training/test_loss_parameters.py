"""A loss's own parameters are trained, summed and saved with the model's. A teacher's are not."""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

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


class Distilling(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style = style
        self.teacher = nn.Sequential(nn.Flatten(), nn.Linear(784, 10), nn.Linear(10, 10))
        self.projector = nn.Sequential(nn.Linear(10, 10, bias=False), nn.BatchNorm1d(10, affine=False))
        self.teacher.requires_grad_(style != "projects a frozen teacher")

    def forward(self, outputs, labels, images):
        student = outputs[1]
        if self.style == "projects a frozen teacher":
            return (student - self.projector(self.teacher(images))).square().mean(1)
        if self.style == "uses the teacher's head":
            with torch.no_grad():
                target = self.teacher(images.flip(-1))
            return (self.teacher[2](self.projector(student)) - target).square().mean(1)
        return (self.projector(student) - self.teacher(images.detach())).square().mean(1)


@pytest.mark.parametrize("style", ["detaches the images", "uses the teacher's head", "projects a frozen teacher"])
def test_a_projector_learns_and_a_teacher_does_not(style, digits):
    settings = SETTINGS | {"data_dir": digits, "batch_size": "auto", "run_dir": "run", "max_steps": 6}
    train(load_config("mnist.yaml", **settings), loss=Distilling(style))
    assert [name for name in saved_loss("run") if name.endswith(("weight", "bias"))] == ["projector.0.weight"]
    assert "depends on the others in its micro-batch" in Path("run/logs/train.log").read_text()
