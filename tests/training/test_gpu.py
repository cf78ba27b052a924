"""The CUDA branch, on a real GPU where there is one and on the simulated one elsewhere; and choosing a device."""

import inspect
import json
import textwrap
from functools import partial
from pathlib import Path

import pytest
import torch

from hvdtrain import load_config, train
from hvdtrain.runtime.ranks.topology import Member, describe_backend, pick_device
from tests.support import gpus, jobs, models, reference
from tests.support.gpus import ON_GPU, WITH_OWN_GPU
from tests.support.jobs import PROJECT, TRAIN, assert_same, metrics, run, summary, train_many, weights
from tests.support.reference import cnn
from tests.support.using import predict

NO_TF32 = {"NVIDIA_TF32_OVERRIDE": 0}  # so that fp32 can be held to the CPU's result
ONE_AND_TWO = pytest.mark.parametrize("ranks", [1, 2])
STEPS = 10
DIGITS = reference.SETTINGS | {"max_steps": STEPS}
PHOTOS = {
    "config": "resnet50-v2.yaml",
    "model": "tests.support.models:convolutional",
    "image_size": 32,
    "global_batch_size": 12,
    "epochs": 2,
    "num_workers": 0,
}


plain_loop = partial(reference.train, steps=STEPS)


def on_gpus(ranks):
    """Stands for `python`, with a GPU for each rank."""
    return [*jobs.ranks(ranks), *WITH_OWN_GPU] if ranks > 1 else ON_GPU


def train_on_gpus(ranks, runs):
    """`runs` has the settings for each run folder, or pairs of the two where a folder comes twice."""
    pairs = runs.items() if isinstance(runs, dict) else runs
    settings = [{"device": "cuda", "run_dir": name} | each for name, each in pairs]
    job = train_many(ranks, settings, python=WITH_OWN_GPU if ranks > 1 else ON_GPU, env=NO_TF32)
    assert "raised in" not in job.output, job.output
    assert backends(job) == {"NCCL" if ranks > 1 else "none"}, job.output
    return job


def backends(job):
    """From the table of ranks that each run prints."""
    return {line.split()[-1] for line in job.output.splitlines() if "  cuda:" in line}


def call_on_gpu(function):
    """In a process of its own, since the simulation cannot be undone and CUDA cannot be stopped."""
    source = textwrap.dedent(inspect.getsource(function))
    Path("script.py").write_text(f"import pytest, torch\n{source}\n{function.__name__}()")
    run(*ON_GPU, "script.py")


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


@pytest.mark.gpu
@ONE_AND_TWO
@pytest.mark.ci
def test_every_precision_agrees_with_a_plain_loop(ranks, digits):
    base = DIGITS | {"data_dir": digits, "clip_grad_norm": 0.1, "batch_size": 25}
    runs = {each: base | {"precision": each} for each in ("fp32", "fp16", "bf16")}
    job = train_on_gpus(ranks, runs | {"auto": base | {"precision": "auto", "max_steps": 1}})
    expected = plain_loop(cnn, clip=0.1)
    assert_same(weights("fp32"), expected, 1e-4)
    for half in ("fp16", "bf16"):
        assert_same(weights(half), expected, 1e-3)
        assert summary(half)["checksum"] != summary("fp32")["checksum"]
        assert summary(half)["val_loss"] == pytest.approx(summary("fp32")["val_loss"], rel=0.02)
    assert job.output.count("parameters, fp32") == 1  # so auto chose half precision


@pytest.mark.gpu
@pytest.mark.slow
def test_a_user_s_parts_give_the_cpu_s_weights(digits):
    own = {"model": "TwoHeads", "loss": "Taught", "optimizer": "NoisyMomentum", "transform": "jitter"}
    base = DIGITS | {kind: f"tests.support.parts:{name}" for kind, name in own.items()}
    base |= {"data_dir": digits, "label_smoothing": 0, "mixup": 1}
    half = base | {"precision": "fp16"}
    shipped = half | {"loss": "bce", "loss_options": {"class_weights": "balanced"}, "optimizer": "lamb"}
    job = train_on_gpus(1, [("run", base | {"max_steps": 4}), ("run", base), ("half", half), ("shipped", shipped)])
    assert "WARNING: The " not in job.output
    train(load_config("mnist.yaml", **base, device="cpu", run_dir="cpu"))
    assert_same(weights(), weights("cpu"), 1e-4)
    assert_same(weights("half"), weights("cpu"), 1e-2)


@pytest.mark.gpu
@ONE_AND_TWO
@pytest.mark.slow
def test_a_deterministic_run_resumes_bit_for_bit(ranks, photos):
    base = PHOTOS | {"data_dir": photos, "deterministic": True, "precision": "fp16", "ema_steps": 1}
    job = train_on_gpus(ranks, [("whole", base), ("run", base | {"max_steps": 5}), ("run", base)])
    assert "from step 5" in job.output and summary()["step"] == 8
    assert_same(weights(), weights("whole"))
    assert summary()["val_loss"] == summary("whole")["val_loss"]


