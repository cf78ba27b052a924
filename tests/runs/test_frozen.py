"""A job stays as it was submitted, and a run's name is enough to go on with it."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from hvdtrain import UserError
from hvdtrain.components.frozen_modules import Modules
from hvdtrain.runs.reading_commands import read_command
from tests.support.jobs import HVDTRAIN, Job, assert_same, run, summary, weights
from tests.support.project import edit, edit_for_the_next_experiment
from tests.support.samples import write_files

pytestmark = pytest.mark.usefixtures("project")
EXP = ["train", "--config", "exp.yaml"]


def start_of_job(number, requeues=0):
    os.environ.update(SLURM_JOB_ID=str(number), SLURM_RESTART_COUNT=str(requeues))
    os.environ["HVDTRAIN_JOB_DIR"] = str(write_files(Path(f"job-{number}"), {"variables": ""}).absolute())


def stopped_at_once(hvdtrain, *words):
    os.environ["SLURM_JOB_END_TIME"] = "1"
    output = hvdtrain(*words, code=75).out
    del os.environ["SLURM_JOB_END_TIME"]
    return output


@pytest.mark.parametrize("place", ["default", "flag", "file"])
def test_a_requeue_takes_the_folder_settings_and_code_of_the_first_start(place, hvdtrain):
    hvdtrain(*EXP, "--run-dir", "whole")
    if place == "file":
        edit("exp.yaml", "epochs: 4", "epochs: 4\nrun_dir: run")
    flags = ["--run-dir", "run"] if place == "flag" else []
    start_of_job(7)
    assert "--time of over 4 minutes" in stopped_at_once(hvdtrain, *EXP, *flags)
    edit_for_the_next_experiment()
    if place == "file":
        edit("exp.yaml", "run_dir: run", "run_dir: next")
    start_of_job(7, requeues=1)
    output = hvdtrain(*EXP, *flags).out
    (folder,) = Path("runs").iterdir() if place == "default" else [Path("run")]
    assert_same(weights(folder), weights("whole"))
    assert "exp.yaml has changed" in output and "layers.py has changed" in output and not Path("next").exists()


@pytest.mark.ci
def test_a_script_that_rewrites_its_config_between_commands_gets_a_run_for_each(hvdtrain):
    for requeues in (0, 1):
        start_of_job(7, requeues)
        for old, new in (("lr: 0.05", "lr: 0.2"), ("lr: 0.2", "lr: 0.05")):
            output = hvdtrain(*EXP, "--max-steps", 1).out
            assert ("already finished" in output) == bool(requeues)
            edit("exp.yaml", old, new)
    assert sorted(yaml.safe_load(file.read_text())["lr"] for file in Path("runs").glob("*/config.yaml")) == [0.05, 0.2]


@pytest.mark.ci
def test_a_variable_in_a_path_is_that_of_each_start(hvdtrain, photos):
    edit("exp.yaml", str(photos), "$SCRATCH/photos")
    for requeues in (0, 1):
        os.environ["SCRATCH"] = str(shutil.copytree(photos, f"scratch{requeues}/photos").rpartition("/")[0])
        start_of_job(7, requeues)
        hvdtrain(*EXP, "--run-dir", "run", "--max-steps", 1 + requeues)
        shutil.rmtree(os.environ["SCRATCH"])
        Path("exp.yaml").unlink(missing_ok=True)
    assert summary()["step"] == 2


def test_the_run_s_name_alone_resumes_it_from_any_folder_with_its_own_code(hvdtrain, monkeypatch):
    hvdtrain(*EXP, "--run-dir", "whole")
    hvdtrain(*EXP, "--run-dir", "run", "--max-steps", 5)
    assert "set it to none" in hvdtrain("train", "--run-dir", "run").out
    edit_for_the_next_experiment()
    assert "PYTHONPATH=" in hvdtrain(*EXP, "--run-dir", "run", "--lr", 0.05, code=2).err
    monkeypatch.chdir("lab")
    hvdtrain("train", "--run-dir", "../run", "--max-steps", "none")
    assert_same(weights("../run"), weights("../whole"))


@pytest.mark.ci
def test_changed_code_is_taken_when_that_is_asked_for(hvdtrain):
    hvdtrain(*EXP, "--run-dir", "run", "--max-steps", 2)
    edit_for_the_next_experiment()
    hvdtrain("train", "--run-dir", "run", "--max-steps", 4, "--accept-changed-code")
    assert summary()["code_changed_at"] == [2] and "Tanh" in Path("run/frozen/modules/lab/layers.py").read_text()
    assert "accept_changed_code" not in Path("run/frozen/command.json").read_text()


def test_a_released_run_resumes_by_its_name(hvdtrain, released_project):
    folder = next(each for each in Path("runs").iterdir() if summary(each)["status"] == "stopped")
    step = summary(folder)["step"]
    (folder / "STOP").unlink(missing_ok=True)
    data = Path(yaml.safe_load((folder / "config.yaml").read_text())["data_dir"]).name  # it has moved
    hvdtrain("train", "--run-dir", folder, "--data-dir", data, "--max-steps", step + 1, "--time-limit-minutes", "none")
    assert summary(folder)["step"] == step + 1


@pytest.mark.ci
def test_a_run_that_somebody_sent_chooses_no_code_and_has_all_that_a_colleague_needs(hvdtrain, photos, monkeypatch):
    edit("lab/net.py", 'int(Path(__file__).with_name("width.txt").read_text())', "8")
    hvdtrain(*EXP, "--run-dir", "colleague/run", "--max-steps", 4)
    monkeypatch.chdir("colleague")
    os.environ["HVDTRAIN_CACHE"] = "cache"
    with Path("run/frozen/modules/lab/net.py").open("a") as module:
        module.write("Path('imported').touch()\n")
    for words in (["train", "--run-dir", "run"], ["train", "--from", "run"], ["evaluate", "run"]):
        assert "may not choose code" in (error := hvdtrain(*words, code=2).err) and "PYTHONPATH=" in error
    assert not Path("imported").exists()
    os.environ["PYTHONPATH"] += f":{Path('run/frozen/modules').absolute()}"
    found = json.loads(hvdtrain("evaluate", "run", "--model", "lab.net:build", "--json").out)
    assert found["val_top1"] == summary()["val_top1"]
    assert any(note.endswith("as here.") for note in found["notes"])


@pytest.mark.ci
def test_copies_that_were_changed_after_the_run_froze_them_are_not_imported(hvdtrain):
    hvdtrain(*EXP, "--run-dir", "run", "--max-steps", 1)
    with Path("run/frozen/modules/lab/net.py").open("a") as module:
        module.write("Path('imported').touch()\n")
    hvdtrain("train", "--run-dir", "run", "--max-steps", 2)
    assert not Path("imported").exists()


def test_a_new_run_names_an_unfinished_one_that_it_equals(hvdtrain):
    hvdtrain(*EXP, "--run-dir", "runs/first", "--max-steps", 1)
    assert "pass --run-dir" in hvdtrain(*EXP, "--max-steps", 2).out.partition("runs/first has the same settings")[2]
    assert "same settings" not in hvdtrain(*EXP, "--max-steps", 1, "--seed", 1).out


def test_modules_are_found_by_their_imports_without_running_them(monkeypatch):
    files = {
        "top.py": "raise SystemExit\nimport numpy, os.path, absent\nfrom deep.er import leaf, NAME\n",
        "deep/er/__init__.py": "NAME = 1",
        "deep/er/leaf.py": "def late():\n    from .. import sibling\n",
        "deep/sibling.py": "broken(",
        "deep/unused.py": "",
    }
    write_files(Path(), files)
    Path("top.py").chmod(0o600)
    modules = Modules().with_those_of(["top:build", "resnet50", None])
    assert (
        set(modules.by_name) == {"top", "deep", "deep.er", "deep.er.leaf", "deep.sibling"} and "deep" not in sys.modules
    )
    modules.save(Path("copy"))
    assert Modules.load(Path("copy")) == modules and not modules.edited()
    assert Path("copy/modules/top.py").stat().st_mode & 0o077 == 0


def test_a_folder_without_a_run_asks_for_a_recipe():
    with pytest.raises(UserError, match="holds no run to resume"):
        read_command(["--run-dir", "absent"])


@pytest.mark.ci
def test_a_restart_and_its_loader_processes_use_the_frozen_files():
    Path("lab/looks.py").write_text(
        "def darker(image):\n    return image.point(lambda value: value // 2)\n\n\ndef make():\n    return darker\n"
    )
    command = [*HVDTRAIN, "launch", "-np", 2, *EXP, "--transform", "lab.looks:make", "--num-workers", 1]
    run(*command, "--run-dir", "whole")
    job = Job(*command, "--run-dir", "run", env={"PASS_SECONDS": 0.2}).wait_for("step 2/")
    edit_for_the_next_experiment()
    edit("lab/looks.py", "// 2", "// 16")
    Path("raise-1").touch()
    assert "restart 1" in job.wait().output
    assert_same(weights(), weights("whole"))
