"""What a user sees."""

import fcntl
import os
import pty
import re
import struct
import termios
from contextlib import suppress
from pathlib import Path

import pytest

from hvdtrain import __version__, load_config, train
from hvdtrain.cli import COMMANDS
from tests.support import samples
from tests.support.jobs import HVDTRAIN, PYTHON, TRAIN, Job, gloo, metrics, mpirun, run, summary
from tests.support.marks import slow


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_no_slow_library(command):
    output = run(PYTHON, "-X", "importtime", "-m", "hvdtrain", command, "--help").output
    assert f"usage: hvdtrain {command}" in output
    assert not re.search(r"\| +(torch|horovod|bs4|filelock|natsort|tabulate)$", output, re.MULTILINE)


def test_the_version_is_printed(hvdtrain):
    assert hvdtrain("--version").out == f"hvdtrain {__version__}\n"


@pytest.mark.ci
def test_a_log_file_gets_plain_lines_and_the_run_folder_is_whole(mnist_flags):
    output = run("horovodrun", "-np", 4, *TRAIN, *mnist_flags, "--log-steps", 5, "--profile").output
    assert "\r" not in output
    assert output.count("rank  host") == 1 and len(re.findall(r"cpu +\S+ +lo \S+ +MPI", output)) == 4
    assert len(re.findall(r"\d\d:\d\d:\d\d  epoch \d/2  step \d+/20  loss .* images/s .* left", output)) == 4
    assert f"All 4 ranks hold the same weights: checksum {summary()['checksum']}" in output
    fixed = {"status": "finished", "step": 20, "world_size": 4, "batch_size": 16, "global_batch_size": 64}
    assert summary().items() >= (fixed | {"train_samples": 640, "val_samples": 101, "skipped_images": 0}).items()
    assert summary()["val_top1"] > 90 and summary()["images_per_second"] > 0
    fractions = metrics(having="share_data")[-1]
    assert sum(value for name, value in fractions.items() if name.startswith("share_")) == pytest.approx(1)
    assert "ALLREDUCE" in Path("run/profile/horovod-timeline.json").read_text()
    assert "aten::convolution" in Path("run/profile/torch-trace.json").read_text()


@pytest.mark.ci
def test_a_terminal_gets_one_bar(mnist_flags):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    job = Job(*mpirun(2), *TRAIN, *mnist_flags, "--log-steps", 5, stdout=theirs, stderr=theirs)
    os.close(theirs)
    screen = b""
    with suppress(OSError):
        while block := os.read(ours, 65536):
            screen += block
    os.close(ours)
    job.wait()
    assert re.search(rb"\repoch 1/2: +\d+%\|", screen) and b" left" not in screen


@pytest.mark.parametrize(
    ("launcher", "mistake", "message"),
    [
        (mpirun, ["--epoch", 3], "Did you mean --epochs?"),
        (gloo, ["--precision", "fp61"], "Did you mean fp16?"),
        (mpirun, ["--data-dir", "my-dta"], "Did you mean {}/my-data?"),
        slow(mpirun, ["--model", "resent50"], "Did you mean resnet50?"),
    ],
)
@pytest.mark.ci
def test_a_mistake_is_told_once(launcher, mistake, message, mnist_flags):
    Path("my-data").mkdir()
    job = run(*launcher(2), *TRAIN, *mnist_flags, *mistake, code=2 if launcher is mpirun else 1)
    assert len(job.errors) == 1 and message.format(Path.cwd()) in job.errors[0]
    assert "Traceback" not in job.output or launcher is gloo  # horovodrun prints one of its own


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"horovod/__init__.py": "", "horovod/metadata.json": '{"pytorch": "1.13.0"}'}, "built for torch 1.13.0"),
        ({"sitecustomize.py": "import sys; sys.modules['horovod'] = None"}, "Several ranks need Horovod"),
    ],
)
@pytest.mark.ci
def test_a_missing_or_mismatched_horovod_names_the_fix(files, message, mnist_flags):
    environment = {"PYTHONPATH": samples.write_files(Path("site").absolute(), files)}
    job = run(*mpirun(2), *TRAIN, *mnist_flags, env=environment, code=2)
    assert len(job.errors) == 1 and message in job.errors[0] and "hvdtrain install-horovod" in job.errors[0]
    if "sitecustomize.py" in files:  # one process needs none
        run(*TRAIN, *mnist_flags, "--max-steps", 1, env=environment)


def test_a_dry_run_prints_the_plan_and_writes_nothing():
    output = run(*HVDTRAIN, "train", "--config", "resnet50-goyal.yaml", "--dry-run").output
    assert "90 epochs of 156 steps" in output and re.search(r"780 +5.00 +3.2 +224", output)
    assert not Path("runs").exists()


def test_a_batch_larger_than_the_data_is_lowered_with_a_notice(digits, capsys):
    result = train(load_config("mnist.yaml", data_dir=digits, global_batch_size=5000, max_steps=1))
    assert result.summary["global_batch_size"] == 640 and "Lowered the global batch" in capsys.readouterr().out


@pytest.mark.ci
def test_synthetic_data_needs_no_data_set():
    config = load_config(
        "resnet50.yaml", synthetic=True, val_holdout=16, image_size=32, global_batch_size=4, max_steps=1
    )
    summary = train(config).summary
    assert (summary["dataset"], summary["train_samples"], summary["val_samples"]) == ("synthetic", 1_281_167, 4)
