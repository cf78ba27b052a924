"""A hook runs once for each step that counts and for as long as it needs, and what it freezes stays so."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from hvdtrain import UserError, load_config, train
from tests.support import hooks, models, reference
from tests.support.jobs import PROJECT, PYTHON, assert_same, metrics, run, saved_steps, summary, train_many, weights

SHORT = reference.SETTINGS | {"model": "tests.support.models:half_frozen", "batch_size": 50, "threads": 1}


@pytest.fixture
def fit(digits):
    def fit(hook, run_dir="run", objects=(), **settings):
        config = load_config("mnist.yaml", **SHORT | settings, data_dir=digits, run_dir=run_dir)
        return train(config, hooks=[hook], **dict(objects))

    return fit


def calls_logged(run_dir):
    return [(line["step"], line["calls"]) for line in metrics(run_dir, having="calls")]


@pytest.mark.parametrize(("moment", "step"), [("after_step", 5), ("after_validation", 12)])
def test_a_hook_that_raises_is_a_fault_that_costs_no_step_and_is_called_again(moment, step, fit):
    fit(hooks.Shrinking(), "whole")
    with pytest.raises(UserError, match=f"{moment} of the hook Shrinking at step {step}: OSError") as failure:
        fit(hooks.Shrinking("raise", moment, step=step))
    assert (failure.value.exit_code, summary()["stop_reason"], saved_steps()) == (1, "error", [step])
    fit(hooks.Shrinking("raise", moment, step=step))
    assert_same(weights(), weights("whole"))
    assert calls_logged("run") == calls_logged("whole")


@pytest.mark.ci
@pytest.mark.parametrize(("fault", "moment", "step"), [("kill", "after_step", 5), ("raise", "after_validation", 12)])
def test_a_call_that_rank_0_did_not_finish_is_made_again_on_all_ranks(fault, moment, step, digits):
    settings = SHORT | {"data_dir": str(digits)}
    struck = settings | {"run_dir": "run", "own_hook": ("Shrinking", {"fault": fault, "moment": moment, "step": step})}
    script = [PYTHON, PROJECT / "tests/support/train_many.py", json.dumps([struck])]
    job = run("mpirun", "--oversubscribe", "--enable-recovery", "-np", 2, *script, code=None)
    assert f"Rank 1 saved step {step}," in job.output
    train_many(2, [struck, settings | {"run_dir": "whole", "own_hook": ("Shrinking", {})}])
    assert_same(weights(), weights("whole"))
    assert calls_logged("run") == calls_logged("whole")


@pytest.mark.ci
def test_a_hook_may_take_longer_than_the_stall_timeout(digits):
    slow = ("Shrinking", {"fault": "slow", "moment": "after_step", "rank": 1, "step": 3})
    job = train_many(2, [SHORT | {"data_dir": digits, "run_dir": "run", "own_hook": slow, "stall_timeout": 3}])
    assert summary()["status"] == "finished"
    assert "has been in after_step of the hook Shrinking for 3 s" in job.output


def thawed_in_a_plain_loop(make_optimizer=reference.sgd):
    model = reference.seeded(partial(models.half_frozen, 10))
    optimizer = make_optimizer(model)
    for step, (inputs, labels) in enumerate(reference.batches(7)):
        reference.update(model, optimizer, inputs, labels, reference.rate(step))
        hooks.Thawing().after_step(SimpleNamespace(step=step + 1, rank=0, model=model))
    return model.state_dict()


def of_whole_model(groups, lr, model):
    return reference.sgd(model)


def of_trainable_parameters(groups, lr, model):
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.SGD(trainable, lr, momentum=0.9, nesterov=True, weight_decay=0.01)


@pytest.mark.parametrize("optimizer", [None, of_whole_model, of_trainable_parameters])
def test_what_a_hook_freezes_and_unfreezes_is_as_in_a_plain_loop_across_resumes(optimizer, fit):
    fit(hooks.Thawing(), "whole", {"optimizer": optimizer}, max_steps=7)
    assert_same(weights("whole"), thawed_in_a_plain_loop(), 1e-6)
    for last in (2, 3, 5, 7):
        fit(hooks.Thawing(), "run", {"optimizer": optimizer}, max_steps=last)
    assert_same(weights(), weights("whole"))


def test_an_overflow_in_an_unfrozen_layer_skips_the_step_for_all(fit):
    class Overflowing(hooks.Thawing):
        def after_step(self, run):
            super().after_step(run)
            if run.step == 2:
                run.model[1].weight.register_hook(lambda gradient: gradient * torch.inf)

    fit(Overflowing(), "before", precision="fp16", clip_grad_norm=1, max_steps=2)
    fit(Overflowing(), precision="fp16", clip_grad_norm=1, max_steps=3)
    assert_same(weights(), weights("before"))


def test_a_call_that_a_resume_made_up_for_is_not_repeated(fit):
    class Failing(hooks.Shrinking):
        def after_step(self, run):
            super().after_step(run)
            finished_calls.append(run.step)
            if run.step == 5 and len(finished_calls) == 5:
                run.model.register_forward_hook(lambda *_: 1 / 0)

    finished_calls = []
    for error in ("a passing fault", "division by zero"):
        with pytest.raises(UserError, match=error):
            fit(Failing("raise", "after_step", step=5))
    fit(Failing("raise", "after_step", step=5), max_steps=7)
    assert finished_calls == [1, 2, 3, 4, 5, 6, 7]


def test_an_unfrozen_layer_is_summed_over_the_ranks_and_all_must_unfreeze_it(digits):
    settings = SHORT | {"data_dir": digits, "run_dir": "run", "own_hook": ("Thawing", {})}
    uneven = settings | {"run_dir": "uneven", "own_hook": ("Thawing", {"only_on_rank": 1})}
    job = train_many(2, [settings | {"max_steps": 5}, settings | {"max_steps": 7}, uneven])
    assert_same(weights(), thawed_in_a_plain_loop(), 1e-6)
    assert len(job.errors) == 1 and "on some ranks and not on the others" in job.errors[0]


def with_norms(num_classes):
    model = nn.Sequential(
        nn.BatchNorm2d(1), nn.BatchNorm2d(1), nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(784, num_classes)
    )
    model[0].requires_grad_(False).eval()
    model[2].eval()
    return model


class Evaluating:
    def __init__(self, action):
        self.action = action

    def after_step(self, run):
        if run.step == 2 and self.action == "freeze the second":
            run.model[1].eval()
        elif run.step == 2 and self.action == "thaw the third":
            run.model[2].train()
        elif run.step == 2 and self.action == "thaw all":
            run.model.requires_grad_(True).train()
        elif run.step == 2:
            run.model.eval()
            run.model.train(self.action == "evaluate and train")


@pytest.mark.parametrize(
    ("action", "updates"),
    [
        ("evaluate", [0, 5, 0]),
        ("evaluate and train", [0, 5, 0]),
        ("freeze the second", [0, 2, 0]),
        ("thaw all", [3, 5, 3]),
        ("thaw the third", [0, 5, 3]),
    ],
)
def test_a_mode_that_a_hook_means_to_set_stays_and_an_evaluation_changes_none(action, updates, fit):
    for last in (3, 5):
        fit(Evaluating(action), objects={"model": with_norms}, model=None, max_steps=last)
    assert [weights()[f"{layer}.num_batches_tracked"] for layer in (0, 1, 2)] == updates
