"""One engine under any launcher; and once MPI has started, no rank forks."""

import http.client
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from hvdtrain import UserError
from hvdtrain.runtime.ranks import spawn
from hvdtrain.runtime.ranks.launcher import detect, expand_hosts, open_mpi_version
from hvdtrain.runtime.ranks.rendezvous import placement
from tests.support import other_mpis, samples
from tests.support.hosts import can_make_hosts, ip, make_hosts
from tests.support.jobs import HVDTRAIN, PROJECT, PYTHON, TRAIN, Job, gloo, mpirun, run, summary, until
from tests.support.marks import slow


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def spawns_after_connecting(trace):
    """Horovod's first thread marks the start of MPI or Gloo, and is started just after its library is opened."""
    lines = trace.read_text().splitlines()
    rank = lines[0].split()[0]
    connected = next(number for number, line in enumerate(lines) if "mpi_lib_v2" in line)
    threads, before, after = {rank}, [], []
    for number, line in enumerate(lines):
        caller, call = line.split(maxsplit=1)
        if caller in threads and re.match(r"(clone3?|v?fork)\(", call):
            if "CLONE_THREAD" not in call:
                (after if number > connected else before).append(line)
            elif made := re.search(r"= (\d+)$", call):
                threads.add(made[1])
    return before, after


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize(("launcher", "more"), [slow(mpirun, ["--model", "resnet18", "--trivial-augment"]), (gloo, [])])
@pytest.mark.ci
def test_no_rank_forks_or_spawns_after_mpi_starts(launcher, more, photo_flags):
    strace = "exec strace -f --seccomp-bpf -z -qq -e signal=none "
    strace += '-e trace=execve,clone,clone3,fork,vfork,openat -o trace.$$ "$@"'
    Path("traced.sh").write_text(strace)
    flags = [*photo_flags, *more, "--num-workers", 1, "--epochs", 2]
    run(*launcher(2), "sh", "traced.sh", *TRAIN, *flags)
    traces = list(Path().glob("trace.*"))
    assert len(traces) == 2
    for trace in traces:
        before, after = spawns_after_connecting(trace)
        assert len(before) >= 2  # the forkserver and its tracker: this test does see a spawn
        assert after == []


@pytest.mark.ci
def test_torchrun(mnist_flags):
    torchrun = [PYTHON, "-m", "torch.distributed.launch", "--nproc-per-node=2", f"--master-port={free_port()}"]
    assert "Gloo" in run(*torchrun, "--master-addr=127.0.0.1", PROJECT / "train.py", *mnist_flags).output
    assert summary()["world_size"] == 2


@pytest.mark.ci
def test_bare_variables_and_a_rendezvous_that_listens_only_where_and_while_it_must(photo_flags):
    port = free_port()

    def start(rank):
        variables = {
            "RANK": rank,
            "WORLD_SIZE": 2,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "PASS_SECONDS": 0.1,
        }
        return Job(*TRAIN, *photo_flags, "--log-steps", 1, "--local_rank", rank, env=variables)

    def listening():
        return [each.laddr for each in psutil.Process(first.process.pid).net_connections() if each.status == "LISTEN"]

    first = start(0)
    assert until(listening) == [("127.0.0.1", port)]
    for method in ("GET", "PUT"):
        stranger = http.client.HTTPConnection("127.0.0.1", port)
        stranger.request(method, "/hosts/0", headers={"Authorization": "Bearer guess"})
        assert stranger.getresponse().status == 403
    second = start(1)
    first.wait_for("step 1/")
    assert all(address.ip == "127.0.0.1" and address.port != port for address in listening())
    first.wait()
    second.wait()
    assert summary()["world_size"] == 2


@pytest.mark.slow
def test_a_host_with_no_launcher_at_all(photo_flags):
    bare = {"PATH": samples.path_with("sh")}
    job = run(*HVDTRAIN, "launch", "-np", 2, *photo_flags, "--max-steps", 2, env=bare)
    assert job.output.count(" Gloo\n") == 2 and summary()["world_size"] == 2
    fault = {"FAULT": "SIGKILL 1 8", "HVDTRAIN_MAX_RETRIES": 0}
    job = run(*HVDTRAIN, "launch", "-np", 2, *photo_flags, env=bare | fault, code=1)
    assert len(job.errors) == 1 and "rank 1 on" in job.errors[0] and "was killed" in job.errors[0]


def test_our_launcher_ends_the_other_ranks_and_returns_the_first_failure():
    script = 'test "$RANK/$WORLD_SIZE" = 1/3 && exit 7; exec sleep 600'
    run(*spawn.command(3), "sh", "-c", script, code=7)


