"""hvdtrain.open_run: what it keeps for a loop, and how it answers a broken contract."""

import copy
import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import hvdtrain
from hvdtrain import UserError, open_run
from hvdtrain.runtime.supervision.heartbeat import Phase
from tests.support import gpus
from tests.support.jobs import HVDTRAIN, assert_same, metrics, ranks, run, saved_steps, summary
from tests.support.own_loop import __file__ as EXAMPLE

DATA = TensorDataset(torch.linspace(-1, 1, 96).view(24, 4), torch.linspace(0, 1, 24).view(24, 1))
X, Y = DATA[:8]


def made():
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    return model, optimizer, lambda x, y: (model(x) - y).square().mean()


def stop():
    os.kill(os.getpid(), signal.SIGUSR1)


def train_epochs(folder, stops_at=None):
    """Its schedulers step at both ends of an epoch, and it keeps a dict."""
    with open_run(folder, micro_batch_size=3, threads=1) as run:
        model, optimizer, loss_of = made()
        first, last = (torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma) for gamma in (0.9, 0.5))
        seen = {"losses": []}
        loader = run.loader(DATA, 8)
        run.restore(model=model, optimizer=optimizer, first=first, last=last, seen=seen)
        for epoch in run.epochs(3):
            first.step()
            seen["sum"] = 0
            for batch in loader:
                if stops_at == len(seen["losses"]):
                    stop()
                seen["losses"].append(run.backward(model, loss_of, batch).item())
                seen["sum"] += seen["losses"][-1]
                optimizer.step()
            last.step()
            run.log(epoch_sum=seen["sum"])
            if stops_at == f"validation {epoch}":
                stop()
            run.log(score=run.evaluate(loss_of, DATA, batch_size=5).mean() + torch.rand(()))
    return model.state_dict(), seen


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("stops_at", [0, 2, 4, 8, "validation 0", "validation 2"])
def test_a_stop_anywhere_resumes_to_the_same_end(stops_at):
    whole, seen = train_epochs("whole")
    with pytest.raises(SystemExit, match="75"):
        train_epochs("run", stops_at)
    assert summary()["status"] == "stopped"
    for _ in range(2):  # the second finds it finished
        ours, our_seen = train_epochs("run")
        assert_same(ours, whole)
        assert our_seen == seen and len(seen["losses"]) == 9 and metrics() == metrics("whole")


def test_a_loop_that_was_left_by_break_stays_finished_until_it_gets_another_length(hvdtrain):
    def steps_taken(length):
        taken = []
        with open_run("run") as run:
            model, optimizer, loss_of = made()
            run.restore(model=model, optimizer=optimizer)
            for step in run.steps(length):
                run.log(loss=run.backward(model, loss_of, X, Y))
                optimizer.step()
                taken.append(step)
                if step == 2:
                    break
        return taken

    assert [steps_taken(length) for length in (5, 5, 6)] == [[0, 1, 2], [], [3, 4, 5]]
    status = json.loads(hvdtrain("status", "run", "--json").out)
    assert (status["status"], status["step"], status["last_step"]) == ("finished", 6, 6)
    assert "open_run" in hvdtrain("train", "--config", "mnist", "--synthetic", "--run-dir", "run", code=2).err


def train_with_habits(folder, stops_at=None):
    """It unfreezes once, sets a NumPy learning rate, logs at the top of an epoch, and cuts its epochs short."""
    with open_run(folder, micro_batch_size=4, threads=1) as run:
        model, optimizer, loss_of = made()
        model[0].requires_grad_(False)
        scale = {"lr": np.float64(0.01)}
        run.restore(model=model, optimizer=optimizer, scale=scale)
        for epoch in run.epochs(4):
            if epoch == 1:
                model[0].requires_grad_()
                model[1].eval()
            run.log(top=run.evaluate(loss_of, X, Y).mean())
            for batch in run.loader(DATA, 8):
                if run.step == 2 * epoch + 2:
                    break
                if stops_at == run.step:
                    stop()
                optimizer.param_groups[0]["lr"] = scale["lr"] * np.cos(run.step / 10)
                run.backward(model, loss_of, batch)
                optimizer.step()
            scale["lr"] /= 2
            if stops_at == f"validation {epoch}":
                stop()
            run.log(score=run.evaluate(loss_of, X, Y).mean() + torch.rand(()))
    return model.state_dict()


@pytest.mark.parametrize("stops_at", [4, "validation 1"])
def test_a_loop_with_other_habits_resumes_to_the_same_end(stops_at):
    whole = train_with_habits("whole")
    with pytest.raises(SystemExit, match="75"):
        train_with_habits("run", stops_at)
    assert_same(train_with_habits("run"), whole)
    assert metrics() == metrics("whole") and summary()["step"] == 8


