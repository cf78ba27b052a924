"""`hvdtrain install-horovod`: build or reuse a wheel, install it, and prove that it works."""

import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hvdtrain.errors import UserError
from hvdtrain.files import atomic_write, cache_dir
from hvdtrain.install import source, toolchain
from hvdtrain.runtime.ranks import resources, spawn
from hvdtrain.runtime.ranks.horovod_build import patch_digests

BYTES_PER_COMPILER = 2 * 2**30
MAX_COMPILERS = 16
PIP_WHEEL_OPTIONS = ["--verbose", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
PROOF_TIMEOUT_SECONDS = 300
PROOF = """
import sys, pathlib, torch
from hvdtrain.runtime.ranks import connect, launcher
from hvdtrain.runtime.supervision import heartbeat
from hvdtrain.runtime.options import RuntimeOptions
launch = launcher.detect()
network = connect.prepare_environment(RuntimeOptions(), launch)
world = connect.connect(launch, network, heartbeat.Heartbeat(), pathlib.Path(sys.argv[1]))
total = world.sum(torch.tensor([world.rank + 1.0]), "proof").item()
assert (world.size, total) == (2, 3.0), (world.size, total)
assert (world.uses_mpi, world.has_nccl) == ({mpi}, {nccl})
"""


def install_horovod(archive: Path | None, nccl: bool | None, mpi: bool | None, rebuild: bool) -> None:
    tools = toolchain.inspect(nccl, mpi)
    key = _key(tools)
    print(f"Horovod {source.VERSION} for {tools.describe()}", flush=True)
    is_installed = _installed_version() == f"{source.VERSION}+{key}"
    if is_installed and not rebuild:
        print("This build is already installed.", flush=True)
    else:
        wheel = wheel_for(tools, archive, rebuild)
        print(f"Installing {wheel}", flush=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--force-reinstall"]
        if subprocess.run([*pip, str(wheel)]).returncode:
            raise UserError("pip could not install the wheel. Use a virtual environment that you can write to.")
    prove(mpi=tools.mpi is not None, nccl=tools.cuda is not None)
    note = tools.driver_note()
    if note:
        print(note)


def wheel_for(tools: toolchain.Toolchain, archive: Path | None = None, rebuild: bool = False) -> Path:
    """From the cache, or compiled now."""
    key = _key(tools)
    folder = cache_dir() / "horovod" / key
    cached = next(folder.glob("horovod-*.whl"), None)
    if cached and not rebuild:
        return cached
    return _build(source.obtain(archive), tools, key, folder)


def prepare_build(folder: Path, archive: Path | None, nccl: bool | None, mpi: bool | None) -> None:
    """Writes the patched source, and a build.sh that compiles it into a wheel without hvdtrain.

    A container build caches that step by these files, so they must hold nothing that does not change the wheel.
    """
    tools = toolchain.inspect(nccl, mpi)
    archive = source.obtain(archive)
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise UserError(f"Cannot make {folder}: {error.strerror}. Give --prepare a new folder.") from None
    tree = source.unpack(archive, folder)
    variables = _build_variables(tools, _key(tools), folder)
    exports = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    script = folder / "build.sh"
    script.write_text("\n".join([*exports, shlex.join(_pip_wheel(tree, folder)), ""]))
    print(f"To compile Horovod {source.VERSION} for {tools.describe()}, run: sh {shlex.quote(str(script))}")


def count_compilers(root: Path = Path("/")) -> int:
    """A login node or a container may allow a user far less than the host has."""
    cores = min(len(os.sched_getaffinity(0)), resources.cpu_quota(root))
    room = min(unused for _, _, unused in resources.node_memory(ranks=1, root=root))
    return max(1, int(min(cores, room // BYTES_PER_COMPILER, MAX_COMPILERS)))


def _installed_version() -> str | None:
    try:
        return importlib.metadata.version("horovod")
    except importlib.metadata.PackageNotFoundError:
        return None


def _pip_wheel(tree: Path, target: Path) -> list[str]:
    return [sys.executable, "-m", "pip", "wheel", *PIP_WHEEL_OPTIONS, "--wheel-dir", str(target), str(tree)]


def _key(tools: toolchain.Toolchain) -> str:
    return tools.key(recipe=repr((source.SHA256, patch_digests())))


def _build(archive: Path, tools: toolchain.Toolchain, key: str, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    log_path = folder / "build.log"
    print(f"Compiling, which takes a few minutes. The log is {log_path}", flush=True)
    with tempfile.TemporaryDirectory(prefix="horovod-build-") as name, log_path.open("w") as log:
        scratch = Path(name)
        tree = source.unpack(archive, scratch)
        pip = subprocess.Popen(
            _pip_wheel(tree, scratch),
            env=_build_environment(tools, key, scratch),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        assert pip.stdout is not None
        started = time.monotonic()
        shown = 0
        errors = []
        for line in pip.stdout:
            log.write(line)
            if re.search(r": (fatal )?error:|CMake Error", line):
                errors.append(line.strip()[:300])
            percent = _percent_built(line)
            if percent >= shown + 5:
                shown = percent
                print(f"  {shown:3d}%  {time.monotonic() - started:4.0f} s", flush=True)
        if pip.wait():
            raise UserError(f"Horovod did not compile. The whole log is {log_path}", details="\n".join(errors[:3]))
        built = next(scratch.glob("horovod-*.whl"))
        with atomic_write(folder / built.name) as file, built.open("rb") as wheel:
            shutil.copyfileobj(wheel, file)
    return folder / built.name


def _percent_built(line: str) -> int:
    """make writes [ 40%], and Ninja [48/120]."""
    progress = re.search(r"\[ *(\d+)(?:%|/(\d+))\]", line)
    if not progress:
        return 0
    return 100 * int(progress[1]) // int(progress[2] or 100)


def _build_environment(tools: toolchain.Toolchain, key: str, scratch: Path) -> dict[str, str]:
    # Build switches left in the shell from an earlier attempt would change the wheel but not its key.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HOROVOD_")}
    environment["CMAKE_BUILD_PARALLEL_LEVEL"] = str(count_compilers())
    return environment | _build_variables(tools, key, scratch)


def _build_variables(tools: toolchain.Toolchain, key: str, scratch: Path) -> dict[str, str]:
    variables = {f"HOROVOD_WITH_{name}": "1" for name in ("PYTORCH", "GLOO")}
    variables["HOROVOD_WITH_MPI" if tools.mpi else "HOROVOD_WITHOUT_MPI"] = "1"
    variables |= {f"HOROVOD_WITHOUT_{name}": "1" for name in ("TENSORFLOW", "MXNET", "NVTX")}
    variables["HOROVOD_LOCAL_VERSION"] = key
    variables["CMAKE_GENERATOR"] = "Unix Makefiles" if shutil.which("make") else "Ninja"
    cuda = tools.cuda
    if not cuda:
        return variables
    links = scratch / "nccl"  # pip's NCCL has no libnccl.so, the name that the linker asks for
    links.mkdir()
    (links / "libnccl.so").symlink_to(cuda.nccl_library)
    return variables | {
        "PATH": f"{cuda.home / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "CUDA_HOME": str(cuda.home),
        "HOROVOD_CUDA_HOME": str(cuda.home),
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_NCCL_INCLUDE": str(cuda.nccl_include),
        "HOROVOD_NCCL_LIB": str(links),
        "HOROVOD_NCCL_LINK": "SHARED",
        "HOROVOD_BUILD_CUDA_CC_LIST": cuda.capabilities,
    }


def prove(mpi: bool, nccl: bool) -> None:
    """Raises unless the installed Horovod has just these libraries, and sums on two ranks."""
    # Inside an allocation, Slurm's variables would make mpirun place the two ranks by the job's layout.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"]
    proof = PROOF.format(mpi=mpi, nccl=nccl)
    advice = "Try `mpirun -np 2 hostname`, or add --no-mpi" if mpi else "Check that loopback is up"
    launcher = mpirun if mpi else spawn.command(2)
    with tempfile.TemporaryDirectory() as scratch:
        command = [*launcher, sys.executable, "-c", proof, f"{scratch}/meeting"]
        try:
            result = subprocess.run(command, env=environment, capture_output=True, timeout=PROOF_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise UserError(f"Horovod is installed, but a two-rank allreduce hung. {advice}.") from None
    if result.returncode:
        words = result.stderr.decode(errors="replace").strip()[-2000:]
        raise UserError(f"Horovod is installed, but a two-rank allreduce failed. {advice}.", details=words)
    print("Two ranks added 1 + 2 by allreduce and got 3. Horovod is ready.")