def test_quitting_our_launcher_ends_a_frozen_rank():
    launch = [*HVDTRAIN, "launch", "--launcher", "local", "-np", 1, "--config", "mnist.yaml", "--synthetic"]
    job = Job(*launch, preexec_fn=lambda: signal.signal(signal.SIGQUIT, signal.SIG_DFL))  # `&` would ignore it
    until(lambda: list(Path("runs").glob(".job-*/host-*")))  # from then on, it catches SIGTERM
    job.rank(0).suspend()
    job.process.send_signal(signal.SIGQUIT)
    job.wait(code=None)
    assert not job.processes()


@pytest.mark.ci
def test_torchrun_s_nodes_meet_again_although_they_count_their_restarts_differently(photo_flags):
    """An agent whose rank is still alive, as a survivor that saves is, restarts it without counting."""
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    torchrun = [PYTHON, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1", *meeting]
    flags = [*photo_flags, "--batch-size", 6, "--log-steps", 1, "--start-timeout", 40, "--interface", "lo"]
    agents = [Job(*torchrun, PROJECT / "train.py", *flags, env={"PASS_SECONDS": 0.1}) for _ in range(2)]
    until(lambda: any("step 2/" in agent.output for agent in agents), 120)
    (victim,), (survivor,) = (psutil.Process(agent.process.pid).children() for agent in agents)
    survivor.suspend()
    victim.kill()
    time.sleep(3)
    survivor.resume()
    for agent in agents:
        agent.wait()
    assert (summary()["status"], summary()["attempt"]) == ("finished", 2)


def test_ranks_of_one_command_agree_on_a_token_where_the_launcher_exports_none():
    tokens = {detect({"PMI_SIZE": "2", "PMI_RANK": rank, "SLURM_JOB_ID": "7"}).token for rank in "01"}
    assert len(tokens) == 1 and tokens != {""}
    assert detect({"PMI_SIZE": "2", "PMI_RANK": "0", "SLURM_JOB_ID": "8"}).token not in tokens


def test_jobs_on_two_nodes_that_have_the_same_port_do_not_share_a_token(monkeypatch):
    variables = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
    here = detect(variables).token
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "another-node", "", "", "")))
    assert detect(variables).token != here


def test_a_horovod_without_mpi_meets_by_gloo_under_mpi_s_launchers():
    for variables in (
        {"OMPI_COMM_WORLD_SIZE": "2"},
        {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0", "PMIX_RANK": "0"},
    ):
        assert [detect(variables).needs_rendezvous(mpi_built) for mpi_built in (True, False)] == [False, True]


def test_a_world_smaller_than_the_launcher_s_is_an_error(mnist_flags):
    job = run(*TRAIN, *mnist_flags, env={"OMPI_COMM_WORLD_SIZE": 2}, code=2)
    assert "started 2 ranks, but MPI joined 1" in job.errors[0] and not Path("run").exists()


def test_the_innermost_launcher_wins():
    step = {"SLURM_JOB_ID": "5", "SLURM_STEP_NUM_TASKS": "3", "SLURM_PROCID": "2", "SLURM_STEP_NUM_NODES": "2"}
    step |= {"SLURM_STEP_NODELIST": "gpu[09-10]", "SLURM_STEP_TASKS_PER_NODE": "2,1"}
    assert (detect(step).name, detect(step).hosts) == ("srun", ("gpu09", "gpu09", "gpu10"))
    assert detect(step | {"PMIX_RANK": "2"}).uses_mpi
    assert detect(step | {"OMPI_COMM_WORLD_SIZE": "8", "OMPI_COMM_WORLD_RANK": "7"}).rank == 7
    assert detect(step | {"TORCHELASTIC_RUN_ID": "x", "RANK": "5", "WORLD_SIZE": "6"}).size == 6
    assert detect({"SLURM_JOB_ID": "5", "SLURM_NTASKS": "4"}).size == 1
    with pytest.raises(UserError, match="RANK"):
        detect({"WORLD_SIZE": "2"})


def test_the_shell_of_an_interactive_step_is_one_process_but_an_srun_from_it_is_not():
    step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "1"}
    for command, size in ((["sh"], 1), (["sh", "-c", "read line; true"], 4)):
        with subprocess.Popen(command, stdin=subprocess.PIPE) as task:
            until(lambda: Path(f"/proc/{task.pid}/cmdline").read_bytes())
            assert detect(step | {"SLURM_TASK_PID": str(task.pid)}).size == size
    assert detect(step | {"SLURM_PROCID": "1"}).size == 4


