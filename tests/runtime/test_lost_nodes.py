"""The shipped scripts on a real Slurm of three hosts, which die, fail and are taken away."""

import os
from pathlib import Path

import pytest

from tests.support import own_loop
from tests.support.hosts import make_hosts
from tests.support.jobs import PROJECT, PYTHON, metrics, run, summary
from tests.support.marks import slow
from tests.support.samples import write_files
from tests.support.scripts import DDP, write_script
from tests.support.slurm import can_start_slurm, start_slurm_on

pytestmark = pytest.mark.ci
THREE_NODES = ["--nodes=3", "--ntasks-per-node=1"]
MNIST = PROJECT / "slurm/mnist.sh"

# Stands for the container, and for the ranks in it. Each start does what the next word of COURSE says:
# a host's name blames it for a crash, `wait` trains until it is stopped, and `done` finishes.
APPTAINER = r"""#!/bin/bash
shift 6
[[ $1 == supervise ]] && exec "$PYTHON" -m hvdtrain "$@"
[[ $SLURM_PROCID == 0 ]] || exit 0
echo "$SLURM_STEP_NUM_TASKS on $SLURM_STEP_NODELIST" >> starts
echo "$SLURM_GPUS_ON_NODE $SLURM_OOM_KILL_STEP" >> grants
start=$(wc -l < starts); course=(- $COURSE); end=${course[start]}
attempt=$PWD/run/logs/attempt-000$start
mkdir -p "$attempt"; echo "$attempt" > "$HVDTRAIN_JOB_DIR/run-dir"; touch "$HVDTRAIN_JOB_DIR/advanced"
case $end in
    done) echo 0 > "$HVDTRAIN_JOB_DIR/exit-code" ;;
    wait) trap 'echo 75 > "$HVDTRAIN_JOB_DIR/exit-code"; exit 75' TERM; echo training; sleep 600 & wait ;;
    *) printf '{"message": "", "reason": "crash", "rank": 0, "host": "%s"}' "$end" > "$attempt/failure.json"; exit 1 ;;
esac
"""


@pytest.fixture
def hosts():
    if not can_start_slurm():
        pytest.skip("needs root, iproute2, slurm-wlm and munge")
    with make_hosts(3) as made:
        yield made


@pytest.fixture
def slurm(hosts, monkeypatch):
    monkeypatch.setenv("HVDTRAIN_PYTHON", PYTHON)
    with start_slurm_on(hosts) as started:
        yield started


def with_apptainer(script):
    folder = write_files(Path("bin"), {"apptainer": script}).absolute()
    (folder / "apptainer").chmod(0o755)
    inside = {"PYTHON": PYTHON, "IMAGE_PYTHONPATH": PROJECT}
    return {"PATH": f"{folder}:{os.environ['PATH']}", "HVDTRAIN_PYTHON": "/no/python/outside"} | inside


def submit_container(slurm, course, *options, flags=()):
    options = ["--nodes=3", "--ntasks-per-node=2", *options]
    return slurm.submit(*options, PROJECT / "slurm/apptainer.sh", *flags, COURSE=course, **with_apptainer(APPTAINER))


def starts():
    return Path("starts").read_text().splitlines()


def test_a_node_that_is_blamed_twice_is_left_out_also_after_a_preemption(slurm):
    job = submit_container(slurm, "host2 host3 host2 wait done", "--partition=spare")
    slurm.wait_for(job, "training")
    slurm.submit("--partition=urgent", "--nodes=3", "--exclusive", "--wrap=true")
    output = slurm.finish(job)
    assert starts() == ["6 on host[1-3]"] * 3 + ["4 on host[1,3]"] * 2
    assert output.count("going on with 2 of 3 nodes (host2 was blamed twice), at the same global batch") == 2
    assert "preempted; requeueing" in output and slurm.facts(job)["Restarts"] == "1"
    assert not list(Path("runs").iterdir())


