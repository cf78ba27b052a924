"""Whether a scheduler, a container or the user gave this job GPUs, whatever torch makes of them."""

import os
from collections.abc import Mapping
from pathlib import Path

NO_DEVICES = ("", "-1", "none", "void", "nodevfiles")


def granted_gpus(env: Mapping[str, str] = os.environ, root: Path = Path("/")) -> str | None:
    """The variable that says so, with its value."""

    def names_devices(name: str) -> bool:
        return env.get(name, "").partition(",")[0].strip().lower() not in NO_DEVICES

    names = ["SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES"]  # lists, in which 0 is a GPU
    if env.get("SLURM_GPUS_ON_NODE") != "0":
        names.append("SLURM_GPUS_ON_NODE")
    # Every CUDA image says `all`, even where it is run without GPUs, or in a Slurm job that may not touch them.
    has_them = "SLURM_JOB_ID" not in env and any(root.glob("dev/nvidia[0-9]*"))
    is_image_default = env.get("NVIDIA_VISIBLE_DEVICES") == "all" and not has_them
    if "CUDA_VISIBLE_DEVICES" not in env and not is_image_default:
        names.append("NVIDIA_VISIBLE_DEVICES")
    for name in names:
        if names_devices(name):
            return f"{name}={env[name]}"
    return None


def srun_without_gpu_binding(env: Mapping[str, str] = os.environ) -> list[str]:
    """Under --gpus-per-task, srun would hide each task's GPU from the others, where NCCL cannot reach it."""
    if "gpu:per_task" in env.get("SLURM_TRES_BIND", ""):  # from Slurm 23.11
        return ["srun", "--gpu-bind=none"]
    # Before it, that flag clears CUDA_VISIBLE_DEVICES, and so would offer the ranks other jobs' GPUs.
    if env.get("SLURM_GPUS_PER_TASK") or "gpu" in env.get("SLURM_TRES_PER_TASK", ""):
        return ["env", "-u", "SLURM_GPUS_PER_TASK", "-u", "SLURM_TRES_PER_TASK", "srun"]
    return ["srun"]
