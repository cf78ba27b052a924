"""slurm/job.sh and the ranks mean the same by each file that they leave for each other."""

import re
from pathlib import Path

import psutil
import pytest

from hvdtrain.runtime.supervision.batch_script import FOLDER_VARIABLE, Note
from tests.support.jobs import PROJECT, PYTHON, Job, run, summary, until

SCRIPT = PROJECT / "slurm/job.sh"
RANKS = """
import os, signal, time
from hvdtrain.runtime.supervision.batch_script import Note

def ask(number, note):
    os.kill(os.getppid(), number)
    deadline = time.monotonic() + 20
    while note.read() is None:
        assert time.monotonic() < deadline
        time.sleep(0.01)

Note.HOST.leave("eth0", suffix="node1")
Note.ATTEMPT.leave("run/logs/attempt-0001")
{}
Note.OUT_OF_TIME.leave(3)
Note.EXIT_CODE.leave(75)
raise SystemExit(137)
"""


@pytest.fixture(autouse=True)
def python_with_hvdtrain(isolated, monkeypatch):
    monkeypatch.setenv("HVDTRAIN_PYTHON", PYTHON)


def test_the_script_names_only_notes_that_exist():
    named = re.findall(rf'(?:\${FOLDER_VARIABLE}"?/\{{?|has_note )([\w,*-]+)', SCRIPT.read_text())
    assert set(",".join(named).split(",")) < {*Note, "stop-*"}


@pytest.mark.parametrize(
    ("course", "requeued"),
    [
        ("ask(signal.SIGUSR1, Note.STOP_TIME_LIMIT); Note.ADVANCED.leave(3)", True),
        ("ask(signal.SIGUSR1, Note.STOP_TIME_LIMIT)", False),
        ("ask(signal.SIGTERM, Note.STOP_SIGNAL); Note.ADVANCED.leave(3)", False),
    ],
)
def test_the_script_acts_on_the_notes_and_clears_them(course, requeued):
    Path("ranks.py").write_text(RANKS.format(course))
    script = 'source "$0"; scontrol() { echo "scontrol $*"; }; run_job "$1" ranks.py'
    variables = {"SLURM_JOB_ID": 7, "SLURM_JOB_END_TIME": 1, "HVDTRAIN_MAX_RETRIES": 0}
    output = run("bash", "-c", script, SCRIPT, PYTHON, env=variables, code=75).output
    assert ("scontrol requeue Incomplete 7" in output) == requeued
    assert Path("runs/.job-7").exists() == requeued


@pytest.mark.parametrize(
    ("flags", "recipe"), [([], "mnist.yaml"), (["--config", "my own.yaml"], "my own.yaml"), (["--config=a"], "=a")]
)
def test_a_template_s_recipe_gives_way_to_the_user_s(flags, recipe):
    script = 'source "$0"; default_recipe mnist.yaml "$@"; echo "${recipe[@]}" "$@"'
    assert run("bash", "-c", script, SCRIPT, *flags).output.removeprefix("--config").strip() == recipe


def test_a_guard_that_does_not_start_is_reported():
    refusing = 'srun() { echo "srun: error: Invalid generic resource" >&2; }; scontrol() { false; }'
    variables = {"SLURM_JOB_ID": 7, "SLURM_JOB_END_TIME": 1, "SLURM_JOB_NUM_NODES": 2, "SLURMD_NODENAME": "a"}
    output = run("bash", "-c", f'source "$0"; {refusing}; run_job sleep 1', SCRIPT, env=variables).output
    assert "did not start: srun: error: Invalid generic resource" in output


FAILING = """
from pathlib import Path
import os, sys
from hvdtrain.runtime.supervision.batch_script import Note

start = int(os.environ["HVDTRAIN_RETRY"])
attempt = Path(f"run/logs/attempt-{start + 1:04d}").absolute()
attempt.mkdir(parents=True)
Note.ATTEMPT.leave(attempt)
if start < 3:
    Note.ADVANCED.leave(start)
print("started with", sys.argv[1:], os.environ.get("HVDTRAIN_RESTARTED_RUN"))
raise SystemExit(137)
"""


