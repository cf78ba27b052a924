"""Output that has nowhere to go costs neither the job nor its last message."""

import os
import subprocess

import pytest

from tests.support.jobs import PYTHON


def shell(line, code):
    os.environ.pop("PYTHONUNBUFFERED", None)
    line = f'set -o pipefail; "$0" -c "$1" {line}'
    return subprocess.run(["bash", "-c", line, PYTHON, code], capture_output=True, text=True, timeout=60)


def test_an_error_is_told_although_stdout_cannot_be_flushed():
    code = "from hvdtrain.runtime.supervision.stopping import *; print('buffered'); say_error('cause'); leave(1)"
    assert shell(">/dev/full", code).stderr == "hvdtrain: error: cause\n"


def test_bad_input_is_told_with_stdout_closed():
    ended = shell(">&-", "from hvdtrain.cli import main; main(['trian'])")
    assert ended.returncode == 2 and "hvdtrain: error: There is no command trian" in ended.stderr


@pytest.mark.parametrize(("reader", "last"), [("| head -1", "1"), ("2>&1 | tail -1", "end")])
def test_a_launcher_outlives_the_reader_of_its_output_and_loses_none(reader, last):
    code = """
import subprocess
from hvdtrain.runtime.supervision.streams import shielding_children
with shielding_children():
    subprocess.run("seq 200000 && echo end >&2", shell=True, check=True)
"""
    ended = shell(reader, code)
    assert (ended.returncode, ended.stdout.strip()) == (0, last)