def test_an_srun_line_of_the_user_s_own_goes_on_with_fewer_nodes(slurm):
    Path("ranks.sh").write_text(APPTAINER.replace("shift 6", ""))
    Path("own.sh").write_text(f'#!/bin/bash\nsource "{PROJECT}/slurm/job.sh"\nrun_job srun bash ranks.sh\n')
    slurm.finish(slurm.submit(*THREE_NODES, "own.sh", COURSE="host2 host2 done"))
    assert starts() == ["3 on host[1-3]"] * 2 + ["2 on host[1,3]"]


def test_below_the_fewest_nodes_it_requeues_and_avoids_the_bad_one(slurm):
    job = submit_container(slurm, "host1 host1 done", "--nodes=2", flags=["--min-nodes", 2])
    assert "--min-nodes is 2" in slurm.finish(job)
    assert starts() == ["4 on host[1-2]"] * 2 + ["4 on host[2-3]"]
    assert slurm.facts(job)["ExcNodeList"] == "host1"


def test_a_job_that_counts_its_gpus_as_a_whole_is_guarded_and_goes_on_with_fewer_nodes(slurm):
    """Slurm gives such a count to every step that names none, and refuses the step if it has fewer nodes."""
    script = Path("by-count.sh")
    script.write_text((PROJECT / "slurm/apptainer.sh").read_text().replace("--gpus-per-node=4", "--gpus=12"))
    Path("job.sh").symlink_to(PROJECT / "slurm/job.sh")
    options = ["--nodes=3", "--ntasks-per-node=4", "--cpus-per-task=1", script.absolute()]
    job = slurm.submit(*options, COURSE="host2 host2 wait", **with_apptainer(APPTAINER))
    slurm.wait_for(job, "training")
    assert starts() == ["12 on host[1-3]"] * 2 + ["8 on host[1,3]"]
    assert Path("grants").read_text().splitlines() == ["4 0"] * 3
    assert "bash host[2-3]" in slurm("squeue", "--steps", "--noheader", "--format=%j %N")
    assert "did not start" not in slurm.output(job)


GPU_GOES = r"""#!/bin/bash
shift 6
[[ $1 == supervise ]] && exec "$PYTHON" -m hvdtrain "$@"
export CUDA_VISIBLE_DEVICES=${SLURMD_NODENAME#host}
[[ $SLURMD_NODENAME == "$SICK" && -e struck ]] && CUDA_VISIBLE_DEVICES=''
[[ $SLURMD_NODENAME == "$SICK" ]] && export FAULT="SIGKILL $SLURM_PROCID 3"
exec "$PYTHON" -m tests.support.simulated_gpu -m hvdtrain "$@"
"""


