"""`hvdtrain launch` starts the ranks again when that can help, and only then."""

import os
from pathlib import Path

import pytest

from hvdtrain.commands import launch
from hvdtrain.errors import UserError
from hvdtrain.runtime.folder.lease import has_ended
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.ranks import spawn
from hvdtrain.runtime.supervision.stopping import StopSignals
from tests.support.jobs import HVDTRAIN, PYTHON, assert_same, ranks, run, summary, weights

# Leaves what a job would, by the next word of COURSE. A + before it means that a new step was saved.
RANKS = r"""
start=${HVDTRAIN_RETRY:-0}; set -- $COURSE; shift "$start"; end=${1#+}
echo "$start" >> starts
[ "$end" = unborn ] && exit 1
attempt=$PWD/run/logs/attempt-000$((start + 1))
mkdir -p "$attempt"; echo "$attempt" > "$HVDTRAIN_JOB_DIR/run-dir"
[ "$end" = "$1" ] || touch "$HVDTRAIN_JOB_DIR/advanced"
case $end in
    [0-9]*) echo "$end" > "$HVDTRAIN_JOB_DIR/exit-code" ;;
    stop-file) touch run/STOP ;;
    stop-*) touch "$HVDTRAIN_JOB_DIR/$end" ;;
    taken) mkdir run/logs/attempt-000$((start + 2)) ;;
    removed) rm -r run ;;
    hangs) echo '{"ended": true}' > "$attempt/lease.json"; exec sleep 600 ;;
    silent) ;;
    bad-host) echo h > "$HVDTRAIN_JOB_DIR/bad-hosts" ;;
    *) printf '{"message": "", "reason": "%s", "rank": 1, "host": "h"}' "$end" > "$attempt/failure.json" ;;
esac
exit 137
"""


@pytest.fixture
def launch_with(monkeypatch):
    monkeypatch.setattr(spawn, "command", lambda _: ["sh", "-c", RANKS])
    signals = StopSignals()

    def call(course, **variables):
        os.environ.update(COURSE=course, **variables)
        code = launch.main(["--launcher", "local", "-np", "2", "--config", "mnist.yaml"], signals)
        return code, len(Path("starts").read_text().split())

    yield call
    signals.restore()


@pytest.mark.parametrize(
    ("course", "code", "starts"),
    [
        ("+killed +stall +crash +error +silent 0", 0, 6),
        ("killed killed killed 0", 1, 3),
        ("+killed killed +killed killed killed 0", 1, 5),
        ("+killed unborn 0", 0, 3),
        ("unborn 0", 1, 1),
        ("+killed 75 0", 75, 2),
        ("+2 0", 2, 1),
        *((f"+{end} 0", 1, 1) for end in ("diverged", "out_of_memory", "save_failed", "taken", "removed", "bad-host")),
        *((f"+{end} 0", 1, 1) for end in ("stop-file", "stop-signal", "stop-time_limit")),
    ],
)
def test_what_is_started_again(course, code, starts, launch_with):
    assert launch_with(course) == (code, starts)


def test_a_launcher_that_outlives_its_ranks_is_ended(launch_with, monkeypatch):
    monkeypatch.setattr(launch, "SURVIVORS_SECONDS", 0.2)
    assert launch_with("+hangs 0") == (0, 2)


def test_restarts_can_be_turned_off(launch_with):
    assert launch_with("+killed 0", HVDTRAIN_MAX_RETRIES="0") == (1, 1)


def test_a_script_that_retries_is_left_to_do_so(launch_with):
    assert launch_with("+killed 0", HVDTRAIN_RETRY="0") == (1, 1)


def test_a_budget_that_is_no_number_is_refused_at_once(launch_with):
    with pytest.raises(UserError, match="HVDTRAIN_MAX_RETRIES is 'many'"):
        launch_with("0", HVDTRAIN_MAX_RETRIES="many")


def test_ranks_that_died_in_silence_are_reported_once_and_hold_no_lease(launch_with, capsys):
    launch_with("silent 0")
    assert capsys.readouterr().err.count("killed before it could report") == 1
    assert has_ended(RunFolder(Path("run")).attempt(1))


@pytest.mark.slow
def test_a_run_without_a_named_folder_outlives_more_kills_than_the_budget(photo_flags):
    flags = [*photo_flags[:-2], "--batch-size", 6, "--checkpoint-steps", 2, "--max-steps", 12, "--threads", 1]
    output = run(*HVDTRAIN, "launch", "-np", 2, *flags, env={"FAULT": "SIGKILL 0 6", "HVDTRAIN_MAX_RETRIES": 1}).output
    (folder,) = Path("runs").iterdir()
    assert summary(folder)["attempt"] >= 3 and "Waiting up to" not in output
    run(*ranks(2), *HVDTRAIN, "train", *flags, "--run-dir", "whole")
    assert_same(weights(folder), weights("whole"))


@pytest.mark.ci
def test_a_torchvision_model_trains_and_resumes_without_importing_the_compiler(photos):
    script = f"""
import sys
from hvdtrain import load_config, train
settings = dict(data_dir={str(photos)!r}, model="squeezenet1_1", image_size=32, global_batch_size=4, run_dir="run")
for steps in (1, 2):
    train(load_config("resnet50.yaml", max_steps=steps, **settings))
assert not [name for name in sys.modules if name.startswith("torch._dynamo")]
assert sys.modules["torchvision.ops.roi_align"].is_compile_supported("cpu") and "torch._dynamo" in sys.modules
"""
    run(PYTHON, "-c", script)