def test_variables_that_a_batch_script_exported_by_hand_are_named():
    with pytest.raises(UserError, match=r"WORLD_SIZE is 4.*srun.*unset WORLD_SIZE"):
        detect({"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "WORLD_SIZE": "4"})
    task = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1", "WORLD_SIZE": "2"}
    with pytest.raises(UserError, match="RANK is 0 where SLURM_PROCID is 1"):
        detect(task | {"RANK": "0"})
    assert detect(task | {"RANK": "1"}).rank == detect(task).rank == 1


def test_slurm_s_host_lists():
    assert expand_hosts("a[1-2,07],b,r[1-2]n[3-4]") == ["a1", "a2", "a07", "b", "r1n3", "r1n4", "r2n3", "r2n4"]


def test_placement_on_uneven_hosts():
    places = [list(placement(["a", "b", "b"], rank).values())[3:] for rank in range(3)]
    assert places == [[0, 1, 0, 2], [0, 2, 1, 2], [1, 2, 0, 1]]


@pytest.mark.skipif(not (can_make_hosts() and shutil.which("srun")), reason="needs root and Slurm's programs")
@pytest.mark.skipif(Path("/etc/slurm/slurm.conf").exists(), reason="this machine belongs to a cluster")
def test_launch_passes_over_a_slurm_that_belongs_to_no_cluster():
    Path("slurm.conf").write_text("ClusterName=test\nSlurmctldHost=localhost\n")
    with make_hosts(1) as hosts:  # without a config, srun asks DNS for one
        launch = [*hosts.on("host1"), *HVDTRAIN, "launch", "-np", 2, "--dry-run", "--config", "mnist.yaml"]
        assert "hvdtrain.runtime.ranks.spawn" in run(*launch).output  # not mpirun, which would listen on the network
        assert run(*launch, env={"SLURM_CONF": Path("slurm.conf").absolute()}).output.startswith("srun ")


@pytest.mark.parametrize("release", ["system", "openmpi5"])
@pytest.mark.parametrize(
    "site",
    [
        {},
        {"OMPI_MCA_mca_base_env_list": "OF_SITE=set;NCCL_DEBUG"},
        {"PRTE_MCA_prte_if_exclude": "absent0", "OMPI_MCA_oob_tcp_if_exclude": "absent0"},
    ],
)
@pytest.mark.skipif(not can_make_hosts(), reason="needs root and iproute2")
def test_the_mpirun_line_reaches_another_host_whatever_the_site_has_set(release, site):
    if release != "system":
        os.environ["PATH"] = other_mpis.path_with(release)
    with make_hosts(2) as hosts:
        for name in hosts.names:  # with the site's list and not ours, mpirun would try it
            ip("-n", hosts.prefix + name, "link", "delete", "docker0")
        variables = site | {"NCCL_DEBUG": "INFO", "HVDTRAIN_MARK": "passed"}
        script = 'echo "$(hostname) $NCCL_DEBUG $HVDTRAIN_MARK $OF_SITE."'
        output = run(*hosts.launch_script(PYTHON, "mpirun", script), env=variables).output
    assert f"host2 INFO passed {'set' if 'OMPI_MCA_mca_base_env_list' in site else ''}." in output


@pytest.mark.skipif(not can_make_hosts(), reason="needs root and iproute2")
@pytest.mark.skipif(not open_mpi_version().startswith("4."), reason="Open MPI 5 always tells where it lies")
def test_an_open_mpi_from_a_module_is_found_on_a_host_that_has_not_loaded_it():
    module = Path("module/bin").absolute()
    module.mkdir(parents=True)
    for program in ("mpirun", "orted"):
        shutil.copy(shutil.which(program), module)
    os.environ["PATH"] = f"{module}:{os.environ['PATH']}"
    with make_hosts(2) as hosts:
        launch = hosts.launch(PYTHON, login_path=samples.path_with("hostname"))
        line = shlex.split(run(*launch, "--dry-run", "--config", "mnist.yaml").output)
        assert "host2" in run(*launch[: launch.index(PYTHON)], *line[: line.index(PYTHON)], "hostname").output


def test_launch_prints_its_command():
    flags = ["--dry-run", "--config", "mnist.yaml", "--data-dir", "my data; $HOME"]
    srun = run(
        *HVDTRAIN, "launch", "--launcher", "srun", "--mpi", "none", *flags, env={"SLURM_CPUS_PER_TASK": 6}
    ).output
    assert srun.startswith("srun --mpi=none") and "--kill-on-bad-exit=0" in srun and "--cpus-per-task=6" in srun
    assert srun.endswith("-m hvdtrain train --config mnist.yaml --data-dir 'my data; $HOME'\n")
    line = run(
        *HVDTRAIN, "launch", "--hosts", "a:2,b:2", "--interface", "lo", *flags, env={"NCCL_DEBUG": "INFO"}
    ).output
    assert all(part in line for part in ("--bind-to none", "-H a:2,b:2", "_if_include lo", "-x NCCL_DEBUG"))
    other_mpi = {"PATH": samples.path_with(mpirun="HYDRA build details:")}
    assert "--gloo -np 4 -H a:2,b:2" in run(*HVDTRAIN, "launch", "--hosts", "a:2,b:2", *flags, env=other_mpi).output
