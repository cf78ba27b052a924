"""The CUDA path. Marked tests skip without a GPU; choosing a device is tested everywhere."""

import warnings

import pytest
import torch

from hvdtrain import UserError, load_config, train
from hvdtrain.cluster.layout import Member, describe_backend, pick_device
from hvdtrain.data.loader import Batch
from hvdtrain.training.devices import copied_ahead
from tests.support import models, reference
from tests.support.jobs import TRAIN, WITH_OWN_GPU, assert_same, mpirun, run, summary, train_many, weights
from tests.support.reference import cnn

NO_TF32 = {"NVIDIA_TF32_OVERRIDE": 0}  # so that fp32 can be held to the CPU's result


@pytest.mark.parametrize(
    ("local_rank", "gpus", "device"), [(3, 8, "cuda:3"), (3, 1, "cuda:0"), (3, 2, "cuda:1"), (3, 0, "cpu")]
)
def test_the_device_follows_the_local_rank(local_rank, gpus, device):
    assert str(pick_device("auto", local_rank, gpus)) == device
    assert str(pick_device("cpu", local_rank, gpus)) == "cpu"


def test_nccl_is_used_only_where_it_can_be():
    def members(*gpus):
        return [Member(f"node{n // 2}", n, "", (0,), "cuda:0", gpu, "ib0", "InfiniBand") for n, gpu in enumerate(gpus)]

    assert describe_backend(members("a", "b", "c"), "MPI", True) == "NCCL"
    assert describe_backend(members("a", "a"), "MPI", True) == "MPI"
    assert describe_backend(members("a", "b"), "Gloo", False) == "Gloo"
    with pytest.raises(UserError, match="Rank 2 on node1 sees no GPU"):
        describe_backend(members("a", "b", ""), "MPI", True)
    with pytest.raises(UserError, match="sees no GPU"):
        pick_device("cuda", 0, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_every_precision_agrees_with_a_plain_loop(ranks, digits):
    base = reference.SETTINGS | {"data_dir": digits, "device": "cuda", "clip_grad_norm": 0.1, "batch_size": 7}
    train_many(ranks, [base | {"precision": each, "run_dir": each} for each in ("fp32", "fp16", "bf16")])
    for precision in ("fp32", "fp16", "bf16"):
        assert_same(weights(precision), reference.train(cnn, clip=0.1), 2e-3)


@pytest.mark.gpu
def test_a_deterministic_run_resumes_bit_for_bit(photos):
    base = {"config": "resnet50-v2.yaml", "data_dir": photos, "model": "resnet18", "image_size": 64, "epochs": 3}
    base |= {"global_batch_size": 12, "deterministic": True, "precision": "fp16", "ema_steps": 1}
    train_many(1, [base | {"run_dir": "whole"}, base | {"run_dir": "run", "max_steps": 5}, base | {"run_dir": "run"}])
    assert_same(weights(), weights("whole"))


@pytest.mark.gpu
def test_batches_copied_ahead_arrive_whole_while_the_device_is_busy():
    batches = (
        Batch(torch.full((64, 224, 224, 3), n, dtype=torch.uint8).pin_memory(), torch.zeros(64)) for n in range(30)
    )
    seen = []
    for batch in copied_ahead(batches, torch.device("cuda", 0)):
        torch.cuda._sleep(10_000_000)
        seen.append(torch.stack([batch.images.min(), batch.images.max()]))
    assert torch.stack(seen).tolist() == [[n, n] for n in range(30)]


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "lars"])
def test_a_step_waits_for_the_device_once(optimizer, digits):
    def waits(steps):
        settings = {"precision": "fp16", "clip_grad_norm": 1, "mixup": 0.2, "global_batch_size": 16, "batch_size": 8}
        config = load_config("mnist.yaml", data_dir=digits, optimizer=optimizer, max_steps=steps, **settings)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                train(config, model=models.tiny)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(warning.message) for warning in caught)

    waits(1)
    assert waits(15) - waits(5) == 10


@pytest.mark.gpu
def test_the_probe_keeps_to_a_limit_and_a_pass_that_is_too_large_shrinks():
    flags = ["--config", "resnet50.yaml", "--synthetic", "--global-batch-size", 256, "--max-steps", 3]
    job = run(*TRAIN, *flags, "--memory-limit", "3GiB", "--run-dir", "run")
    assert 16 < summary()["batch_size"] < 128 and "ran out" not in job.output
    huge = ["--global-batch-size", 2048, "--batch-size", 2048, "--precision", "fp32", "--max-steps", 1]
    assert "ran out of memory" in run(*TRAIN, *flags, *huge).output


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 3])
def test_nccl_between_ranks_gives_the_weights_of_a_plain_loop(ranks, digits):
    base = reference.SETTINGS | {"data_dir": digits, "precision": "fp32", "batch_size": 7}
    hungry = {"own_model": ("Hungry", {"where": "backward", "rank": 1, "fits": 12, "after": 3}), "lr": 0.005}
    gossip = base | {"sync": "gossip", "max_steps": 9}
    runs = {
        "plain": base,
        "half-wire": base | {"fp16_allreduce": True, "clip_grad_norm": 0.1},
        "branching": base | {"own_model": ("Branching", {}), "global_batch_size": 6, "batch_size": 1},
        "hungry": base | hungry | {"batch_size": 25},
        "gossip": gossip,
        "gossip-on-cpu": gossip | {"device": "cpu"},
    }
    job = train_many(ranks, [each | {"run_dir": name} for name, each in runs.items()], python=WITH_OWN_GPU, env=NO_TF32)
    assert job.output.count(" NCCL\n") == ranks * (len(runs) - 1) and job.output.count("ran out of memory") == 1
    assert_same(weights("plain"), reference.train(cnn), 1e-4)
    assert_same(weights("half-wire"), reference.train(cnn, clip=0.1), 1e-4)
    assert_same(weights("branching"), reference.train(lambda: models.Branching(10), size=6), 1e-4)
    assert_same(weights("hungry"), reference.train(lambda: models.Hungry(10), lr_factor=0.1), 1e-4)
    assert_same(weights("gossip"), weights("gossip-on-cpu"), 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("fault", "named"), [("raise", "the model is unwell"), ("stuck", "stuck in computing")])
def test_a_rank_that_fails_under_nccl_ends_the_job_and_is_named(fault, named, photo_flags):
    flags = [*photo_flags, "--batch-size", 6, "--stall-timeout", 15]
    job = run(*mpirun(2), *WITH_OWN_GPU, TRAIN[1], *flags, env={"FAULT": f"{fault} 1 3"}, code=1)
    assert len(job.errors) == 1 and "rank 1 on" in job.errors[0] and named in job.errors[0]
