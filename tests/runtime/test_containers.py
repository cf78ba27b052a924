"""What the container templates hand to Apptainer and Pyxis, and where a containerised run may write."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from hvdtrain import UserError, load_config, train
from hvdtrain.runtime.ranks import containers
from tests.support.hosts import can_make_hosts
from tests.support.jobs import HVDTRAIN, PROJECT, PYTHON, run, saved_steps
from tests.support.samples import write_files

RECORDING_SRUN = f"""#!{PYTHON} -E
import json, os, sys
if "mkdir" in sys.argv:
    os.execvp("mkdir", sys.argv[sys.argv.index("mkdir") :])
if "supervise" in sys.argv:
    print("a banner of the image", flush=True)
    sys.path.insert(0, "{PROJECT}")
    from hvdtrain.cli import main
    main(sys.argv[sys.argv.index("supervise") :])
json.dump({{"arguments": sys.argv[1:], "variables": dict(os.environ)}}, open("srun.json", "w"))
"""
SCONTROL = '#!/bin/sh\ncase $2 in job) echo "   Command=$TEMPLATE" ;; config) echo "$CONFIG" ;; esac\n'
needs_root = pytest.mark.skipif(not can_make_hosts(), reason="needs root, to mount")


def start(template, prefix=(), **variables):
    """Runs it as far as its srun line."""
    programs = write_files(Path("bin"), {"srun": RECORDING_SRUN, "scontrol": SCONTROL}).absolute()
    for program in programs.iterdir():
        program.chmod(0o755)
    script = PROJECT / f"slurm/{template}.sh"
    job = {"SLURM_JOB_ID": 7, "SLURM_JOB_END_TIME": 1, "TEMPLATE": script, "PATH": f"{programs}:{os.environ['PATH']}"}
    output = run(*prefix, script, env=job | variables).output
    return json.loads(Path("srun.json").read_text()) | {"output": output}


@pytest.mark.parametrize("template", ["apptainer", "pyxis"])
def test_the_host_s_compilers_and_packages_stay_outside(template, tmp_path):
    modules = {"CC": "/sw/gcc", "CXX": "/sw/g++", "PYTHONHOME": "/sw", "PYTHONPATH": f"/sw/lib:{tmp_path}/src:own"}
    variables = start(template, HOME=tmp_path, **modules)["variables"]
    assert {name: variables[name] for name in modules if name in variables} == {"PYTHONPATH": f"{tmp_path}/src:own"}


@pytest.mark.parametrize("template", ["apptainer", "pyxis"])
def test_srun_gets_the_flags_that_launch_gives_it(template, tmp_path):
    job = {"HOME": tmp_path, "SLURM_CPUS_PER_TASK": 14, "SLURM_TRES_BIND": "gres/gpu:per_task:1"}
    launched = run(*HVDTRAIN, "launch", "--launcher", "srun", "--dry-run", "--config", "mnist.yaml", env=job).output
    flags = launched.partition(PYTHON)[0].split()[1:]
    seen = start(template, HVDTRAIN_PYTHON="/no/python/outside", **job)
    assert {"--gpu-bind=none", "--no-kill"} < set(flags)
    assert seen["arguments"][: len(flags)] == flags
    assert seen["output"] == "a banner of the image\n"


def test_pyxis_gets_a_read_only_root_and_caches_that_last(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    seen = start("pyxis", HOME=home, HVDTRAIN_CACHE="", HF_HOME="", TORCH_HOME="", XDG_CACHE_HOME="")
    (mounts,) = (word.partition("=")[2] for word in seen["arguments"] if word.startswith("--container-mounts"))
    assert "--container-readonly" in seen["arguments"]
    assert seen["variables"]["HVDTRAIN_CACHE"] == f"{home}/.cache/hvdtrain"
    for name in ("HVDTRAIN_CACHE", "HF_HOME", "TORCH_HOME"):
        cache = Path(seen["variables"][name])
        assert any(cache.is_relative_to(mount.partition(":")[2]) for mount in mounts.split(",")), name


def test_a_cache_that_the_host_cannot_make_is_the_container_s_if_the_user_named_it(tmp_path):
    seen = start("pyxis", HOME="/proc/absent", XDG_CACHE_HOME="", HVDTRAIN_CACHE="", HF_HOME="/proc/hf")
    assert seen["variables"]["HF_HOME"] == "/proc/hf" and "/proc" not in " ".join(seen["arguments"])
    assert seen["variables"]["HVDTRAIN_CACHE"] == f"{tmp_path}/.cache/hvdtrain"


@needs_root
@pytest.mark.parametrize(
    ("driver", "chosen", "expected"),
    [("efa", {}, None), ("mlx5_core", {}, "all"), ("mlx5_core", {"MELLANOX_VISIBLE_DEVICES": "0"}, "0")],
)
def test_enroot_s_mellanox_hook_runs_only_where_it_can(driver, chosen, expected, tmp_path):
    adapter = f'mount -t tmpfs none /sys/bus && mkdir -p /sys/bus/pci/drivers/{driver}/0/infiniband_verbs && exec "$0"'
    variables = start("pyxis", ["unshare", "--mount", "sh", "-c", adapter], HOME=tmp_path, **chosen)["variables"]
    assert variables.get("MELLANOX_VISIBLE_DEVICES") == expected


@pytest.mark.parametrize(
    ("config", "image", "warns"),
    [
        ("ProctrackType           = proctrack/linuxproc", "a.sif", True),
        ("SignalChildrenProcesses = yes", "a.sif", True),
        ("ProctrackType           = proctrack/linuxproc", ".", False),
        ("ProctrackType           = proctrack/cgroup", "a.sif", False),
    ],
)
def test_a_slurm_that_would_end_the_image_s_server_is_pointed_out(config, image, warns):
    assert ("--sandbox" in start("apptainer", CONFIG=config, IMAGE=image)["output"]) == warns


def test_under_pyxis_a_run_folder_must_lie_in_a_mount_of_the_host(digits, tmp_path, monkeypatch):
    """The mounts are those of a container that Pyxis 0.24 started."""
    mounts = {"/": "ext4", "/tmp": "tmpfs", "/.lock": "ext4", str(tmp_path / "mounted"): "nfs"}
    table = [SimpleNamespace(mountpoint=point, fstype=kind) for point, kind in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)
    containers.require_lasting(Path("/scratch/run"))  # outside Slurm, Enroot keeps its containers
    os.environ["SLURM_JOB_ID"] = "7"
    for inside in ("/scratch/run", "/tmp/run"):
        with pytest.raises(UserError, match="would vanish"):
            containers.require_lasting(Path(inside))
    with pytest.raises(UserError, match="would vanish"):
        train(load_config("mnist.yaml", data_dir=digits, max_steps=1, run_dir="mounted-not/run"))
    train(load_config("mnist.yaml", data_dir=digits, max_steps=1, run_dir="mounted/run"))
    assert saved_steps("mounted/run") == [1] and not Path("mounted-not").exists()