@pytest.mark.gpu
@ONE_AND_TWO
@pytest.mark.ci
def test_a_step_waits_only_for_the_loss_of_the_step_before(ranks, digits):
    base = {"data_dir": digits, "device": "cuda", "precision": "fp16", "clip_grad_norm": 1, "mixup": 0.2}
    base |= {"global_batch_size": 16 * ranks, "batch_size": 8, "max_steps": 7}  # two passes a step
    runs = {
        "sgd": {"ema_half_life": 2, "ema_steps": 1},
        "adamw": {"optimizer": "adamw", "lr": 1e-3, "precision": "bf16"},
        "lars": {"optimizer": "lars", "fp16_allreduce": True},
        "control": {"reads_a_score": True},
    }
    settings = json.dumps([base | each | {"run_dir": name} for name, each in runs.items()], default=str)
    run(*on_gpus(ranks), PROJECT / "tests/support/count_waits.py", settings)
    steady = range(6, 12)  # in passes: from the end of step 3's to the end of step 6's
    for name in runs:
        for rank in range(ranks):
            seen = json.loads(Path(name, f"waits-{rank}.json").read_text())
            drains = [drain["where"] for drain in seen["drains"] if drain["at"] in steady]
            events = [(event["at"], event["recorded_at"]) for event in seen["events"] if event["at"] in steady]
            assert seen["passes"] == 14
            assert len(drains) == (len(steady) if name == "control" else 0), (name, drains)
            assert events == [(queued, queued - 2) for queued in steady[::2]], name
            # Ranks must wait for the sums, and so for the backward that makes them.
            assert [at for at in seen["polls"] if at in steady] == (list(steady[::2]) if ranks > 1 else []), name


@pytest.mark.gpu
@ONE_AND_TWO
@pytest.mark.slow
def test_the_probe_keeps_to_a_limit_and_a_pass_that_is_too_large_shrinks(ranks, digits):
    limit_mib = 400 if ranks == 1 else 1000  # the probe sets some aside for NCCL
    probed = {
        "data_dir": digits,
        "model": "tests.support.models:Hoarding",
        "global_batch_size": 64 * ranks,
        "max_steps": 2,
    }
    hungry = DIGITS | {"data_dir": digits, "lr": 0.005, "memory_limit": "2GiB"}
    places = ("forward" if ranks == 1 else "backward", "validation")
    runs = {"probed": probed | {"memory_limit": f"{limit_mib}MiB"}} | {
        where: hungry | {"own_model": ("Hungry", {"where": where, "rank": ranks - 1, "fits": 16, "after": 8})}
        for where in places
    }
    job = train_on_gpus(ranks, runs)
    probing, _, recovering = job.output.partition("Finished at step 2:")
    assert 8 < summary("probed")["batch_size"] < 64 and "ran out" not in probing, job.output
    assert 100 < metrics("probed", "memory_mib")[-1]["memory_mib"] <= limit_mib
    assert "ran out of memory in step 9" in recovering and "ran out of memory in validation" in recovering
    for where in places:
        assert_same(weights(where), plain_loop(lambda: models.Hungry(10), lr_factor=0.1), 1e-4)
        assert summary(where)["val_samples"] == 101


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.hardware)])  # NCCL's ring differs at 3
@pytest.mark.ci
def test_nccl_between_ranks_gives_the_weights_of_a_plain_loop(ranks, digits):
    base = DIGITS | {"data_dir": digits, "batch_size": 13}
    gossip = base | {"sync": "gossip", "max_steps": 5}
    runs = {
        "plain": base,
        "half-wire": base | {"fp16_allreduce": True, "clip_grad_norm": 0.1},
        "branching": base | {"own_model": ("Branching", {}), "global_batch_size": 6, "batch_size": 1},
        "gossip": gossip,
        "gossip-on-cpu": gossip | {"device": "cpu"},
    }
    train_on_gpus(ranks, runs)
    assert_same(weights("plain"), plain_loop(cnn), 1e-4)
    assert_same(weights("half-wire"), plain_loop(cnn, clip=0.1), 1e-4)
    assert_same(weights("branching"), plain_loop(lambda: models.Branching(10), size=6), 1e-4)
    assert_same(weights("gossip"), weights("gossip-on-cpu"), 1e-4)