@pytest.mark.simulated
@pytest.mark.parametrize(("nodes", "said"), [(2, "going on with 1 of 2 nodes"), slow(1, "only 0 of 1 nodes")])
def test_a_node_whose_gpu_goes_in_mid_run_is_left_out_at_once(nodes, said, slurm, photo_flags):
    options = [f"--nodes={nodes}", "--ntasks-per-node=1", "--cpus-per-task=1", PROJECT / "slurm/apptainer.sh"]
    flags = [*photo_flags, "--batch-size", 12 // nodes, "--num-workers", 0, "--max-steps", 4]
    output = slurm.finish(slurm.submit(*options, *flags, SICK=f"host{nodes}", **with_apptainer(GPU_GOES)))
    assert output.count(f"This is a fault of host{nodes}") == 1 and f"{said} (host{nodes} has a faulty GPU)" in output
    assert (summary()["status"], summary()["world_size"]) == ("finished", 1)


@pytest.mark.slow
def test_a_bad_node_is_used_again_where_there_is_no_other(slurm):
    job = submit_container(slurm, "host2 host2 done", flags=["--min-nodes=3"])
    assert "tries them all" in slurm.finish(job)
    assert starts() == ["6 on host[1-3]"] * 3 and slurm.facts(job)["Restarts"] == "1"


def train(slurm, photo_flags, *options, script=MNIST, flags=(), **variables):
    settings = [*photo_flags[:-2], "--log-steps", 1, "--threads", 1, *flags]
    job = slurm.submit(*THREE_NODES, *options, script, *settings, PASS_SECONDS=0.3, **variables)
    slurm.wait_for(job, "step 5/")
    return job


def train_in_container(slurm, photo_flags, *options):
    variables = with_apptainer('#!/bin/bash\nshift 6; exec "$PYTHON" -m hvdtrain "$@"')
    script = PROJECT / "slurm/apptainer.sh"
    return train(slurm, photo_flags, *options, script=script, flags=["--device", "cpu"], **variables)


def only_run():
    (folder,) = Path("runs").iterdir()
    assert [line["step"] for line in metrics(folder, having="val_top1")] == [4, 8, 12, 16, 20]
    return summary(folder)


@pytest.mark.parametrize("launcher", ["srun", "container", slow("mpirun")])
def test_one_of_three_nodes_dies_and_the_job_finishes_on_two(launcher, slurm, hosts, photo_flags):
    if launcher == "container":
        job = train_in_container(slurm, photo_flags)
    else:
        job = train(slurm, photo_flags, flags=["--launcher", launcher])
    hosts.power_off("host2")
    assert "going on with 2 of 3 nodes (host2 does not answer)" in slurm.finish(job)
    ended = only_run()
    assert (slurm.facts(job)["Restarts"], ended["world_size"], ended["global_batch_size"]) == ("0", 2, 12)
    assert [(restart["host"], restart["steps_lost"]) for restart in ended["restarts"]] == [("host2", 0)]


@pytest.mark.slow
def test_the_loss_of_the_script_s_own_node_requeues_and_resumes(slurm, hosts, photo_flags):
    job = train(slurm, photo_flags, "--nodes=2")
    hosts.power_off(slurm.facts(job)["BatchHost"])
    output = slurm.finish(job)
    assert slurm.facts(job)["Restarts"] == "1" and "Resuming" in output and "gone quiet" not in output
    assert only_run()["world_size"] == 2


@pytest.mark.slow
def test_a_preempted_run_saves_and_comes_back(slurm, photo_flags):
    job = train(slurm, photo_flags, "--partition=spare", "--nodes=2")
    slurm.submit("--partition=urgent", "--nodes=3", "--exclusive", "--wrap=true")
    slurm.finish(job)
    assert [(each["cause"], each["steps_lost"]) for each in only_run()["restarts"]] == [("signal", 0)]


@pytest.mark.slow
def test_in_a_container_the_time_limit_requeues_and_scancel_saves(slurm, photo_flags):
    job = train_in_container(slurm, photo_flags, "--nodes=2")
    slurm("scancel", "--batch", "--signal=USR1", job)
    slurm.wait_for(job, "Resuming")
    slurm("scancel", job)
    output = slurm.finish(job, "CANCELLED")
    (folder,) = Path("runs").iterdir()
    assert (summary(folder)["stop_reason"], summary(folder)["attempt"]) == ("signal", 2)
    assert "no restart will follow" not in output


@pytest.mark.parametrize("example", ["gan", slow("language_model"), slow("segmentation")])
def test_a_ported_loop_outlives_a_node_with_the_same_bits(example, slurm, hosts):
    script = [own_loop.__file__, example, '{"deterministic": true, "micro_batch_size": 4}']
    run(PYTHON, *script)
    Path("run").rename("whole")
    job = slurm.submit(*THREE_NODES, MNIST, *script, FAULT="wait 1 6")
    slurm.wait_for(job, "waiting for a fault")
    hosts.power_off("host2")
    assert "going on with 2 of 3 nodes (host2 does not answer)" in slurm.finish(job)
    assert [(restart["host"], restart["steps_lost"]) for restart in summary()["restarts"]] == [("host2", 0)]
    own_loop.assert_same_state("run", "whole")


@pytest.mark.slow
def test_a_plain_script_that_loses_a_node_ends_with_one_message(slurm, hosts):
    job = slurm.submit(*THREE_NODES, MNIST, write_script(DDP), "long")
    slurm.wait_for(job, "training")
    hosts.power_off("host2")
    output = slurm.finish(job, "FAILED")
    assert output.count("hvdtrain: error") == 1 and "rank 1 on host2" in output and "starting the ranks" not in output