@pytest.mark.parametrize("ending", ["break", "exit", "raise"])
def test_the_checkpoint_has_the_weights_with_which_the_loop_was_left(ending):
    with suppress(SystemExit, UserError), open_run("run") as run:
        model, optimizer, loss_of = made()
        model.register_buffer("mask", torch.tensor([-torch.inf]))
        run.restore(model=model, optimizer=optimizer)
        for step in run.steps(9):
            run.backward(model, loss_of if step < 3 else None, X, Y)
            optimizer.step()
            left = copy.deepcopy(model.state_dict())
            if step == 2 and ending == "exit":
                sys.exit()
            if step == 2 and ending == "break":
                break
        nn.init.zeros_(model[0].weight)
    assert_same(torch.load("run/checkpoints/step-000000003.pt")["model"], left)


def test_evaluate_gives_each_sample_once_and_in_order():
    with open_run("run") as run:
        run.restore(model=made()[0])
        assert torch.equal(run.evaluate(lambda x, y: x, DATA, batch_size=7), DATA.tensors[0])
        assert run.evaluate(lambda y: y.mean(), DATA.tensors[1], batch_size=7).mean() == pytest.approx(0.5)
        numbers = [1, 2]
        for collate, expected in ((None, [1, 2]), (lambda batch: 10 * torch.tensor(batch), [10, 20, 30])):
            assert run.evaluate(torch.clone, numbers, collate_fn=collate).tolist() == expected
            numbers.append(3)


@pytest.mark.parametrize(("size", "recovers"), [("auto", True), (8, False)])
def test_running_out_of_memory_halves_only_a_size_that_nobody_gave(size, recovers):
    def train(folder, fits):
        with open_run(folder, micro_batch_size=size) as run:
            model = nn.Linear(4, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

            def loss_of(x, y):
                if len(x) > fits and len(metrics(folder)) > 1:
                    raise torch.OutOfMemoryError("CUDA out of memory.")
                return (model(x) - y).square().mean()

            run.restore(model=model, optimizer=optimizer)
            for _ in run.epochs(2):
                for batch in run.loader(DATA, 8):
                    run.log(loss=run.backward(model, loss_of, batch))
                    optimizer.step()
        return model.state_dict()

    if recovers:
        assert_same(train("run", fits=2), train("whole", fits=8), 1e-6)
        assert summary()["micro_batch_size"] == 2
    else:
        with pytest.raises(UserError, match="give open_run micro_batch_size=4"):
            train("run", fits=2)
        assert saved_steps() == [2]


def test_the_summary_records_each_resume_with_another_micro_batch_size():
    for steps, size in ((1, 4), (2, 2), (3, 2), (4, 8)):
        with open_run("run", micro_batch_size=size) as run:
            model, optimizer, loss_of = made()
            run.restore(model=model, optimizer=optimizer)
            for _ in run.steps(steps):
                run.backward(model, loss_of, X, Y)
                optimizer.step()
    assert summary()["micro_batch_size_changed_at"] == [1, 3]


def test_the_summary_records_a_change_that_affects_only_a_later_global_batch():
    for steps, size in ((1, 4), (2, 2)):
        with open_run("run", micro_batch_size=size) as run:
            model, optimizer, loss_of = made()
            run.restore(model=model, optimizer=optimizer)
            for _ in run.steps(steps):
                run.backward(model, loss_of, X[:2], Y[:2])
                optimizer.step()
                run.backward(model, loss_of, X, Y)
                optimizer.step()
    assert summary()["micro_batch_size_changed_at"] == [1]


def test_status_advises_no_flag_of_the_trainer(hvdtrain):
    with open_run("run") as run:
        run.restore(model=made()[0])
    lease = next(Path("run/logs").glob("*/lease.json"))
    lease.write_text(json.dumps(json.loads(lease.read_text()) | {"seconds_by_phase": {Phase.WAITING: 1}}))
    advice = json.loads(hvdtrain("status", "run", "--json").out)["advice"]
    assert "Ranks wait for each other" in advice and "--" not in advice


def forgets_the_optimizer(run, model, optimizer, loss_of):
    run.restore(model=model)
    for _ in run.steps(2):
        run.backward(model, loss_of, X, Y)
        optimizer.step()


def forgets_the_scheduler(run, model, optimizer, loss_of):
    _scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    run.restore(model=model, optimizer=optimizer)


def forgets_a_model(run, model, optimizer, loss_of):
    run.restore(head=model[2], optimizer=optimizer)


def calls_backward_itself(run, model, optimizer, loss_of):
    run.restore(model=model, optimizer=optimizer)
    for _ in run.steps(2):
        loss_of(X, Y).backward()
        optimizer.step()


def accumulates(run, model, optimizer, loss_of):
    run.restore(model=model, optimizer=optimizer)
    for _ in run.steps(2):
        run.backward(model, loss_of, X, Y)


def accumulates_with_a_scaler(run, model, optimizer, loss_of):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)  # so that it skips its first updates
    run.restore(model=model, optimizer=optimizer, scaler=scaler)
    for step in run.steps(4):
        run.backward(model, lambda x, y: 1e6 * loss_of(x, y), X, Y, scaler=scaler)
        if step < 2:
            scaler.step(optimizer)
            scaler.update()
        assert step < 3


