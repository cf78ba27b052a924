"""What Horovod will be built against: this Python, its torch, and Open MPI and CUDA where they are found."""

import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.errors import UserError
from hvdtrain.runtime.ranks.launcher import open_mpi_version, output_of
from hvdtrain.runtime.ranks.resources import has_gpu_driver

SUPPORTED_TORCH = ((2, 9), (2, 14))
DEBIAN_PACKAGES = {"c++": "g++", "make": "make", "cmake": "cmake"}
SINFO_SECONDS = 10
VOLTA = 70  # compute capabilities
TURING = 75
OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version


@dataclass(frozen=True)
class Cuda:
    home: Path
    version: str
    capabilities: str
    nccl_include: Path
    nccl_library: Path


@dataclass(frozen=True)
class OpenMpi:
    home: Path
    version: str


@dataclass(frozen=True)
class Toolchain:
    torch: str
    compiler: str
    mpi: OpenMpi | None
    why_no_mpi: str
    cuda: Cuda | None
    why_no_cuda: str

    def key(self, recipe: str) -> str:
        """Changes whenever a wheel built earlier might not load."""
        cuda = self.cuda and (self.cuda.version, self.cuda.capabilities, self.cuda.nccl_library.name)
        system = (sysconfig.get_config_var("SOABI"), platform.libc_ver())
        parts = (recipe, system, self.torch, self.mpi, self.compiler, cuda)
        return "h" + hashlib.sha256(repr(parts).encode()).hexdigest()[:12]

    def describe(self) -> str:
        mpi = f"Open MPI {self.mpi.version}" if self.mpi else f"no MPI ({self.why_no_mpi})"
        gpu = f"NCCL with CUDA {self.cuda.version}" if self.cuda else f"no NCCL ({self.why_no_cuda})"
        return f"torch {self.torch}, Python {platform.python_version()}, {mpi}, Gloo, {gpu}"

    def driver_note(self) -> str:
        """A login node cannot check the driver of the GPU nodes."""
        if not self.cuda or has_gpu_driver():
            return ""
        driver = OLDEST_DRIVERS.get(self.cuda.version.partition(".")[0])
        if not driver:
            return ""
        return (
            f"This machine has no GPU. To use GPUs on other nodes, they need NVIDIA's driver {driver} or newer. "
            "To check one, run: srun --gpus 1 hvdtrain doctor"
        )


def inspect(nccl: bool | None, mpi: bool | None = None) -> Toolchain:
    """`nccl` and `mpi` demand or decline that library; None takes it wherever it can be had."""
    import torch

    release = tuple(int(part) for part in re.findall(r"\d+", torch.__version__)[:2])
    if not SUPPORTED_TORCH[0] <= release <= SUPPORTED_TORCH[1]:
        raise UserError(f"torch {torch.__version__} is not supported. Run: pip install 'torch>=2.9,<2.15' torchvision")
    _require_tools()
    open_mpi = "--no-mpi" if mpi is False else _find_open_mpi()
    if mpi and isinstance(open_mpi, str):
        raise UserError(f"Cannot build with MPI: {open_mpi}. Load Open MPI's module, or leave out --mpi.")
    cuda = "--no-nccl" if nccl is False else _find_cuda(torch.version.cuda)
    if nccl and isinstance(cuda, str):
        raise UserError(f"Cannot build with NCCL: {cuda}.")
    if nccl is None and isinstance(cuda, str):
        _refuse_where_there_are_gpus(why_no_cuda=cuda)
    return Toolchain(
        torch=str(torch.__version__),
        compiler=_checked_output(_compiler(), "--version").splitlines()[0],
        mpi=open_mpi if isinstance(open_mpi, OpenMpi) else None,
        why_no_mpi=open_mpi if isinstance(open_mpi, str) else "",
        cuda=cuda if isinstance(cuda, Cuda) else None,
        why_no_cuda=cuda if isinstance(cuda, str) else "",
    )


def _refuse_where_there_are_gpus(why_no_cuda: str) -> None:
    gpus = _gpus_in_reach()
    if gpus:
        fix = "To train on CPUs alone, add --no-nccl."
        raise UserError(f"{gpus}, but Horovod cannot be built for them: {why_no_cuda}. {fix}")


def _gpus_in_reach() -> str:
    """A login node has no GPU of its own, but Slurm knows the cluster's."""
    if has_gpu_driver():
        return "This machine has GPUs"
    with suppress(OSError, subprocess.TimeoutExpired):
        offered = subprocess.run(["sinfo", "--noheader", "--format=%G"], capture_output=True, timeout=SINFO_SECONDS)
        if b"gpu" in offered.stdout:
            return "This cluster has GPUs"
    return ""


