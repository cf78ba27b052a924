"""Sweep files as people type and save them. The template runs as it is, beside a job.sh that prints its command."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import samples
from tests.support.jobs import PROJECT

CLEAN = "--lr 0.1\n--lr 0.2 --data-dir 'a # b' --model c#d\n"
SECOND = ["--lr", "0.2", "--data-dir", "a # b", "--model", "c#d"]


def task(number, content, name="rates.txt"):
    stand_ins = {"slurm/job.sh": "run_job() { printf '%s\\0' \"${@:3}\"; }", "bin/scontrol": "#!/bin/sh", name: content}
    samples.write_files(Path(), stand_ins)
    Path("bin/scontrol").chmod(0o755)
    for script in ("sweep.sh", "sweep_file.sh"):
        shutil.copy(PROJECT / "slurm" / script, "slurm")
    slurm = {"SLURM_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": str(number), "SLURM_SUBMIT_DIR": "."}
    variables = os.environ | slurm | {"PATH": f"bin:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "slurm/sweep.sh", name], env=variables, capture_output=True, text=True)
    return done.stdout.split("\0")[:-1] if done.returncode == 0 else done.stderr


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.rstrip(),
        CLEAN.replace("\n", "  # Ann's \"choice \\\n"),
        CLEAN.replace(" --", " \\\n  # why\n  --").replace("0.1", "\\ \n0.1"),
        CLEAN.rstrip() + " \\",
        f"\n# rates\n  \n{CLEAN}\n\t\n".replace("--lr ", "\t--lr\t"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig") + b"\x1a",
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        f"\ufeff{CLEAN}".encode("utf-16-be"),
        f"# caf\xe9\n{CLEAN}".encode("cp1252"),
        CLEAN.replace("--lr ", "--lr\xa0"),
    ],
)
def test_each_task_gets_its_own_flags(content):
    assert task(1, content) == ["--lr", "0.1", "--run-dir", "runs/rates/1"]
    assert task(2, content) == [*SECOND, "--run-dir", "runs/rates/2"]
    assert "has 2 runs" in task(3, content)


def test_a_number_in_the_file_s_name_is_no_suffix():
    assert [task(1, CLEAN, name)[-1] for name in ("lr-0.1", "lr-0.2.txt")] == ["runs/lr-0.1/1", "runs/lr-0.2/1"]


def test_an_open_quote_is_refused_and_the_name_stays_text():
    assert "Run 1 of $'a\\E[2J' has a quote that is not closed" in task(1, "--lr 'a # b", "a\x1b[2J")
