"""A job that has GPUs uses them, and NCCL between them, unless the user asked otherwise."""

import os
from pathlib import Path

import pytest
import torch

from hvdtrain import UserError, load_config, train
from hvdtrain.commands import launch
from hvdtrain.runtime.options import RuntimeOptions
from hvdtrain.runtime.ranks.checks import host_memory
from hvdtrain.runtime.ranks.grants import granted_gpus
from hvdtrain.runtime.ranks.topology import Member, Topology, why_no_gpu
from tests.support.samples import write_files

IMAGE = {"NVIDIA_VISIBLE_DEVICES": "all"}


@pytest.mark.parametrize(
    ("env", "has_device_files", "granted"),
    [
        ({}, True, False),
        ({"SLURM_STEP_GPUS": "0"}, False, True),
        ({"SLURM_JOB_GPUS": "2,3", "CUDA_VISIBLE_DEVICES": ""}, False, True),
        ({"SLURM_GPUS_ON_NODE": "4"}, False, True),
        ({"SLURM_GPUS_ON_NODE": "0"}, True, False),
        ({"CUDA_VISIBLE_DEVICES": "0"}, False, True),
        *(({"CUDA_VISIBLE_DEVICES": hidden} | IMAGE, True, False) for hidden in ("", "-1", "NoDevFiles")),
        ({"NVIDIA_VISIBLE_DEVICES": "GPU-8f6b"}, False, True),
        ({"NVIDIA_VISIBLE_DEVICES": "void"}, False, False),
        (IMAGE, False, False),
        (IMAGE, True, True),
        (IMAGE | {"SLURM_JOB_ID": "7"}, True, False),
    ],
)
def test_what_counts_as_a_grant(env, has_device_files, granted):
    root = write_files(Path("node"), {"dev/nvidia0" if has_device_files else "dev/null": ""})
    assert bool(granted_gpus(env, root)) == granted


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that sees no GPU")
def test_granted_gpus_that_torch_cannot_use_are_an_error_with_its_reason(digits):
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    settings = {"data_dir": digits, "max_steps": 1, "run_dir": "run"}
    with pytest.raises(UserError, match=r"CUDA_VISIBLE_DEVICES=0.*(for CPUs only|for CUDA \d.* says).*--device cpu"):
        train(load_config("mnist.yaml", **settings))
    train(load_config("mnist.yaml", device="cpu", **settings))
    assert Path("run/model.safetensors").exists()


def test_an_old_driver_is_named(monkeypatch):
    def old_driver():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update your GPU")

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", old_driver)
    assert '"The NVIDIA driver on your system is too old (found version 12040)"' in why_no_gpu()


@pytest.mark.parametrize(
    ("gpus", "backend", "in_slurm", "settings", "levels"),
    [
        ("ab", "NCCL", True, {}, []),
        ("a", "none", True, {}, []),
        ("aa", "MPI", False, {}, ["warning"]),
        ("aa", "MPI", True, {}, ["error"]),
        ("abcc", "MPI", True, {}, ["error"]),
        ("aa", "MPI", True, {"host_allreduce": True}, ["warning"]),
        ("ab", "Gloo", False, {}, ["error"]),
        ("ab", "Gloo", False, {"host_allreduce": True}, ["warning"]),
        ("abcd", "Gloo", False, {"host_allreduce": True, "require_infiniband": True}, ["error"]),
    ],
)
def test_sums_through_host_memory_must_be_asked_for(gpus, backend, in_slurm, settings, levels):
    os.environ.update({"SLURM_JOB_ID": "7"} if in_slurm else {})
    members = [Member(f"node{n // 2}", n, "", (0,), "cuda:0", gpu, "ib0", "InfiniBand") for n, gpu in enumerate(gpus)]
    last_rank = Topology(members, len(members) - 1, backend)
    assert [finding.level for finding in host_memory(RuntimeOptions(**settings), last_rank)] == levels


@pytest.mark.parametrize(
    ("env", "start"),
    [
        ({"SLURM_GPUS_PER_TASK": "1"}, "env -u SLURM_GPUS_PER_TASK -u SLURM_TRES_PER_TASK srun --mpi"),
        ({"SLURM_TRES_PER_TASK": "gres:gpu:1"}, "env -u SLURM_GPUS_PER_TASK -u SLURM_TRES_PER_TASK srun --mpi"),
        (
            {"SLURM_TRES_PER_TASK": "cpu=14,gres/gpu=1", "SLURM_TRES_BIND": "gres/gpu:per_task:1"},
            "srun --gpu-bind=none --mpi",
        ),
        ({"SLURM_TRES_PER_TASK": "cpu=14", "SLURM_GPUS_PER_NODE": "4"}, "srun --mpi"),
    ],
)
def test_srun_is_kept_from_hiding_gpus_from_nccl(env, start, capsys):
    os.environ.update(env)
    launch.main(["--launcher", "srun", "--mpi", "none", "--dry-run", "--config", "mnist.yaml"], signals=None)
    assert capsys.readouterr().out.startswith(start) and os.environ["SLURM_OOM_KILL_STEP"] == "0"