def _find_open_mpi() -> OpenMpi | str:
    """Open MPI with its headers, or the reason why there is none. Beside any other MPI, the ranks meet by Gloo."""
    version = open_mpi_version()
    if not version:
        return "the mpirun on PATH is not Open MPI's" if shutil.which("mpirun") else "found no Open MPI"
    wrapper = shutil.which("mpicxx")
    if wrapper:
        folders = output_of(wrapper, "--showme:incdirs").split()
        if any(Path(folder, "mpi.h").exists() for folder in folders):
            return OpenMpi(Path(wrapper).resolve().parent, version)
    return "Open MPI's mpicxx or its headers are missing, which libopenmpi-dev brings"


def _compiler() -> str:
    return os.environ.get("CXX") or "c++"


def _checked_output(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise UserError(f"`{' '.join(map(str, command))}` failed, so fix that tool first.", details=result.stderr)
    return result.stdout


def _require_tools() -> None:
    programs = {"c++": [_compiler()], "make": ["make", "ninja"], "cmake": ["cmake"]}
    missing = {tool: DEBIAN_PACKAGES[tool] for tool, names in programs.items() if not any(map(shutil.which, names))}
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing["Python.h"] = "python3-dev"
    if missing:
        raise UserError(
            f"Building Horovod needs {', '.join(missing)}. On Debian or Ubuntu: sudo apt-get install "
            f"{' '.join(missing.values())}. On a cluster: module load gcc cmake (see `module avail`)."
        )


def _toolkit_homes() -> list[Path]:
    named = os.environ.get("HOROVOD_CUDA_HOME") or os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    homes = [Path(named)] if named else []
    nvcc = shutil.which("nvcc")
    if nvcc:
        # nvcc may be a wrapper script, which misleads CMake; the real one tells where it lives.
        here = re.search(r"_HERE_=(.+)", output_of(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull))
        homes.append(Path(here[1]).resolve().parent if here else Path(nvcc).resolve().parent.parent)
    homes += sorted(Path("/usr/local").glob("cuda*"), reverse=True)
    return [home for home in homes if (home / "bin/nvcc").exists()]


def _find_cuda(torch_cuda: str | None) -> Cuda | str:
    """The toolkit that fits torch, or the reason why there is none."""
    if torch_cuda is None:
        return "this torch is a CPU build"
    major = torch_cuda.split(".")[0]
    versions = {}
    for home in _toolkit_homes():
        release = re.search(r"release (\d+\.\d+)", _checked_output(home / "bin/nvcc", "--version"))
        if release:
            versions[home] = release[1]
    fitting = [home for home, version in versions.items() if version.split(".")[0] == major]
    if not fitting:
        found = f"found only CUDA {', '.join(sorted(set(versions.values())))}" if versions else "found no CUDA toolkit"
        return f"{found}, and torch needs {major}.x; to use GPUs, run `module load cuda/{torch_cuda}` or set CUDA_HOME"
    nccl = _find_nccl(fitting[0])
    if nccl is None:
        return f"found no NCCL; to use GPUs, run `pip install nvidia-nccl-cu{major}` or set HOROVOD_NCCL_HOME"
    return Cuda(fitting[0], versions[fitting[0]], _capabilities(fitting[0]), *nccl)


def _find_nccl(toolkit: Path) -> tuple[Path, Path] | None:
    """Prefers the NCCL that torch loads, since a process can hold only one."""
    nvidia = importlib.util.find_spec("nvidia")
    named = os.environ.get("HOROVOD_NCCL_HOME")
    homes = [Path(named)] if named else []
    if nvidia and nvidia.submodule_search_locations:
        homes += [Path(folder, "nccl") for folder in nvidia.submodule_search_locations]
    for home in [*homes, toolkit, Path("/usr")]:
        libraries = [*home.glob("lib*/libnccl.so.2"), *home.glob("lib/*/libnccl.so.2")]
        if libraries and (home / "include/nccl.h").exists():
            return home / "include", libraries[0]
    return None


def _capabilities(toolkit: Path) -> str:
    """Every GPU generation that the toolkit knows from Volta on: a login node cannot see the compute nodes' GPUs."""
    chosen = os.environ.get("HOROVOD_BUILD_CUDA_CC_LIST")
    if chosen:
        return chosen
    listing = _checked_output(toolkit / "bin/nvcc", "--list-gpu-code")
    known = {int(number) for number in re.findall(r"sm_(\d+)", listing)}
    generations = [number for number in sorted(known) if number % 10 == 0 or number == TURING]
    return ",".join(str(number) for number in generations if number >= VOLTA)