def gives_a_list_of_images(run, model, optimizer, loss_of):
    run.restore(model=model, optimizer=optimizer)
    for _ in run.steps(1):
        run.backward(model, loss_of, list(X))


def unpacks_a_batch(run, model, optimizer, loss_of):
    run.restore(model=model, optimizer=optimizer)
    for _ in run.epochs(1):
        for _x, _y in run.loader(DATA, 8):
            pass


def gives_unlike_rows(run, model, optimizer, loss_of):
    run.restore(model=model, optimizer=optimizer)
    for _ in run.steps(1):
        run.backward(model, loss_of, X, Y[:3])


def never_restores(run, model, optimizer, loss_of):
    run.steps(1)


def keeps_an_array(run, model, optimizer, loss_of):
    run.restore(model=model, best={"scores": X.numpy()})


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        (forgets_the_optimizer, "An optimizer, Adam, is not registered"),
        (forgets_the_scheduler, "StepLR sets the learning rate, and is not registered"),
        (forgets_a_model, "a module that is not registered"),
        (calls_backward_itself, "in place of loss.backward"),
        (accumulates, "replaces the gradients"),
        (accumulates_with_a_scaler, "replaces the gradients"),
        (gives_a_list_of_images, "type list cannot be cut"),
        (unpacks_a_batch, "cannot be unpacked"),
        (gives_unlike_rows, "3 and 8 rows"),
        (never_restores, "First call run.restore"),
        (keeps_an_array, "best, in run.restore.., holds numpy"),
    ],
)
def test_a_broken_contract_is_named(loop, words):
    with pytest.raises(UserError, match=words), open_run("run") as run:
        loop(run, *made())
    assert summary()["stop_reason"] == "bad_input"


@pytest.mark.parametrize(
    ("settings", "names", "batch_size", "words"),
    [
        ({"seed": 1}, ["model"], 8, "began with seed=0"),
        ({}, ["net"], 8, "has saved model"),
        ({}, ["model"], 6, "in batches of 8"),
        ({"lr": 1}, ["model"], 8, "open_run has no setting lr"),
    ],
)
def test_a_resume_of_another_run_is_refused(settings, names, batch_size, words):
    def train(epochs, settings, names, batch_size):
        with hvdtrain.open_run("run", **settings) as run:
            model, _, loss_of = made()
            run.restore(**dict.fromkeys(names, model))
            for _ in run.epochs(epochs):
                for batch in run.loader(DATA, batch_size):
                    run.backward(model, loss_of, batch)

    train(1, {}, ["model"], 8)
    with pytest.raises(UserError, match=words):
        train(2, settings, names, batch_size)
    assert saved_steps() == [3]


DRIFTING = """
import torch, hvdtrain
with hvdtrain.open_run("run") as run:
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * (1 + run.rank))
    run.restore(model=model, optimizer=optimizer)
    for step in run.steps(2):
        run.backward(model, lambda x: model(x).mean(), torch.ones(4, 2))
        optimizer.step()
"""


@pytest.mark.ci
def test_ranks_whose_weights_differ_are_named_and_save_nothing():
    Path("script.py").write_text(DRIFTING)
    job = run(*HVDTRAIN, "launch", "-np", 2, "script.py", env={"HVDTRAIN_MAX_RETRIES": 0}, code=1)
    assert len(job.errors) == 1 and "drifted apart" in job.errors[0] and not saved_steps()


@pytest.mark.ci
def test_loader_processes_change_no_bit():
    for workers in (0, 2):
        run(
            *HVDTRAIN,
            "launch",
            "-np",
            2,
            EXAMPLE,
            "segmentation",
            json.dumps({"num_workers": workers, "micro_batch_size": 5}),
        )
        Path("run").rename(f"workers-{workers}")
    assert metrics("workers-0") == metrics("workers-2")


@pytest.mark.ci
@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gan", "segmentation"])
def test_a_loop_runs_on_a_gpu(name):
    job = run(*ranks(2), *gpus.WITH_OWN_GPU, EXAMPLE, name, '{"micro_batch_size": 5}')
    assert "cuda:0" in job.output and summary()["status"] == "finished"