def test_the_script_restarts_by_the_same_rules_as_launch():
    Path("ranks.py").write_text(FAILING)
    script = 'source "$0"; run_job "$1" ranks.py "a b"'
    output = run("bash", "-c", script, SCRIPT, PYTHON, env={"HVDTRAIN_PYTHON": PYTHON}, code=137).output
    assert output.count(f"started with ['a b'] {Path('run').absolute()}") == 4 and "giving up" in output
    assert not list(Path("runs").iterdir())


def test_a_command_that_does_not_exist_is_not_tried_again():
    output = run("bash", "-c", 'source "$0"; run_job absent-program', SCRIPT, code=127).output
    assert output.count("absent-program") == 1


def test_a_program_may_go_on_after_one_of_its_runs_has_failed():
    program = 'own() { echo 1 > "$HVDTRAIN_JOB_DIR/exit-code"; sleep 4; rm "$HVDTRAIN_JOB_DIR/exit-code"; }'
    run("bash", "-c", f'set -eu; source "$0"; {program}; run_job own', SCRIPT)


def test_a_command_runs_with_a_warning_where_the_supervisor_cannot_start():
    job = run("bash", "-c", 'source "$0"; run_job touch started', SCRIPT, env={"HVDTRAIN_PYTHON": "/no/python"})
    assert "no restart will follow" in job.output
    assert Path("started").exists()


def test_ranks_that_need_the_supervisor_s_srun_line_fail_without_it():
    job = run("bash", "-c", 'source "$0"; run_ranks true', SCRIPT, env={"HVDTRAIN_PYTHON": "/no/python"}, code=2)
    assert "before it had started the ranks" in job.errors[0]
    assert not list(Path("runs").iterdir())


def test_the_ranks_outlive_their_supervisor():
    program = "touch started; until [ -e go ]; do sleep 0.1; done; exit 75"
    job = Job("bash", "-c", 'source "$0"; run_job sh -c "$1"', SCRIPT, program)
    until(Path("started").exists)
    (supervisor,) = (child for child in psutil.Process(job.process.pid).children() if "supervise" in child.cmdline())
    supervisor.kill()
    job.wait_for("no restart will follow")
    Path("go").touch()
    job.wait(75)


@pytest.mark.parametrize("flag", ["--min-nodes 4", "--min-nodes=0", "--min-nodes=two", "--min-nodes"])
def test_an_impossible_fewest_nodes_is_refused(flag):
    script = f'source "$0"; run_job touch started {flag}'
    (error,) = run("bash", "-c", script, SCRIPT, env={"SLURM_JOB_NUM_NODES": 3}, code=2).errors
    assert "--min-nodes" in error and not Path("started").exists()


SEVERAL_RUNS = """
import os, sys, hvdtrain

def crash(num_classes):
    os._exit(9)

for seed in (1, 2):
    config = hvdtrain.load_config("mnist.yaml", data_dir=sys.argv[1], seed=seed, max_steps=1, batch_size=64)
    hvdtrain.train(config, model=crash if (seed, os.environ["HVDTRAIN_RETRY"]) == (2, "0") else None)
raise SystemExit(3)
"""


@pytest.mark.ci
def test_a_user_s_program_of_several_runs_restarts_each_in_its_folder_and_keeps_its_exit_code(digits):
    Path("several.py").write_text(SEVERAL_RUNS)
    script = 'source "$0"; scontrol() { false; }; run_job "$1" several.py "$2"'
    variables = {"SLURM_JOB_ID": 7, "SLURM_JOB_END_TIME": 0, "HVDTRAIN_MAX_RETRIES": 1, "HVDTRAIN_PYTHON": PYTHON}
    run("bash", "-c", script, SCRIPT, PYTHON, digits, env=variables, code=3)
    assert [summary(folder)["status"] for folder in Path("runs").iterdir()] == ["finished"] * 2