@pytest.mark.gpu
@pytest.mark.slow
def test_four_ranks_of_horovodrun_share_one_gpu_through_host_memory(digits):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in DIGITS.items()]
    command = ["horovodrun", "-np", 4, *ON_GPU, TRAIN[1], "--config", "mnist.yaml", "--data-dir", digits, *flags]
    job = run(*command, "--run-dir", "run", env=gpus.only_one() | NO_TF32)
    assert "Ranks share a GPU" in job.output and backends(job) in ({"MPI"}, {"Gloo"}), job.output
    assert_same(weights(), plain_loop(cnn), 1e-4)


@pytest.mark.gpu
@pytest.mark.slow
def test_resnet50_trains_on_jpegs(photos):
    flags = ["--config", "resnet50.yaml", "--data-dir", photos, "--image-size", 32, "--global-batch-size", 8]
    if not gpus.REAL:  # loader processes and the probe would double the time
        flags += ["--num-workers", 0, "--batch-size", 4]
    job = run(*on_gpus(2), TRAIN[1], *flags, "--max-steps", 2, "--run-dir", "run")
    assert backends(job) == {"NCCL"} and "All 2 ranks hold the same weights" in job.output, job.output
    assert (summary()["step"], summary()["val_samples"]) == (2, 15)
    assert weights()["layer4.2.bn3.num_batches_tracked"] == 4  # two steps of two micro-batches


@pytest.mark.gpu
@pytest.mark.ci
def test_evaluate_and_predict_agree_with_the_cpu(photos):
    settings = PHOTOS | {"data_dir": photos, "device": "cpu", "precision": "fp32", "run_dir": "run"}
    train(load_config(settings.pop("config"), **settings))
    for ranks in (1, 2):
        command = ["-m", "hvdtrain", "evaluate", "run", "--device", "cuda", "--output", f"{ranks}.json"]
        run(*on_gpus(ranks), *command, env=NO_TF32)
        report = json.loads(Path(f"{ranks}.json").read_text())
        assert (report["val_top1"], report["val_samples"]) == (summary()["val_top1"], 15)
        assert report["val_loss"] == pytest.approx(summary()["val_loss"], rel=1e-4)

    image = str(min((photos / "val/n02").iterdir()))
    output = run(*ON_GPU, "-m", "hvdtrain", "predict", "run", image, "--device", "cuda", "--json", env=NO_TF32).output
    on_gpu, on_cpu = (
        {each["class"]: each["probability"] for each in result["predictions"]}
        for result in (
            *json.loads(output[output.index("[\n") :]),
            *predict("run", [image], load_config(device="cpu"), 3),
        )
    )
    assert on_gpu == pytest.approx(on_cpu, abs=1e-4)


@pytest.mark.gpu
def test_batches_copied_ahead_arrive_whole_while_the_device_is_busy():
    def check():
        from hvdtrain.data.loading.loader import Batch
        from hvdtrain.data.loading.transfer import copied_ahead

        images = (torch.full((32, 224, 224, 3), n, dtype=torch.uint8).pin_memory() for n in range(30))
        seen = []
        for batch in copied_ahead((Batch.of(each, torch.zeros(32)) for each in images), torch.device("cuda", 0)):
            torch.cuda._sleep(10_000_000)
            seen.append(torch.stack([batch.images.min(), batch.images.max()]))
        assert seen[0].is_cuda and torch.stack(seen).tolist() == [[n, n] for n in range(30)]

    call_on_gpu(check)


@pytest.mark.gpu
def test_the_device_refuses_mixed_tensors_counts_bytes_and_copies_late():
    """Holds the simulation to CUDA's behaviour, by running on both."""

    def check():
        block = torch.ones(2**20, device="cuda")
        view, before = block[:4], torch.cuda.memory_allocated()
        with pytest.raises(RuntimeError, match="same device"):
            view + torch.ones(4)
        del block
        assert torch.cuda.memory_allocated() == before
        del view
        assert torch.cuda.memory_allocated() == before - 2**22

        torch.cuda.set_per_process_memory_fraction(2**26 / torch.cuda.mem_get_info()[1])
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**27, dtype=torch.uint8, device="cuda")

        source, target, copied = torch.ones(1, device="cuda"), torch.zeros(1, pin_memory=True), torch.cuda.Event()
        torch.cuda._sleep(2_000_000_000)
        target.copy_(source, non_blocking=True)
        copied.record()
        assert target.item() != 1
        copied.synchronize()
        assert target.item() == 1

    call_on_gpu(check)


@pytest.mark.hardware
@pytest.mark.parametrize(("fault", "named"), [("raise", "the model is unwell"), ("stuck", "stuck in computing")])
def test_a_rank_that_fails_under_nccl_ends_the_job_and_is_named(fault, named, photo_flags):
    flags = [*photo_flags, "--batch-size", 6, "--stall-timeout", 15]
    job = run(*on_gpus(2), TRAIN[1], *flags, env={"FAULT": f"{fault} 1 3"}, code=1)
    assert len(job.errors) == 1 and "rank 1 on" in job.errors[0] and named in job.errors[0]
