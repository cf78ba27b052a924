"""Buckets of gradients: what goes into them, when they leave, and what Horovod does with them."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torchvision
from torch import nn

from hvdtrain.doctor import links
from hvdtrain.models.blocks import blocks
from hvdtrain.runtime import devices
from hvdtrain.runtime.gradients import buckets
from hvdtrain.runtime.gradients.buffers import StepStart
from hvdtrain.runtime.ranks import spawn
from tests.support.jobs import PYTHON, TRAIN, mpirun, run


def watch(launcher, *what):
    run(*launcher, PYTHON, "-m", "tests.support.summing", *what)
    return json.loads(Path("seen.json").read_text())


def test_resnet50_goes_in_a_few_buckets_and_compiles_in_its_blocks():
    with torch.device("meta"):
        model = torchvision.models.resnet50()
    divided = list(buckets.divide(list(model.parameters())))
    sizes = [sum(each.nbytes for each in bucket) for bucket in divided]
    assert sum(map(len, divided)) == 161 and len(divided) <= 6
    assert sizes[0] <= buckets.FIRST_LAYERS_BYTES and max(sizes) <= buckets.BUCKET_BYTES
    assert [type(block).__name__ for block in blocks(model)] == ["Bottleneck"] * 16


def test_a_bucket_keeps_each_layout_and_forgets_the_step_before():
    convolution = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
    weight, bias = convolution.parameters()
    bucket = buckets.Bucket([weight, bias], is_exact=False)
    assert [view.stride() for view in bucket.views] == [weight.stride(), bias.stride()]
    bucket.flat.fill_(float("nan"))
    for _ in range(2):
        weight.grad = weight.detach().clone()
        bucket.collect()
    assert torch.equal(bucket.views[0], 2 * weight) and not bucket.views[1].any() and bucket.used == [True, False]
    bucket.sent, bias.grad = True, torch.ones(5)
    with pytest.raises(RuntimeError, match="came twice"):
        bucket.collect()


@pytest.mark.ci
def test_buckets_leave_during_backward_and_their_sum_is_checked():
    seen = watch(mpirun(2), "overlap", "broken_sum", "out_of_memory_in_sending", "idle_wakings")
    assert seen["overlap"] == {
        "eager": ["first block", "sent", "sent", "first block", "sent"],
        "by block": ["sent", "sent", "first block", "sent"],
        "whole": ["first block", "sent", "sent", "sent"],
    }
    assert "rank 1 on" in seen["broken_sum"] and "a 1 from each of 2 ranks gave 1 to 2" in seen["broken_sum"]
    assert seen["out_of_memory_in_sending"] == ["MemoryError", 2]
    assert seen["idle_wakings"] < 400  # a second holds 1,000 of Horovod's own cycles


@pytest.mark.ci
def test_gloo_sums_small_messages_in_log_n_hops():
    """A ring talks to its two neighbours. Six ranks that halve talk to one other, and then to two."""
    seen = watch(spawn.command(6), "peers_of_small_sums")["peers_of_small_sums"]
    assert seen == {"sums": [[15], [15, 21, 27, 33, 39]], "peers": 3}


@pytest.mark.ci
def test_a_steady_step_negotiates_nothing_through_rank_0(photo_flags):
    """Horovod logs each cycle that its cache does not serve. The model has BatchNorm."""
    flags = [*photo_flags, "--global-batch-size", 4, "--batch-size", 2, "--log-steps", 2, "--max-steps", 11]
    output = run(*spawn.command(2), *TRAIN, *flags, env={"HOROVOD_LOG_LEVEL": "trace", "PYTHONUNBUFFERED": 1}).output
    start, steady = output[: output.index("step 4/")], output[output.index("step 4/") : output.index("step 10/")]
    assert "Adding messages from" in start and "Adding messages from" not in steady


def test_the_doctor_tells_eight_rails_from_one(monkeypatch):
    def median_seconds(work, repeats):
        return 4e-4 + work().nbytes / 200e9

    monkeypatch.setattr(links, "_median_seconds", median_seconds)
    world = SimpleNamespace(sum=lambda tensor, name: tensor)
    measured = links.measure_allreduce(world, SimpleNamespace(uses_nccl=True, wire="meta"))
    assert measured == pytest.approx({"latency_ms": 0.4, "gigabytes_per_second": 200}, rel=0.01)


@pytest.mark.parametrize("keep", [True, False])
def test_statistics_go_back_unless_the_device_says_to_keep_them(keep):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3))
    statistics, before = StepStart(model), [buffer.clone() for buffer in model.buffers()]
    statistics.remember()
    model(torch.randn(4, 3))
    after = [buffer.clone() for buffer in model.buffers()]
    statistics.restore_unless(torch.tensor(keep))
    assert all(map(torch.equal, model.buffers(), after if keep else before))


def test_a_broken_cudnn_is_not_taken_for_a_lack_of_memory(monkeypatch):
    def no_engine(*_):
        raise RuntimeError("GET was unable to find an engine to execute this computation")

    assert not devices.convolution_problem("fp32", torch.device("cpu"))
    monkeypatch.setattr(torch.nn.functional, "conv2d", no_engine)
    problem = devices.convolution_problem("fp32", torch.device("cpu"))
    assert "unable to find an engine" in problem and "LD_LIBRARY_PATH" in problem
    assert "unable to find an engine" in devices.surviving_out_of_memory(no_engine)[1]
