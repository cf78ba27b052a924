"""Jobs across two hosts that each have a decoy docker0; and the doctor."""

import json
import resource
import shutil
from pathlib import Path

import pytest

from tests.support.hosts import can_make_hosts, make_hosts
from tests.support.jobs import HVDTRAIN, PYTHON, TRAIN, Job, mpirun, run, saved_steps, summary


@pytest.fixture(scope="module")
def hosts():
    if not can_make_hosts():
        pytest.skip("needs root and iproute2, to make network namespaces")
    with make_hosts(2) as made:
        yield made


def bare_ranks(hosts, *command, prefix=lambda rank: []):
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": hosts.address("host1"), "MASTER_PORT": 29500}
    return [
        Job(*hosts.on(name), *prefix(rank), *command, env=shared | {"RANK": rank})
        for rank, name in enumerate(hosts.names)
    ]


@pytest.mark.ci
def test_mpi_finds_the_real_link(hosts, mnist_flags):
    output = run(*hosts.launch(PYTHON), *mnist_flags, "--threads", 1).output
    assert "eth1 (10.77.0.1)" in output and "eth2 (10.77.0.2)" in output and "another node" not in output
    assert summary()["world_size"] == 2


@pytest.mark.ci
def test_gloo_finds_it_too_and_the_index_reaches_a_host_that_cannot_see_the_cache(hosts, photo_flags):
    hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$HVDTRAIN_CACHE" && exec "$@"', "sh"]
    for job in bare_ranks(hosts, *TRAIN, *photo_flags, "--stage-dir", "stage", prefix=lambda rank: hide * rank):
        job.wait()
    assert summary()["world_size"] == 2 and list(Path("stage").glob("*/*.list"))


@pytest.mark.slow
def test_a_forced_wrong_interface_ends_with_the_diagnosis(hosts, mnist_flags):
    job = run(
        *hosts.launch(PYTHON),
        *mnist_flags,
        "--start-timeout",
        4,
        env={
            "OMPI_MCA_oob_tcp_if_include": "10.77.0.0/24",
            "PRTE_MCA_prte_if_include": "10.77.0.0/24",
            "HVDTRAIN_INTERFACE": "docker0",
        },
        code=1,
    )
    (error,) = job.errors
    assert "host1 by docker0 (172.17.0.1), host2 by docker0 (172.17.0.1)" in error and "--interface" in error


@pytest.mark.slow
def test_a_wrong_interface_for_mpirun_itself_is_diagnosed_too(hosts, mnist_flags):
    job = run(*hosts.launch(PYTHON), *mnist_flags, "--start-timeout", 4, "--interface", "docker0", code=1)
    assert "docker0 (172.17.0.1)" in job.errors[0] and "10.77.0.2" in job.errors[0]


@pytest.mark.ci
def test_a_forced_wrong_interface_under_gloo(hosts, mnist_flags):
    jobs = [
        job.wait(1) for job in bare_ranks(hosts, *TRAIN, *mnist_flags, "--start-timeout", 4, "--interface", "docker0")
    ]
    (error,) = jobs[0].errors + jobs[1].errors
    assert "host1 by docker0" in error and "host2 by docker0" in error


@pytest.mark.ci
def test_a_crash_on_the_other_host_is_named(hosts, photo_flags):
    job = run(*hosts.launch(PYTHON), *photo_flags, env={"FAULT": "segfault 1 8", "HVDTRAIN_MAX_RETRIES": 0}, code=1)
    assert job.errors == ["rank 1 on host2 crashed: Segmentation fault."]
    assert summary()["error"]["host"] == "host2"
    assert f"Rank 0 saved step {saved_steps()[-1]}," in job.output


@pytest.mark.slow
@pytest.mark.usefixtures("hosts")
def test_a_host_that_loses_power_is_named_long_before_the_stall_timeout(photo_flags):
    with make_hosts(2) as own:
        flags = [*photo_flags, "--epochs", 1000, "--log-steps", 1]
        job = Job(*own.launch(PYTHON), *flags, env={"HVDTRAIN_MAX_RETRIES": 0, "PASS_SECONDS": 0.3}).wait_for("step 2/")
        run(*own.on("host2"), "ip", "link", "set", own.link("host2"), "down")
        job.rank(1).kill()
        assert job.process.wait(120) == 1
        job.kill()
    assert job.errors == ["rank 1 on host2 is out of reach: its node is down, or cut off from the network."]
    assert saved_steps()[-1] == summary()["step"] >= 2


@pytest.mark.slow
def test_the_doctor_measures_the_hosts(hosts, photos):
    output = run(*hosts.launch(PYTHON), "doctor", "--json", "--data-dir", photos).output
    report = json.loads(output[output.index("{\n") :])
    messages = " ".join(finding["message"] for finding in report["findings"])
    assert report["ok"] and report["allreduce"]["gigabytes_per_second"] > 0 and report["allreduce"]["backend"] == "MPI"
    assert {(pair["from"], pair["to"]) for pair in report["pairs"]} == {("host1", "host2"), ("host2", "host1")}
    assert "mpi4py and Horovod both use Open MPI" in messages and "48 + 15 images in 3 classes" in messages


def test_the_doctor_gives_each_problem_its_fix(photos):
    broken = next(shutil.copytree(photos, Path("data")).glob("val/*/*"))
    broken.write_bytes(b"")
    Path("file").touch()
    flags = ["--data-dir", "data", "--check-data", "--run-dir", "file/run", "--require-infiniband"]
    few_files = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))}
    output = run(
        "taskset", "-c", 0, *HVDTRAIN, "doctor", *flags, env={"OMPI_MCA_btl": "^openlib"}, code=2, **few_files
    ).output
    expected = [
        "Did you mean openib?",
        "ulimit -n",
        "--bind-to none",
        "another --run-dir",
        "fall back to TCP",
        "built with MPI, Gloo",
    ]
    assert [words for words in [*expected, f"{broken}: an empty file"] if words not in output] == []


@pytest.mark.ci
def test_the_cheap_checks_run_at_every_start(mnist_flags):
    job = run(*mpirun(2), *TRAIN, *mnist_flags, "--require-infiniband", env={"NCCL_IB_DISABLED": 1}, code=2)
    assert job.output.count("Did you mean NCCL_IB_DISABLE?") == 1
    assert len(job.errors) == 1 and "fall back to TCP" in job.errors[0]
